"""Training-Free Counterfactual Debiasing, for any model that maps examples to logits."""

from hf_camib.tfcd.calibration import Calibration
from hf_camib.tfcd.config import TFCDConfig
from hf_camib.tfcd.correction import Correction, StoredOutputs
from hf_camib.tfcd.report import CalibrationReport
from hf_camib.tfcd.wrapper import TFCD

__all__ = ["TFCD", "Calibration", "CalibrationReport", "Correction", "StoredOutputs", "TFCDConfig"]
