"""Rounds tokens to FP8 for FP8 tensor cores, with the norm before it in the same pass.

Each token has one scale, which maps its largest value to the largest code. E4M3 keeps its full
precision down to 1/28,672 of that, so finer scales would gain next to nothing.
"""

from __future__ import annotations

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.dense.formats import Format
from octavo_kernels.dense.norm import Norm, normalize, standardized
from octavo_kernels.dense.quantized import Matrix, Quantized
from octavo_kernels.fp8 import FP8, FP8_MAX, to_fp8
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel

_MAX, _TINY = tl.constexpr(FP8_MAX), tl.constexpr(torch.finfo(torch.float32).tiny)
_PROGRAM_VALUES = 2048


def wants_fp8_inputs(weight: Matrix) -> bool:
    return isinstance(weight, Quantized) and weight.format.fp8_inputs


def prepare_inputs(x: Tensor, norm: Norm | None, in_fp8: bool, gpu: launching.Gpu) -> Matrix:
    """`norm(x)`, rounded as by `Quantized.nearest` if `in_fp8`."""
    if not in_fp8:
        return x if norm is None else normalize(x, norm)
    num_tokens, width = x.shape
    codes = launching.allocate_rows(x, num_tokens, width, dtype=FP8)
    scales = x.new_empty(num_tokens, 1, dtype=torch.float32)
    block = launching.power_of_two(width)
    rows = max(_PROGRAM_VALUES // block, 1)
    gain, eps, shift, centered = norm or (None, 0.0, None, False)
    launching.launch(
        _quantize_kernel, gpu, (launching.ceil_div(num_tokens, rows),),
        x, x.stride(0), num_tokens, gain, shift, eps, codes, scales,
        WIDTH=width, ROWS=rows, BLOCK=block, CENTERED=centered,
        num_warps=min(rows * block // 512, 16),
    )  # fmt: skip
    return Quantized(codes, scales, Format.FP8_ROWS)


@triton.jit(do_not_specialize=["num_tokens"])
def _quantize_kernel(
    x: tl.tensor, x_stride: tl.tensor, num_tokens: tl.tensor,
    norm_gain: tl.tensor, norm_shift: tl.tensor, eps: tl.tensor,
    codes: tl.tensor, scales: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, CENTERED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    tokens = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    channels = tl.arange(0, BLOCK)[None, :]
    inside, live = channels < WIDTH, tokens < num_tokens
    if norm_gain is not None:
        gain = tl.load(norm_gain + channels, inside, 0.0)
    wait_for_previous_kernel(PDL)

    values = tl.load(x + tokens * x_stride + channels, inside & live, 0.0).to(tl.float32)
    if norm_gain is not None:
        values = standardized(values, inside, eps, WIDTH, CENTERED) * gain
    if norm_shift is not None:
        values += tl.load(norm_shift + channels, inside, 0.0)
    scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True) / _MAX, _TINY)
    tl.store(codes + tokens * WIDTH + channels, to_fp8(values * (1.0 / scale)), inside & live)
    tl.store(scales + tokens, scale, live)
