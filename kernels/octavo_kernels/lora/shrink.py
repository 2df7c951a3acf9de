"""LoRA's first product: each token times its own adapter's A."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_activations, check_tensor
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.lora.plan import LoraPlan
from octavo_kernels.lora.weights import LoraWeights
from octavo_kernels.type_checks import checks_classes


class _Tile(NamedTuple):
    columns: int  # rows of A
    depth_bytes: int
    num_steps: int
    num_warps: int


# By a plan's rows. Few tokens are bound by latency, so many programs each take one short step.
_TILES = {16: _Tile(16, 2048, 1, 2), 64: _Tile(64, 256, 16, 4)}


@checks_classes
def lora_shrink(x: Tensor, weights: LoraWeights, plan: LoraPlan) -> Tensor:
    """Return float32 [splits, tokens, parts * max rank] for `lora_expand`, which sums the splits.

    Only what a token's adapter uses is written.
    """
    if launching.is_checked():
        check_activations("x", x)
        weights.check(x.size(1), None, x.device)
        check_tensor("weights.a", weights.a, weights.a.shape, x.dtype, x.device)
        check_plan(plan, x.device)
    width = weights.a.size(1)
    if (gpu := launching.gpu_of(x.device)) is None:
        return _twin(x, weights, plan)
    tile = _TILES[plan.rows]
    columns = min(tile.columns, launching.power_of_two(width))
    depth = min(tile.depth_bytes // x.itemsize, launching.padded_width(x.size(1)))
    num_splits = launching.ceil_div(x.size(1), depth * tile.num_steps)
    num_steps = launching.ceil_div(x.size(1), depth * num_splits)
    shrunk = x.new_empty(num_splits, len(x), width, dtype=torch.float32)
    launching.launch(
        _shrink_kernel, gpu, (launching.ceil_div(width, columns), num_splits, len(plan.tiles)),
        x, x.stride(0), len(x), weights.a, weights.ranks, plan.tiles, shrunk,
        IN=x.size(1), WIDTH=width, PARTS=len(weights.widths), ROWS=plan.rows, COLUMNS=columns,
        DEPTH=depth, STEPS=num_steps,
        num_stages=3, **launching.loads_together(tile.num_warps),
    )  # fmt: skip
    return shrunk


def check_plan(plan: LoraPlan, device: torch.device) -> None:
    check_tensor("plan.tiles", plan.tiles, (None, None), torch.int32, device)
    if plan.rows not in _TILES:
        raise ValueError("plan.tiles must come from LoraPlan.on_host")


def _twin(x: Tensor, weights: LoraWeights, plan: LoraPlan) -> Tensor:
    shrunk = x.new_empty(1, len(x), weights.a.size(1), dtype=torch.float32)
    for slot, tokens in plan.tokens_by_slot().items():
        used = len(weights.widths) * int(weights.ranks[slot])
        shrunk[0, tokens, :used] = (x[tokens] @ weights.a[slot, :used].T).float()
    return shrunk


@triton.jit
def load_tile(tiles: tl.tensor, ranks: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """A tile's slot, its rank, which is 0 without an adapter, and its tokens [rows, 1]."""
    entry = tiles + tile * (1 + ROWS)
    slot, tokens = tl.load(entry), tl.load(entry + 1 + tl.arange(0, ROWS))
    rank = tl.load(ranks + slot, slot >= 0, 0) // 16 * 16  # The compiler learns it is aligned.
    return slot.to(tl.int64), rank, tokens[:, None].to(tl.int64)


@triton.jit
def _load(rows: tl.tensor, channels: tl.tensor, is_row: tl.tensor, IN: tl.constexpr) -> tl.tensor:
    return tl.load(rows + channels, is_row & (channels < IN), 0.0)


@triton.jit(do_not_specialize=["num_tokens"])
def _shrink_kernel(
    x: tl.tensor, x_stride: tl.tensor, num_tokens: tl.tensor, a: tl.tensor, ranks: tl.tensor,
    tiles: tl.tensor, shrunk: tl.tensor,
    IN: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STEPS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    slot, rank, tokens = load_tile(tiles, ranks, tl.program_id(2), ROWS)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_used, is_token = columns < PARTS * rank, tokens >= 0
    channels = tl.program_id(1) * (STEPS * DEPTH) + tl.arange(0, DEPTH)
    a += (slot * WIDTH + columns) * IN
    x += tokens * x_stride
    first = _load(a, channels[:, None], is_used, IN)
    wait_for_previous_kernel(PDL)

    if tl.program_id(0) * COLUMNS < PARTS * rank:
        sums = tl.dot(_load(x, channels[None, :], is_token, IN), first, input_precision="ieee")
        for later in range(DEPTH, STEPS * DEPTH, DEPTH):
            inputs = _load(x, channels[None, :] + later, is_token, IN)
            weights = _load(a, channels[:, None] + later, is_used, IN)
            sums = tl.dot(inputs, weights, sums, input_precision="ieee")
        targets = shrunk + (tl.program_id(1) * num_tokens + tokens) * WIDTH + columns
        tl.store(targets, sums, is_token & is_used)
