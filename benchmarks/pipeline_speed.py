"""Milliseconds a row for the pipeline, beside the stock pipeline and ONNX Runtime, on MMSD2.0's test tweets.

The contenders take turns on the same rows, and each round has new ones.
"""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnxruntime
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from transformers import AutoModelForSequenceClassification, pipeline
from workload import DEVICE, backbone_config, build, matmul_rate, now, parser_for, print_table, real_rows

from hf_camib import TFCDConfig
from hf_camib.runtime.batching import windows
from hf_camib.tfcd.masking import Masker

ROUNDS = 2
INPUTS = ["input_ids", "attention_mask"]
Contender = Callable[[list[str]], Any]


def pipelines(backbone: str, rows: list[Any]) -> tuple[Any, Any]:
    """Ours, calibrated so that it makes both of TFCD's passes, and the stock one on the same backbone."""
    model, processor = build(backbone, rows, 512, fusion_size=512)
    ours = pipeline("multimodal-sarcasm", model=model.eval(), processor=processor, device=DEVICE)
    ours.calibrate(rows[:8], TFCDConfig(method="fixed", alpha=0.6, beta=0.4))
    classifier = AutoModelForSequenceClassification.from_config(backbone_config(backbone)).eval()
    return ours, pipeline("text-classification", model=classifier, tokenizer=processor.tokenizer, device=DEVICE)


def export(stock: Any, path: Path) -> None:
    sample = stock.tokenizer(["a short text", "another"], padding=True, return_tensors="pt").to(DEVICE)
    given, axes = tuple(sample[name] for name in INPUTS), {name: {0: "rows", 1: "length"} for name in INPUTS}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(stock.model, given, path, input_names=INPUTS, dynamic_axes=axes, dynamo=False)


def onnx_runtime(tokenizer: Any, path: Path) -> Callable[[list[str], int], Any]:
    provider = "CUDAExecutionProvider" if DEVICE.type == "cuda" else "CPUExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise SystemExit("On a GPU, a fair baseline needs onnxruntime-gpu in place of onnxruntime.")
    session = onnxruntime.InferenceSession(path, providers=[provider])

    def run(texts: list[str], batch_size: int) -> list[Any]:
        batches = (tokenizer(batch, padding=True, return_tensors="np") for batch in windows(texts, batch_size))
        return [session.run(None, {name: batch[name] for name in INPUTS}) for batch in batches]

    return run


def int8_races(ours: Any, path: Path, texts: list[str]) -> list[list[str]]:
    quantize_dynamic(path, path.with_stem("int8"), weight_type=QuantType.QInt8)
    onnx = onnx_runtime(ours.predictor.processor.tokenizer, path.with_stem("int8"))
    table = []
    for title, size, rounds in (("batch 32", 32, rounds_of(texts, 128)), ("one sentence", 1, rounds_of(texts, 8, 5))):
        own = partial(ours, batch_size=size, debias=False, precision="int8")
        table += race(f"int8, {title}", own, {"ONNX Runtime int8": partial(onnx, batch_size=size)}, rounds)
    return table


def race(title: str, ours: Contender, baselines: dict[str, Contender], rounds: list[list[str]]) -> list[list[str]]:
    seconds: dict[str, float] = defaultdict(float)
    for number, texts in enumerate([["A short text to warm up with.", "And another."], *rounds]):
        for name, contender in {"ours": ours, **baselines}.items():
            time.sleep(0.2)  # The last contender's threads spin for a while.
            start = now()
            contender(texts)
            seconds[name] += (now() - start) * (number > 0) / sum(map(len, rounds))
    own = seconds.pop("ours")
    return [
        [title, name, f"{1000 * theirs:.1f} ms", f"{1000 * own:.1f} ms", f"{theirs / own:.2f}x as fast"]
        for name, theirs in seconds.items()
    ]


def rounds_of(texts: list[str], size: int, count: int = ROUNDS) -> list[list[str]]:
    return list(windows(texts[: size * count], size))


def headline(rows: list[Any], texts: list[str]) -> list[list[str]]:
    ours, stock = pipelines("deberta", rows)
    with TemporaryDirectory() as folder:
        export(stock, path := Path(folder, "model.onnx"))
        onnx = onnx_runtime(stock.tokenizer, path)
        int8 = int8_races(ours, path, texts) if DEVICE.type == "cpu" else []

    def three_passes(some: list[str]) -> None:
        stock(some, batch_size=32)
        for masker in (ours.predictor.calibration, Masker(masking="all", mask_token=stock.tokenizer.mask_token)):
            stock([masker.counterfactual({"text": text})["text"] for text in some], batch_size=32)

    batched = {"Stock pipeline": lambda some: stock(some, batch_size=32), "ONNX Runtime": lambda some: onnx(some, 32)}
    single = {"Stock pipeline": stock, "ONNX Runtime": lambda some: onnx(some, 1)}
    table = race("Batch 32", lambda some: ours(some, batch_size=32, debias=False), batched, rounds_of(texts, 128))
    tokens = sum(map(len, stock.tokenizer(texts[: 128 * ROUNDS])["input_ids"])) / (128 * ROUNDS)
    weights = sum(layer.weight.numel() for layer in stock.model.deberta.modules() if isinstance(layer, torch.nn.Linear))
    floor, own = 2000 * weights * tokens / matmul_rate(), float(table[0][3].removesuffix(" ms"))
    return [
        *table,
        ["Batch 32", "Matmul floor", f"{floor:.1f} ms", f"{own:.1f} ms", f"{own / floor:.2f}x the floor"],
        *race("One sentence", lambda some: [ours(one, debias=False) for one in some], single, rounds_of(texts, 8, 5)),
        *race(
            "With TFCD, no batch size given", ours, {"Three stock passes, batch 32": three_passes}, rounds_of(texts, 64)
        ),
        *int8,
    ]


def wide(rows: list[Any], texts: list[str]) -> list[list[str]]:
    table = []
    long = [" ".join(part) for part in windows(texts, 60)]
    shapes = {"Batch 32": (32, rounds_of(texts, 64)), "One sentence": (1, rounds_of(texts, 8, 3))}
    long_shapes = {
        "Rows of 512 tokens": (2, rounds_of(long, 2)),
        "One row of 512 tokens in 8": (8, [[long[0], *texts[:7]]]),
    }
    for backbone, cases in {"bert": shapes, "minilm": shapes | long_shapes, "deberta": long_shapes}.items():
        ours, stock = pipelines(backbone, rows)
        for title, (size, rounds) in cases.items():
            table += race(
                f"{title}, {backbone}",
                lambda some, ours=ours, size=size: ours(some, batch_size=size, debias=False),
                {"Stock pipeline": lambda some, stock=stock, size=size: stock(some, batch_size=size, truncation=True)},
                rounds,
            )
    return table


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--wide", action="store_true", help="other backbones and shapes")
    arguments = parser.parse_args()
    rows = real_rows(arguments.data, "mmsd2", "test")
    table = (wide if arguments.wide else headline)(rows, [row["text"] for row in rows])
    print_table(["Pipeline, a row", "Baseline", "Baseline's", "hf-camib's", "Ratio"], table)


if __name__ == "__main__":
    main()
