"""Settings for reading a table, which are also the command line's flags."""

from dataclasses import dataclass
from typing import Literal

from hf_camib.runtime.errors import InputError
from hf_camib.runtime.flags import flag
from hf_camib.runtime.ranges import COUNT, check_ranges


@dataclass
class TableOptions:
    """A column that is left unset is found by its usual names; an empty name turns that search off."""

    text_column: str | None = flag("Column of the texts.")
    label_column: str | None = flag("Column of the labels: numbers, booleans or words.")
    id_column: str | None = flag("Column of unique row ids.")
    context_column: str | None = flag("Column of what was said before the text.")
    group_column: str | None = flag("Column of what a drawn split keeps whole, such as the speaker.")
    domain_column: str | None = flag("Column of a nuisance, such as speaker or sex, that the model must not lean on.")
    split_column: str | None = flag("Column that says train, validation or test.")
    image_column: str | None = flag("Column of picture files, relative to the table, or URLs.")
    audio_column: str | None = flag("Column of sound files, relative to the table, or URLs.")
    video_column: str | None = flag("Column of video files, relative to the table, or URLs.")
    context_turns: int = flag("Make the context from this many preceding rows of the same video or dialogue.", 0)
    positive_label: str | None = flag("Which of two labels is the positive class.")
    problem_type: Literal["classification", "regression"] | None = flag("Whether labels are classes or scores.")
    label_range: list[float] | None = flag("Lowest and highest score, such as 1 5.")
    split_seed: int = flag("Seed of the split that is drawn when the data lacks one.", 0)
    dataset_config: str | None = flag("Configuration of a data set on the Hub.")
    sheet: str | None = flag("Sheet to read from a workbook that has several.")
    encoding: str = flag("Encoding of a text file, such as cp1252 or utf-16.", "utf-8-sig")
    literal_quotes: bool = flag("Read quotation marks in a CSV or TSV file as ordinary characters.", False)

    def __post_init__(self) -> None:
        check_ranges(vars(self), {"context_turns": COUNT}, "--")
        if self.problem_type not in (None, "classification", "regression"):
            raise InputError(f"--problem_type is classification or regression, not {self.problem_type!r}.")
        if self.label_range is not None:
            if len(self.label_range) != 2 or not 0 < self.label_range[1] - self.label_range[0] < float("inf"):
                raise InputError("--label_range takes the lowest score and then the highest, as in --label_range 1 5.")
            if self.problem_type == "classification":
                raise InputError("--label_range is for scores. Leave it out, or pass --problem_type regression.")
        if self.positive_label is not None and self.wants_scores:
            raise InputError("--positive_label is for two classes, so it cannot go with regression or --label_range.")

    @property
    def wants_scores(self) -> bool:
        return self.problem_type == "regression" or self.label_range is not None
