"""`mix_experts` for one token, in two GEMVs: `dense/gemv.py`'s, and then the down projection."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.dense import gemv
from octavo_kernels.dense.codes import Scaling, unpack
from octavo_kernels.dense.epilogue import Epilogue, load_row_terms
from octavo_kernels.dense.gemv import hold_codes, hold_terms, load_expert, run_sums
from octavo_kernels.dense.norm import Norm
from octavo_kernels.dense.quantized import Matrix, is_interleaved
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel


def suits(x: Tensor, top_k: int, gate_up: Matrix, down: Matrix) -> bool:
    """Whether it can read the weights, and the rows that a program needs fit its registers."""
    if len(x) != 1 or is_interleaved(gate_up) or is_interleaved(down):
        return False
    return max(x.size(1), top_k * down.shape[-1]) * x.element_size() <= gemv.MAX_ROW_BYTES


def mix(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    norm: Norm | None,
    projections: Sequence[tuple[Matrix, Epilogue]],
    out: Tensor,
    gpu: launching.Gpu,
    squares: bool,
) -> None:
    first, (down, epilogue) = projections
    (num_experts, width, inner), top_k = down.shape, chosen.size(1)
    activations = x.new_empty(top_k, inner)
    gemv.project(x, first[0], norm, first[1], activations, gpu, chosen)
    if squares:
        activations.square_()
    codes, scaling, format = unpack(down)
    depth = gemv.depth_for(inner)
    num_rows, num_warps = _choose_tile(top_k, depth)
    launching.launch(
        _down_kernel, gpu, (launching.ceil_div(width, num_rows),),
        activations, chosen, weights, codes, scaling, epilogue.bias, out,
        NUM_EXPERTS=num_experts, TOP_K=top_k, OUT=width, IN=inner, FORMAT=format,
        ROWS=num_rows, DEPTH=depth, ACCUMULATE=epilogue.accumulate,
        **launching.loads_together(num_warps),
    )  # fmt: skip


def _choose_tile(top_k: int, depth: int) -> tuple[int, int]:
    """Output columns and warps for a program."""
    return launching.power_of_two(min(16384 // (top_k * depth), 32)), min(max(depth // 256, 1), 16)


@triton.jit
def _down_kernel(
    activations: tl.tensor, chosen: tl.tensor, weights: tl.tensor,
    weight: tl.tensor, scaling: Scaling, bias: tl.tensor, out: tl.tensor,
    NUM_EXPERTS: tl.constexpr, TOP_K: tl.constexpr, OUT: tl.constexpr, IN: tl.constexpr,
    FORMAT: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, ACCUMULATE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program holds the same few rows of every chosen expert, and so finishes their sum.

    It reads the routing before its wait: the first GEMV has waited before it lets this one start.
    """
    let_next_kernel_start(PDL)
    columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    # Loads of one kind stand together, since what follows a load may have to wait for it.
    rows, codes, terms = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
    row_terms, shares, tokens = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
    for place in tl.static_range(TOP_K):
        rows += (load_expert(chosen + place, NUM_EXPERTS) * OUT + tl.minimum(columns, OUT - 1),)
    for place in tl.static_range(TOP_K):
        codes += (hold_codes(weight, rows[place], IN, DEPTH, FORMAT),)
    for place in tl.static_range(TOP_K):
        terms += (hold_terms(scaling, rows[place], IN, DEPTH, FORMAT),)
        row_terms += (load_row_terms(rows[place][:, None], scaling.rows, bias),)
        shares += (tl.load(weights + place),)
    channels = tl.arange(0, DEPTH)[None, :]
    wait_for_previous_kernel(PDL)

    for place in tl.static_range(TOP_K):
        tokens += (tl.load(activations + place * IN + channels, channels < IN, 0.0),)
    targets, inside = out + columns[:, None], columns[:, None] < OUT
    sums, shifts = 0.0, tl.load(targets, inside, 0.0).to(tl.float32) if ACCUMULATE else 0.0
    for place in tl.static_range(TOP_K):
        own = run_sums(codes[place], terms[place], tokens[place].to(tl.float32), FORMAT)
        sums += shares[place] * row_terms[place][0] * own
        shifts += shares[place] * row_terms[place][1]
    tl.store(targets, tl.sum(sums, 1, keep_dims=True) + shifts, inside)
