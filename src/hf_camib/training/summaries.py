"""What a run prints: how its data is understood, and its closing table."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from hf_camib.example import Labels, context_words_of, words_of
from hf_camib.hub.cards import SCORE_TITLES
from hf_camib.processing.processor import CamibProcessor
from hf_camib.training.rows import Rows


def print_scores(scores: Mapping[str, Mapping[str, float]], labels: Labels) -> None:
    titles = SCORE_TITLES | {"baseline": "Test, training mean" if labels.is_regression else "Test, majority class"}
    shown = [name for name in titles if name in scores]
    table = Table("Metric", *(Column(titles[name], justify="right") for name in shown))
    for metric in dict.fromkeys(metric for name in shown for metric in scores[name]):
        table.add_row(metric, *(f"{scores[name][metric]:.4f}" if metric in scores[name] else "" for name in shown))
    Console().print(table)


def print_data(rows: Rows, labels: Labels, processor: CamibProcessor) -> None:
    table = Table("Split", "Rows", "Labels", f"Cut to {processor.max_length} tokens")
    for name, examples in rows.splits.items():
        values = [example["label"] for example in examples]
        if labels.is_regression:
            described = f"{min(values):g} to {max(values):g}, mean {np.mean(values):.2f}"
        else:
            counts = Counter(values)
            described = ", ".join(f"{label}: {counts[index]}" for index, label in enumerate(labels.names))
        sides = ([context_words_of(one) for one in examples], [words_of(one) for one in examples])
        cut = sum(tokens.truncated for tokens in processor.tokenize(*sides, processor.max_length))
        table.add_row(name, str(len(examples)), Text(described), f"{cut} ({cut / len(examples):.1%})")
    Console().print(table)
