"""Joins two branches of a layer, as Gemma 4's MLP and experts, with three norms in one pass."""

from __future__ import annotations

from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.dense.norm import (
    Norm,
    add_normalized,
    check_norm_inputs,
    normalize,
    standardized,
)
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel


def add_branches(
    first: tuple[Tensor, Norm],
    second: tuple[Tensor, Norm],
    norm: Norm,
    residual: Tensor,
    scale: Tensor | None = None,
) -> Tensor:
    """`add_normalized` of the sum of two branches, each [tokens, width] under its own norm.

    All three are RMS norms without bias.
    """
    (a, a_norm), (b, b_norm) = first, second
    for x, each in (first, second, (a, norm)):
        check_norm_inputs(x, each, residual, scale)
        each.check_plain("norm")
    gpu = launching.gpu_of(residual.device)
    if gpu is None or not len(residual):
        return add_normalized(normalize(a, a_norm) + normalize(b, b_norm), norm, residual, scale)
    block = launching.power_of_two(residual.size(1))
    launching.launch(
        _branches_kernel, gpu, (len(residual),),
        a, a.stride(0), *a_norm[:2], b, b.stride(0), *b_norm[:2], *norm[:2], scale, residual,
        WIDTH=residual.size(1), BLOCK=block,
        **launching.loads_together(min(max(block // 512, 1), 16)),
    )  # fmt: skip
    return residual


@triton.jit
def _branches_kernel(
    a: tl.tensor, a_stride: tl.tensor, a_gain: tl.tensor, a_eps: tl.tensor,
    b: tl.tensor, b_stride: tl.tensor, b_gain: tl.tensor, b_eps: tl.tensor,
    gain: tl.tensor, eps: tl.tensor, scale: tl.tensor, residual: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    token = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, BLOCK)
    inside, targets = channels < WIDTH, residual + token * WIDTH + channels
    a_gains = tl.load(a_gain + channels, inside, 0.0)
    b_gains = tl.load(b_gain + channels, inside, 0.0)
    gains = tl.load(gain + channels, inside, 0.0)
    factor = 1.0 if scale is None else tl.load(scale)
    wait_for_previous_kernel(PDL)

    first = tl.load(a + token * a_stride + channels, inside, 0.0).to(tl.float32)
    second = tl.load(b + token * b_stride + channels, inside, 0.0).to(tl.float32)
    before = tl.load(targets, inside, 0.0)
    total = standardized(first, inside, a_eps, WIDTH, False) * a_gains
    total += standardized(second, inside, b_eps, WIDTH, False) * b_gains
    total = standardized(total, inside, eps, WIDTH, False) * gains
    tl.store(targets, (before + total) * factor, inside)
