"""Runs a predictor's batches through a graph: an exported model's own, or one that is made on first use."""

from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from hf_camib.export.exported_model import PRECISIONS, ExportedModel
from hf_camib.export.runtimes import Session, open_graph
from hf_camib.hub.saving import GRAPH_FILE
from hf_camib.processing.processor import CamibProcessor
from hf_camib.runtime.errors import InputError, require_extra, writing_to
from hf_camib.runtime.logging import logger

BACKENDS = ("torch", "onnx", "openvino")


class GraphBackend:
    """Threads can share it. Make a new one when a checkpoint's weights change."""

    def __init__(self, model: Any, processor: CamibProcessor, runtime: str | None = None) -> None:
        self.model, self.processor, self.runtime = model, processor, runtime
        self._lock = Lock()
        self._sessions: dict[str, Session] = {}

    def __call__(self, precision: str | None = None, /, **batch: Tensor) -> Any:
        outputs = self._session(precision)({name: tensor.numpy() for name, tensor in batch.items()})
        return SimpleNamespace(**{name: torch.from_numpy(values) for name, values in outputs.items()})

    def _session(self, precision: str | None) -> Session:
        """By default, in the precision that the model has."""
        precision = precision or getattr(self.model.config, "onnx_precision", "float32")
        with self._lock:
            if precision not in self._sessions:
                self._sessions[precision] = self._open(precision)
            return self._sessions[precision]

    def _open(self, precision: str) -> Session:
        model = self.model
        check_runtime(model, self.runtime, precision)
        if isinstance(model, ExportedModel) and precision == model.config.onnx_precision:
            return open_graph(model.path, self.runtime, model.dtype)
        from hf_camib.export.checked import write_graph

        command = f"hf-camib export MODEL OUT --precision {precision}"
        logger.info(f"Making the model's graph. To do this only once, run `{command}` and use OUT.")
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder, writing_to(folder):
            write_graph(model, self.processor, Path(folder), precision)
            return open_graph(Path(folder, GRAPH_FILE), self.runtime, model.dtype)


def needs_graph(model: Any, backend: str | None, precision: str | None = None) -> bool:
    return isinstance(model, ExportedModel) or backend in ("onnx", "openvino") or precision == "int8"


def check_runtime(model: Any, backend: str | None, precision: str | None) -> None:
    """Refuse, before any work, a way of running `model` that cannot be had."""
    for name, value, choices in (("backend", backend, BACKENDS), ("precision", precision, PRECISIONS)):
        if value not in (None, *choices):
            raise InputError(f"Unknown {name} {value!r}. Choose from: {', '.join(choices)}.")
    if not needs_graph(model, backend, precision):
        return
    if backend == "torch":
        raise InputError("PyTorch runs neither an exported model nor int8. Leave out backend.")
    require_extra(*("openvino", "openvino") if backend == "openvino" else ("onnxruntime", "onnx"))
    if not isinstance(model, ExportedModel):
        check_can_write(model, precision or "float32")
    elif model.dtype != torch.float32 and (model.dtype, backend) != (torch.bfloat16, "openvino"):
        raise InputError("An exported model runs in bfloat16 with backend='openvino' alone. Leave out dtype.")
    elif precision not in (None, model.config.onnx_precision):
        check_can_write(model, precision or "float32")


def check_can_write(model: Any, precision: str) -> None:
    for module in ("onnxruntime", "onnxscript"):
        require_extra(module, "onnx")
    if not isinstance(model, ExportedModel) and (model.device.type != "cpu" or model.dtype != torch.float32):
        raise InputError("A graph is made from a float32 model on a CPU. Leave out device and dtype.")
    if getattr(model.config, "onnx_precision", None) == "int8" != precision:
        raise InputError("This model was exported in int8. For float32, use its checkpoint, or export that again.")
