"""The `datasets` builder behind every reader: examples in, cached and memory-mapped splits out."""

import ctypes
import hashlib
import json
import platform
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from datasets import ArrowBasedBuilder, DatasetDict, DatasetInfo, DownloadManager, SplitGenerator
from datasets.builder import Key

from hf_camib.data.columns import Columns, add_to_digest
from hf_camib.data.corpus import Corpus, Reader, Tally
from hf_camib.example import MEDIA, SPLITS, STREAMS, Labels
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.logging import logger

BATCH_ROWS = 1000
BATCH_BYTES = 4 * 2**20
CACHE_VERSION = 2  # Raise it whenever a reader gives other rows for the same files.


def build_corpus(
    name: str, read: Reader, *, labels: Labels, files: Sequence[Path], options: Mapping[str, Any], **fields: Any
) -> Corpus:
    """The corpus of what `read` yields, with its other `fields` as given.

    `read` runs only when the cache has nothing for these `files` (content and place), `options` and `labels`.
    Put in `options` whatever else changes the rows, such as which media files exist; it may hold paths.
    """
    builder = ExampleBuilder(name, read, labels, cache_key=_cache_key(files, {**options, "labels": labels}))
    builder.download_and_prepare()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # It otherwise keeps all the memory that an unpickled file took.
    splits = builder.as_dataset()
    record = json.loads((Path(builder.cache_dir) / ExampleBuilder.RECORD).read_text())
    logger.info("\n  ".join([f"{name}: {describe(splits)}", *record["tally"]]))
    metadata = Path(builder.cache_dir) / ExampleBuilder.METADATA
    return Corpus(name, splits, labels, record["fingerprint"], metadata_file=metadata, **fields)


def describe(splits: DatasetDict) -> str:
    """Row counts, stream widths and kinds of file, in a line."""
    features = next(iter(splits.values())).features
    counts = ", ".join(f"{len(rows)} {split}" for split, rows in splits.items())
    widths = [f"{key} {features[key].shape[1]} wide" for key in STREAMS if key in features]
    files = [f"{key} files" for key in MEDIA if key in features]
    return f"{counts} rows; {', '.join(widths + files) or 'no acoustic or visual features'}"


def _cache_key(files: Sequence[Path], options: Mapping[str, Any]) -> str:
    key = xxhash.xxh3_128(json.dumps([CACHE_VERSION, options], sort_keys=True, default=str).encode())
    for path in files:
        key.update(bytes(path.absolute()))  # Rows may point to media beside the file.
        with path.open("rb") as file:
            key.update(hashlib.file_digest(file, xxhash.xxh3_128).digest())  # type: ignore[arg-type]
    return key.hexdigest()


class ExampleBuilder(ArrowBasedBuilder):
    """Reads the source once, spooling small tables to disk until the splits and columns are known."""

    RECORD, METADATA = "record.json", "metadata.jsonl"

    def __init__(self, name: str, read: Reader, labels: Labels, cache_key: str) -> None:
        self._title, self._read, self._labels, self._columns = name, read, labels, Columns(labels)
        super().__init__(dataset_name="hf_camib_" + re.sub("[^a-z0-9]+", "_", name.lower())[:30], config_id=cache_key)

    def _info(self) -> DatasetInfo:
        return DatasetInfo()

    def _split_generators(self, dl_manager: DownloadManager) -> list[SplitGenerator]:
        tally, folder = Tally(), Path(self._output_dir)
        spools: dict[str, list[Path]] = defaultdict(list)
        digests: dict[str, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
        for number, (split, rows) in enumerate(_batches(self._rows(tally))):
            for row in rows:
                add_to_digest(digests[split], row)
            table = self._columns.table(rows)
            spools[split].append(folder / f"{number}.spool")
            with pa.OSFile(str(spools[split][-1]), "wb") as file, pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table)
        if not spools:
            raise InputError("\n  ".join([f"{self._title} has no usable rows.", *tally.lines()]))
        names = sorted(spools, key=lambda split: SPLITS.index(split) if split in SPLITS else len(SPLITS))
        summary = repr([self._labels, *((split, digests[split].hexdigest()) for split in names)])
        record = {"fingerprint": xxhash.xxh3_64_hexdigest(summary.encode()), "tally": tally.lines()}
        (folder / self.RECORD).write_text(json.dumps(record))
        self.info.features = self._columns.features
        return [SplitGenerator(split, {"spools": tuple(spools[split])}) for split in names]

    def _rows(self, tally: Tally) -> Iterator[tuple[str, dict[str, Any]]]:
        ids: set[str] = set()
        with Path(self._output_dir, self.METADATA).open("w") as metadata:
            for number, (split, example) in enumerate(self._read(tally)):
                row = self._columns.admit({**example, "id": str(example.get("id", number))})
                if row["id"] in ids:
                    raise InputError(f"{self._title}: more than one row has the id {row['id']!r}. Give each its own.")
                ids.add(row["id"])
                print(json.dumps([row["id"], example.get("metadata", {})]), file=metadata)
                for key in STREAMS:
                    if key in row and not (finite := np.isfinite(row[key])).all():
                        row[key] = np.where(finite, row[key], np.nan)
                        tally.repaired(f"non-finite {key} values, which become NaN and then the training mean")
                yield split, row

    def _generate_tables(self, spools: Sequence[Path]) -> Iterator[tuple[Key, pa.Table]]:
        for number, path in enumerate(spools):
            with pa.OSFile(str(path)) as file:
                table = pa.ipc.open_stream(file).read_all()
            path.unlink()
            yield Key(0, number), self._columns.complete(table)


def _batches(rows: Iterable[tuple[str, dict[str, Any]]]) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Group rows by split, into batches small in rows and in bytes."""
    pending: dict[str, list[dict[str, Any]]] = defaultdict(list)
    sizes: Counter[str] = Counter()
    for split, row in rows:
        pending[split].append(row)
        sizes[split] += sum(row[key].nbytes for key in STREAMS if key in row)
        if isinstance(row.get("image"), dict):
            sizes[split] += len(row["image"]["bytes"] or b"")
        if len(pending[split]) >= BATCH_ROWS or sizes[split] >= BATCH_BYTES:
            del sizes[split]
            yield split, pending.pop(split)
    yield from pending.items()
