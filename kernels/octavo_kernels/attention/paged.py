"""Causal attention over a paged KV cache, for decode, prefill, or both in one call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.attention import twin
from octavo_kernels.attention.geometry import PagedGeometry
from octavo_kernels.attention.launcher import Launcher
from octavo_kernels.attention.plan import Chunk, Planner, PlanViews, SharedPrefix
from octavo_kernels.checks import check_tensor

_TWIN_TILE_TOKENS = 256


@dataclass(frozen=True, eq=False)
class PagedBatch:
    """Where one step's queries find their keys. All int32; one batch serves every layer.

    Query `b` of the first `len(lengths)` decodes: it is the last of `lengths[b]` tokens, in the
    pages of `table[rows[b]]`. Length 0 marks padding, or a query that the plan covers. Without
    a plan, padding gets zeros. Under a CUDA graph the contents may change between replays;
    otherwise make a new batch.
    """

    table: Tensor  # [any, max_pages]
    lengths: Tensor | None = None
    rows: Tensor | None = None  # by default 0, 1, 2...
    plan: Tensor | None = None  # from `PagedAttention.plan`
    _gathers: dict[int, list[twin.Gather]] = field(default_factory=dict, init=False, repr=False)


class PagedAttention:
    """Owns the scratch memory for one geometry, so that a call allocates nothing."""

    def __init__(self, geometry: PagedGeometry, device: torch.device | str) -> None:
        self.geometry = geometry
        self.device = torch.empty(0, device=device).device
        gpu = launching.describe(self.device)
        self._launcher = gpu and Launcher(geometry, gpu, self.device)
        twin_planner = Planner(_TWIN_TILE_TOKENS, 1, geometry.max_batch, 0)
        self._planner = self._launcher.planner if self._launcher else twin_planner

    def allocate_pools(self, num_pages: int) -> tuple[Tensor, Tensor]:
        """Unfilled K and V pools, [pages, page_size, KV heads, width], in the fastest layout."""
        sizes = self.geometry

        def allocate(width: int) -> Tensor:
            empty = partial(torch.empty, dtype=sizes.dtype, device=self.device)
            if self._launcher is None:
                return empty(num_pages, sizes.page_size, sizes.num_kv_heads, width)
            return empty(num_pages, sizes.num_kv_heads, sizes.page_size, width).transpose(1, 2)

        return allocate(sizes.head_dim), allocate(sizes.value_dim)

    def plan(self, spans: Sequence[Chunk | SharedPrefix], num_tokens: int) -> np.ndarray:
        """The host array for `PagedBatch.plan`, for a call with `num_tokens` queries."""
        sizes = self.geometry
        if len(spans) > sizes.max_batch:
            raise ValueError(f"spans must number at most max_batch ({sizes.max_batch})")
        end_token = 0
        for span in sorted(spans):
            if span.first_token < end_token or span.num_tokens < 1 or span.row < 0:
                raise ValueError(f"spans must be apart, not empty and in a table row: {span}")
            end_token = span.first_token + span.num_tokens
            shared = isinstance(span, SharedPrefix)
            if end_token > (min(num_tokens, sizes.max_batch) if shared else num_tokens):
                raise ValueError(f"spans must lie within the call's queries: {span}")
            if shared and span.length % sizes.page_size:
                raise ValueError(f"spans must share whole pages: {span}")
            shortest = 1 if shared else span.num_tokens
            if not shortest <= span.length <= sizes.max_pages * sizes.page_size:
                raise ValueError(f"spans must have a length from {shortest} to max_pages: {span}")
        if self._launcher is None:  # the twin gains nothing from sharing
            spans = [span for span in spans if isinstance(span, Chunk)]
        return self._planner.plan(spans, num_tokens)

    def max_plan_size(self, num_tokens: int) -> int:
        """The length of a buffer that holds any plan for `num_tokens` queries, at its start."""
        return self._planner.max_size(num_tokens)

    def __call__(
        self,
        q: Tensor,
        k_pool: Tensor,
        v_pool: Tensor,
        batch: PagedBatch,
        out: Tensor,
        *,
        scale: float | None = None,
        window: int = 0,
    ) -> Tensor:
        """Attend `q` [tokens, heads, head_dim] into `out` [tokens, heads, value_dim].

        The queries' own keys are already in the pools. A query sees `window` keys, itself
        included, or all if that is 0. Slots and table entries that no query sees are never read.
        """
        scale = self.geometry.head_dim**-0.5 if scale is None else scale
        self._check(q, k_pool, v_pool, batch, out, scale, window)
        plan = None if batch.plan is None else PlanViews.of(batch.plan, len(q))
        if not len(q):
            return out
        work = batch.table, batch.lengths, batch.rows, plan
        if self._launcher is not None:
            self._launcher.attend(q, (k_pool, v_pool), out, *work, scale, window)
            return out
        if window not in batch._gathers:
            batch._gathers[window] = twin.plan_gathers(*work, k_pool, window)
        twin.attend(q, k_pool, v_pool, batch._gathers[window], out.zero_(), scale)
        return out

    def _check(
        self,
        q: Tensor,
        k_pool: Tensor,
        v_pool: Tensor,
        batch: PagedBatch,
        out: Tensor,
        scale: float,
        window: int,
    ) -> None:
        sizes, device, num_tokens = self.geometry, self.device, q.size(0)
        check_tensor("q", q, (num_tokens, sizes.num_heads, sizes.head_dim), sizes.dtype, device)
        check_tensor(
            "out", out, (num_tokens, sizes.num_heads, sizes.value_dim), sizes.dtype, device
        )
        pages = (len(k_pool), sizes.page_size, sizes.num_kv_heads)
        check_tensor(
            "k_pool", k_pool, (*pages, sizes.head_dim), sizes.dtype, device, strided_dims=3
        )
        check_tensor(
            "v_pool", v_pool, (*pages, sizes.value_dim), sizes.dtype, device, strided_dims=3
        )
        table_shape = (len(batch.table), sizes.max_pages)
        check_tensor("batch.table", batch.table, table_shape, torch.int32, device, strided_dims=1)
        if batch.plan is not None:
            check_tensor("batch.plan", batch.plan, (batch.plan.numel(),), torch.int32, device)
        elif batch.lengths is None or len(batch.lengths) != num_tokens:
            raise ValueError("batch.lengths must have an entry for each query, as there is no plan")
        if batch.lengths is not None:
            num_seqs = len(batch.lengths)
            check_tensor("batch.lengths", batch.lengths, (num_seqs,), torch.int32, device)
            if num_seqs > min(sizes.max_batch, num_tokens):
                raise ValueError(f"batch.lengths has {num_seqs} entries: over max_batch or len(q)")
            if batch.rows is not None:
                check_tensor("batch.rows", batch.rows, (num_seqs,), torch.int32, device)
            elif len(batch.table) < num_seqs:
                raise ValueError(f"batch.table must have {num_seqs} rows, not {len(batch.table)}")
        if not 0 < scale < math.inf:
            raise ValueError(f"scale must be positive and finite, not {scale}")
        if window < 0:
            raise ValueError(f"window must be 0 or more, not {window}")
