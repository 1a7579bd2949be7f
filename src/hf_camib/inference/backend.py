"""Runs a predictor's batches, in PyTorch or through a graph, on the model's weights as they are now."""

from threading import Lock
from typing import Any

from hf_camib.export import ExportedModel, GraphBackend, needs_graph
from hf_camib.processing.processor import CamibProcessor
from hf_camib.runtime.snapshot import Snapshot
from hf_camib.speedups import InferenceModel


class Backend:
    """Takes a collated batch, and returns an output with `logits`. Threads can share it.

    Both routes keep what they derive from the weights, so call `follow_changes` before each run of batches.
    """

    def __init__(self, model: Any, processor: CamibProcessor, runtime: str | None = None) -> None:
        self.model, self.processor, self.runtime = model, processor, runtime
        self.version = object()  # Another one after each change to the model, and in a copy.
        self._lock = Lock()
        self._snapshot: Snapshot | None = None
        self._graph = GraphBackend(model, processor, runtime)
        self._torch: Any = None

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Backend, (self.model, self.processor, self.runtime)

    def follow_changes(self) -> None:
        with self._lock:
            if isinstance(self.model, ExportedModel) or (self._snapshot and self._snapshot.is_current()):
                return
            self._graph = GraphBackend(self.model, self.processor, self.runtime)
            self._torch, self._snapshot = InferenceModel(self.model), Snapshot(self.model)
            self.version = object()

    def __call__(self, precision: str | None = None, /, **inputs: Any) -> Any:
        if needs_graph(self.model, self.runtime, precision):
            inputs.pop("output_latents", None)  # A graph always returns the causal share.
            return self._graph(precision, **inputs)
        return self._torch(**inputs)
