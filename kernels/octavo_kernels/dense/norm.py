"""RMS norm and layer norm, with an optional residual sum in the same pass."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import FLOAT_TYPES, check_activations, check_tensor
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel

_FEW_VALUES = 1 << 14
_SIGNS = {dtype: torch.tensor([[1], [-1]], dtype=dtype, device="cpu") for dtype in FLOAT_TYPES}


class Norm(NamedTuple):
    """RMS norm, or layer norm if `centered`. `weight` and `bias` are [width].

    They have the activations' type, or both are float32.
    """

    weight: Tensor
    eps: float
    bias: Tensor | None = None
    centered: bool = False

    def check(self, name: str, width: int, like: Tensor) -> None:
        dtype = torch.float32 if self.weight.dtype == torch.float32 else like.dtype
        check_tensor(f"{name}.weight", self.weight, (width,), dtype, like.device)
        if self.bias is not None:
            check_tensor(f"{name}.bias", self.bias, (width,), dtype, like.device)

    def check_plain(self, name: str) -> None:
        if self.centered or self.bias is not None:
            raise ValueError(f"{name} must be an RMS norm without bias")


def normalize(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    """Return the norm of each row of `x` [tokens, width].

    With `residual`, add `x` into it in place and return the norm of that sum.
    """
    check_norm_inputs(x, norm, residual)
    gpu = launching.gpu_of(x.device)
    if gpu is None or not len(x):
        return normalize_twin(x, norm, residual)
    _launch(gpu, x, norm, out := launching.allocate_rows(x, *x.shape), residual=residual)
    return out


def add_normalized(x: Tensor, norm: Norm, residual: Tensor, scale: Tensor | None = None) -> Tensor:
    """Make `residual` `(residual + norm(x)) * scale` in place, and return it. `scale` is [1]."""
    check_norm_inputs(x, norm, residual, scale)
    gpu = launching.gpu_of(x.device)
    if gpu is None or not len(x):
        residual.add_(normalize_twin(x, norm))
        return residual if scale is None else residual.mul_(scale)
    _launch(gpu, x, norm, residual, accumulate=True, scale=scale)
    return residual


def check_norm_inputs(
    x: Tensor, norm: Norm, residual: Tensor | None, scale: Tensor | None = None
) -> None:
    check_activations("x", x)
    norm.check("norm", x.size(1), x)
    if residual is not None:
        check_tensor("residual", residual, x.shape, x.dtype, x.device)
    if scale is not None:
        check_tensor("scale", scale, (1,), x.dtype, x.device)


def _launch(
    gpu: launching.Gpu,
    x: Tensor,
    norm: Norm,
    out: Tensor,
    *,
    residual: Tensor | None = None,
    accumulate: bool = False,
    scale: Tensor | None = None,
) -> None:
    block = launching.power_of_two(x.size(1))
    launching.launch(
        _normalize_kernel, gpu, (len(x),),
        x, x.stride(0), residual, norm.weight, norm.bias, norm.eps, scale, out,
        WIDTH=x.size(1), BLOCK=block, CENTERED=norm.centered, ACCUMULATE=accumulate,
        num_warps=min(max(block // 512, 1), 16),
    )  # fmt: skip


def normalize_twin(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    if residual is not None:
        x = residual.add_(x)
    if norm.weight.dtype != x.dtype:
        return normalize_twin(x.float(), norm).to(x.dtype)
    if norm.centered:
        return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
    if type(x) is Tensor and x.is_cpu and not x.requires_grad:
        out = _unit_rows(x, norm.eps) * norm.weight
    else:
        out = F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)
    return out if norm.bias is None else out.add_(norm.bias)


def _unit_rows(x: Tensor, eps: float) -> Tensor:
    """On a CPU `F.rms_norm` is nine ops, with several copies of `x`."""
    if x.numel() <= _FEW_VALUES:  # layer norm is one op, and is the RMS norm of x beside -x
        mirrored = x.unsqueeze(-2) * _SIGNS[x.dtype]
        return torch.layer_norm(mirrored, mirrored.shape[-2:], eps=eps).select(-2, 0)
    exact = x.to(torch.float32, copy=True)
    squares = torch.linalg.vector_norm(exact, dim=-1, keepdim=True).square_()
    return exact.mul_(squares.div_(x.size(-1)).add_(eps).rsqrt_()).to(x.dtype)


@triton.jit
def standardized(
    row: tl.tensor, inside: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, CENTERED: tl.constexpr
) -> tl.tensor:
    """The norm of an fp32 row before its weight. `row` is zero where it is not `inside`."""
    if CENTERED:
        row = tl.where(inside, row - tl.sum(row, -1, keep_dims=True) / WIDTH, 0.0)
    return row * tl.rsqrt(tl.sum(row * row, -1, keep_dims=True) / WIDTH + eps)


@triton.jit
def _normalize_kernel(
    x: tl.tensor, x_stride: tl.tensor, residual: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, eps: tl.tensor, scale: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CENTERED: tl.constexpr, ACCUMULATE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    token = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, BLOCK)
    inside = channels < WIDTH
    gain = tl.load(weight + channels, inside, 0.0)
    factor = 1.0 if scale is None else tl.load(scale)
    targets = out + token * WIDTH + channels
    wait_for_previous_kernel(PDL)

    row = tl.load(x + token * x_stride + channels, inside, 0.0).to(tl.float32)
    if ACCUMULATE:
        before = tl.load(targets, inside, 0.0)
    if residual is not None:
        stream = residual + token * WIDTH + channels
        total = (row + tl.load(stream, inside, 0.0)).to(residual.dtype.element_ty)
        tl.store(stream, total, inside)
        row = total.to(tl.float32)
    row = standardized(row, inside, eps, WIDTH, CENTERED) * gain
    if bias is not None:
        row += tl.load(bias + channels, inside, 0.0)
    if ACCUMULATE:
        row += before
    tl.store(targets, row * factor, inside)
