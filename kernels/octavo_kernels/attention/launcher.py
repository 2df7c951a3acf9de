"""Chooses and launches the attention kernels, and owns the parts that pass between them."""

from __future__ import annotations

from typing import Any

import torch

from octavo_kernels.attention import decode, merge, prefill
from octavo_kernels.attention.call import Call
from octavo_kernels.attention.geometry import PagedGeometry
from octavo_kernels.attention.keys import KernelShape
from octavo_kernels.attention.plan import Planner
from octavo_kernels.launching import Gpu, ceil_div, launch, padded_width, power_of_two

_LONE_PARTS = 64  # that the merge reads in one pass, if the batch is a lone sequence
_MOST_PROGRAMS_PER_SM = 4


class Launcher:
    def __init__(self, sizes: PagedGeometry, gpu: Gpu, device: torch.device) -> None:
        self._sizes, self._gpu = sizes, gpu
        self._prefill_tile = prefill.choose_tile(sizes, gpu)
        self._decode_tile = decode.choose_tile(sizes)
        self._hopper_decodes = self._hopper_prefills = False
        if gpu.runs_hopper_kernels:
            from octavo_kernels.attention.hopper.pages import suits_decode, suits_prefill

            self._hopper_decodes, self._hopper_prefills = suits_decode(sizes), suits_prefill(sizes)
        tile_rows = self._prefill_tile.rows
        if self._hopper_prefills:
            from octavo_kernels.attention.hopper.prefill_tiling import choose_tiling

            # A plan does not know which kernel will take it, so the plain one must hold its tiles.
            tile_rows = choose_tiling(sizes).rows
            if tile_rows > self._prefill_tile.rows:
                self._prefill_tile = prefill.PrefillTile(power_of_two(tile_rows), 64, 8, 2)
        self.planner = Planner(
            tile_tokens=tile_rows // sizes.group,
            num_workers=self._workers(1 if self._hopper_prefills else 2),
            max_batch=sizes.max_batch,
            first_part=(sizes.max_batch + self._workers(_MOST_PROGRAMS_PER_SM)) * sizes.max_queries,
            max_queries=sizes.max_queries,
        )
        heads = self.planner.end_part, sizes.num_heads
        self._parts = torch.empty(*heads, sizes.value_dim, dtype=torch.float32, device=device)
        self._part_lse = torch.empty(heads, dtype=torch.float32, device=device)
        self._split_seqs = torch.zeros(sizes.max_batch, 2, dtype=torch.int32, device=device)

    def attend(self, call: Call) -> None:
        """Prefill tiles first, then decode, then the merge of whatever either split."""
        sizes, num_tokens = self._sizes, len(call.q)
        shape = KernelShape.of(
            sizes, call.k_pool.stride(), call.v_pool.stride(), call.window, call.soft_cap
        )
        # A lone sequence is bound by latency, where the plain kernel is the quicker.
        lone = num_tokens == call.num_queries and call.plan is None
        plain = call.common_arguments(call.k_pool, call.v_pool)
        scratch = self._parts, self._part_lse
        counts, merges, tiles = call.plan or (None, None, None)
        num_seqs = 0 if call.lengths is None else len(call.lengths)
        num_tiles = 0 if tiles is None else len(tiles)
        on_hopper = not lone and self._suits_hopper(call)
        hopper_prefills = on_hopper and self._hopper_prefills and num_tiles > 0
        if hopper_prefills:
            self._hopper_prefill(call, (counts, tiles, *scratch), shape, num_tiles)
        elif num_tiles:
            self._prefill((*plain, counts, tiles, *scratch), shape, num_tokens, num_tiles)
        decodes = call.rows, call.lengths, num_seqs, call.num_queries
        work = *decodes, merges, *scratch, self._split_seqs
        if num_seqs and on_hopper and self._hopper_decodes:
            self._hopper_decode(call, work, shape, hopper_prefills)
        elif num_seqs:
            self._decode((*plain, *work), shape, call.num_queries, lone)
        self._merge(call, shape, num_seqs, lone)

    def _workers(self, programs_per_sm: int) -> int:
        return max(programs_per_sm * self._gpu.num_sms // self._sizes.num_groups, 1)

    def _decode_grid(self, programs_per_sm: int, rows: int, num_queries: int) -> list[int]:
        query_tiles = ceil_div(self._sizes.group * num_queries, rows)
        workers = max(self._workers(programs_per_sm) // query_tiles, 1)
        return [self._sizes.num_groups, workers, query_tiles]

    def _suits_hopper(self, call: Call) -> bool:
        if not (self._hopper_decodes or self._hopper_prefills) or call.slopes is not None:
            return False
        from octavo_kernels.attention.hopper.pages import consist_of_runs, suits_window

        return suits_window(call.window) and consist_of_runs(self._sizes, call.k_pool, call.v_pool)

    def _prefill(
        self, args: tuple[Any, ...], shape: KernelShape, num_tokens: int, max_tiles: int
    ) -> None:
        tile = self._prefill_tile
        usual_tiles = num_tokens // self.planner.tile_tokens + self.planner.num_workers
        grid = self._sizes.num_groups, min(max_tiles, usual_tiles)
        launch(
            prefill.prefill_kernel, self._gpu, grid, *args, SHAPE=shape,
            ROWS=tile.rows, KEYS=tile.keys, num_warps=tile.num_warps, num_stages=tile.num_stages,
        )  # fmt: skip

    def _decode(
        self, args: tuple[Any, ...], shape: KernelShape, num_queries: int, lone: bool
    ) -> None:
        sizes, tile = self._sizes, self._decode_tile
        rows = decode.choose_rows(sizes, num_queries)
        most_per_sm = 2 if rows > padded_width(sizes.group) else 3 if lone else 4
        grid = self._decode_grid(min(tile.programs_per_sm, most_per_sm), rows, num_queries)
        if grid[1] % _LONE_PARTS <= grid[1] // 16:  # not worth another pass of the merge
            grid[1] -= grid[1] % _LONE_PARTS
        launch(
            decode.decode_kernel, self._gpu, tuple(grid), *args,
            SHAPE=shape, SEQS=1 if lone else power_of_two(sizes.max_batch),
            ROWS=rows, KEYS=tile.keys, num_warps=tile.num_warps, num_stages=tile.num_stages,
        )  # fmt: skip

    def _merge(self, call: Call, shape: KernelShape, num_seqs: int, lone: bool) -> None:
        """A lone sequence has a part in every worker; otherwise sequences have a few each."""
        sizes, num_tokens = self._sizes, len(call.q)
        counts, merges, _ = call.plan or (None, None, None)
        heads = 1 if num_tokens <= merge.FEW_TOKENS else 4
        channels = min(padded_width(sizes.value_dim), 128)
        grid = (
            min(num_tokens, merge.MAX_TOKEN_PROGRAMS),
            ceil_div(sizes.num_heads, heads),
            ceil_div(sizes.value_dim, channels),
        )
        launch(
            merge.merge_kernel, self._gpu, grid,
            call.out, call.sinks, self._parts, self._part_lse,
            call.lengths, self._split_seqs, num_seqs, call.num_queries, counts, merges,
            SHAPE=shape, HEADS=heads, PARTS=_LONE_PARTS if lone else 4, CHANNELS=channels,
            num_warps=4 if lone else heads, num_stages=1,
        )  # fmt: skip

    def _hopper_prefill(
        self, call: Call, work: tuple[Any, ...], shape: KernelShape, max_tiles: int
    ) -> None:
        from octavo_kernels.attention.hopper.pages import describe_pools
        from octavo_kernels.attention.hopper.prefill import hopper_prefill_kernel
        from octavo_kernels.attention.hopper.prefill_tiling import choose_tiling

        sizes, tiling = self._sizes, choose_tiling(self._sizes, call.window)
        pools = describe_pools(sizes, call.k_pool, call.v_pool, tiling.channels)
        programs = min(max_tiles * sizes.num_groups, self._gpu.num_sms)
        launch(
            hopper_prefill_kernel, self._gpu, (programs,), *call.common_arguments(*pools), *work,
            SHAPE=shape, TILING=tiling.constants(), maxnreg=tiling.registers,
        )  # fmt: skip

    def _hopper_decode(
        self, call: Call, work: tuple[Any, ...], shape: KernelShape, beside_prefill: bool
    ) -> None:
        from octavo_kernels.attention.hopper.decode import (
            choose_columns,
            choose_occupancy,
            hopper_decode_kernel,
        )
        from octavo_kernels.attention.hopper.pages import describe_pools

        sizes = self._sizes
        pools = call.k_pool, call.v_pool
        args = *call.common_arguments(*describe_pools(sizes, *pools)), *work, *pools
        columns = choose_columns(sizes, call.num_queries)
        occupancy = choose_occupancy(sizes, columns, beside_prefill)
        programs_per_sm, stages, in_flight, registers = occupancy
        grid = self._decode_grid(programs_per_sm, columns, call.num_queries)
        launch(
            hopper_decode_kernel, self._gpu, tuple(grid), *args,
            SHAPE=shape, SEQS=power_of_two(sizes.max_batch), COLUMNS=columns,
            STAGES=stages, IN_FLIGHT=in_flight, BESIDE_PREFILL=beside_prefill, maxnreg=registers,
        )  # fmt: skip
