"""Paged attention in PyTorch: gather each sequence's keys, then attend densely."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels.attention.plan import PlanViews, Tile

_MAX_GATHERED_KEYS = 8192  # sequences that share pages would otherwise copy them many times at once


class Gather(NamedTuple):
    """Sequences with equally many queries, their keys padded to one length."""

    tokens: Tensor  # [sequences * queries]
    slots: Tensor  # [sequences, keys]; padding repeats a visible slot, since others may hold NaN
    visible: Tensor | None  # [sequences, 1, queries, keys]; None if all are


class _Span(NamedTuple):
    first_token: int
    row: int
    position: int  # of the first query
    first_key: int


def plan_gathers(
    table: Tensor,
    lengths: Tensor | None,
    rows: Tensor | None,
    plan: PlanViews | None,
    pool: Tensor,
    window: int,
) -> list[Gather]:
    """Batch sequences whose key counts are within a factor of two, so padding stays bounded."""
    num_pages, page_size = pool.shape[:2]
    groups: dict[tuple[int, int], list[_Span]] = defaultdict(list)

    def add(first_token: int, num_tokens: int, row: int, position: int) -> None:
        if position + num_tokens > table.size(1) * page_size:
            raise ValueError(f"batch.lengths holds {position + num_tokens}, past max_pages")
        first_key = max(position + 1 - window, 0) if window else 0
        size_class = max(position + num_tokens - first_key, 128).bit_length()
        groups[num_tokens, size_class].append(_Span(first_token, row, position, first_key))

    decode_lengths = [] if lengths is None else lengths.tolist()
    decode_rows = range(len(decode_lengths)) if rows is None else rows.tolist()
    for token, (length, row) in enumerate(zip(decode_lengths, decode_rows, strict=True)):
        if length:
            add(token, 1, row, length - 1)
    if plan is not None:
        for tile in map(Tile._make, plan.tiles[: int(plan.counts[0])].tolist()):
            add(tile.first_token, tile.num_tokens, tile.row, tile.position)
    return [
        _gather(spans[start : start + at_once], num_tokens, table, page_size, num_pages, window)
        for (num_tokens, size_class), spans in groups.items()
        for at_once in [max(_MAX_GATHERED_KEYS >> size_class, 1)]
        for start in range(0, len(spans), at_once)
    ]


def _gather(
    spans: list[_Span], num_tokens: int, table: Tensor, page_size: int, num_pages: int, window: int
) -> Gather:
    first_tokens, rows, first_positions, first_keys = torch.tensor(spans).T[:, :, None]
    positions = first_positions + torch.arange(num_tokens)
    keys = first_keys + torch.arange(int((positions[:, -1:] - first_keys).max()) + 1)
    visible = keys[:, None, :] <= positions[:, :, None]
    if window:
        visible &= keys[:, None, :] > positions[:, :, None] - window
    keys = keys.minimum(positions[:, -1:])
    pages = table[rows, keys // page_size].long()
    if pages.min() < 0 or pages.max() >= num_pages:
        raise ValueError(f"batch.table holds a live page outside the pool's {num_pages}")
    return Gather(
        (first_tokens + torch.arange(num_tokens)).flatten(),
        pages * page_size + keys % page_size,
        None if visible.all() else visible[:, None],
    )


def attend(
    q: Tensor, k_pool: Tensor, v_pool: Tensor, gathers: list[Gather], out: Tensor, scale: float
) -> None:
    for tokens, slots, visible in gathers:
        k, v = _read(k_pool, slots), _read(v_pool, slots)
        queries, (num_seqs, kv_heads, _, width) = q.index_select(0, tokens), k.shape
        if tokens.size(0) == num_seqs:  # a KV head's query heads stand in for queries
            queries = queries.view(num_seqs, kv_heads, -1, width)
            result = F.scaled_dot_product_attention(queries, k, v, visible, scale=scale)
        else:
            queries = queries.view(num_seqs, -1, q.size(1), width).transpose(1, 2)
            result = F.scaled_dot_product_attention(
                queries, k, v, visible, scale=scale, enable_gqa=True
            ).transpose(1, 2)
        out.index_copy_(0, tokens, result.reshape(-1, *out.shape[1:]))


def _read(pool: Tensor, slots: Tensor) -> Tensor:
    """The pool's rows at `slots`, as [sequences, KV heads, keys, width]."""
    _, page_size, *row = pool.shape
    if pool.is_contiguous():
        return F.embedding(slots, pool.view(-1, row[0] * row[1])).unflatten(2, row).transpose(1, 2)
    return pool[slots // page_size, slots % page_size].transpose(1, 2)
