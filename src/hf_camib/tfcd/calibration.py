"""What calibration learns, in the form that a checkpoint stores."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from hf_camib.runtime.errors import InputError
from hf_camib.tfcd.correction import Correction
from hf_camib.tfcd.masking import Masker
from hf_camib.tfcd.report import CalibrationReport, with_tuples


@dataclass(frozen=True, kw_only=True)
class Calibration(Masker, Correction):
    """All that debiased inference needs: `counterfactual` makes the second input, and `debias` joins the outputs.

    It holds no calibration row, only their means and metrics.
    """

    report: CalibrationReport = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        try:
            return cls(**{**with_tuples(saved), "report": CalibrationReport.from_dict(saved["report"])})
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(f"The stored TFCD calibration cannot be read ({error!r}). Calibrate again.") from error
