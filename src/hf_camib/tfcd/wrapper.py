"""TFCD round a model that it does not know."""

from collections.abc import Iterable, Iterator, Sized
from dataclasses import asdict, fields, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import tqdm
from transformers import PreTrainedConfig

from hf_camib.example import STREAMS, Example, Labels, each_example, is_single
from hf_camib.metrics import score
from hf_camib.runtime import fingerprint
from hf_camib.runtime.batching import windows
from hf_camib.runtime.errors import InputError, error_context
from hf_camib.runtime.logging import is_main_process, logger
from hf_camib.tfcd.calibration import Calibration, CalibrationReport, StoredOutputs, texts_of
from hf_camib.tfcd.classifier import TextClassifier
from hf_camib.tfcd.config import TFCDConfig
from hf_camib.tfcd.fitting import NOISE, absent_classes, fit_corrections, fit_text_only
from hf_camib.tfcd.masking import Masker, is_text_only, masker_for, run_distinct, text_of

WINDOW = 1024
PLAIN_MASK = "_"  # For a model with no mask token: a gap, with no sentiment of its own.


class TFCD:
    """Subtracts a trained model's label bias and word bias from its outputs, with no further training.

    Args:
        model: A Hugging Face sequence classifier or its id or folder, or a function from a list of examples to
            (rows, width) logits or scores. The function must take an absent modality as blank.
        tokenizer: The classifier's tokenizer.
        labels: What the model predicts. Needed for scores, and for a function's classes to have names.
        mask_token: What stands in for a hidden word. By default the tokenizer's mask token, or else "_".
        config: How `calibrate` works. Without one, a given calibration's masking and shortcut words are kept.
        calibration: The result of an earlier `calibrate`. By default, the one saved with a model given by name.
        aligned: The streams that a function reads as one row a word, and so lose a row with each shortcut word.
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
        aligned: Iterable[str] = STREAMS,
    ) -> None:
        if isinstance(model, str | Path):
            source, model = model, TextClassifier.from_pretrained(model, tokenizer)
            calibration = calibration or _saved_calibration(source, model)
        if not callable(model):
            raise InputError(f"TFCD wraps a model, its name or a function, but got {type(model).__name__}.")
        if calibration:
            labels, mask_token = labels or calibration.report.labels, mask_token or calibration.mask_token
        if hasattr(model, "save_pretrained") and hasattr(model, "forward"):
            model = TextClassifier(model, tokenizer)
        if isinstance(model, TextClassifier):
            labels, tokenizer = labels or model.labels, model.tokenizer
        self._model = model
        self.labels = labels
        self.mask_token: str = mask_token or getattr(tokenizer, "mask_token", None) or PLAIN_MASK
        self.config = config or TFCDConfig()
        self._keep(calibration)
        if calibration and not config:
            stored = {field.name: getattr(calibration, field.name) for field in fields(Masker)}
            self._masker = replace(Masker(**stored), mask_token=self.mask_token)
        else:
            self._masker = masker_for(self.config, self.mask_token, aligned)

    def __call__(self, examples: Any) -> NDArray:
        """The debiased (rows, width) logits or scores of examples, in their order."""
        calibration = self._calibrated()
        debiased = [calibration.apply(self._run, window).outputs for window, _ in _example_windows(examples)]
        return np.concatenate([np.empty((0, len(calibration.label_bias))), *debiased])

    def calibrate(self, examples: Any, *, outputs: Any = None) -> CalibrationReport:
        """Choose the weights on labelled examples that the model was not trained on, and set `calibration`.

        `outputs` are the model's logits for the examples, if the caller already has them.
        """
        if self._masker.shortcut_words:
            examples = list(each_example(examples, self.labels))
            self._masker = self._masker.with_priors_of(examples)
        stored = self.collect(examples, outputs=outputs)
        if absent := absent_classes(stored):
            logger.warning(f"No calibration row is labelled {absent[0]!r}, so the shrunk fit makes no correction.")
        if stored.raw_outputs is not None and np.allclose(stored.raw_outputs, stored.outputs, atol=NOISE):
            self._masker = replace(self._masker, shortcut_priors={})
            logger.info("Removing the shortcut words changed no output on these rows.")
        elif stored.raw_outputs is not None:
            logger.info(
                "Only 'No debiasing' reads the shortcut words, so it scores best on rows where they still hold."
            )
        report = CalibrationReport.measure(self.config.method, fit_corrections(stored, self.config), stored)
        fitted = vars(report.corrections[report.method]) | asdict(self._masker)
        self._keep(Calibration(**fitted, report=report, text_only=fit_text_only(stored, self.config)))
        return report

    def evaluate(self, examples: Any, *, outputs: Any = None) -> tuple[CalibrationReport, NDArray]:
        """The calibration's report on other labelled examples, and their debiased outputs."""
        calibration = self._calibrated()
        stored = self._collect(examples, outputs, for_fitting=False)
        report = calibration.report.on(stored)
        debiased = calibration.debias_rows(stored.outputs, stored.word_outputs, stored.text_only, stored.texts)
        report.metrics[report.method] = score(debiased, stored.targets, stored.labels)
        return report, debiased

    def collect(self, examples: Any, *, outputs: Any = None) -> StoredOutputs:
        """Run the model on labelled examples and their counterfactuals, for fitting or for `CalibrationReport.on`."""
        return self._collect(examples, outputs, for_fitting=True)

    def save_pretrained(self, folder: str | Path) -> None:
        """Write the calibration to `tfcd.json`, beside the model and tokenizer if they are Hugging Face's."""
        calibration = self._calibrated()
        if self._weights and fingerprint.is_stale(self._weights):
            raise InputError("The model's weights have changed since TFCD was calibrated. Calibrate again, then save.")
        calibration.save_pretrained(folder)
        if isinstance(self._model, TextClassifier):
            fingerprint.attach(self._model.model, tfcd=calibration.to_dict())  # Pipelines read it from the config.
            self._model.model.save_pretrained(folder)
            self._model.tokenizer.save_pretrained(folder)

    @classmethod
    def from_pretrained(cls, source: str | Path, model: Any = None, tokenizer: Any = None, **hub_options: Any) -> Self:
        """Load from a folder or a Hub id. The saved model is loaded too, unless `model` is given, as a function is."""
        if model is None:
            try:
                model = TextClassifier.from_pretrained(source, tokenizer, **hub_options)
            except InputError as error:
                raise InputError(f"{error} If the calibration is a function's, pass that as model=.") from error
        if (calibration := _saved_calibration(source, model, **hub_options)) is None:
            raise InputError(f"{source} has no TFCD calibration for its weights. Calibrate the model, and save it.")
        return cls(model, tokenizer, calibration=calibration)

    def _keep(self, calibration: Calibration | None) -> None:
        """Notes which weights it is for, in a config of its own: the model's changes only when it is saved."""
        self.calibration, self._weights = calibration, None
        if calibration and isinstance(self._model, TextClassifier):
            self._weights = SimpleNamespace(config=PreTrainedConfig(), parameters=self._model.model.parameters)
            fingerprint.attach(self._weights, tfcd=calibration.to_dict())

    def _calibrated(self) -> Calibration:
        if self.calibration is None:
            raise InputError("TFCD is not calibrated yet. Call .calibrate(labelled_examples) first.")
        return self.calibration

    def _run(self, examples: list[Example]) -> NDArray:
        return _checked_outputs(self._model(examples), len(examples), self.labels)

    def _collect(self, examples: Any, outputs: Any, for_fitting: bool) -> StoredOutputs:
        label_bias = for_fitting and self.config.label_bias  # It is a constant, and so is measured once.
        given = None if outputs is None else _checked_outputs(outputs, len(outputs), self.labels)
        hide_all = Masker(masking="all", mask_token=self.mask_token)
        parts: list[list[NDArray]] = []
        targets: list[float] = []
        masked: list[bool] = []
        text_only: list[bool] = []
        total = len(examples) if isinstance(examples, Sized) and not is_single(examples) else None
        disable = None if is_main_process() else True
        with tqdm(desc="TFCD", total=total, unit="row", leave=False, disable=disable) as bar:
            for window, window_labels in _example_windows(examples, self.labels):
                start, end = len(targets), len(targets) + len(window)
                if given is not None and len(given) < end:
                    raise InputError(f"outputs has {len(given)} rows, but there are more examples than that.")
                cleaned = [self._masker.without_shortcuts(example) for example in window]
                counterfactuals = [self._masker.counterfactual(example) for example in cleaned]
                masked += [one != text_of(example) for one, example in zip(counterfactuals, cleaned, strict=True)]
                text_only += map(is_text_only, window)
                text = list(map(text_of, cleaned)) if for_fitting else []
                word = counterfactuals if self.config.word_bias else []
                blank = [hide_all.counterfactual(example) for example in cleaned] if label_bias else []
                known = None if given is None else given[start:end]
                intervened = map(self._masker.interventions, (cleaned, text))
                found = run_distinct(self._run, window, *intervened, word, blank, outputs=known)
                parts.append([found[0], *map(self._masker.marginal, found[1:3]), *found[3:], texts_of(cleaned)])
                labels = self.labels or _numbered_classes(parts[0][0].shape[1])
                targets += [_target(label, labels, row) for row, label in enumerate(window_labels, start)]
                bar.update(len(window))
        if not targets:
            raise InputError("TFCD needs labelled rows, but got none.")
        if given is not None and len(given) > len(targets):
            raise InputError(f"outputs has {len(given)} rows, but there are only {len(targets)} examples.")
        raw, logits, text_outputs, word_outputs, blank_outputs, texts = map(np.concatenate, zip(*parts, strict=True))
        if not labels.is_regression and (logits >= 0).all() and np.allclose(logits.sum(axis=1), 1, atol=1e-5):
            raise InputError("The model's outputs are probabilities, but TFCD works on logits. Return their logarithm.")
        return StoredOutputs(
            labels=labels,
            targets=np.array(targets),
            outputs=logits,
            word_outputs=word_outputs if self.config.word_bias else None,
            blank_outputs=blank_outputs if label_bias else None,
            masked=np.array(masked),
            raw_outputs=raw if self._masker.shortcut_words else None,
            text_outputs=text_outputs if for_fitting else None,
            text_only=np.array(text_only),
            texts=texts,
        )


def _saved_calibration(source: str | Path, model: Any, **hub_options: Any) -> Calibration | None:
    if isinstance(model, TextClassifier) and hasattr(model.model.config, "tfcd"):
        saved = fingerprint.current(model.model, "tfcd")
        return Calibration.from_dict(saved) if saved else None
    return Calibration.from_pretrained(source, **hub_options)


def _example_windows(examples: Any, labels: Labels | None = None) -> Iterator[tuple[list[Example], list[Any]]]:
    """Checked examples a window at a time, and apart from them their labels, which the model must not see."""
    for window in windows(each_example(examples, labels), WINDOW):
        yield window, [example.pop("label", None) for example in window]


def _checked_outputs(outputs: Any, rows: int, labels: Labels | None) -> NDArray:
    """A model's result as a finite (rows, width) array of the width that the labels need."""
    if hasattr(outputs, "detach"):
        outputs = outputs.detach().cpu().double().numpy()
    try:
        outputs = np.array(outputs, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"The model must return an array of logits, one row an example: {error}") from error
    if outputs.ndim == 1:
        outputs = outputs[:, None]
    width = (len(labels.names) or 1) if labels else outputs.shape[-1] if outputs.ndim else 1
    if outputs.shape != (rows, width):
        raise InputError(f"Expected outputs of shape {(rows, width)}, one row an example, but got {outputs.shape}.")
    if not np.isfinite(outputs).all():
        raise InputError("Some of the model's outputs are not finite. Clip probabilities before taking their log.")
    return outputs


def _target(label: Any, labels: Labels, position: int) -> float:
    if label is None:
        raise InputError(f"Input {position} has no 'label'. Calibration needs rows like {{'text': ..., 'label': ...}}.")
    with error_context(f"Input {position}"):
        return labels.encode(label)


def _numbered_classes(width: int) -> Labels:
    if width == 1:
        raise InputError(
            "The model gives one output a row. For a score, pass its scale, as in labels=Labels(range=(1, 5)). "
            "For one logit z of two classes, return [0, z]."
        )
    return Labels(names=tuple(map(str, range(width))))
