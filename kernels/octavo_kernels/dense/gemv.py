"""`linear` for one token, a GEMV. Each program holds whole weight rows in registers.

It loads them before it waits for the previous kernel, so memory stays busy between launches.
In a gated projection a program takes gate and up rows alternately.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.dense.codes import (
    Scaling,
    code_values,
    group_of,
    load_codes,
    load_group_terms,
    scale_values,
    unpack,
)
from octavo_kernels.dense.epilogue import Epilogue, finished, load_row_terms, weight_rows
from octavo_kernels.dense.formats import Format
from octavo_kernels.dense.norm import Norm, standardized
from octavo_kernels.dense.quantized import Matrix, is_interleaved
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel

MAX_ROW_BYTES = 64 << 10
_RUN = tl.constexpr(8)  # weights in a thread: as many as it has of the token's 16-bit values


class LowRank(NamedTuple):
    """Adds `b[slot] @ shrunk` to the sums."""

    shrunk: Tensor  # fp32 [parts, max rank], with zeros past the slot's rank
    b: Tensor  # [slots, out, max rank], unfilled past the slot's rank
    slot: Tensor  # its first element is the token's slot


def suits(x: Tensor, weight: Matrix) -> bool:
    return suits_token(x) and not is_interleaved(weight)


def suits_token(x: Tensor) -> bool:
    if len(x) != 1 or launching.is_batch_invariant():
        return False
    return x.size(1) * x.element_size() <= MAX_ROW_BYTES


def project(
    x: Tensor,
    weight: Matrix,
    norm: Norm | None,
    epilogue: Epilogue,
    out: Tensor,
    gpu: launching.Gpu,
    chosen: Tensor | None = None,
    low_rank: tuple[LowRank, tuple[int, ...]] | None = None,
) -> None:
    """With `chosen` [1, k], `weight` is a stack, and `out` has a row for each chosen matrix.

    `low_rank` comes with the widths of the parts that each have their own run of `shrunk`.
    """
    adapter, parts = low_rank or (None, ())
    codes, scaling, format = unpack(weight)
    out_width, depth = codes.size(-2), depth_for(x.size(1))
    if chosen is not None:
        num_rows, num_warps = _choose_expert_tile(depth * codes.element_size())
    elif format is not None and depth <= 2048:
        num_rows, num_warps = _rows_in(16 << 10, depth, 8), 4
    else:
        num_rows, num_warps = _choose_tile(out_width, x.size(1), x.itemsize, format)
    gain, eps, shift, centered = norm or (None, 0.0, None, False)
    launching.launch(
        _gemv_kernel, gpu, (launching.ceil_div(out_width, num_rows), len(out)),
        x, gain, shift, eps, chosen, codes, scaling, epilogue.bias, adapter, out,
        CENTERED=centered, MATRICES=1 if chosen is None else len(codes), OUT=out.size(1),
        IN=x.size(1), FORMAT=format, ROWS=num_rows, DEPTH=depth, **epilogue.constants,
        PARTS=parts, RANK=adapter.b.size(2) if adapter else 0,
        num_warps=num_warps,
    )  # fmt: skip


def depth_for(in_width: int) -> int:
    return max(launching.power_of_two(in_width), _RUN.value)


def _choose_tile(
    out_width: int, in_width: int, item_bytes: int, format: Format | None
) -> tuple[int, int]:
    """Weight rows and warps for a program, from timing decoder layers 1,024 to 12,288 wide.

    Every program reads the whole token, and those of a widening projection norm it too. Few warps
    with full registers do that the least often.
    """
    row_bytes = depth_for(in_width) * item_bytes
    if row_bytes <= 4 << 10:
        return _rows_in(8 << 10, row_bytes, 4), 2
    if row_bytes > 32 << 10:
        return 2, 16 if in_width * item_bytes > 48 << 10 else 8
    if format is None and row_bytes == 8 << 10:  # Models 2,304 to 3,584 wide gain up to 3%.
        if in_width < out_width and in_width < depth_for(in_width):
            return 4, 4
        if 2048 < out_width < in_width:
            return 8, 4
    if out_width > in_width:
        num_rows = _rows_in(64 << 10, row_bytes, 4)
        has_groups = format is not None and format.group_size > 0
        warp_bytes = 8 << 10 if has_groups else 16 << 10  # groups' scales need registers too
        return num_rows, num_rows * row_bytes // warp_bytes
    return max(min((64 << 10) // row_bytes, launching.power_of_two(out_width // 256)), 2), 8


def _choose_expert_tile(row_bytes: int) -> tuple[int, int]:
    return _rows_in(32 << 10, row_bytes, 2), 4 if row_bytes <= 4 << 10 else 8


def _rows_in(num_bytes: int, row_bytes: int, fewest: int) -> int:
    return min(max(num_bytes // row_bytes, fewest), 64)


@triton.jit
def hold_codes(
    weight: tl.tensor, rows: tl.tensor, IN: tl.constexpr, DEPTH: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """Whole rows, still encoded."""
    return load_codes(weight, rows, 0, IN, DEPTH, FORMAT, _RUN, "evict_first")


@triton.jit
def hold_terms(
    scaling: Scaling, rows: tl.tensor, IN: tl.constexpr, DEPTH: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tuple:
    """The scale and zero of each thread's run in those rows."""
    groups = group_of(_RUN * tl.arange(0, DEPTH // _RUN), FORMAT)
    return load_group_terms(scaling, rows[:, None], groups[None, :], IN, FORMAT)


@triton.jit
def run_sums(
    codes: tl.tensor, terms: tl.tuple, token: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """Each thread's part [rows, runs] of the held rows' products with `token` [1, depth]."""
    products = code_values(codes, terms[1], FORMAT) * token
    sums = tl.sum(products.reshape(products.shape[0], products.shape[1] // _RUN, _RUN), 2)
    if FORMAT is not None and FORMAT.group_size > 0:
        sums *= scale_values(terms[0], FORMAT)
    return sums


@triton.jit
def load_expert(chosen: tl.tensor, NUM_EXPERTS: tl.constexpr) -> tl.tensor:
    """An expert that exists, whatever the caller chose."""
    return tl.minimum(tl.maximum(tl.load(chosen), 0), NUM_EXPERTS - 1)


@triton.jit
def normed(
    token: tl.tensor, gain: tl.tensor, shift: tl.tensor, eps: tl.tensor, channels: tl.tensor,
    IN: tl.constexpr, CENTERED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """In fp32. The norm's `gain` is loaded already, and is None if there is no norm."""
    token = token.to(tl.float32)
    if gain is not None:
        token = standardized(token, channels < IN, eps, IN, CENTERED) * gain
    if shift is not None:
        token += tl.load(shift + channels, channels < IN, 0.0)
    return token


@triton.jit
def _hold_adapter(
    b: tl.tensor, slot: tl.tensor, rows: tl.tensor, PARTS: tl.constexpr, RANK: tl.constexpr
) -> tl.tuple:
    """These rows of B, and where in `shrunk` their inputs are."""
    within = tl.arange(0, triton.next_power_of_2(RANK))[None, :]
    places, end = within + rows * 0, 0
    for part in tl.static_range(len(PARTS)):
        end += PARTS[part]
        places += tl.where(rows >= end, RANK, 0)
    b += tl.maximum(slot, 0).to(tl.int64) * end * RANK
    return tl.load(b + rows * RANK + within, within < RANK, 0.0), places, within < RANK


@triton.jit
def _gemv_kernel(
    x: tl.tensor, norm_gain: tl.tensor, norm_shift: tl.tensor, eps: tl.tensor, chosen: tl.tensor,
    weight: tl.tensor, scaling: Scaling, bias: tl.tensor, adapter: LowRank, out: tl.tensor,
    CENTERED: tl.constexpr, MATRICES: tl.constexpr, OUT: tl.constexpr, IN: tl.constexpr,
    FORMAT: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, LIMIT: tl.constexpr, ACCUMULATE: tl.constexpr,
    PARTS: tl.constexpr, RANK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    rows = weight_rows(tl.program_id(0) * ROWS + tl.arange(0, ROWS), OUT, GATED, 1)
    if chosen is not None:
        wait_for_previous_kernel(PDL)
        token = tl.load(x + tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH)[None, :] < IN, 0.0)
        rows += load_expert(chosen + tl.program_id(1), MATRICES) * (2 * OUT if GATED else OUT)
        out += tl.program_id(1) * OUT
    let_next_kernel_start(PDL)  # which may therefore read `chosen` before its own wait
    if RANK:  # Loads return in order, so behind the weights this one would hold up B's.
        slot = tl.load(adapter.slot)
    codes = hold_codes(weight, rows, IN, DEPTH, FORMAT)
    terms = hold_terms(scaling, rows, IN, DEPTH, FORMAT)
    factors, shifts = load_row_terms(rows[:, None], scaling.rows, bias)
    channels = tl.arange(0, DEPTH)[None, :]
    inside = channels < IN
    gain = None if norm_gain is None else tl.load(norm_gain + channels, inside, 0.0)
    if RANK:
        b, places, is_used = _hold_adapter(adapter.b, slot, rows[:, None], PARTS, RANK)
    if chosen is None:
        wait_for_previous_kernel(PDL)
        token = tl.load(x + channels, inside, 0.0)
    if RANK:
        shrunk = tl.load(adapter.shrunk + places, is_used, 0.0)

    token = normed(token, gain, norm_shift, eps, channels, IN, CENTERED)
    sums = tl.sum(run_sums(codes, terms, token, FORMAT), 1, keep_dims=True)
    if RANK:
        shifts += tl.sum(tl.where(shrunk == 0.0, 0.0, b * shrunk), 1, keep_dims=True)
    outputs = finished(sums * factors + shifts, ACTIVATION, GATED, LIMIT, 1)
    columns = tl.program_id(0) * outputs.shape[0] + tl.arange(0, outputs.shape[0])[:, None]
    if ACCUMULATE:
        outputs += tl.load(out + columns, columns < OUT, 0.0)
    tl.store(out + columns, outputs, columns < OUT)
