"""Pickles that hold every split. Their names say little, so the layout is told from the content."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from hf_camib.data.benchmarks.layout import BenchmarkCopy, Request, Rows, existing_files, layout_errors
from hf_camib.data.benchmarks.mmsa import read_mmsa_split
from hf_camib.data.benchmarks.word_rows import read_hkt_rows, read_sentiment_rows
from hf_camib.data.corpus import Tally
from hf_camib.data.parsing import SPLIT_NAMES
from hf_camib.data.pickles import load_pickle
from hf_camib.runtime.errors import InputError

HKT_BENCHMARKS = ("ur_funny", "mustard")


def find_named(folder: Path, request: Request) -> Iterator[BenchmarkCopy]:
    """Bundles under the names that they are published with."""
    mmsa_names = () if request.name in HKT_BENCHMARKS else ("aligned_50.pkl", "unaligned_50.pkl")
    for path in existing_files(folder, f"{request.name}.pkl", *mmsa_names):
        yield BenchmarkCopy([path], partial(read_bundle, path, request))


def find_renamed(folder: Path, request: Request) -> Iterator[BenchmarkCopy]:
    for path in sorted([*folder.glob("*.pkl"), *folder.glob("*.pickle")]):
        yield BenchmarkCopy([path], partial(read_bundle, path, request))


def read_bundle(path: Path, request: Request, tally: Tally) -> Rows:
    content = load_pickle(path)
    if not isinstance(content, dict) or not content.keys() & SPLIT_NAMES.keys():
        raise InputError(
            f"{path} is in no known layout of {request.name}: expected a dict with train, dev or valid, and test. "
            "Files that hold one split each must be called train.pkl, dev.pkl and test.pkl."
        )
    for key in list(content):
        if key not in SPLIT_NAMES:
            tally.note(f"{key!r} in {path.name} is not a split, and is left out.")
            continue
        part, split = content.pop(key), SPLIT_NAMES[key]
        with layout_errors(path, request.name):
            if isinstance(part, dict) and "text_bert" not in part:
                raise InputError(_wordless(path, request.name))
            is_hkt = not isinstance(part, dict) and len(part) > 0 and len(part[0]) == 4
            if len(part) > 0 and is_hkt != (request.name in HKT_BENCHMARKS):
                holds = "humour or sarcasm labels" if is_hkt else "sentiment scores"
                raise InputError(f"{path} is in a layout for {holds}, so it is not {request.name}. Check --dataset.")
            if isinstance(part, dict):
                yield from read_mmsa_split(part, path, split, request)
            else:
                yield from (read_hkt_rows if is_hkt else read_sentiment_rows)(part, path, split, tally)


def _wordless(path: Path, name: str) -> str:
    owner = "HKT's" if name in HKT_BENCHMARKS else "MAG-BERT's"
    return (
        f"{path} holds word vectors but no words, as MultiBench's files do, so it cannot feed a text encoder. "
        f"Use {owner} {name}.pkl, which is downloaded when you leave out --data_dir."
    )
