"""Training-Free Counterfactual Debiasing, for any model that maps examples to logits."""

from hf_camib.tfcd.calibration import Calibration, CalibrationReport, Correction, Debiased, StoredOutputs
from hf_camib.tfcd.classifier import TextClassifier
from hf_camib.tfcd.config import TFCDConfig
from hf_camib.tfcd.wrapper import TFCD

__all__ = [
    "TFCD",
    "Calibration",
    "CalibrationReport",
    "Correction",
    "Debiased",
    "StoredOutputs",
    "TFCDConfig",
    "TextClassifier",
]
