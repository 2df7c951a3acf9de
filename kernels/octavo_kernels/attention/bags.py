"""Decode attention's two products on a CPU, as weighted sums of a pool's own rows.

An embedding bag reads rows where they lie, which is two to four times as quick as gathering them.
Values are rows already. For keys, a row is one channel of all a page's slots, so the pool must be
transposed. Both sum in fp32, and round to the pool's type. Logits too large for that are computed
again from gathered pages, in a wider type.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo_kernels.attention.call import Call

# Below it, rounding the logits added at most 6% to four trained models' errors in bfloat16.
_LARGEST_ROUNDED_LOGIT = 32.0


class _Sums(NamedTuple):
    rows: Tensor  # of all bags, end to end
    starts: Tensor  # [bags + 1]
    shape: tuple[int, int]  # of the pool, as rows


class Bags(NamedTuple):
    keys: _Sums  # a bag for each sequence, head and page
    values: _Sums  # a bag for each sequence and head
    pages: Tensor  # [sequences, pages]
    hidden: Tensor  # places in the flat logits, which may hold NaN


def suit_bags(call: Call) -> bool:
    k_pool, v_pool = call.k_pool, call.v_pool
    k_page, k_slot, k_head, k_channel = k_pool.stride()
    return (
        k_pool.dtype == call.q.dtype
        and k_slot == 1
        and len(k_pool) * k_page < 2**31 * min(k_pool.size(1), v_pool.size(3))  # rows are int32
        and all(stride % k_pool.size(1) == 0 for stride in (k_page, k_head, k_channel))
        and all(stride % v_pool.size(3) == 0 for stride in v_pool.stride()[:3])
    )


def plan_bags(call: Call, pages: Tensor, offsets: Tensor, visible: Tensor) -> Bags:
    """`pages` and `offsets` are [sequences, keys], and the keys come in whole pages."""
    (_, page_size, kv_heads, width), heads = call.k_pool.shape, call.q.size(1)
    kv_head = torch.arange(heads)[:, None] // (heads // kv_heads)

    def sums(pool: Tensor, row_width: int, firsts: Tensor, within: Tensor) -> _Sums:
        end = 1 + int(np.dot(np.subtract(pool.shape, 1), pool.stride()))
        rows = (firsts // row_width).int() + (within // row_width).int()
        starts = torch.arange(0, rows.numel() + 1, rows.size(-1), dtype=torch.int32)
        return _Sums(rows.flatten(), starts, (end // row_width, row_width))

    k_page, _, k_head, k_channel = call.k_pool.stride()
    v_page, v_slot, v_head, _ = call.v_pool.stride()
    key_pages = (pages[:, None, ::page_size] * k_page + kv_head * k_head)[..., None]
    value_slots = (pages * v_page + offsets * v_slot)[:, None]
    return Bags(
        sums(call.k_pool, page_size, key_pages, torch.arange(width) * k_channel),
        sums(call.v_pool, call.v_pool.size(3), value_slots, kv_head * v_head),
        pages[:, ::page_size],
        (~visible).expand(-1, heads, -1, -1).flatten().nonzero()[:, 0],
    )


def score(queries: Tensor, k_pool: Tensor, bags: Bags, scale: float) -> Tensor:
    """Logits [sequences, heads, 1, keys] of `queries` [sequences, heads, width]."""
    (num_seqs, heads, width), num_pages = queries.shape, bags.pages.size(1)
    weights = queries.view(-1, 1, width).expand(-1, num_pages, -1) * scale
    logits = _sum(k_pool, bags.keys, weights).view(-1).index_fill_(0, bags.hidden, 0)
    least, most = logits.aminmax()
    if max(-least.item(), most.item()) > _LARGEST_ROUNDED_LOGIT:
        wider = torch.float64 if k_pool.dtype == torch.float32 else torch.float32
        keys = k_pool.permute(0, 2, 3, 1).index_select(0, bags.pages.flatten()).to(wider)
        grouped = queries.view(num_seqs, 1, k_pool.size(2), -1, width).to(wider)
        by_page = grouped @ keys.unflatten(0, (num_seqs, num_pages))
        logits = by_page.permute(0, 2, 3, 1, 4).contiguous().mul_(scale)
    return logits.view(num_seqs, heads, 1, -1)


def mix(weights: Tensor, v_pool: Tensor, bags: Bags) -> Tensor:
    """Values [sequences * heads, width] under `weights` [sequences, heads, 1, keys]."""
    return _sum(v_pool, bags.values, weights)


def _sum(pool: Tensor, sums: _Sums, weights: Tensor) -> Tensor:
    rows = pool.as_strided(sums.shape, (sums.shape[1], 1))
    return torch.embedding_bag(
        rows, sums.rows, sums.starts, False, 0, False, weights.reshape(-1).to(pool.dtype), True
    )[0]
