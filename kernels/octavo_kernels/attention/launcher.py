"""Chooses and launches the attention kernels, and owns the parts that pass between them."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from octavo_kernels.attention import decode, merge, prefill
from octavo_kernels.attention.geometry import PagedGeometry, padded_width
from octavo_kernels.attention.plan import Planner, PlanViews
from octavo_kernels.attention.softmax import KernelShape
from octavo_kernels.launching import Gpu, ceil_div, launch, power_of_two

_LONE_PARTS = 64


class Launcher:
    def __init__(self, sizes: PagedGeometry, gpu: Gpu, device: torch.device) -> None:
        self._sizes, self._gpu = sizes, gpu
        self._prefill_tile = prefill.choose_tile(sizes)
        self._suits_hopper = (
            gpu.architecture == 90
            and sizes.dtype.itemsize == 2
            and sizes.page_size >= 64
            and sizes.group <= 16
            and sizes.head_dim == sizes.value_dim in (64, 128)
        )
        self.planner = Planner(
            tile_tokens=self._prefill_tile.rows // sizes.group,
            num_workers=self._workers(1 if self._suits_hopper else 2),
            max_batch=sizes.max_batch,
            first_part=sizes.max_batch + self._workers(decode.PROGRAMS_PER_SM),
        )
        heads = self.planner.end_part, sizes.num_heads
        self._parts = torch.empty(*heads, sizes.value_dim, dtype=torch.float32, device=device)
        self._part_lse = torch.empty(heads, dtype=torch.float32, device=device)
        self._split_seqs = torch.zeros(sizes.max_batch, 2, dtype=torch.int32, device=device)

    def attend(
        self,
        q: Tensor,
        pools: tuple[Tensor, Tensor],
        out: Tensor,
        table: Tensor,
        lengths: Tensor | None,
        rows: Tensor | None,
        plan: PlanViews | None,
        scale: float,
        window: int,
    ) -> None:
        """Prefill tiles first, then decode, then the merge of whatever either split."""
        k_pool, v_pool = pools
        shape = KernelShape.of(self._sizes, k_pool.stride(), v_pool.stride(), window)
        # A lone query is bound by latency, where the plain kernel is the quicker.
        lone = len(q) == 1 and plan is None
        head_major = k_pool.stride() == v_pool.stride() and k_pool.transpose(1, 2).is_contiguous()
        on_hopper = self._suits_hopper and head_major and not window and not lone
        if on_hopper:
            from octavo_kernels.hopper.pages import describe_pool

            pools = describe_pool(k_pool), describe_pool(v_pool)
        common = q, *pools, out, scale * math.log2(math.e), table, table.stride(0)
        scratch = self._parts, self._part_lse
        counts, merges, tiles = plan or (None, None, None)
        num_seqs = 0 if lengths is None else len(lengths)
        num_tiles = 0 if tiles is None else len(tiles)
        if num_tiles:
            self._prefill((*common, counts, tiles, *scratch), shape, len(q), num_tiles, on_hopper)
        if num_seqs:
            work = rows, lengths, num_seqs, merges
            self._decode(
                (*common, *work, *scratch, self._split_seqs), shape, on_hopper, num_tiles > 0
            )
        # A lone sequence has a part in every worker; otherwise sequences have a few each.
        heads, parts_at_once = (1, _LONE_PARTS) if lone else (4, 8)
        grid = min(len(q), merge.MAX_TOKEN_PROGRAMS), ceil_div(self._sizes.num_heads, heads)
        launch(
            merge.merge_kernel, self._gpu, grid,
            out, *scratch, lengths, self._split_seqs, num_seqs, counts, merges,
            SHAPE=shape, HEADS=heads, PARTS=parts_at_once, num_stages=1,
        )  # fmt: skip

    def _workers(self, programs_per_sm: int) -> int:
        return max(programs_per_sm * self._gpu.num_sms // self._sizes.num_kv_heads, 1)

    def _prefill(
        self,
        args: tuple[Any, ...],
        shape: KernelShape,
        num_tokens: int,
        max_tiles: int,
        on_hopper: bool,
    ) -> None:
        kv_heads, tile = self._sizes.num_kv_heads, self._prefill_tile
        if on_hopper:
            from octavo_kernels.hopper.prefill import hopper_prefill_kernel

            programs = min(max_tiles * kv_heads, self._gpu.num_sms)
            launch(hopper_prefill_kernel, self._gpu, (programs,), *args, SHAPE=shape, maxnreg=168)
        else:
            usual_tiles = num_tokens // self.planner.tile_tokens + self.planner.num_workers
            launch(
                prefill.prefill_kernel, self._gpu, (kv_heads, min(max_tiles, usual_tiles)), *args,
                SHAPE=shape, ROWS=tile.rows, KEYS=tile.keys, num_warps=tile.num_warps, num_stages=2,
            )  # fmt: skip

    def _decode(
        self, args: tuple[Any, ...], shape: KernelShape, on_hopper: bool, after_prefill: bool
    ) -> None:
        sizes = self._sizes
        seqs, heads = power_of_two(sizes.max_batch), padded_width(sizes.group)
        if on_hopper:
            from octavo_kernels.hopper.decode import PROGRAMS_PER_SM, hopper_decode_kernel

            grid = sizes.num_kv_heads, self._workers(PROGRAMS_PER_SM)
            launch(
                hopper_decode_kernel, self._gpu, grid, *args,
                SHAPE=shape, SEQS=seqs, COLUMNS=heads, BESIDE_PREFILL=after_prefill, maxnreg=80,
            )  # fmt: skip
        else:
            workers = self._workers(decode.PROGRAMS_PER_SM)
            if workers % _LONE_PARTS <= workers // 16:  # not worth another pass of the merge
                workers -= workers % _LONE_PARTS
            grid = sizes.num_kv_heads, workers
            launch(
                decode.decode_kernel, self._gpu, grid, *args,
                SHAPE=shape, SEQS=seqs, ROWS=heads, KEYS=decode.tile_keys(sizes), num_stages=3,
            )  # fmt: skip
