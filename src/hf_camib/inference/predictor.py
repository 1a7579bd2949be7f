"""Examples to outputs, for pipelines, calibration and test scoring alike: window, sort, collate, forward, restore."""

import math
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from transformers import AutoTokenizer, PreTrainedConfig

from hf_camib.example import MEDIA, STREAMS, Example, Labels, each_example, example_context, words_of
from hf_camib.export import ExportedModel, check_runtime
from hf_camib.inference.backend import Backend
from hf_camib.inference.classifier_processor import ClassifierProcessor
from hf_camib.inference.explanations import ablations
from hf_camib.model.configuration import CamibConfig
from hf_camib.model.modeling import CamibForSequenceClassification
from hf_camib.processing.collation import Encoded
from hf_camib.processing.processor import CamibProcessor
from hf_camib.runtime import fingerprint
from hf_camib.runtime.batching import WINDOW_SIZE, in_length_order, windows
from hf_camib.runtime.errors import InputError, loading
from hf_camib.runtime.logging import logger
from hf_camib.runtime.processes import map_across_processes
from hf_camib.tfcd import TFCD, Calibration, CalibrationReport, TextClassifier, TFCDConfig
from hf_camib.tfcd.calibration import texts_of
from hf_camib.tfcd.masking import is_text_only
from hf_camib.tfcd.wrapper import PLAIN_MASK

UNKNOWN_SCALE = Labels(range=(-math.inf, math.inf))  # Another regression model's config does not record its own.
# Enough tokens to keep the matrix products busy. On a CPU, more only push the activations out of the cache.
_CPU_TOKENS, _ACCELERATOR_TOKENS = 2048, 16384
_MAX_BATCH_SIZE = 256


@dataclass
class Prediction:
    example: Example  # As the model read it, with text and features in place of any files.
    encoded: Encoded
    raw_outputs: NDArray
    outputs: NDArray  # After debiasing, when that is on.
    causal_share: NDArray | None  # For each token.
    notes: dict[str, Any] = field(default_factory=dict)  # How the input differed from what the caller may assume.
    tfcd_terms: dict[str, Any] = field(default_factory=dict)  # To explain the answer.
    ablated: dict[int | str, NDArray] | None = None  # The outputs without each word, by index, and each modality.


class _Options(NamedTuple):
    debias: bool | None = None
    explain: bool = False
    batch_size: int | None = None
    precision: str | None = None
    truncation: bool = True
    max_length: int | None = None


class Predictor:
    """Runs a CaMIB model with its processor, or any other sequence classifier with its tokenizer.

    It runs in PyTorch, or through a graph if the model was exported or `runtime` is "onnx" or "openvino". With
    `across_processes`, every process must make the same calls, and `outputs` shares the work between them.
    """

    cache_features = False  # Whether to share training's cache of the features of raw files.

    def __init__(
        self, model: Any, processor: Any, across_processes: bool = False, runtime: str | None = None, **hub_options: Any
    ) -> None:
        check_runtime(model, runtime, None)
        self.model, self.across_processes = model, across_processes
        self.is_camib = isinstance(model.config, CamibConfig)
        if model.name_or_path and not hasattr(model.config, "tfcd"):
            _attach_calibration_file(model, **hub_options)
        self.processor: CamibProcessor = (
            processor if self.is_camib else ClassifierProcessor(TextClassifier(model, processor))
        )
        self._backend = Backend(model, self.processor, runtime)
        self.mask_token: str = getattr(self.processor.tokenizer, "mask_token", None) or PLAIN_MASK
        self.aligned = [name for name, shape in self.processor.stream_shapes.items() if shape["aligned"]]
        self._parsed: tuple[object, Calibration | None] = (None, None)
        self._warned_of_stale_calibration = False

    @classmethod
    def from_pretrained(
        cls,
        source: str | PathLike[str],
        device: Any = "cpu",
        any_classifier: bool = False,
        runtime: str | None = None,
        **hub_options: Any,
    ) -> Self:
        """With `any_classifier`, an exported folder opens too, and on the CPU whatever the `device`."""
        with loading("checkpoint", source):
            saved = PreTrainedConfig.get_config_dict(source, **hub_options)[0]
            is_camib = not any_classifier or saved.get("model_type") in (None, CamibConfig.model_type)
            if ExportedModel.is_at(source, **hub_options):
                if not any_classifier:
                    raise InputError(f"{source} is an export, which has no weights to train. Use its checkpoint.")
                model = ExportedModel.from_pretrained(source, **hub_options)
            elif is_camib:
                model = CamibForSequenceClassification.from_pretrained(source, **hub_options).to(device)
            else:
                classifier = TextClassifier.from_pretrained(str(source), **hub_options)
                return cls(classifier.model.to(device), classifier.tokenizer, runtime=runtime, **hub_options)
            processor_class: Any = CamibProcessor if is_camib else AutoTokenizer
            processor = processor_class.from_pretrained(source, trust_remote_code=False, **hub_options)
            return cls(model, processor, runtime=runtime, **hub_options)

    @property
    def labels(self) -> Labels:
        config = self.model.config
        if config.num_labels > 1:
            return Labels(names=tuple(name for _, name in sorted(config.id2label.items())))
        if getattr(config, "label_range", None):
            return Labels(range=(config.label_range[0], config.label_range[1]))
        return UNKNOWN_SCALE if (calibration := self._calibration()) is None else calibration.report.labels

    @property
    def calibration(self) -> Calibration | None:
        """The stored calibration, if it was made for the weights as they are now."""
        self._backend.follow_changes()
        return self._calibration()

    def _calibration(self) -> Calibration | None:
        """The calibration for the weights as the backend last saw them, with no new look at them."""
        config, (key, calibration) = self.model.config, self._parsed
        described = getattr(config, "tfcd", None)
        if key == (now := (self._backend.version, described, getattr(config, "weights_fingerprint", None))):
            return calibration
        stored = fingerprint.current(self.model, "tfcd")
        if described and stored is None and not self._warned_of_stale_calibration:
            self._warned_of_stale_calibration = True
            logger.warning("The weights have changed since TFCD was calibrated, so it is off. Calibrate again.")
        self._parsed = (now, calibration := None if stored is None else Calibration.from_dict(stored))
        return calibration

    def tfcd(self, config: TFCDConfig | None = None) -> TFCD:
        """With no `config`, it carries the stored calibration."""
        known: dict[str, Any] = {"labels": self.labels, "mask_token": self.mask_token, "aligned": self.aligned}
        return TFCD(self.outputs, config=config, calibration=None if config else self.calibration, **known)

    def calibrate(
        self, examples: Iterable[Any], config: TFCDConfig | None = None, outputs: NDArray | None = None
    ) -> CalibrationReport:
        """Fit TFCD on labelled examples that the model was not trained on, and store it in the model's config."""
        self.require_scale()
        tfcd, previous = self.tfcd(config or TFCDConfig()), self.calibration
        read = map(self._read, windows(each_example(examples, self.labels)))
        report = tfcd.calibrate(chain.from_iterable(read), outputs=outputs)
        assert tfcd.calibration is not None
        if previous and (dropped := set(previous.shortcut_words) - set(tfcd.calibration.shortcut_words)):
            logger.info(f"This calibration replaces one that removed {', '.join(sorted(dropped))}.")
        fingerprint.attach(self.model, tfcd=tfcd.calibration.to_dict())
        if not self.is_camib:
            self.model.config.reads_context = self.processor.reads_context
        elif (record := self.model.config.record) and record["scores"].pop("test_debiased", None):
            record["scores"].pop("test_text_only", None)  # Both were measured with the earlier calibration.
        return report

    def require_scale(self) -> None:
        self._backend.follow_changes()
        if self.labels == UNKNOWN_SCALE:
            raise InputError(
                "This model predicts a score, on a scale that it does not record. Give the lowest and highest, as in "
                "--label_range 1 5, or model.config.label_range = [1, 5]."
            )

    def outputs(self, examples: Iterable[Any]) -> NDArray:
        """The model's own (examples, labels) logits or scores, with no debiasing."""

        def run(share: Iterable[Any]) -> list[NDArray]:
            return [one.outputs for window in windows(share) for one in self._run(self._read(window), _Options())]

        self._backend.follow_changes()
        examples = each_example(examples)
        found = map_across_processes(run, list(examples)) if self.across_processes else run(examples)
        return np.array(found).reshape(-1, self.model.config.num_labels)

    def predict(self, examples: Iterable[Any], **settings: Any) -> Iterator[Prediction]:
        """Predictions in the examples' order, a window at a time. By default they are debiased if TFCD is stored."""
        options = _Options(**settings)
        for given in windows(each_example(examples), 1 if options.batch_size == 1 else WINDOW_SIZE):
            self._backend.follow_changes()
            calibration = self._calibration() if options.debias is not False or options.explain else None
            if options.debias and calibration is None:
                raise InputError("This model has no TFCD calibration. Calibrate it, or leave out debias.")
            predictions = self._debias(self._read(list(map(self._checked, given))), calibration, options)
            for example, prediction in zip(given, predictions, strict=True):
                prediction.notes = self._notes(example, prediction, options)
            if options.explain:
                self._ablate(predictions, calibration, options._replace(explain=False))
            yield from predictions

    def _checked(self, example: Example) -> Example:
        if self.processor.tokenizer is None and words_of(example) and example.keys().isdisjoint((*STREAMS, *MEDIA)):
            with example_context(example):
                modalities = " and ".join(self.processor.modalities)
                raise InputError(f"it has only text, and the model reads only {modalities} input.")
        return example

    def _read(self, examples: list[Example]) -> list[Example]:
        return self.processor.to(self.model.device).read(examples, self.cache_features)

    def _notes(self, given: Example, prediction: Prediction, options: _Options) -> dict[str, Any]:
        found: dict[str, Any] = {**prediction.encoded, "ignored": self.processor.ignored(given)}
        if found["truncated"] and not options.truncation:
            with example_context(given):
                raise InputError("it is longer than the model reads. Shorten it, or leave out truncation=False.")
        notes = {name: found[name] for name in ("truncated", "unreadable", "missing", "ignored") if found[name]}
        if "text" in prediction.example and not words_of(given) and given.keys() & {"audio", "video"}:
            notes["transcript"] = prediction.example["text"]
        return notes

    def _ablate(self, predictions: list[Prediction], calibration: Calibration | None, options: _Options) -> None:
        def variants() -> Iterator[tuple[dict[int | str, NDArray], int | str, Example]]:
            for prediction in predictions:
                prediction.ablated = {}
                words = [int(index) for index in np.unique(prediction.encoded["word_index"]) if index >= 0]
                modalities = self.processor.modalities
                for part, example in ablations(prediction.example, words, modalities, self.aligned, self.mask_token):
                    yield prediction.ablated, part, example

        for window in windows(variants()):
            found = self._debias([example for _, _, example in window], calibration, options)
            for (ablated, part, _), prediction in zip(window, found, strict=True):
                ablated[part] = prediction.outputs

    def _debias(self, examples: list[Example], calibration: Calibration | None, options: _Options) -> list[Prediction]:
        if calibration is None:
            return self._run(examples, options)
        predictions: list[Prediction] = []

        def run(inputs: list[Example]) -> NDArray:
            predictions.extend(self._run(inputs, options))
            return np.array([prediction.outputs for prediction in predictions])

        debiased = calibration.apply(run, examples, options.explain)
        del predictions[len(examples) :]  # Those of the counterfactuals.
        for at, prediction in enumerate(predictions):
            if options.debias is not False:
                prediction.outputs = debiased.outputs[at]
            if options.explain and debiased.counterfactuals and debiased.word_outputs is not None:
                correction = (calibration.text_only if is_text_only(examples[at]) else None) or calibration
                prediction.tfcd_terms = {
                    "label_bias": list(correction.label_bias),
                    "shift": list(correction.shift),
                    **{name: getattr(correction, name) for name in ("alpha", "beta", "temperature")},
                }
                if self.processor.tokenizer is not None:
                    prediction.tfcd_terms["word_bias"] = debiased.word_outputs[at].tolist()
                    prediction.tfcd_terms["masked_text"] = " ".join(words_of(debiased.counterfactuals[at]))
                if correction.word_offsets:
                    texts = texts_of([calibration.without_shortcuts(examples[at])])
                    prediction.tfcd_terms["word_offset"] = correction.word_offsets(texts)[0].tolist()
        return predictions

    def _run(self, examples: list[Example], options: _Options) -> list[Prediction]:
        processor = self.processor
        if options.max_length is not None and options.max_length < processor.max_length:
            processor = copy(processor)
            processor.max_length = options.max_length
        unlabelled: list[Any] = [{key: value for key, value in one.items() if key != "label"} for one in examples]
        encoded = processor.encode(unlabelled)
        batch_size = _MAX_BATCH_SIZE if options.batch_size is None else options.batch_size
        results = in_length_order(
            encoded,
            [one["length"] for one in encoded],
            lambda batch: self._forward(batch, options),
            max_rows=batch_size if processor.can_pad else 1,
            max_tokens=_CPU_TOKENS if self.model.device.type == "cpu" else _ACCELERATOR_TOKENS,
        )
        return [
            Prediction(example, one, outputs, outputs, share)
            for example, one, (outputs, share) in zip(examples, encoded, results, strict=True)
        ]

    def _forward(self, encoded: Sequence[Encoded], options: _Options) -> list[tuple[NDArray, NDArray | None]]:
        batch = {name: tensor.to(self.model.device) for name, tensor in self.processor.collate(encoded).items()}
        latents = {"output_latents": True} if options.explain and self.is_camib else {}
        output = self._backend(options.precision, **batch, **latents)
        shares = output.causal_share.float().cpu().numpy() if latents else [None] * len(encoded)
        return list(zip(output.logits.cpu().double().numpy(), shares, strict=True))


def _attach_calibration_file(model: Any, **hub_options: Any) -> None:
    """`TFCD.save_pretrained` used to keep a calibration in its own file alone, and not in the model's config."""
    try:
        saved = Calibration.from_pretrained(model.name_or_path, **hub_options)
    except InputError as error:
        if Path(model.name_or_path).is_dir():
            raise
        logger.warning(f"Any TFCD calibration beside this model is not applied. {error}")  # As in a private repository.
        return
    if saved is not None:
        fingerprint.attach(model, tfcd=saved.to_dict())
