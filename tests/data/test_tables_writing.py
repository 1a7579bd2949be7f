import csv
import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from hf_camib.data.tables import write_records
from hf_camib.runtime.errors import InputError


def delimited(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path, name):
    formulas = ["=1+1", "+A1", "-2+3", "-SUM(A1)", "-a|b!c", "@user hi", " =1", "\t=1", "\r=1"]
    harmless = ["-0.5", "-1,5", "-1e-05", "007", "-3g5yACwYnA_10", "-3g5-y.x[10]", 'a,"b"\n🙄', "a\r=1"]
    write_records(tmp_path / name, ({"=head": cell} for cell in [*formulas, *harmless, -2.5]))
    expected = ["'=head", *(f"'{cell}" for cell in formulas), *harmless, "-2.5"]
    assert delimited(tmp_path / name) == [[cell] for cell in expected]


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("out.jsonl", lambda path: [json.loads(line) for line in path.read_bytes().splitlines()]),
        ("out.json", lambda path: json.loads(path.read_bytes())),
        ("out.parquet", lambda path: pq.read_table(path).to_pylist()),
    ],
)
def test_typed_formats_keep_values_as_they_are(tmp_path, name, read):
    records = [{"text": "=é", "score": float("nan"), "rows": None}] * 5000
    write_records(tmp_path / name, [*records, {"text": "007", "score": np.float32(0.5), "rows": np.ones((1, 2))}])
    assert read(tmp_path / name)[-2:] == [
        {"text": "=é", "score": None, "rows": None},
        {"text": "007", "score": 0.5, "rows": [[1.0, 1.0]]},
    ]


def test_standard_output_has_every_column_of_every_row(capsys):
    write_records(None, [{"a": 1}, {"b": ["x"], "a": None}])
    assert capsys.readouterr().out == 'a,b\n1,\n,"[""x""]"\n'


def test_a_failure_leaves_the_earlier_file_and_nothing_else(tmp_path):
    def failing():
        yield {"a": 2}
        raise InputError("bad row")

    write_records(tmp_path / "out.csv", [{"a": 1}])
    with pytest.raises(InputError, match="bad row"):
        write_records(tmp_path / "out.csv", failing())
    assert [delimited(path) for path in tmp_path.iterdir()] == [[["a"], ["1"]]]


@pytest.mark.parametrize("name", ["out.xlsx", "file/out.csv"])
def test_a_bad_destination_is_refused_before_any_work(tmp_path, name):
    (tmp_path / "file").touch()
    records = iter([{"a": 1}])
    with pytest.raises(InputError, match="Cannot write"):
        write_records(tmp_path / name, records)
    assert next(records) == {"a": 1}
