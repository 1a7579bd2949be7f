"""What is known about each benchmark: its labels, layouts, addresses and makers."""

from dataclasses import dataclass
from functools import partial

from hf_camib.data.benchmarks import mmsa, mmsd, mustard, pickled, sdk, ur_funny
from hf_camib.data.benchmarks.downloads import HubFolder, WebFile
from hf_camib.data.benchmarks.layout import Finder, single_files
from hf_camib.example import HUMOR_CLASSES, SARCASM_CLASSES, SENTIMENT_SCORES, Labels


@dataclass(frozen=True)
class Benchmark:
    task: str
    labels: Labels
    credit: str
    home: str  # Where a person can get the files.
    expects: str  # The files of its layouts, for messages.
    finders: tuple[Finder, ...]  # The preferred layout first.
    last_resorts: tuple[Finder, ...] = ()  # For files under other names.
    downloads: tuple[WebFile | HubFolder, ...] = ()
    rows: int | None = None  # As published, over all splits.
    sibling: str = ""  # Marks the files of another benchmark that shares these layouts.
    folds: int = 0
    subsets: tuple[str, ...] = ()


DRIVE = "https://drive.google.com/uc?id="
MUSTARD_DATA = "https://raw.githubusercontent.com/soujanyaporia/MUStARD/master/data"
MMSD_REPO, MMSD_REVISION = "coderchen01/MMSD2.0", "5b39e5b844accf2331d1738a3d91d4cb59005a50"
RENAMED_BUNDLES = single_files(pickled.read_bundle, "*.pkl", "*.pickle")
RIGHTS = "The underlying {} belong to their owners; see the makers' terms before sharing them."


def _sentiment(name: str, makers: str, drive_id: str, rows: int, sibling: str) -> Benchmark:
    bundles = single_files(pickled.read_bundle, f"{name}.pkl", "aligned_50.pkl", "unaligned_50.pkl")
    return Benchmark(
        task="sentiment",
        labels=SENTIMENT_SCORES,
        credit=f"CMU-{name.upper()}, collected and labelled by {makers}. {RIGHTS.format('YouTube videos')}",
        home="https://github.com/WasifurRahman/BERT_multimodal_transformer",
        expects=f"{name}.pkl, aligned_50.pkl, unaligned_50.pkl, train.pkl with dev.pkl and test.pkl, .csd files or "
        "label.csv",
        finders=(bundles, pickled.find_misa, sdk.find, single_files(mmsa.read_label_table, "label.csv")),
        last_resorts=(RENAMED_BUNDLES, single_files(mmsa.read_label_table, "*.[ct]sv")),
        downloads=(WebFile(f"{name}.pkl", DRIVE + drive_id),),
        rows=rows,
        sibling=sibling,
    )


BENCHMARKS = {
    "mosi": _sentiment("mosi", "Zadeh et al. (2016)", "12HbavGOtoVCqicvSYWl3zImli5Jz0Nou", 2199, sibling="mosei"),
    "mosei": _sentiment("mosei", "Zadeh et al. (2018)", "1VJhSc2TGrPU8zJSVTYwn5kfuG47VaNQ3", 22856, sibling="mosi"),
    "mosi_ood": Benchmark(
        task="sentiment",
        labels=SENTIMENT_SCORES,
        credit="CMU-MOSI, collected and labelled by Zadeh et al. (2016), in the out-of-distribution split of CLUE "
        f"(Sun et al., 2022). {RIGHTS.format('YouTube videos')}",
        home="https://msa-clue.wixsite.com/clue",
        expects="train.pkl, dev.pkl and test_OOD.pkl, in split_dataset_2/ or, with --subset 7class, in "
        "split_dataset_7classes_1/",
        finders=(pickled.find_clue,),
        sibling="mosei",
        subsets=tuple(pickled.CLUE_FOLDERS),
    ),
    "ur_funny": Benchmark(
        task="humor",
        labels=HUMOR_CLASSES,
        credit=f"UR-FUNNY, collected and labelled by Hasan et al. (2019). {RIGHTS.format('TED talks')}",
        home="https://github.com/ROC-HCI/UR-FUNNY",
        expects="ur_funny.pkl, data_folds.pkl with the *_sdk.pkl files, or urfunny_dataset_*.json",
        finders=(single_files(pickled.read_bundle, "ur_funny.pkl"), ur_funny.find_pickles, ur_funny.find_json),
        last_resorts=(RENAMED_BUNDLES,),
        downloads=(WebFile("ur_funny.pkl", "https://www.dropbox.com/s/5y8q52vj3jklwmm/ur_funny.pkl?dl=1"),),
        rows=9588,
        sibling="mustard",
    ),
    "mustard": Benchmark(
        task="sarcasm",
        labels=SARCASM_CLASSES,
        credit=f"MUStARD, collected and labelled by Castro et al. (2019). {RIGHTS.format('television shows')}",
        home="https://github.com/soujanyaporia/MUStARD",
        expects="mustard.pkl, or sarcasm_data.json with split_indices.p",
        finders=(partial(mustard.under_folds, single_files(pickled.read_bundle, "mustard.pkl")), mustard.find),
        last_resorts=(partial(mustard.under_folds, RENAMED_BUNDLES),),
        downloads=(
            WebFile("mustard.pkl", "https://www.dropbox.com/s/w566pkeo63odcj5/mustard.pkl?dl=1"),
            WebFile(mustard.TEXT, f"{MUSTARD_DATA}/{mustard.TEXT}"),
            WebFile(mustard.FOLDS, f"{MUSTARD_DATA}/{mustard.FOLDS}"),
        ),
        rows=690,
        sibling="funny",
        folds=5,
        subsets=("speaker_independent",),
    ),
    "mmsd": Benchmark(
        task="sarcasm",
        labels=SARCASM_CLASSES,
        credit=f"MMSD, collected and labelled by Cai et al. (2019). {RIGHTS.format('posts and pictures')}",
        home="https://github.com/headacheboy/data-of-multimodal-sarcasm-detection",
        expects="train.txt with valid2.txt and test2.txt, text_json_clean/, or mmsd-v1/",
        finders=(mmsd.find_parquet, mmsd.find_lists, mmsd.find_json),
        downloads=(HubFolder(MMSD_REPO, MMSD_REVISION, mmsd.HUB_FOLDERS["mmsd"]),),
        rows=24635,
    ),
    "mmsd2": Benchmark(
        task="sarcasm",
        labels=SARCASM_CLASSES,
        credit="MMSD2.0, cleaned and relabelled by Qin et al. (2023) from the MMSD of Cai et al. (2019). "
        f"{RIGHTS.format('posts and pictures')}",
        home="https://github.com/JoeYing1019/MMSD2.0",
        expects="text_json_final/ (text_json_clean/ is the original MMSD), or mmsd-v2/",
        finders=(mmsd.find_parquet, mmsd.find_json),
        downloads=(HubFolder(MMSD_REPO, MMSD_REVISION, mmsd.HUB_FOLDERS["mmsd2"]),),
        rows=24635,
    ),
}
