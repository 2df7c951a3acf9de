"""A projection with the norm before it, and the activation or residual sum after it."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_activations, check_tensor
from octavo_kernels.dense import cpu, gemv, tiled
from octavo_kernels.dense.activation import activate, activated_width
from octavo_kernels.dense.epilogue import Epilogue
from octavo_kernels.dense.fp8_inputs import prepare_inputs, wants_fp8_inputs
from octavo_kernels.dense.hopper_tiles import (
    MAX_NIBBLE_TOKENS,
    beats_cublas,
    choose_tile,
    gemv_beats_matmul,
    operands_of,
    row_class,
    suits_hopper,
)
from octavo_kernels.dense.norm import Norm, normalize, normalize_twin
from octavo_kernels.dense.quantized import (
    Matrix,
    Quantized,
    check_matrix,
    dequantized,
    is_interleaved,
)

# Calling `linear` with each of these token counts compiles all it can need.
FUSED_ROW_COUNTS = (1, 8, 16, 32, 64, 128, 256, 384, 512, 640, 768, 2304)


def linear(
    x: Tensor,
    weight: Matrix | cpu.Prepacked,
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

    If `gated`, the weight's rows are [gate | up], as for `activate`, which also explains `limit`.
    With `residual`, the result is added into it in place and it is returned; it must not overlap
    `x`. `out_dtype` may be float32, for logits.

    On a GPU, fused kernels take whatever they are quicker at, and cuBLAS the rest.
    """
    epilogue = Epilogue(bias, activation, gated, limit, residual is not None)
    packed = None
    if isinstance(weight, cpu.Prepacked):
        packed, weight = weight, weight.outline
    if launching.is_checked():
        _check(x, weight, norm, epilogue, residual, out_dtype)
    if (gpu := launching.gpu_of(x.device)) is None:
        x = x if norm is None else normalize_twin(x, norm)
        if wants_fp8_inputs(weight):
            x = Quantized.nearest(x).dequantize(x.dtype)
        if packed is not None:
            out = packed.multiply(x, bias)
        else:
            out = cpu.multiply(x, dequantized(weight, x.dtype), bias)
        return _finish(out, epilogue, residual, out_dtype or x.dtype)
    num_tokens, out_width = len(x), weight.shape[0] // (1 + gated)

    def output() -> Tensor:
        if residual is not None:
            return residual
        return launching.allocate_rows(x, num_tokens, out_width, dtype=out_dtype)

    is_invariant = launching.is_batch_invariant()
    if not num_tokens:
        return output()
    if gemv.suits(x, weight):
        gemv.project(x, weight, norm, epilogue, out := output(), gpu)
        return out
    on_hopper = suits_hopper(x, weight, gated, gpu)
    is_few = num_tokens <= MAX_NIBBLE_TOKENS and not is_invariant
    if on_hopper and is_few and is_interleaved(weight):
        _project_nibbles(x, weight, norm, epilogue, out := output(), gpu)
        return out
    for_cublas = weight if isinstance(weight, Tensor) and not is_invariant else None
    if on_hopper:
        from octavo_kernels.dense.hopper import projection

        operands = operands_of(weight)
        most_tokens, may_fold = row_class(num_tokens), not is_invariant
        tile = choose_tile(most_tokens, weight.shape, operands, may_fold, gpu.num_sms)
        if for_cublas is None or beats_cublas(num_tokens, tile, weight.shape, gated):
            inputs = prepare_inputs(x, norm, operands.in_fp8, gpu)
            projection.project(inputs, weight, epilogue, out := output(), gpu, tile)
            return out
    if norm is not None:
        x = normalize(x, norm)
    if for_cublas is not None:
        return _with_cublas(x, for_cublas, epilogue, residual, out_dtype or x.dtype)
    tiled.project(x, weight, epilogue, out := output(), gpu)
    return out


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


def _project_nibbles(
    x: Tensor,
    weight: Matrix,
    norm: Norm | None,
    epilogue: Epilogue,
    out: Tensor,
    gpu: launching.Gpu,
) -> None:
    from octavo_kernels.dense.hopper import nibble_gemv, nibble_matmul

    if gemv.suits_token(x) and gemv_beats_matmul(weight.shape):
        nibble_gemv.project(x, weight, norm, epilogue, out, gpu)
    else:  # A fused norm would be repeated in every program, and gains nothing here.
        nibble_matmul.project(x if norm is None else normalize(x, norm), weight, epilogue, out, gpu)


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
