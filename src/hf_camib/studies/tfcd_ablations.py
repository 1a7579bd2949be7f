"""TFCD's Tables 4 and 6 and its alpha-beta surface, for one trained model. Nothing is retrained."""

from dataclasses import replace
from typing import Any

from hf_camib.inference.predictor import Predictor
from hf_camib.metrics import score
from hf_camib.tfcd import Correction, StoredOutputs, TFCDConfig
from hf_camib.tfcd.config import MASKINGS
from hf_camib.tfcd.fitting import GRID, fit_corrections
from hf_camib.training.plan import Splits


def ablate_tfcd(predictor: Predictor, splits: Splits, config: TFCDConfig) -> dict[str, Any]:
    """Each ablation's test metrics with weights fitted on validation, and the surface on validation."""
    outputs = {split: predictor.outputs(splits[split]) for split in ("validation", "test")}
    stored = {}
    for masking in MASKINGS:
        passes = TFCDConfig(masking=masking, lexicon=config.lexicon if masking == "lexicon" else None, label_bias=False)
        stored[masking] = {
            split: predictor.tfcd(passes).collect(splits[split], outputs=outputs[split]) for split in outputs
        }
    for parts in stored.values():
        parts["validation"] = replace(parts["validation"], blank_outputs=stored["all"]["validation"].word_outputs)

    def fitted(masking: str, **changes: Any) -> Correction:
        return fit_corrections(stored[masking]["validation"], replace(config, **changes))[config.method]

    whole = fitted(config.masking)
    corrections = {
        "No debiasing": (config.masking, Correction(label_bias=whole.label_bias)),
        "TFCD": (config.masking, whole),
        "Without the label bias": (config.masking, fitted(config.masking, label_bias=False, alpha=None)),
        "Without the word bias": (config.masking, fitted(config.masking, word_bias=False, beta=None)),
        **{f"Masking {masking}": (masking, fitted(masking)) for masking in MASKINGS if masking != config.masking},
    }
    validation = stored[config.masking]["validation"]
    return {
        "ablations": {name: _score(one, stored[masking]["test"]) for name, (masking, one) in corrections.items()},
        "surface": [[_headline(replace(whole, alpha=alpha, beta=beta), validation) for beta in GRID] for alpha in GRID],
    }


def _score(correction: Correction, stored: StoredOutputs) -> dict[str, float]:
    return score(stored.debiased(correction), stored.targets, stored.labels)


def _headline(correction: Correction, stored: StoredOutputs) -> float:
    return _score(correction, stored)["mae" if stored.labels.is_regression else "accuracy"]
