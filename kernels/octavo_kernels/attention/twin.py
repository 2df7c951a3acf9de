"""Paged attention in PyTorch: gather each sequence's keys, then attend densely."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels.attention.call import Call
from octavo_kernels.attention.plan import Tile
from octavo_kernels.fp8 import FP8

_MAX_GATHERED_KEYS = 8192  # sequences that share pages would otherwise copy them many times at once


class Gather(NamedTuple):
    """Sequences with equally many queries, their keys padded to one length."""

    tokens: Tensor  # [sequences * queries]
    pages: Tensor  # [sequences, keys]; padding repeats a visible key, since others may hold NaN
    offsets: Tensor  # [sequences, keys]
    behind: Tensor | None  # [sequences, 1, queries, keys]: from key to query, for ALiBi
    visible: Tensor | None  # [sequences, 1, queries, keys]; None if all are


class _Span(NamedTuple):
    first_token: int
    row: int
    position: int  # of the first query
    first_key: int


def plan_gathers(call: Call) -> list[Gather]:
    """Batch sequences whose key counts are within a factor of two, so padding stays bounded."""
    table, lengths, rows, plan, window = call.table, call.lengths, call.rows, call.plan, call.window
    page_size = call.k_pool.size(1)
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
        _gather(spans[start : start + at_once], num_tokens, call)
        for (num_tokens, size_class), spans in groups.items()
        for at_once in [max(_MAX_GATHERED_KEYS >> size_class, 1)]
        for start in range(0, len(spans), at_once)
    ]


def _gather(spans: list[_Span], num_tokens: int, call: Call) -> Gather:
    table, window, (num_pages, page_size) = call.table, call.window, call.k_pool.shape[:2]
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
        pages,
        keys % page_size,
        None if call.slopes is None else (positions[:, :, None] - keys[:, None, :])[:, None],
        None if visible.all() else visible[:, None],
    )


def attend(call: Call, gathers: list[Gather], latent: bool) -> None:
    q, out = call.q, call.out.zero_()
    k_scale, v_scale = (1.0, 1.0) if call.kv_scales is None else call.kv_scales.tolist()
    scale = call.scale * k_scale
    is_plain = not call.soft_cap and call.sinks is None and call.slopes is None
    for gather in gathers:
        k = _read(call.k_pool, gather, q.dtype)
        v = k[..., : out.size(2)] if latent else _read(call.v_pool, gather, q.dtype)
        queries, (num_seqs, kv_heads, _, width) = q.index_select(0, gather.tokens), k.shape
        if is_plain and len(queries) == num_seqs:  # a KV head's query heads stand in for queries
            queries = queries.view(num_seqs, kv_heads, -1, width)
            result = F.scaled_dot_product_attention(queries, k, v, gather.visible, scale=scale)
        else:
            queries = queries.view(num_seqs, -1, q.size(1), width).transpose(1, 2)
            if is_plain and v.size(3) == width:
                result = F.scaled_dot_product_attention(
                    queries, k, v, gather.visible, scale=scale, enable_gqa=True
                )
            else:
                result = _attend_by_hand(queries, k, v, gather, scale, call)
            result = result.transpose(1, 2)
        out.index_copy_(0, gather.tokens, result.reshape(-1, *out.shape[1:]))
    if v_scale != 1.0:
        out.mul_(v_scale)


def _attend_by_hand(
    queries: Tensor, k: Tensor, v: Tensor, gather: Gather, scale: float, call: Call
) -> Tensor:
    by_head = queries.shape[:3]  # [sequences, heads, queries]
    by_kv_head = *k.shape[:2], -1
    logits = (queries.reshape(*by_kv_head, k.size(3)).float() * scale) @ k.float().mT
    logits = logits.view(*by_head, -1)
    if call.soft_cap:
        logits.div_(call.soft_cap).tanh_().mul_(call.soft_cap)
    if call.slopes is not None and gather.behind is not None:
        logits -= call.slopes[:, None, None] * gather.behind
    if gather.visible is not None:
        logits.masked_fill_(~gather.visible, -torch.inf)
    log_total = logits.logsumexp(3, keepdim=True)
    if call.sinks is not None:
        log_total = log_total.logaddexp(call.sinks[:, None, None])
    weights = logits.sub_(log_total).exp_().view(*by_kv_head, k.size(2))
    return (weights @ v.float()).view(*by_head, -1).to(queries.dtype)


def _read(pool: Tensor, gather: Gather, dtype: torch.dtype) -> Tensor:
    """The pool's rows, as [sequences, KV heads, keys, width]."""
    num_pages, page_size, kv_heads, width = pool.shape
    codes, row = pool.view(torch.uint8) if pool.dtype == FP8 else pool, kv_heads * width
    if pool.stride(1) == row and pool.stride(0) % row == 0:  # then one quick lookup serves
        page_rows = pool.stride(0) // row
        flat = codes.as_strided(((num_pages - 1) * page_rows + page_size, row), (row, 1))
        slots = gather.offsets.add(gather.pages, alpha=page_rows)
        rows = F.embedding(slots, flat).unflatten(2, (kv_heads, width))
    else:
        rows = codes[gather.pages, gather.offsets]
    return (rows.view(FP8).to(dtype) if pool.dtype == FP8 else rows).transpose(1, 2)
