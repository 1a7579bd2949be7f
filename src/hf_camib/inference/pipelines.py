"""The `multimodal-sarcasm`, `multimodal-humor` and `multimodal-sentiment` pipelines, with TFCD as their last step."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from os import PathLike
from typing import Any, ClassVar

import numpy as np
from transformers import Pipeline

from hf_camib.example import Labels, context_words_of, words_of
from hf_camib.hub import saving
from hf_camib.inference.predictor import Prediction, Predictor
from hf_camib.metrics import probabilities
from hf_camib.model.modeling import CamibForSequenceClassification
from hf_camib.processing.processor import CamibProcessor
from hf_camib.runtime.errors import InputError
from hf_camib.speedups import check_precision
from hf_camib.tfcd import CalibrationReport, TFCDConfig


class CamibPipeline(Pipeline):
    """Takes a string, an example, or any iterable of them, and answers as `text-classification` does.

    Settings, for the call or for `pipeline()`:
        top_k: Return this many classes, best first; `None` for all.
        debias: Apply TFCD. By default it is applied when the checkpoint holds a calibration.
        explain: Add the raw logits, both biases, the masked text and each word's share of the causal mask.
        precision: "int8" is faster on a CPU, and a little less exact.
        batch_size: The most rows in a batch. By default, as many as suit the device.
    """

    model: CamibForSequenceClassification
    model_task: ClassVar[str | None] = None
    _load_processor = True  # type: ignore[assignment]
    _load_tokenizer = _load_image_processor = False  # type: ignore[assignment]
    _load_video_processor = _load_feature_extractor = False  # type: ignore[assignment]

    def __init__(self, model: Any, processor: Any = None, **kwargs: Any) -> None:
        if not isinstance(model, CamibForSequenceClassification):
            raise InputError(
                f"Expected a CaMIB checkpoint, but got a {type(model).__name__}. To debias another classifier, "
                "wrap it in hf_camib.TFCD."
            )
        if self.model_task and model.config.task not in (None, self.model_task):
            raise InputError(
                f"Expected a checkpoint trained for {self.model_task}, but this one was trained for "
                f'{model.config.task}. Use pipeline("multimodal-{model.config.task}", ...).'
            )
        if not isinstance(processor, CamibProcessor):
            raise InputError("The pipeline needs the model's CamibProcessor: save it beside the model, or pass it.")
        super().__init__(model, processor=processor, **kwargs)
        self.predictor = Predictor(model, processor)

    def _sanitize_parameters(self, **settings: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        if unknown := set(settings) - {"top_k", "debias", "explain", "precision"}:
            raise InputError(f"Unknown setting {min(unknown)!r}. Use top_k, debias, explain, precision or batch_size.")
        check_precision(self.model, settings.get("precision", "float32"))
        forward = {name: value for name, value in settings.items() if name != "top_k"}
        return {}, forward, {"top_k": settings["top_k"]} if "top_k" in settings else {}

    def __call__(self, inputs: Any, *, batch_size: int | None = None, **settings: Any) -> Any:  # type: ignore[override]
        _, forward, answering = self._sanitize_parameters(**settings)
        forward = (
            {"batch_size": self._batch_size if batch_size is None else batch_size} | self._forward_params | forward
        )
        predictions = self._forward(self.preprocess(inputs), **forward)
        answers = (self.postprocess(one, **self._postprocess_params | answering) for one in predictions)
        if isinstance(inputs, Mapping) or (isinstance(inputs, str) and "top_k" in settings):
            return next(answers)
        return answers if isinstance(inputs, Iterable) and not isinstance(inputs, Sized) else list(answers)

    def preprocess(self, input_: Any, **unused: Any) -> Iterable[Any]:  # type: ignore[override]
        """The inputs as an iterable. The predictor encodes them, since it chooses the batches."""
        if hasattr(input_, "to_dict") and hasattr(input_, "columns"):  # Iterating a data frame gives its header.
            return input_.to_dict("records")
        return input_ if isinstance(input_, Iterable) and not isinstance(input_, str | bytes | Mapping) else [input_]

    def _forward(self, input_tensors: Iterable[Any], **settings: Any) -> Iterator[Prediction]:  # type: ignore[override]
        return self.predictor.predict(input_tensors, **settings)

    def postprocess(self, model_outputs: Prediction, **settings: Any) -> Any:  # type: ignore[override]
        prediction = model_outputs
        ranked = answers_to(prediction, self.predictor.labels)
        notes = notes_on(prediction)
        if prediction.causal_share is not None:
            notes["explanation"] = self._explain(prediction)
        answers = [{"label": label, "score": score, **notes} for label, score in ranked]
        return answers[: settings["top_k"]] if "top_k" in settings else answers[0]

    def _explain(self, prediction: Prediction) -> dict[str, Any]:
        words = [*context_words_of(prediction.example), *words_of(prediction.example)]
        index = prediction.encoded["word_index"] + 1  # Special tokens fall in the first bin.
        assert prediction.causal_share is not None
        totals = np.bincount(index, prediction.causal_share[: len(index)], minlength=len(words) + 1)[1:]
        counts = np.bincount(index, minlength=len(words) + 1)[1:]
        explanation: dict[str, Any] = {
            "logits": prediction.raw_outputs.tolist(),
            "words": [
                {"word": word, "causal_share": float(total / count) if count else None}
                for word, total, count in zip(words, totals, counts, strict=True)
            ],
        }
        calibration = self.predictor.calibration
        if calibration is not None and prediction.counterfactual is not None and prediction.word_outputs is not None:
            explanation |= {
                "label_bias": list(calibration.label_bias),
                "word_bias": prediction.word_outputs.tolist(),
                "masked_text": " ".join(words_of(prediction.counterfactual)),
                **{name: getattr(calibration, name) for name in ("alpha", "beta", "temperature")},
            }
        return explanation

    def calibrate(self, examples: Iterable[Any], config: TFCDConfig | None = None) -> CalibrationReport:
        """Fit TFCD on labelled examples that the model was not trained on. `save_pretrained` keeps the result."""
        return self.predictor.calibrate(self.preprocess(examples), config)

    def save_pretrained(self, save_directory: str | PathLike[str], **unused: Any) -> None:
        saving.save_checkpoint(self.model, self.predictor.processor, save_directory)

    def push_to_hub(self, repo_id: str, **options: Any) -> str:  # type: ignore[override]
        """Publish the model, processor and card. Takes `private`, `token`, `revision` and `commit_message`."""
        return saving.publish(self.model, self.predictor.processor, repo_id, **options)


def answers_to(prediction: Prediction, labels: Labels) -> list[tuple[str, float]]:
    """Each class with its probability, best first; or a score with its side of the scale's midpoint."""
    if labels.range is not None:
        score = float(prediction.outputs[0])
        return [("positive" if score >= sum(labels.range) / 2 else "negative", score)]
    probs = probabilities(prediction.outputs).tolist()
    return sorted(zip(labels.names, probs, strict=True), key=lambda pair: -pair[1])


def notes_on(prediction: Prediction) -> dict[str, Any]:
    """How the input differed from what the caller may assume that the model read."""
    notes = {
        "truncated": prediction.encoded["truncated"],
        "missing": prediction.encoded["missing"],
        "ignored": prediction.ignored,
    }
    transcript = {"transcript": prediction.example.get("text", "")} if prediction.transcribed else {}
    return {name: note for name, note in notes.items() if note} | transcript


class SarcasmPipeline(CamibPipeline):
    model_task = "sarcasm"


class HumorPipeline(CamibPipeline):
    model_task = "humor"


class SentimentPipeline(CamibPipeline):
    model_task = "sentiment"


PIPELINES = {f"multimodal-{kind.model_task}": kind for kind in (SarcasmPipeline, HumorPipeline, SentimentPipeline)}
