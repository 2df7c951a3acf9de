"""A projection with the norm before it, and the activation or residual sum after it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_activations, check_tensor
from octavo_kernels.dense import cpu, one_row, tiled
from octavo_kernels.dense.activation import activate, activated_width
from octavo_kernels.dense.codes import unpack
from octavo_kernels.dense.epilogue import GATED_RUN, Epilogue
from octavo_kernels.dense.norm import Norm, normalize, normalize_twin
from octavo_kernels.dense.quantized import MXFP4_BLOCK, Matrix, check_matrix, plain

# Calling `linear` with each of these token counts compiles all it can need.
FUSED_ROW_COUNTS = (1, 16, 32, 64, 128, 256, 384, 512, 640, 768)
_ROW_CLASSES, _MANY_ROWS = (16, 32, 64, 128, 256, 512), 4096


def linear(
    x: Tensor,
    weight: Matrix | cpu.Packed,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    activation: str | None = None,
    gated: bool = False,
    limit: float | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Return `activation(norm(x) @ weight.T + bias)` for `x` [tokens, in] and `weight` [out, in].

    If `gated`, the weight's rows are [gate | up], as for `activate`. With `residual`, the result
    is added into it in place and it is returned; it must not overlap `x`. `out_dtype` may be
    float32, for logits.

    On a GPU, fused kernels take whatever they are quicker at, and cuBLAS the rest.
    """
    epilogue = Epilogue(bias, activation, gated, limit, residual is not None)
    packed = None
    if isinstance(weight, cpu.Packed):
        packed, weight = weight, weight.outline
    if launching.is_checked():
        _check(x, weight, norm, epilogue, residual, out_dtype)
    if (gpu := launching.describe(x.device)) is None:
        x = x if norm is None else normalize_twin(x, norm)
        if packed is not None:
            out = packed.multiply(x, bias)
        else:
            out = cpu.multiply(x, plain(weight, x.dtype), bias)
        return _finish(out, epilogue, residual, out_dtype or x.dtype)
    (num_tokens, in_width), out_width = x.shape, weight.shape[0] // (1 + gated)

    def output() -> Tensor:
        if residual is not None:
            return residual
        return launching.allocate_rows(x, num_tokens, out_width, dtype=out_dtype)

    fits = in_width * x.element_size() <= one_row.MAX_ROW_BYTES
    if num_tokens == 1 and fits and not launching.is_batch_invariant():
        one_row.project(x, weight, norm, epilogue, out := output(), gpu)
        return out
    if norm is not None:
        x = normalize(x, norm)
    if num_tokens and (project := _choose_kernel(x, weight, gated, gpu)):
        project(x, weight, epilogue, out := output(), gpu)
        return out
    return _with_cublas(x, plain(weight, x.dtype), epilogue, residual, out_dtype or x.dtype)


def _check(
    x: Tensor,
    weight: Matrix,
    norm: Norm | None,
    epilogue: Epilogue,
    residual: Tensor | None,
    out_dtype: torch.dtype | None,
) -> None:
    check_activations("x", x)
    (num_tokens, in_width), num_rows = x.shape, weight.shape[0]
    bias, activation, gated, limit, _ = epilogue
    check_matrix("weight", weight, (num_rows, in_width), x)
    out_width = activated_width("weight", num_rows, activation, gated, limit)
    if bias is not None:
        check_tensor("bias", bias, (num_rows,), x.dtype, x.device)
    if norm is not None:
        norm.check("norm", in_width, x)
    if residual is not None:
        check_tensor("residual", residual, (num_tokens, out_width), x.dtype, x.device)
    if out_dtype not in (None, x.dtype) and (out_dtype != torch.float32 or residual is not None):
        raise ValueError(f"out_dtype must be x's, or float32 without a residual, not {out_dtype}")


def row_class(num_tokens: int) -> int:
    """The token count that tiles are chosen for. There are few, so few kernels are compiled."""
    return next((count for count in _ROW_CLASSES if num_tokens <= count), _MANY_ROWS)


def _choose_kernel(
    x: Tensor, weight: Matrix, gated: bool, gpu: launching.Gpu
) -> Callable[..., None] | None:
    """None where cuBLAS may be used and is as quick."""
    codes, scales, block = unpack(weight)
    is_invariant = launching.is_batch_invariant()
    needs_tiles, (num_rows, in_width) = scales is not None or is_invariant, weight.shape
    on_hopper = gpu.architecture == 90 and block != MXFP4_BLOCK and _suit_tma(x, codes)
    if on_hopper and not (gated and num_rows % (2 * GATED_RUN)):
        from octavo_kernels.hopper import projection

        may_split = not (gated or is_invariant)
        tile = projection.choose_tile(
            row_class(len(x)), (num_rows, in_width), codes.element_size(), may_split, gpu.num_sms
        )
        if needs_tiles or projection.beats_cublas(len(x), tile, num_rows, in_width, gated):
            return partial(projection.project, tile=tile)
    return tiled.project if needs_tiles else None


def _suit_tma(x: Tensor, codes: Tensor) -> bool:
    aligned = x.stride(0) % 8 == x.data_ptr() % 16 == codes.data_ptr() % 16 == 0
    return aligned and x.stride(0) > 0 and x.element_size() == 2 and x.size(1) % 64 == 0


def _with_cublas(
    x: Tensor,
    weight: Tensor,
    epilogue: Epilogue,
    residual: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    if x.is_cuda and epilogue.bias is None and epilogue.activation is None:
        if residual is not None:
            return residual.addmm_(x, weight.t())
        if out_dtype != x.dtype:
            return torch.mm(x, weight.t(), out_dtype=out_dtype)
    return _finish(F.linear(x, weight, epilogue.bias), epilogue, residual, out_dtype)


def _finish(
    out: Tensor, epilogue: Epilogue, residual: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    _, activation, gated, limit, _ = epilogue
    if activation is not None:
        out = activate(out, activation, gated=gated, limit=limit)
    if residual is not None:
        return residual.add_(out)
    return out if out.dtype == out_dtype else out.to(out_dtype)
