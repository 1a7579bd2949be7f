"""DeBERTa's disentangled attention terms, from only the relative positions that a length can reach."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

_BLOCK = 128  # Tokens. A long sequence's products with every offset would be twice the work, and outgrow the cache.


@lru_cache(maxsize=2048)
def reachable_rows(reach: int, buckets: int, farthest: int, span: int, device: torch.device) -> tuple[slice, Tensor]:
    """The table rows for offsets -reach to reach: the run that they cover, and each offset's place in that run."""
    with torch.inference_mode(False):  # Training may reuse what inference cached.
        offsets = torch.arange(-reach, reach + 1).clamp(1 - reach, reach - 1)  # The two ends are never read.
        if buckets > 0:
            offsets = make_log_bucket_position(offsets, buckets, farthest).long()
        rows = (offsets + span).clamp(0, 2 * span - 1)
        return slice(int(rows[0]), int(rows[-1]) + 1), (rows - rows[0]).to(device, non_blocking=device.type == "cuda")


def position_layers(attention: Any) -> dict[str, nn.Module]:
    """What projects the position keys ("c2p") and queries ("p2c"), for the terms that a layer has."""
    return {
        term: getattr(attention, name if attention.share_att_key else f"pos_{name}")
        for term, name in (("c2p", "key_proj"), ("p2c", "query_proj"))
        if term in attention.pos_att_type
    }


def project_positions(attention: Any, table: Tensor, reach: int, scale: float) -> Tensor:
    """(terms * heads, 2 * reach, head dim): what a token multiplies for another, from `reach` before it onwards."""
    run, places = reachable_rows(
        reach, attention.position_buckets, attention.max_relative_positions, attention.pos_ebd_size, table.device
    )
    reachable = attention.pos_dropout(table[run])
    terms = [
        layer(reachable).index_select(0, (places.flip(0) if term == "c2p" else places)[:-1])
        for term, layer in position_layers(attention).items()
    ]
    return torch.cat([term.unflatten(1, (attention.num_attention_heads, -1)).transpose(0, 1) for term in terms]) * scale


def _offsets_from(positions: Tensor, first: int, count: int) -> Tensor:
    """The projected positions of `count` offsets, from `first` onwards."""
    is_whole = count == positions.shape[1]  # Only one run of that length fits.
    return positions if is_whole else positions.narrow(1, positions.shape[1] // 2 + first, count).contiguous()


def position_scores(queries_and_keys: Tensor, positions: Tensor, terms: list[str]) -> Tensor:
    """The sum of the content-to-position and position-to-content scores.

    (2, heads, lanes, width, head dim) to (heads, lanes, width, width).
    """
    if len(terms) == 2:
        by_query, by_key = _by_offset(queries_and_keys, positions)
        return by_key.mT.contiguous().add_(by_query)
    if "c2p" in terms:
        return _by_offset(queries_and_keys[:1], positions)[0]
    return _by_offset(queries_and_keys[1:], positions)[0].mT


def _by_offset(content: Tensor, vectors: Tensor) -> Tensor:
    """Entry (i, j) is token i's product with the vector for offset j - i.

    Each block of tokens takes one matmul with the vectors that it reaches, read with skewed strides.
    """
    terms, heads, lanes, width, dim = content.shape
    blocks = []
    for start in range(0, width, _BLOCK):
        size = min(_BLOCK, width - start)
        count = width + size
        tokens = (content if size == width else content[:, :, :, start : start + size]).reshape(terms * heads, -1, dim)
        reached = _offsets_from(vectors, -start - size, count)
        strides = (heads * lanes * size * count, lanes * size * count, size * count, count - 1, 1)
        blocks.append(torch.bmm(tokens, reached.mT).as_strided((terms, heads, lanes, size, width), strides, size))
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=3)
