"""Causal attention over a paged KV cache, for decode, prefill, or both in one call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.attention import twin
from octavo_kernels.attention.call import Call
from octavo_kernels.attention.gathers import GatherCache
from octavo_kernels.attention.geometry import PagedGeometry
from octavo_kernels.attention.invariant import InvariantLauncher
from octavo_kernels.attention.launcher import Launcher
from octavo_kernels.attention.plan import Chunk, Planner, PlanViews, SharedPrefix
from octavo_kernels.checks import MAX_WINDOW, check_tensor
from octavo_kernels.fp8 import FP8
from octavo_kernels.type_checks import checks_classes

_TWIN_TILE_TOKENS = 256


@dataclass(frozen=True, eq=False)
class PagedBatch:
    """Where one step's queries find their keys. All int32; one batch serves every layer.

    Query `b` of the first `len(lengths)` decodes: it is the last of `lengths[b]` tokens, in the
    pages of `table[rows[b]]`. Length 0 marks padding, or a query that the plan covers. Without
    a plan, padding gets zeros. The contents may change between calls, or replays of a CUDA graph.

    To verify drafts, each of those sequences has `num_queries` consecutive queries instead of one.
    They are its last tokens, and its keys are read once for all of them.
    """

    table: Tensor  # [any, max_pages]
    lengths: Tensor | None = None
    rows: Tensor | None = None  # by default 0, 1, 2...
    plan: Tensor | None = None  # from `PagedAttention.plan`
    num_queries: int = 1
    _gathers: GatherCache = field(default_factory=GatherCache, init=False, repr=False)


class PagedAttention:
    """Owns the scratch memory for one geometry, so that a call allocates nothing.

    If `batch_invariant`, a GPU gives a query the same bits in any batch, decoded or in any chunk.
    """

    @checks_classes
    def __init__(
        self, geometry: PagedGeometry, device: torch.device | str, *, batch_invariant: bool = False
    ) -> None:
        self.geometry = geometry
        self.device = torch.empty(0, device=device).device
        gpu = launching.gpu_of(self.device)
        if batch_invariant and geometry.stored_dtype == FP8:
            raise ValueError("pool_dtype must not be FP8 if batch_invariant")
        launcher = InvariantLauncher if batch_invariant else Launcher
        self._launcher = gpu and launcher(geometry, gpu, self.device)
        twin_planner = Planner.whole_tiles(_TWIN_TILE_TOKENS, geometry.max_batch)
        self._planner = self._launcher.planner if self._launcher else twin_planner

    @checks_classes
    def allocate_pools(self, num_pages: int) -> tuple[Tensor, Tensor]:
        """Unfilled K and V pools, [pages, page_size, KV heads, width], with dense rows."""
        shape = num_pages, self.geometry.page_bytes
        return self.view_pools(torch.empty(shape, dtype=torch.uint8, device=self.device))

    @checks_classes
    def view_pools(self, memory: Tensor, *, transposed: bool = False) -> tuple[Tensor, Tensor]:
        """The same in uint8 `memory` [pages, `geometry.page_bytes`], whose pages may lie apart.

        If `transposed`, a CPU keeps plain keys with their slots innermost, and decodes quicker.
        """
        sizes = self.geometry
        shape = None, sizes.page_bytes
        check_tensor("memory", memory, shape, torch.uint8, self.device, strided_dims=1)
        slots, heads = sizes.page_size, sizes.num_kv_heads

        def as_pool(pages: Tensor) -> Tensor:
            if self._launcher is None:
                return pages.unflatten(1, (slots, heads, -1))
            return pages.unflatten(1, (heads, slots, -1)).transpose(1, 2)

        values, end_of_keys = memory.view(sizes.stored_dtype), slots * heads * sizes.head_dim
        k_pool = as_pool(values[:, :end_of_keys])
        if sizes.latent:
            return k_pool, k_pool[..., : sizes.value_dim]
        if transposed and self._launcher is None and sizes.stored_dtype != FP8:
            k_pool = values[:, :end_of_keys].unflatten(1, (heads, -1, slots)).permute(0, 3, 1, 2)
        return k_pool, as_pool(values[:, end_of_keys:])

    @checks_classes
    def plan(self, spans: Sequence[Chunk | SharedPrefix], num_tokens: int) -> np.ndarray:
        """The host array for `PagedBatch.plan`, for a call with `num_tokens` queries."""
        sizes = self.geometry
        if len(spans) > sizes.max_batch:
            raise ValueError(f"spans must number at most max_batch ({sizes.max_batch})")
        end_token, most_decoded = 0, min(num_tokens, sizes.max_batch * sizes.max_queries)
        for span in sorted(spans):
            if span.first_token < end_token or span.num_tokens < 1 or span.row < 0:
                raise ValueError(f"spans must be apart, not empty and in a table row: {span}")
            end_token = span.first_token + span.num_tokens
            shared = isinstance(span, SharedPrefix)
            if end_token > (most_decoded if shared else num_tokens):
                raise ValueError(f"spans must lie within the call's queries: {span}")
            if shared and span.length % sizes.page_size:
                raise ValueError(f"spans must share whole pages: {span}")
            shortest = 1 if shared else span.num_tokens
            if not shortest <= span.length <= sizes.max_pages * sizes.page_size:
                raise ValueError(f"spans must have a length from {shortest} to max_pages: {span}")
        if not isinstance(self._launcher, Launcher):  # the others read a prefix for each query
            spans = [span for span in spans if isinstance(span, Chunk)]
        return self._planner.plan(spans, num_tokens)

    @checks_classes
    def max_plan_size(self, num_tokens: int) -> int:
        """The length of a buffer that holds any plan for `num_tokens` queries, at its start."""
        return self._planner.max_size(num_tokens)

    @checks_classes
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
        soft_cap: float = 0.0,
        sinks: Tensor | None = None,
        slopes: Tensor | None = None,
        kv_scales: Tensor | None = None,
    ) -> Tensor:
        """Attend `q` [tokens, heads, head_dim] into `out` [tokens, heads, value_dim].

        The queries' own keys are already in the pools. A query sees `window` keys, itself
        included, or all if that is 0. Slots and table entries that no query sees are never read.
        A scaled logit s becomes `soft_cap * tanh(s / soft_cap)`, and then ALiBi takes off the
        head's slope times the key's distance. A head's sink is one more logit, with no value.
        `sinks` and `slopes` are fp32 [heads]. `kv_scales`, fp32 [2], multiply keys and values.
        """
        if batch.plan is not None:
            check_tensor("batch.plan", batch.plan, (None,), torch.int32, self.device)
        call = Call(
            q, k_pool, v_pool, out, batch.table, batch.lengths, batch.rows, batch.num_queries,
            None if batch.plan is None else PlanViews.of(batch.plan, len(q)),
            self.geometry.head_dim**-0.5 if scale is None else scale,
            window if window < MAX_WINDOW else 0, soft_cap, sinks, slopes, kv_scales,
        )  # fmt: skip
        if launching.is_checked():
            self._check_tensors(call)
            self._check_batch(batch, len(q))
            _check_options(call)
        if not len(q):
            return out
        if self._launcher is not None:
            self._launcher.attend(call)
            return out
        twin.attend(call, batch._gathers.get(call), self.geometry.latent)
        return out

    def _check_tensors(self, call: Call) -> None:
        sizes, device = self.geometry, self.device
        heads, pages = (len(call.q), sizes.num_heads), (len(call.k_pool), sizes.page_size)
        check_tensor("q", call.q, (*heads, sizes.head_dim), sizes.dtype, device)
        check_tensor("out", call.out, (*heads, sizes.value_dim), sizes.dtype, device)
        for name, pool, width, strided_dims in (
            ("k_pool", call.k_pool, sizes.head_dim, 4 if self._launcher is None else 3),
            ("v_pool", call.v_pool, sizes.value_dim, 3),
        ):
            shape = *pages, sizes.num_kv_heads, width
            check_tensor(name, pool, shape, sizes.stored_dtype, device, strided_dims=strided_dims)
        if sizes.latent and call.v_pool.data_ptr() != call.k_pool.data_ptr():
            raise ValueError("v_pool must be a view of the first channels of a latent k_pool")
        for name, tensor, size in (
            ("sinks", call.sinks, sizes.num_heads),
            ("slopes", call.slopes, sizes.num_heads),
            ("kv_scales", call.kv_scales, 2),
        ):
            if tensor is not None:
                check_tensor(name, tensor, (size,), torch.float32, device)

    def _check_batch(self, batch: PagedBatch, num_tokens: int) -> None:
        sizes, device = self.geometry, self.device
        table_shape = None, sizes.max_pages
        check_tensor("batch.table", batch.table, table_shape, torch.int32, device, strided_dims=1)
        if not 1 <= batch.num_queries <= sizes.max_queries:
            raise ValueError(
                f"batch.num_queries must be from 1 to max_queries ({sizes.max_queries}), "
                f"not {batch.num_queries}"
            )
        num_seqs = 0 if batch.lengths is None else batch.lengths.numel()
        num_decoded = num_seqs * batch.num_queries
        if batch.plan is None and (batch.lengths is None or num_decoded != num_tokens):
            raise ValueError("batch.lengths must cover every query, as there is no plan")
        if batch.lengths is not None:
            check_tensor("batch.lengths", batch.lengths, (num_seqs,), torch.int32, device)
            if num_seqs > sizes.max_batch or num_decoded > num_tokens:
                raise ValueError(f"batch.lengths has {num_seqs} entries: over max_batch or len(q)")
            if batch.rows is not None:
                check_tensor("batch.rows", batch.rows, (num_seqs,), torch.int32, device)
            elif len(batch.table) < num_seqs:
                raise ValueError(f"batch.table must have {num_seqs} rows, not {len(batch.table)}")


def _check_options(call: Call) -> None:
    if not 0 < call.scale < math.inf:
        raise ValueError(f"scale must be positive and finite, not {call.scale}")
    for name, value in (("window", call.window), ("soft_cap", call.soft_cap)):
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be 0 or more and finite, not {value}")
