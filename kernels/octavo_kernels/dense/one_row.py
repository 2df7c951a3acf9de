"""`linear` for one token. Each program holds whole weight rows in registers.

It loads them before it waits for the previous kernel, so memory stays busy between launches.
In a gated projection a program takes gate and up rows alternately.
"""

from __future__ import annotations

from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.dense.activation import activated
from octavo_kernels.dense.norm import Norm, standardized
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel

MAX_ROW_BYTES = 64 << 10


def project(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None,
    activation: str | None,
    gated: bool,
    accumulate: bool,
    out: Tensor,
    gpu: launching.Gpu,
) -> None:
    depth = launching.power_of_two(x.size(1))
    num_rows, num_warps = _choose_tile(len(weight), x.size(1), depth * x.element_size())
    gain, eps, shift, centered = norm or (None, 0.0, None, False)
    launching.launch(
        _one_row_kernel, gpu, (launching.ceil_div(len(weight), num_rows),),
        x, gain, shift, eps, weight, bias, out,
        CENTERED=centered, OUT=out.size(1), IN=x.size(1), ROWS=num_rows, DEPTH=depth,
        ACTIVATION=activation, GATED=gated, ACCUMULATE=accumulate, num_warps=num_warps,
    )  # fmt: skip


def _choose_tile(out_width: int, in_width: int, row_bytes: int) -> tuple[int, int]:
    """Weight rows and warps for a program, from timing 0.6B and 8B decoder layers on an H100."""
    if row_bytes <= 4 << 10:
        return 4, 2
    if out_width > in_width:
        num_rows = max((32 << 10) // row_bytes, 2)
    else:  # it follows a pause in reading, so it holds as much as the registers allow
        num_rows = max(min((128 << 10) // row_bytes, launching.power_of_two(out_width // 256)), 2)
    return num_rows, 16 if num_rows * row_bytes > 64 << 10 else 8


@triton.jit
def _one_row_kernel(
    x: tl.tensor, norm_gain: tl.tensor, norm_shift: tl.tensor, eps: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, out: tl.tensor,
    CENTERED: tl.constexpr, OUT: tl.constexpr, IN: tl.constexpr,
    ROWS: tl.constexpr, DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, ACCUMULATE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(OVERLAP)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    # Rows past the end repeat the last one, to need no mask.
    rows = tl.minimum(rows // 2, OUT - 1) + rows % 2 * OUT if GATED else tl.minimum(rows, OUT - 1)
    channels = tl.arange(0, DEPTH)[None, :]
    inside = channels < IN
    source = weight + rows.to(tl.int64)[:, None] * IN + channels
    held = tl.load(source, inside, 0.0, eviction_policy="evict_first")
    if norm_gain is not None:
        gain = tl.load(norm_gain + channels, inside, 0.0)
    wait_for_previous_kernel(OVERLAP)

    token = tl.load(x + channels, inside, 0.0).to(tl.float32)
    if norm_gain is not None:
        token = standardized(token, inside, eps, IN, CENTERED) * gain
    if norm_shift is not None:
        token += tl.load(norm_shift + channels, inside, 0.0)
    y = tl.sum(held.to(tl.float32) * token, 1)
    if bias is not None:
        y += tl.load(bias + rows)
    if GATED:
        gate, up = tl.split(tl.reshape(y, (ROWS // 2, 2)))
        result = activated(gate, ACTIVATION) * up
    else:
        result = activated(y, ACTIVATION)
    columns = tl.program_id(0) * result.shape[0] + tl.arange(0, result.shape[0])
    if ACCUMULATE:
        result += tl.load(out + columns, columns < OUT, 0.0)
    tl.store(out + columns, result, columns < OUT)
