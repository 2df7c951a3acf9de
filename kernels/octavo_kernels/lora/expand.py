"""LoRA's second product, added to the projection's outputs, and then their activation."""

from __future__ import annotations

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_activations, check_tensor
from octavo_kernels.dense.activation import activate_twin, activated, activated_width, gated_product
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.lora.plan import LoraPlan
from octavo_kernels.lora.shrink import check_plan, load_tile
from octavo_kernels.lora.weights import RANK_RUN, LoraWeights
from octavo_kernels.type_checks import checks_classes

_RUN = tl.constexpr(RANK_RUN)
_TILES = {16: (256, 8), 64: (128, 8)}  # columns and warps, by a plan's rows


@checks_classes
def lora_expand(
    shrunk: Tensor,
    weights: LoraWeights,
    plan: LoraPlan,
    base: Tensor,
    *,
    activation: str | None = None,
    gated: bool = False,
    limit: float | None = None,
) -> Tensor:
    """Return `activation(base + B @ shrunk)`, with each token's own B. See `activate`.

    `base` [tokens, out] is overwritten, and is itself the result unless that is `gated`.
    """
    if launching.is_checked():
        _check(shrunk, weights, plan, base, activation, gated, limit)
    if (gpu := launching.gpu_of(base.device)) is None:
        _add_twin(shrunk, weights, plan, base)
        if activation is None:
            return base
        out = activate_twin(base, activation, gated, limit)
        return out if gated else base.copy_(out)
    out = launching.allocate_rows(base, len(base), base.size(1) // 2) if gated else base
    widths = (out.size(1),) if gated else weights.widths
    columns, num_warps = _TILES[plan.rows]
    grid = launching.ceil_div(max(widths), columns), len(widths), len(plan.tiles)
    launching.launch(
        _expand_kernel, gpu, grid,
        shrunk, len(base), weights.b, weights.ranks, plan.tiles, base, out,
        SPLITS=len(shrunk), PARTS=len(weights.widths), WIDTHS=widths, OUT=base.size(1),
        RANK=weights.b.size(2), ROWS=plan.rows, COLUMNS=columns,
        ACTIVATION=activation, GATED=gated, LIMIT=limit, num_stages=1,
        **launching.loads_together(num_warps),
    )  # fmt: skip
    return out


def _check(
    shrunk: Tensor,
    weights: LoraWeights,
    plan: LoraPlan,
    base: Tensor,
    activation: str | None,
    gated: bool,
    limit: float | None,
) -> None:
    check_activations("base", base)
    check_tensor("base", base, base.shape, base.dtype, base.device)
    weights.check(None, base.size(1), base.device)
    check_tensor("shrunk", shrunk, (None, len(base), weights.a.size(1)), torch.float32, base.device)
    check_plan(plan, base.device)
    half = activated_width("base", base.size(1), activation, gated, limit)
    if gated and weights.widths not in ((2 * half,), (half, half)):
        raise ValueError("a gated projection's parts must be its two halves, or the whole")


def _add_twin(shrunk: Tensor, weights: LoraWeights, plan: LoraPlan, base: Tensor) -> None:
    for slot, tokens in plan.tokens_by_slot().items():
        if rank := int(weights.ranks[slot]):
            inputs = shrunk[:, tokens].sum(0).to(weights.b.dtype).split(rank, 1)
            parts = zip(inputs, weights.b[slot, :, :rank].split(weights.widths), strict=False)
            base[tokens] += torch.cat([each @ b.T for each, b in parts], 1)


@triton.jit
def _load_run(b: tl.tensor, is_column: tl.tensor, start: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """[run, columns] of B, from the rank `start` on."""
    run = start + tl.arange(0, _RUN)[:, None]
    return tl.load(b + run, is_column & (run < rank), 0.0)


@triton.jit
def _load_splits(
    shrunk: tl.tensor, is_token: tl.tensor, stride: tl.tensor, start: tl.tensor, rank: tl.tensor,
    SPLITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[splits, rows, run], in one trip to memory."""
    splits = tl.arange(0, triton.next_power_of_2(SPLITS))[:, None, None]
    run = start + tl.arange(0, _RUN)[None, :]
    live = (splits < SPLITS) & (is_token & (run < rank))[None]
    return tl.load((shrunk + run)[None] + splits * stride, live, 0.0)


@triton.jit
def _delta(
    first: tl.tuple, shrunk: tl.tensor, is_token: tl.tensor, stride: tl.tensor, b: tl.tensor,
    is_column: tl.tensor, rank: tl.tensor, SPLITS: tl.constexpr, RANK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`first` is the first run of `shrunk` and of B, which are already loaded."""
    DTYPE: tl.constexpr = b.dtype.element_ty
    delta = tl.dot(tl.sum(first[0], 0).to(DTYPE), first[1], input_precision="ieee")
    if RANK > _RUN:
        for start in range(_RUN, rank, _RUN):
            run = _load_run(b, is_column, start, rank)
            inputs = tl.sum(_load_splits(shrunk, is_token, stride, start, rank, SPLITS), 0)
            delta = tl.dot(inputs.to(DTYPE), run, delta, input_precision="ieee")
    return delta


@triton.jit(do_not_specialize=["num_tokens"])
def _expand_kernel(
    shrunk: tl.tensor, num_tokens: tl.tensor, b: tl.tensor, ranks: tl.tensor, tiles: tl.tensor,
    base: tl.tensor, out: tl.tensor,
    SPLITS: tl.constexpr, PARTS: tl.constexpr, WIDTHS: tl.constexpr, OUT: tl.constexpr,
    RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, LIMIT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    slot, rank, tokens = load_tile(tiles, ranks, tl.program_id(2), ROWS)
    part, start, width = tl.program_id(1), 0, WIDTHS[0]
    for index in tl.static_range(1, len(WIDTHS)):
        start += tl.where(part >= index, WIDTHS[index - 1], 0)
        width = tl.where(part >= index, WIDTHS[index], width)
    within = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    columns, is_column, is_token = start + within, within < width, tokens >= 0
    b += (slot * OUT + columns) * RANK
    first = _load_run(b, is_column, 0, rank)
    if GATED:
        b_up = b + OUT // 2 * RANK
        first_up = _load_run(b_up, is_column, 0, rank)
    live, stride = is_token & is_column, num_tokens * (PARTS * RANK)
    shrunk += tokens * (PARTS * RANK) + part * rank
    base += tokens * OUT + columns
    wait_for_previous_kernel(PDL)

    if ((rank > 0) | (ACTIVATION is not None)) & (tl.program_id(0) * COLUMNS < width):
        own = _load_splits(shrunk, is_token, stride, 0, rank, SPLITS), first
        if GATED:
            shrunk_up = shrunk + (PARTS - 1) * rank
            own_up = _load_splits(shrunk_up, is_token, stride, 0, rank, SPLITS), first_up
            up = tl.load(base + OUT // 2, live, 0.0)
        sums = tl.load(base, live, 0.0)
        sums += _delta(own, shrunk, is_token, stride, b, is_column, rank, SPLITS, RANK)
        if GATED:
            up += _delta(own_up, shrunk_up, is_token, stride, b_up, is_column, rank, SPLITS, RANK)
            sums = gated_product(sums, up, ACTIVATION, LIMIT)
        else:
            sums = activated(sums, ACTIVATION)
        tl.store(out + tokens * (OUT // 2 if GATED else OUT) + columns, sums, live)
