"""Which slots the twin reads. Planned once for a batch's contents, and used by every layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.attention.bags import Bags, plan_bags, suit_bags
from octavo_kernels.attention.call import Call
from octavo_kernels.attention.plan import Tile

_MAX_GATHERED_KEYS = 8192  # sequences that share pages would otherwise copy them many times at once
_MAX_KEPT_ROWS = 1 << 24  # of a batch's bags. Those past it are listed anew for each layer


class Gather(NamedTuple):
    """Sequences with equally many queries, their keys padded to one length."""

    tokens: slice | Tensor  # [sequences * queries]
    pages: Tensor  # [sequences, keys]; padding repeats a visible key, since others may hold NaN
    offsets: Tensor  # [sequences, keys]
    distances: Tensor | None  # [sequences, 1, queries, keys]: from key to query, for ALiBi
    visible: Tensor | None  # [sequences, 1, queries, keys]; None if all are
    bags: Callable[[], Bags] | None  # if the keys are read where they lie


class _Span(NamedTuple):
    first_token: int
    row: int
    position: int  # of the first query
    first_key: int


class GatherCache:
    """One batch's gathers for each kind of layer, kept while its tensors hold the same numbers.

    Under `unchecked` the numbers are not compared, so new contents then need a new batch.
    """

    def __init__(self) -> None:
        self._contents: list[bytes] = []
        self._by_kind: dict[tuple[object, ...], list[Gather]] = {}

    def get(self, call: Call) -> list[Gather]:
        if launching.is_checked() and (contents := _contents(call)) != self._contents:
            self._contents, self._by_kind = contents, {}
        q, k_pool, v_pool = call.q, call.k_pool, call.v_pool
        pools = k_pool.dtype, k_pool.shape, k_pool.stride(), v_pool.shape, v_pool.stride()
        kind = call.window, call.slopes is None, q.dtype, q.shape, pools
        if kind not in self._by_kind:
            self._by_kind[kind] = _plan_gathers(call)
        return self._by_kind[kind]


def _contents(call: Call) -> list[bytes]:
    """All that gathers are planned from. Of a table, which may be large, only the rows in use."""
    indexes = [each.numpy() for each in (call.lengths, call.rows) if each is not None]
    rows = [indexes[-1] if call.rows is not None else np.arange(indexes[0].size)] if indexes else []
    if call.plan is not None:
        indexes.append(tiles := call.plan.tiles[: int(call.plan.counts[0])].numpy())
        rows.append(tiles[:, Tile._fields.index("row")])
    in_use = np.unique(np.concatenate(rows))
    indexes.append(call.table.numpy()[in_use[(in_use >= 0) & (in_use < len(call.table))]])
    return [each.tobytes() for each in indexes]


def _plan_gathers(call: Call) -> list[Gather]:
    """Batch sequences whose key counts are within a factor of two, so padding stays bounded."""
    table, lengths, rows, plan, window = call.table, call.lengths, call.rows, call.plan, call.window
    page_size = call.k_pool.size(1)
    groups: dict[tuple[int, int], list[_Span]] = defaultdict(list)

    def add(first_token: int, num_tokens: int, row: int, position: int) -> None:
        if not num_tokens <= (length := position + num_tokens) <= table.size(1) * page_size:
            raise ValueError(f"batch.lengths holds {length}: under num_queries or past max_pages")
        if not 0 <= row < len(table):
            raise ValueError(f"batch.table has {len(table)} rows, so there is no row {row}")
        first_key = max(position + 1 - window, 0) if window else 0
        size_class = max(length - first_key, 128).bit_length()
        groups[num_tokens, size_class].append(_Span(first_token, row, position, first_key))

    decode_lengths = [] if lengths is None else lengths.tolist()
    decode_rows = range(len(decode_lengths)) if rows is None else rows.tolist()
    for seq, (length, row) in enumerate(zip(decode_lengths, decode_rows, strict=True)):
        if length:
            add(seq * call.num_queries, call.num_queries, row, length - call.num_queries)
    if plan is not None:
        for tile in map(Tile._make, plan.tiles[: int(plan.counts[0])].tolist()):
            add(tile.first_token, tile.num_tokens, tile.row, tile.position)
    gathers, num_rows = [], 0
    for (num_tokens, size_class), spans in groups.items():
        at_once = max(_MAX_GATHERED_KEYS >> size_class, 1)
        for start in range(0, len(spans), at_once):
            gather = _gather(spans[start : start + at_once], num_tokens, call)
            if gather.bags is not None:
                _, heads, width = call.q.shape
                num_rows += gather.pages.numel() * heads * (page_size + width) // page_size
                if num_rows <= _MAX_KEPT_ROWS:
                    gather = gather._replace(bags=cache(gather.bags))
            gathers.append(gather)
    return gathers


def _gather(spans: list[_Span], num_tokens: int, call: Call) -> Gather:
    table, window, (num_pages, page_size) = call.table, call.window, call.k_pool.shape[:2]
    _, rows, first_positions, first_keys = torch.tensor(spans).T[:, :, None]
    in_bags = num_tokens == 1 and suit_bags(call)
    unit = page_size if in_bags else 1  # bags score whole pages
    positions, starts = first_positions + torch.arange(num_tokens), first_keys // unit * unit
    keys = starts + torch.arange((int((positions[:, -1:] - starts).max()) // unit + 1) * unit)
    query_at, key_at = positions[:, None, :, None], keys[:, None, None, :]
    visible = key_at <= query_at
    if window:
        visible &= key_at > query_at - window
    keys = keys.clamp(first_keys, positions[:, -1:])
    pages, offsets = table[rows, keys // page_size].long(), keys % page_size
    if pages.min() < 0 or pages.max() >= num_pages:
        raise ValueError(f"batch.table holds a live page outside the pool's {num_pages}")
    tokens = [span.first_token + offset for span in spans for offset in range(num_tokens)]
    run = range(tokens[0], tokens[0] + len(tokens))
    return Gather(
        slice(run.start, run.stop) if tokens == list(run) else torch.tensor(tokens),
        pages,
        offsets,
        None if call.slopes is None else query_at - key_at,
        None if visible.all() else visible,
        partial(plan_bags, call, pages, offsets, visible) if in_bags else None,
    )
