"""The flags that say which data to read."""

from dataclasses import dataclass

from hf_camib.data.tables.options import TableOptions
from hf_camib.runtime.flags import flag


@dataclass
class DataArguments(TableOptions):
    dataset: str = flag("demo, a benchmark's name, a table, a folder of tables by split, or a Hub id.", "demo")
    data_dir: str | None = flag("Where a benchmark's files are. Without it, they are downloaded.")
    fold: int | None = flag("Which of MUStARD's five folds is the test set: 0 to 4.")
    subset: str | None = flag("2class or 7class for mosi_ood; speaker_independent for mustard.")
