"""The user's own tables: one reader for training, prediction, evaluation and calibration."""

from hf_camib.data.tables.columns import UnlabelledError
from hf_camib.data.tables.options import TableOptions
from hf_camib.data.tables.rows import MissingSplitError, Row, column_names, read_rows
from hf_camib.data.tables.table_corpus import load_table_corpus
from hf_camib.data.tables.writing import write_records

__all__ = [
    "MissingSplitError",
    "Row",
    "TableOptions",
    "UnlabelledError",
    "column_names",
    "load_table_corpus",
    "read_rows",
    "write_records",
]
