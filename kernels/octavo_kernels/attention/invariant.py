"""Attention whose bits do not depend on the batch, on chunks, or on which kernel has the query.

Keys are dealt to lanes by their position, a run at a time. A query folds each lane's keys in
order, and then joins the lanes in order. Prefill does both in one program; decode gives each lane
to a program of its own. A hidden key changes nothing, so tiles need not begin anywhere special.
"""

from __future__ import annotations

import torch

from octavo_kernels.attention import decode, prefill
from octavo_kernels.attention.call import Call
from octavo_kernels.attention.geometry import PagedGeometry
from octavo_kernels.attention.keys import KernelShape, attend_keys, load_queries, with_value_scale
from octavo_kernels.attention.plan import Planner
from octavo_kernels.attention.prefill import load_tile
from octavo_kernels.attention.softmax import NO_LOGIT, empty_state, store_output, with_sinks
from octavo_kernels.attention.stream_k import own_queries
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.launching import Gpu, ceil_div, launch, padded_width, power_of_two

_LANES, _RUN_KEYS, _MERGED_HEADS = 16, 128, 4
LANES = tl.constexpr(_LANES)


class InvariantLauncher:
    def __init__(self, sizes: PagedGeometry, gpu: Gpu, device: torch.device) -> None:
        self._sizes, self._gpu = sizes, gpu
        tile = prefill.choose_tile(sizes, gpu)
        self._keys = min(tile.keys, decode.choose_tile(sizes).keys, 64)
        most_rows = 64 if sizes.padded_row_bytes <= 512 else 32  # a program has two sums
        self._rows = max(min(tile.rows, most_rows), padded_width(sizes.group))
        self.planner = Planner.whole_tiles(self._rows // sizes.group, sizes.max_batch)
        heads = sizes.max_batch * sizes.max_queries * _LANES, sizes.num_heads
        self._lanes = [
            torch.empty(shape, dtype=torch.float32, device=device)
            for shape in ((*heads, sizes.value_dim), heads, heads)
        ]

    def attend(self, call: Call) -> None:
        sizes, gpu = self._sizes, self._gpu
        shape = KernelShape.of(
            sizes, call.k_pool.stride(), call.v_pool.stride(), call.window, call.soft_cap, True
        )
        # Where a compiler joins a product to a sum differs from kernel to kernel.
        fixed = {"SHAPE": shape, "RUN": _RUN_KEYS, "enable_fp_fusion": False}
        common = call.common_arguments(call.k_pool, call.v_pool)
        if call.plan is not None and len(call.plan.tiles):
            usual_tiles = len(call.q) // self.planner.tile_tokens + gpu.num_sms // sizes.num_groups
            grid = sizes.num_groups, min(len(call.plan.tiles), usual_tiles + 1)
            launch(
                _prefill_kernel, gpu, grid, *common, call.plan.counts, call.plan.tiles,
                ROWS=self._rows, KEYS=self._keys, num_stages=2, **fixed,
            )  # fmt: skip
        if call.lengths is not None and (num_seqs := len(call.lengths)):
            tile = decode.choose_tile(sizes)
            # Twice as many as fit, so that the GPU evens out lanes of different lengths.
            workers = max(2 * tile.programs_per_sm * gpu.num_sms // sizes.num_groups, 1)
            num_queries, num_decoded = call.num_queries, num_seqs * call.num_queries
            rows = decode.choose_rows(sizes, num_queries)
            query_tiles = ceil_div(sizes.group * num_queries, rows)
            lanes_grid = sizes.num_groups, min(workers, num_seqs * _LANES), query_tiles
            launch(
                _lanes_kernel, gpu, lanes_grid,
                *common, call.rows, call.lengths, num_seqs, num_queries, *self._lanes,
                SEQS=1 if num_seqs == 1 else power_of_two(sizes.max_batch), KEYS=self._keys,
                ROWS=rows, num_stages=tile.num_stages, **fixed,
            )  # fmt: skip
            launch(
                _join_kernel, gpu, (num_decoded, ceil_div(sizes.num_heads, _MERGED_HEADS)),
                call.out, call.sinks, call.kv_scales, call.lengths, num_queries, *self._lanes,
                HEADS=_MERGED_HEADS, FILLS_EMPTY=call.plan is None, **fixed,
            )  # fmt: skip


@triton.jit
def _num_lanes(length: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    return tl.minimum((length + RUN - 1) // RUN, LANES)


@triton.jit
def _attend_lane(
    queries: tl.tuple, k_pool: tl.tensor, v_pool: tl.tensor, pages: tl.tensor,
    lane: tl.tensor, first_key: tl.tensor, end_key: tl.tensor,
    SHAPE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, RUN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    state = empty_state(ROWS, SHAPE)
    for start in range(lane * RUN, end_key, LANES * RUN):
        state = attend_keys(
            state, queries, k_pool, v_pool, pages, tl.program_id(0),
            tl.maximum(start, first_key), tl.minimum(start + RUN, end_key), SHAPE, KEYS, True,
        )  # fmt: skip
    return state


@triton.jit
def _joined(first: tl.tuple, second: tl.tuple) -> tl.tuple:
    largest = tl.maximum(first[2], second[2])
    first_share, second_share = tl.exp2(first[2] - largest), tl.exp2(second[2] - largest)
    weighted = first[0] * first_share[:, None] + second[0] * second_share[:, None]
    return weighted, first[1] * first_share + second[1] * second_share, largest


@triton.jit
def _prefill_kernel(
    q: tl.tensor, k_pool: tl.tensor, v_pool: tl.tensor, out: tl.tensor, scale: tl.tensor,
    sinks: tl.tensor, slopes: tl.tensor, kv_scales: tl.tensor,
    table: tl.tensor, table_stride: tl.tensor, counts: tl.tensor, tiles: tl.tensor,
    SHAPE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, RUN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    offsets = tl.arange(0, ROWS) // SHAPE.group
    heads = tl.program_id(0) * SHAPE.group + tl.arange(0, ROWS) % SHAPE.group
    wait_for_previous_kernel(PDL)

    for index in range(tl.program_id(1), tl.load(counts), tl.num_programs(1)):
        first_token, num_tokens, row, position, first_key, end_key, _, _ = load_tile(
            tiles, index, SHAPE
        )
        tokens, live = (first_token + offsets).to(tl.int64), offsets < num_tokens
        queries = load_queries(
            q, tokens, heads, position + offsets, live, k_pool, scale, slopes, kv_scales, SHAPE
        )
        state = empty_state(ROWS, SHAPE)
        for lane in range(_num_lanes(end_key, RUN)):
            lane_state = _attend_lane(
                queries, k_pool, v_pool, table + row * table_stride, lane, first_key, end_key,
                SHAPE, ROWS, KEYS, RUN,
            )  # fmt: skip
            state = _joined(state, lane_state)
        state = with_sinks(with_value_scale(state, kv_scales), sinks, heads, live)
        store_output(state, out, tokens * SHAPE.heads + heads, live, SHAPE)


@triton.jit(do_not_specialize=["num_seqs", "num_queries"])
def _lanes_kernel(
    q: tl.tensor, k_pool: tl.tensor, v_pool: tl.tensor, out: tl.tensor, scale: tl.tensor,
    sinks: tl.tensor, slopes: tl.tensor, kv_scales: tl.tensor,
    table: tl.tensor, table_stride: tl.tensor, rows: tl.tensor, lengths: tl.tensor,
    num_seqs: tl.tensor, num_queries: tl.tensor,
    lane_sums: tl.tensor, lane_totals: tl.tensor, lane_largest: tl.tensor,
    SHAPE: tl.constexpr, SEQS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    RUN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The lanes of all sequences are dealt out to the programs in turn."""
    if num_seqs * LANES <= tl.num_programs(1):
        let_next_kernel_start(PDL)
    seqs = tl.arange(0, SEQS)
    counts = _num_lanes(tl.load(lengths + seqs, seqs < num_seqs, 0), RUN)
    ends = tl.cumsum(counts, 0)
    offsets, heads, live = own_queries(tl.arange(0, ROWS), num_queries, SHAPE)
    channels = tl.arange(0, SHAPE.value_block)[None, :]
    wait_for_previous_kernel(PDL)

    for item in range(tl.program_id(1), tl.sum(counts, 0), tl.num_programs(1)):
        seq = tl.sum((ends <= item).to(tl.int32), 0)
        lane = item - tl.sum(tl.where(ends <= item, counts, 0), 0)
        length, row = tl.load(lengths + seq), seq if rows is None else tl.load(rows + seq)
        tokens, position = seq * num_queries + offsets, length - num_queries
        queries = load_queries(
            q, tokens, heads, position + offsets, live, k_pool, scale, slopes, kv_scales, SHAPE
        )
        first_key = tl.maximum(position + 1 - SHAPE.window, 0) if SHAPE.window else 0
        weighted, total, largest = _attend_lane(
            queries, k_pool, v_pool, table + row * table_stride, lane, first_key, length,
            SHAPE, ROWS, KEYS, RUN,
        )  # fmt: skip
        places = (tokens * LANES + lane).to(tl.int64) * SHAPE.heads + heads
        inside = live[:, None] & (channels < SHAPE.value_dim)
        tl.store(lane_sums + places[:, None] * SHAPE.value_dim + channels, weighted, inside)
        tl.store(lane_totals + places, total, live)
        tl.store(lane_largest + places, largest, live)
    let_next_kernel_start(PDL)


@triton.jit(do_not_specialize=["num_queries"])
def _join_kernel(
    out: tl.tensor, sinks: tl.tensor, kv_scales: tl.tensor,
    lengths: tl.tensor, num_queries: tl.tensor,
    lane_sums: tl.tensor, lane_totals: tl.tensor, lane_largest: tl.tensor,
    SHAPE: tl.constexpr, HEADS: tl.constexpr, FILLS_EMPTY: tl.constexpr, RUN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    channels = tl.arange(0, SHAPE.value_block)[None, :]
    num_lanes = _num_lanes(tl.load(lengths + tl.program_id(0) // num_queries), RUN)
    wait_for_previous_kernel(PDL)

    if (num_lanes > 0) | FILLS_EMPTY:
        state = empty_state(HEADS, SHAPE)
        for first_lane in range(0, num_lanes, 4):
            for ahead in tl.static_range(4):  # so that their loads are in flight together
                live = heads < tl.where(first_lane + ahead < num_lanes, SHAPE.heads, 0)
                places = (token * LANES + first_lane + ahead) * SHAPE.heads + heads
                inside = live[:, None] & (channels < SHAPE.value_dim)
                lane_state = (
                    tl.load(lane_sums + places[:, None] * SHAPE.value_dim + channels, inside, 0.0),
                    tl.load(lane_totals + places, live, 0.0),
                    tl.load(lane_largest + places, live, NO_LOGIT),
                )
                state = _joined(state, lane_state)
        state = with_sinks(with_value_scale(state, kv_scales), sinks, heads, heads < SHAPE.heads)
        store_output(state, out, token * SHAPE.heads + heads, heads < SHAPE.heads, SHAPE)
