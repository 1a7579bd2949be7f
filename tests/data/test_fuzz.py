"""Damaged copies of each kind of file give examples or a clear error, quickly and in little memory."""

import json
import pickle
import random
import resource
import time
import zlib
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

from hf_camib import InputError
from hf_camib.data.benchmarks import load_benchmark_corpus
from hf_camib.data.pickles import load_pickle
from hf_camib.data.tables import TableOptions, load_table_corpus, read_rows
from tests import tiny
from tests.data import layouts

CASES = 60
MOST_SECONDS, MOST_KILOBYTES = 5, 500_000
JUNK = [None, -1, 1e999, 2**70, "", "x", [], [[]], [None], {}, {"a": 1}, [[1], [1, 2]], True, "\ud800"]


def write_tweet_lists(rows, folder):
    for name, lines in layouts.by_split(
        rows, lambda row: repr([row.id, " ".join(row.words), row.label]), "valid"
    ).items():
        (folder / f"{name}{'' if name == 'train' else 2}.txt").write_text("\n".join(lines))


def write_tweet_objects(rows, folder):
    tweets = layouts.by_split(
        rows, lambda row: {"image_id": zlib.crc32(row.id.encode()), "text": row.id, "label": row.label}, "valid"
    )
    for name, part in tweets.items():
        (folder / f"{name}.json").write_text(json.dumps(part))


BENCHMARKS = {
    "mag_bert": ("mosi", layouts.write_mag_bert),
    "misa": ("mosi", layouts.write_misa),
    "label_csv": ("mosi", layouts.write_label_csv),
    "mmsa": ("mosi", lambda rows, folder: layouts.write_mmsa(rows, folder, aligned=False)),
    "sdk": ("mosi", layouts.write_sdk),
    "hkt": ("ur_funny", lambda rows, folder: layouts.write_hkt(rows, folder, "ur_funny.pkl")),
    "ur_funny": ("ur_funny", layouts.write_ur_funny_pickles),
    "ur_funny_json": ("ur_funny", layouts.write_ur_funny_json),
    "mustard": ("mustard", layouts.write_mustard),
    "mmsd": ("mmsd", write_tweet_lists),
    "mmsd2": ("mmsd2", write_tweet_objects),
}
TABLES = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "json": lambda table, path: table.to_json(path, orient="records"),
    "jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "parquet": lambda table, path: table.to_parquet(path),
    "xlsx": lambda table, path: table.to_excel(path, index=False),
}


def with_junk(value, draw):
    """The value with one part, at any depth, replaced."""
    if not isinstance(value, dict | list | tuple) or not value or draw.random() < 0.15:
        return draw.choice(JUNK)
    key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed = dict(value) if isinstance(value, dict) else list(value)
    changed[key] = with_junk(value[key], draw)
    return tuple(changed) if isinstance(value, tuple) else changed


def damaged(content, suffix, draw):
    if suffix in (".pkl", ".p") and draw.random() < 0.6:
        return pickle.dumps(with_junk(pickle.loads(content), draw))
    if suffix == ".json" and draw.random() < 0.6:
        return json.dumps(with_junk(json.loads(content), draw)).encode()
    start, length = draw.randrange(len(content)), draw.choice([1, 1, 4, 40])
    middle = draw.choice([b"", draw.randbytes(length), b"\xff" * length, b'"', b"\n", b"\0", b"[" * 5000])
    return content[:start] + (middle + content[start + length :] if draw.random() < 0.9 else b"")


def fuzz(folder, load):
    load()
    files, draw = sorted(path for path in folder.rglob("*") if path.is_file()), random.Random(0)
    for _ in range(CASES):
        path = draw.choice(files)
        content = path.read_bytes()
        path.write_bytes(damaged(content, path.suffix, draw))
        start, memory = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        with suppress(InputError):
            assert all(len(rows) for rows in load().splits.values())
        assert time.process_time() - start < MOST_SECONDS
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory < MOST_KILOBYTES
        path.write_bytes(content)


@pytest.mark.parametrize("layout", BENCHMARKS)
def test_a_damaged_benchmark(layout, tmp_path):
    name, write = BENCHMARKS[layout]
    write(layouts.utterances(widths=(3, 2)), tmp_path)
    fuzz(tmp_path, lambda: load_benchmark_corpus(name, tmp_path))


@pytest.mark.parametrize("suffix", TABLES)
def test_a_damaged_table(suffix, tmp_path):
    rows = [
        row | {"visual": json.dumps(np.round(row["visual"]).tolist()), "context": "a"}
        for row in tiny.examples(20, ["visual"])
    ]
    path = tmp_path / f"rows.{suffix}"
    TABLES[suffix](pd.DataFrame(rows), path)

    def load():
        with suppress(InputError):
            list(read_rows(str(path), TableOptions()))
        return load_table_corpus(str(path), TableOptions())

    fuzz(tmp_path, load)


@pytest.mark.parametrize("claim", [b"Nr\xff\xff\xff\x07", b"\x96" + (2**31).to_bytes(8, "little")])
def test_a_pickle_cannot_claim_memory_that_its_size_does_not_warrant(claim, tmp_path):
    (tmp_path / "a.pkl").write_bytes(b"\x80\x05" + claim)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with pytest.raises(InputError, match="cut off"):
        load_pickle(tmp_path / "a.pkl")
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory < MOST_KILOBYTES
