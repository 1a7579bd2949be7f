"""Examples to outputs, for pipelines, calibration and test scoring alike: window, sort, collate, forward, restore."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hf_camib.example import Example, each_example
from hf_camib.model.modeling import CamibForSequenceClassification
from hf_camib.processing.collation import Encoded
from hf_camib.processing.processor import CamibProcessor
from hf_camib.runtime.batching import in_length_order, windows
from hf_camib.runtime.errors import InputError, loading
from hf_camib.runtime.processes import map_across_processes
from hf_camib.speedups import InferenceModel
from hf_camib.tfcd import TFCD, Calibration, CalibrationReport, TFCDConfig

_WINDOW = 1024
# Enough tokens to keep the matrix products busy. On a CPU, more only push the activations out of the cache.
_CPU_TOKENS, _ACCELERATOR_TOKENS = 2048, 16384
_MAX_ROWS = 256


@dataclass
class Prediction:
    example: Example  # As the model read it, with text and features in place of any files.
    encoded: Encoded
    raw_outputs: NDArray
    outputs: NDArray  # After debiasing, when that is on.
    ignored: list[str]
    transcribed: bool
    causal_share: NDArray | None  # For each token.
    counterfactual: Example | None = None
    word_outputs: NDArray | None = None


class _Pass(NamedTuple):
    explain: bool
    batch_size: int | None
    precision: str


class Predictor:
    """With `across_processes`, every process must make the same calls, and `outputs` shares the work between them."""

    def __init__(
        self, model: CamibForSequenceClassification, processor: CamibProcessor, across_processes: bool = False
    ) -> None:
        self.model, self.processor, self.labels = model, processor, model.config.labels
        self.mask_token: str | None = getattr(processor.tokenizer, "mask_token", None)
        self.backend = InferenceModel(model)
        self.across_processes = across_processes
        self._parsed: tuple[dict[str, Any] | None, Calibration | None] = (None, None)

    @classmethod
    def from_pretrained(cls, source: str | PathLike[str], device: Any = "cpu", **hub_options: Any) -> Self:
        with loading("checkpoint", source):
            model = CamibForSequenceClassification.from_pretrained(source, **hub_options)
            return cls(model.to(device), CamibProcessor.from_pretrained(source, **hub_options))

    @property
    def calibration(self) -> Calibration | None:
        stored = self.model.config.tfcd
        if stored is not self._parsed[0]:
            self._parsed = (stored, None if stored is None else Calibration.from_dict(stored))
        return self._parsed[1]

    def tfcd(self, config: TFCDConfig | None = None) -> TFCD:
        return TFCD(self.outputs, labels=self.labels, mask_token=self.mask_token, config=config)

    def calibrate(
        self, examples: Iterable[Any], config: TFCDConfig | None = None, outputs: NDArray | None = None
    ) -> CalibrationReport:
        """Fit TFCD on labelled examples that the model was not trained on, and store it in the model's config."""
        tfcd = self.tfcd(config)
        read = (example for window in windows(each_example(examples), _WINDOW) for example in self._read(window))
        report = tfcd.calibrate(read, outputs=outputs)
        assert tfcd.calibration is not None
        self.model.config.tfcd = tfcd.calibration.to_dict()
        if self.model.config.record:
            self.model.config.record["scores"].pop("test_debiased", None)  # Measured with other weights.
        return report

    def outputs(self, examples: Iterable[Any]) -> NDArray:
        """The model's own (rows, labels) logits or scores, with no debiasing."""

        def run(rows: Iterable[Any]) -> list[NDArray]:
            return [prediction.raw_outputs for prediction in self.predict(rows, debias=False)]

        rows = map_across_processes(run, list(each_example(examples))) if self.across_processes else run(examples)
        return np.array(rows).reshape(-1, self.model.config.num_labels)

    def predict(
        self,
        examples: Iterable[Any],
        debias: bool | None = None,
        explain: bool = False,
        batch_size: int | None = None,
        precision: str = "float32",
    ) -> Iterator[Prediction]:
        """Predictions in the examples' order, a window at a time. By default they are debiased if TFCD is stored."""
        if debias and self.calibration is None:
            raise InputError("This model has no TFCD calibration. Calibrate it on labelled rows, or leave out debias.")
        window = 1 if batch_size == 1 else _WINDOW
        for given in windows(each_example(examples), window):
            yield from self._predict_window(given, debias is not False, _Pass(explain, batch_size, precision))

    def _read(self, examples: list[Example]) -> list[Example]:
        return self.processor.to(self.model.device).read(examples)

    def _predict_window(self, given: list[Example], debias: bool, how: _Pass) -> list[Prediction]:
        examples = self._read(given)
        for example in examples:
            example.pop("label", None)
        rows: list[Encoded] = []
        shares: list[NDArray | None] = []

        def run(inputs: list[Example]) -> NDArray:
            rows.extend(self.processor.encode(inputs))
            outputs, found = zip(*self._run(rows, how), strict=True)
            shares.extend(found)
            return np.array(outputs)

        if self.calibration is not None and (debias or how.explain):
            final, raw, masked, word = self.calibration.apply(run, examples, how.explain)
        else:
            final, raw, masked, word = (raw := run(examples)), raw, None, None
        return [
            Prediction(
                example=example,
                encoded=rows[at],
                raw_outputs=raw[at],
                outputs=(final if debias else raw)[at],
                ignored=self.processor.ignored(given[at]),
                transcribed=example.get("text") != given[at].get("text"),
                causal_share=shares[at],
                counterfactual=None if masked is None else masked[at],
                word_outputs=None if word is None else word[at],
            )
            for at, example in enumerate(examples)
        ]

    def _run(self, rows: list[Encoded], how: _Pass) -> list[tuple[NDArray, NDArray | None]]:
        return in_length_order(
            rows,
            [row["length"] for row in rows],
            lambda batch: self._forward(batch, how),
            max_rows=_MAX_ROWS if how.batch_size is None else how.batch_size,
            max_tokens=_CPU_TOKENS if self.model.device.type == "cpu" else _ACCELERATOR_TOKENS,
        )

    def _forward(self, rows: Sequence[Encoded], how: _Pass) -> list[tuple[NDArray, NDArray | None]]:
        batch = {name: tensor.to(self.model.device) for name, tensor in self.processor.collate(rows).items()}
        output = self.backend(**batch, output_latents=how.explain, precision=how.precision)
        shares = output.causal_share.float().cpu().numpy() if how.explain else [None] * len(rows)
        return list(zip(output.logits.cpu().double().numpy(), shares, strict=True))
