"""Linear layers with 8-bit weights and inputs, run by ONNX Runtime on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

import torch
from torch import Tensor

_MAX_THREADS = 8  # Each layer has a pool of its own.
_LARGEST_WEIGHT = 63  # On a CPU without VNNI, sums of larger products overflow.
_WEIGHTS_WORTH_SPINNING = 2**20
_THREAD_COUNT_LOCK = Lock()


class Int8Linear:
    """Each output's weights have their own scale. The input has one scale, found anew for each batch."""

    def __init__(self, weight: Tensor, bias: Tensor, then_gelu: bool, threads: int) -> None:
        import onnxruntime
        from onnx import TensorProto, helper, numpy_helper

        scale = weight.abs().amax(1).clamp(min=1e-12) / _LARGEST_WEIGHT
        weights = {"weight": (weight.T / scale).round().to(torch.int8), "scale": scale, "bias": bias}
        steps = [
            ("DynamicQuantizeMatMul", ["input", "weight", "scale", "", "bias"], ["product"]),
            *([("Gelu", ["product"], ["activated"])] if then_gelu else []),
        ]
        graph = helper.make_graph(
            [helper.make_node(*step, domain="com.microsoft") for step in steps],
            "linear",
            [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["rows", weight.shape[1]])],
            [helper.make_tensor_value_info(steps[-1][2][0], TensorProto.FLOAT, ["rows", len(weight)])],
            [numpy_helper.from_array(value.detach().numpy(), name) for name, value in weights.items()],
        )
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.enable_cpu_mem_arena = min(threads, _MAX_THREADS), False
        # Idle threads must leave the cores to the next layer's pool, and stopping them costs more than a small layer.
        if weight.numel() < _WEIGHTS_WORTH_SPINNING:
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        else:
            options.add_session_config_entry("session.force_spinning_stop", "1")
        model = helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def __call__(self, values: Tensor) -> Tensor:
        return torch.from_numpy(self._session.run(None, {"input": values.numpy()})[0])


@contextmanager
def single_threaded_torch() -> Iterator[int]:
    """Run PyTorch on one thread, and give the number that it had. Its idle threads would spin on the cores."""
    with _THREAD_COUNT_LOCK:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield threads
        finally:
            torch.set_num_threads(threads)
