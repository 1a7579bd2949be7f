"""The preceding turns of a dialogue as a row's context."""

from collections import defaultdict
from collections.abc import Hashable, Sequence


def preceding_turns(
    texts: Sequence[str], dialogues: Sequence[Hashable], order: Sequence[float], turns: int
) -> list[list[str]]:
    """For each row, the last `turns` texts before it in its dialogue, oldest first. `None` is no dialogue."""
    contexts: list[list[str]] = [[] for _ in texts]
    history: dict[Hashable, list[str]] = defaultdict(list)
    for row in sorted(range(len(texts)), key=order.__getitem__):
        if dialogues[row] is not None:
            contexts[row] = history[dialogues[row]][-turns:]
            if texts[row]:
                history[dialogues[row]].append(texts[row])
    return contexts
