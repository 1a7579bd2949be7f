"""TFCD round a model that it does not know."""

import json
from collections.abc import Sized
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import tqdm

from hf_camib.example import Labels
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.logging import is_main_process, logger
from hf_camib.tfcd.calibration import Calibration
from hf_camib.tfcd.classifier import TextClassifier
from hf_camib.tfcd.config import TFCDConfig
from hf_camib.tfcd.correction import StoredOutputs
from hf_camib.tfcd.fitting import absent_classes, fit_corrections
from hf_camib.tfcd.masking import Masker, masker_for, text_of
from hf_camib.tfcd.passes import Examples, Passes, checked_outputs, example_windows, target_of, width_of
from hf_camib.tfcd.report import CalibrationReport

CALIBRATION_FILE = "tfcd.json"
PLAIN_MASK = "_"  # For a model with no mask token: a gap, with no sentiment of its own.


class TFCD:
    """Subtracts a trained model's label bias and word bias from its outputs, with no further training.

    Args:
        model: A Hugging Face sequence classifier, or a function from a list of examples to (rows, width) logits or
            scores. The function must take an absent modality as blank.
        tokenizer: The classifier's tokenizer.
        labels: What the model predicts. Needed for scores, and for a function's classes to have names.
        mask_token: What stands in for a hidden word. By default the tokenizer's mask token, or else "_".
        config: How `calibrate` works. Without one, a given calibration's masking is kept.
        calibration: The result of an earlier `calibrate`.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        labels: Labels | None = None,
        mask_token: str | None = None,
        config: TFCDConfig | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        if not callable(model):
            raise InputError(f"TFCD wraps a loaded model or a function, but got {type(model).__name__}.")
        if calibration:
            labels, mask_token = labels or calibration.report.labels, mask_token or calibration.mask_token
        if hasattr(model, "save_pretrained") and hasattr(model, "forward"):
            model = TextClassifier(model, tokenizer)
            labels = labels or model.labels
        self._model = model
        self.labels = labels
        self.mask_token: str = mask_token or getattr(tokenizer, "mask_token", None) or PLAIN_MASK
        self.config = config or TFCDConfig()
        self.calibration = calibration
        if calibration and not config:
            self._masker = Masker(
                masking=calibration.masking,
                mask_token=self.mask_token,
                lexicon=calibration.lexicon,
                seed=calibration.seed,
            )
        else:
            self._masker = masker_for(self.config, self.mask_token)

    def __call__(self, examples: Examples) -> NDArray:
        """The debiased (rows, width) logits or scores of examples, in their order."""
        calibration = self._calibrated()
        debiased = [np.empty((0, len(calibration.label_bias)))]
        for window, _ in example_windows(examples):
            passes = Passes(self._model, self.labels)
            outputs, word_outputs = passes.factual(window), None
            if calibration.needs_word_pass:
                word_outputs = passes.counterfactual([calibration.counterfactual(example) for example in window])
            debiased.append(calibration.debias(outputs, word_outputs))
        return np.concatenate(debiased)

    def calibrate(self, examples: Examples, *, outputs: Any = None) -> CalibrationReport:
        """Choose the weights on labelled examples that the model was not trained on, and set `calibration`.

        `outputs` are the model's logits for the examples, if the caller already has them.
        """
        stored = self.collect(examples, outputs=outputs)
        if absent := absent_classes(stored):
            logger.warning(f"No calibration row is labelled {absent[0]!r}, so the shrunk fit makes no correction.")
        report = CalibrationReport.measure(self.config.method, fit_corrections(stored, self.config), stored)
        self.calibration = Calibration(
            **asdict(report.corrections[report.method]), **asdict(self._masker), report=report
        )
        return report

    def collect(self, examples: Examples, *, outputs: Any = None) -> StoredOutputs:
        """Run the model on labelled examples and their counterfactuals, for fitting or for `CalibrationReport.on`."""
        given = None if outputs is None else checked_outputs(outputs, len(outputs), self.labels)
        passes, hide_all = Passes(self._model, self.labels), Masker(masking="all", mask_token=self.mask_token)
        factual, word, blank = [], [], []
        targets: list[float] = []
        masked: list[bool] = []
        total = len(examples) if isinstance(examples, Sized) else None
        with tqdm(
            desc="TFCD", total=total, unit="row", leave=False, disable=None if is_main_process() else True
        ) as bar:
            for window, window_labels in example_windows(examples):
                start, end = len(targets), len(targets) + len(window)
                if given is not None and len(given) < end:
                    raise InputError(f"outputs has {len(given)} rows, but there are more examples than that.")
                factual.append(passes.factual(window, None if given is None else given[start:end]))
                labels = self.labels or _numbered_classes(factual[0].shape[1])
                targets += [target_of(label, labels, row) for row, label in enumerate(window_labels, start + 1)]
                counterfactuals = [self._masker.counterfactual(example) for example in window]
                masked += [one != text_of(example) for one, example in zip(counterfactuals, window, strict=True)]
                if self.config.word_bias:
                    word.append(passes.counterfactual(counterfactuals))
                if self.config.label_bias:
                    blank.append(passes.counterfactual([hide_all.counterfactual(example) for example in window]))
                bar.update(len(window))
        if not targets:
            raise InputError("TFCD needs labelled rows, but got none.")
        if given is not None and len(given) > len(targets):
            raise InputError(f"outputs has {len(given)} rows, but there are only {len(targets)} examples.")
        return StoredOutputs(
            labels=labels,
            targets=np.array(targets),
            outputs=_logits(np.concatenate(factual), labels),
            word_outputs=np.concatenate(word) if word else None,
            blank_outputs=np.concatenate(blank) if blank else None,
            masked=np.array(masked),
        )

    def save_pretrained(self, folder: str | Path) -> None:
        """Write the calibration to `tfcd.json`, beside the model and tokenizer if they are Hugging Face's."""
        saved = json.dumps(self._calibrated().to_dict(), indent=2)
        Path(folder).mkdir(parents=True, exist_ok=True)
        if isinstance(self._model, TextClassifier):
            self._model.model.save_pretrained(folder)
            self._model.tokenizer.save_pretrained(folder)
        Path(folder, CALIBRATION_FILE).write_text(saved + "\n", encoding="utf-8")

    @classmethod
    def from_pretrained(cls, source: str | Path, model: Any = None, tokenizer: Any = None, **hub_options: Any) -> Self:
        """Load from a folder or a Hub id. The saved model is loaded too, unless `model` is given, as a function is."""
        from transformers import AutoModelForSequenceClassification, AutoTokenizer
        from transformers.utils import cached_file

        try:
            path = Path(str(cached_file(source, CALIBRATION_FILE, **hub_options)))
            calibration = Calibration.from_dict(json.loads(path.read_bytes()))
        except (OSError, json.JSONDecodeError) as error:
            raise InputError(f"Cannot read {CALIBRATION_FILE} in {source}: {error}") from error
        if model is None:
            options = {"trust_remote_code": False, **hub_options}
            try:
                model = AutoModelForSequenceClassification.from_pretrained(source, **options)
            except (OSError, ValueError) as error:
                raise InputError(f"Cannot load a model from {source}; pass yours as model=. {error}") from error
            tokenizer = tokenizer or AutoTokenizer.from_pretrained(source, **options)
        return cls(model, tokenizer, calibration=calibration)

    def _calibrated(self) -> Calibration:
        if self.calibration is None:
            raise InputError("TFCD is not calibrated yet. Call .calibrate(labelled_examples) first.")
        return self.calibration


def _numbered_classes(width: int) -> Labels:
    if width == 1:
        raise InputError(
            "The model gives one output a row. For a score, pass its scale, as in labels=Labels(range=(1, 5)). "
            "For one logit z of two classes, return [0, z]."
        )
    return Labels(names=tuple(map(str, range(width))))


def _logits(outputs: NDArray, labels: Labels) -> NDArray:
    if width_of(labels) > 1 and (outputs >= 0).all() and np.allclose(outputs.sum(axis=1), 1, atol=1e-5):
        raise InputError("The model's outputs are probabilities, but TFCD works on logits. Return their logarithm.")
    return outputs
