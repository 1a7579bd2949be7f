"""Seconds a training step, and peak memory, for CamibTrainer beside the stock backbone under the stock Trainer.

Each contender trains in a process of its own, and they take their steps in turn, so drift hits all of them alike.
"""

import multiprocessing
import resource
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_pt_utils import LengthGroupedSampler
from workload import DEVICE, build, matmul_rate, now, parser_for, print_table, real_rows

from hf_camib import CamibTrainer
from hf_camib.cli.allocator import keep_freed_memory
from hf_camib.training.lora import training_adapters
from hf_camib.training.recipes import recipe_for
from hf_camib.training.trainer import EncodedDataset

OURS, STOCK, GROUPED, PUBLISHED = "hf-camib", "Stock", "Stock, grouped by length", "Published recipe"


@dataclass(frozen=True)
class Case:
    dataset: str
    steps: int
    baselines: tuple[str, ...] = (STOCK,)
    backbone: str = "deberta"
    lora_rank: int | None = None
    batch_size: int | None = None
    long_rows: int = 0  # This many rows of each batch have 512 tokens.


HEADLINE = {
    "MOSI, batch 8": Case("mosi", 10, (STOCK, GROUPED, PUBLISHED)),
    "MOSEI, batch 32": Case("mosei", 4, (STOCK, GROUPED, PUBLISHED)),
}
WIDE = {
    "MOSI, BERT-base": Case("mosi", 5, backbone="bert"),
    "MOSI, MiniLM": Case("mosi", 15, backbone="minilm"),
    "MOSI, LoRA": Case("mosi", 5, lora_rank=8),
    "Two rows of 512 tokens": Case("mosi", 1, batch_size=2, long_rows=2),
    "One row of 512 tokens in a batch of 4": Case("mosi", 1, batch_size=4, long_rows=1),
}


class TakeTurns(TrainerCallback):
    """Waits to be let go, and reports each whole step, its data loading included."""

    def __init__(self, link: Connection) -> None:
        self.link, self.start = link, 0.0

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.link.send(now() - self.start)
        self.link.recv()
        self.start = now()

    on_step_end = on_train_begin


def typical_batches(lengths: list[int], batch_size: int, steps: int, grouped: bool) -> list[list[int]]:
    """A warm-up batch, and then an epoch's batches at even quantiles of their padded length."""
    generator = torch.Generator().manual_seed(0)
    sampler = LengthGroupedSampler(batch_size, lengths=lengths, generator=generator)
    order = list(sampler) if grouped else torch.randperm(len(lengths), generator=generator).tolist()
    batches = [order[start : start + batch_size] for start in range(0, len(order) - batch_size + 1, batch_size)]
    batches.sort(key=lambda batch: max(lengths[row] for row in batch))
    return [batches[0]] + [batches[int((step + 0.5) / steps * len(batches))] for step in range(steps)]


def contend(name: str, case: Case, data: Path, link: Connection) -> None:
    recipe, examples = recipe_for(case.dataset), real_rows(data, case.dataset, "train")
    batch_size, max_length = case.batch_size or recipe["batch_size"], 512 if case.long_rows else recipe["max_length"]
    settings = {key: recipe[key] for key in ("fusion_size", "dropout", "lambda1", "lambda2", "beta")}
    model, processor = build(case.backbone, examples, max_length, label_range=(-3, 3), **settings)
    rows = processor.encode(examples)
    batches = typical_batches([len(row["input_ids"]) for row in rows], batch_size, case.steps, name == GROUPED)
    long = processor.encode([{"text": " ".join(example["text"] for example in examples[:100]), "label": 0.0}])
    timed = [
        rows[at] if place >= case.long_rows or batch is batches[0] else long[0]
        for batch in batches
        for place, at in enumerate(batch)
    ]

    def padded_to_the_limit(some: list[Any]) -> dict[str, torch.Tensor]:
        batch = processor.collate(some)
        extra = max_length - batch["input_ids"].shape[1]
        return {
            key: v if key in ("labels", "modality_mask") else functional.pad(v, [0, 0] * (v.ndim - 2) + [0, extra])
            for key, v in batch.items()
        }

    with TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=batch_size,
            max_steps=len(batches),
            train_sampling_strategy="sequential",
            remove_unused_columns=False,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=DEVICE.type == "cpu",
            bf16=DEVICE.type == "cuda" and name != PUBLISHED,
            **{"optim": "adamw_torch"} if name == PUBLISHED else {},
        )
        # The whole training set follows the timed rows, so that ours trains as many embedding rows as in a real run.
        shared = {"train_dataset": EncodedDataset(timed + rows), "callbacks": [TakeTurns(link)]}
        if name == OURS:
            keep_freed_memory()  # As `train.py` does.
            trainer = CamibTrainer(model, arguments, processing_class=processor, lora_rank=case.lora_rank, **shared)
        else:
            adapters = training_adapters(model.text_model, case.lora_rank or 1)
            if case.lora_rank:
                adapters.__enter__()
            trainer = Trainer(
                model, arguments, padded_to_the_limit if name == PUBLISHED else processor.collate, **shared
            )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    weights = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    tokens = sum(len(row["input_ids"]) for row in timed[batch_size:]) / case.steps
    peak = (
        torch.cuda.max_memory_allocated()
        if DEVICE.type == "cuda"
        else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    )
    link.send((6 * weights * tokens, peak))


def measure(title: str, case: Case, data: Path) -> list[list[str]]:
    context, links, processes = multiprocessing.get_context("spawn"), {}, []
    for name in (OURS, *case.baselines):
        links[name], far_end = context.Pipe()
        processes.append(context.Process(target=contend, args=(name, case, data, far_end), daemon=True))
        processes[-1].start()
        far_end.close()
    for link in links.values():
        link.recv()

    def turn(link: Connection) -> Any:
        link.send(None)
        return link.recv()

    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    rounds = [({name: turn(link) for name, link in links.items()}, matmul_rate(dtype)) for _ in range(1 + case.steps)]
    seconds = {name: np.mean([times[name] for times, _ in rounds[1:]]) for name in links}
    flops, peaks = zip(*map(turn, links.values()), strict=True)
    for process in processes:
        process.join()
    ours = seconds.pop(OURS)
    rows = [
        [title, name, f"{1000 * theirs:.0f} ms", f"{1000 * ours:.0f} ms", f"{theirs / ours:.2f}x as fast"]
        for name, theirs in seconds.items()
    ]
    if PUBLISHED in seconds:
        floor = flops[0] / np.median([rate for _, rate in rounds])
        rows.append(
            [title, "Matmul floor", f"{1000 * floor:.0f} ms", f"{1000 * ours:.0f} ms", f"{ours / floor:.2f}x the floor"]
        )
        rows.append(
            [
                title,
                "Stock's peak memory",
                f"{peaks[1] / 2**30:.2f} GiB",
                f"{peaks[0] / 2**30:.2f} GiB",
                f"{peaks[0] / peaks[1]:.2f}x",
            ]
        )
    return rows


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--wide", action="store_true", help="other backbones and shapes")
    arguments = parser.parse_args()
    cases = WIDE if arguments.wide else HEADLINE
    rows = [row for title, case in cases.items() for row in measure(title, case, arguments.data)]
    print_table(["Training step", "Baseline", "Baseline's", "hf-camib's", "Ratio"], rows)


if __name__ == "__main__":
    main()
