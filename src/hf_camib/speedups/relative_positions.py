"""DeBERTa's disentangled attention terms, from only the relative positions that a length can reach."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

_BLOCK = 128  # Tokens. A long sequence's products with every offset would be twice the work, and outgrow the cache.


@lru_cache(maxsize=2048)
def _reachable_rows(length: int, buckets: int, farthest: int, span: int, device: torch.device) -> tuple[slice, Tensor]:
    """The table rows for offsets -length to length: the run that they cover, and each offset's place in that run."""
    with torch.inference_mode(False):  # Training may reuse what inference cached.
        offsets = torch.arange(-length, length + 1)
        if buckets > 0:
            offsets = make_log_bucket_position(offsets, buckets, farthest).long()
        rows = (offsets + span).clamp(0, 2 * span - 1)
        return slice(int(rows[0]), int(rows[-1]) + 1), (rows - rows[0]).to(device)


def project_positions(attention: Any, table: Tensor, length: int, cache: dict | None) -> dict[str, Tensor]:
    """A layer's position keys ("c2p") and queries ("p2c") for offsets -length to length: (2 * length + 1, width)."""
    run, places = _reachable_rows(
        length, attention.position_buckets, attention.max_relative_positions, attention.pos_ebd_size, table.device
    )
    reachable = attention.pos_dropout(table[run])
    projected = {}
    for term, name in (("c2p", "key_proj"), ("p2c", "query_proj")):
        if term in attention.pos_att_type:
            layer = getattr(attention, name if attention.share_att_key else f"pos_{name}")
            # An adapter can be switched with no change of weights, so only a plain layer's rows are kept.
            if cache is not None and isinstance(layer, nn.Linear):
                if layer not in cache:
                    cache[layer] = layer(table)
                rows = cache[layer][run]
            else:
                rows = layer(reachable)
            projected[term] = rows.index_select(0, places)
    return projected


def position_scores(query: Tensor, key: Tensor, positions: dict[str, Tensor], scale: float) -> Tensor:
    """The scaled content-to-position and position-to-content scores.

    `query` and `key` are (batch, length, heads, head dim). Returns (batch, heads, length, length).
    """
    length = query.shape[1]
    terms = []
    for term, vectors in positions.items():
        centre = len(vectors) // 2
        near = vectors[centre - length : centre + length + 1] * scale
        terms.append(_by_offset(query, near.flip(0)) if term == "c2p" else _by_offset(key, near).transpose(-1, -2))
    return terms[0] + terms[1] if len(terms) == 2 else terms[0]


def _by_offset(content: Tensor, vectors: Tensor) -> Tensor:
    """Entry (i, j) is token i's product with `vectors[length + j - i]`.

    Each block of tokens takes one matmul with the vectors that it reaches, read with skewed strides.
    """
    rows, length, heads, width = content.shape
    blocks = []
    for start in range(0, length, _BLOCK):
        size = min(_BLOCK, length - start)
        count = length + size - 1
        tokens = content[:, start : start + size].flatten(0, 1).transpose(0, 1)
        reached = vectors[length - start - size + 1 : 2 * length - start].view(count, heads, width)
        products = torch.bmm(tokens, reached.permute(1, 2, 0))
        strides = (size * count, rows * size * count, count - 1, 1)
        blocks.append(products.as_strided((rows, heads, size, length), strides, size - 1))
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=2)
