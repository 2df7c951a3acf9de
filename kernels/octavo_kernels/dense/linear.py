"""A projection with the norm before it, and the activation or residual sum after it."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_activations, check_tensor
from octavo_kernels.dense import one_row
from octavo_kernels.dense.activation import activate, activated_width
from octavo_kernels.dense.norm import Norm, normalize
from octavo_kernels.dense.quantized import Matrix, check_matrix, plain

# Calling `linear` with each of these token counts, and a larger one, compiles all it can need.
FUSED_ROW_COUNTS = (1, 16, 32, 64)


def allocate_weight(
    out_width: int, in_width: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """An unfilled [out, in] weight, in the layout that `linear` is quickest with."""
    if dtype == torch.float32 and launching.describe(device) is None:
        # For a few tokens, a CPU's BLAS is over twice as quick with the inputs outermost.
        return torch.empty(in_width, out_width, dtype=dtype, device=device).t()
    return torch.empty(out_width, in_width, dtype=dtype, device=device)


def linear(
    x: Tensor,
    weight: Matrix,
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

    Few tokens are bound by reading the weight, and take fused kernels. Many go to cuBLAS.
    """
    check_activations("x", x)
    num_tokens, in_width = x.shape
    gpu = launching.describe(x.device)
    num_rows = weight.shape[0]
    check_matrix("weight", weight, (num_rows, in_width), x)
    weight = plain(weight, x.dtype)
    out_width = activated_width("weight", num_rows, activation, gated, limit)
    if bias is not None:
        check_tensor("bias", bias, (num_rows,), x.dtype, x.device)
    if norm is not None:
        norm.check("norm", in_width, x)
    if residual is not None:
        check_tensor("residual", residual, (num_tokens, out_width), x.dtype, x.device)
    if out_dtype not in (None, x.dtype) and (out_dtype != torch.float32 or residual is not None):
        raise ValueError(f"out_dtype must be x's, or float32 without a residual, not {out_dtype}")

    if limit is not None and activation is not None:
        out = activate(linear(x, weight, bias, norm=norm), activation, gated=True, limit=limit)
        return out.to(out_dtype or x.dtype) if residual is None else residual.add_(out)
    accumulate = residual is not None

    def output() -> Tensor:
        return x.new_empty(num_tokens, out_width, dtype=out_dtype) if residual is None else residual

    if gpu and num_tokens == 1 and in_width * x.element_size() <= one_row.MAX_ROW_BYTES:
        one_row.project(x, weight, bias, norm, activation, gated, accumulate, out := output(), gpu)
        return out
    if norm is not None:
        x = normalize(x, norm)
    if (
        gpu
        and gpu.architecture == 90
        and 0 < num_tokens <= FUSED_ROW_COUNTS[-1]
        and _suit_tma(x, weight)
    ):
        from octavo_kernels.hopper import few_rows

        if tile := few_rows.choose_tile(num_tokens, num_rows, in_width, gpu.num_sms):
            few_rows.project(
                x, weight, bias, activation, gated, accumulate, out := output(), tile, gpu
            )
            return out
    return _with_torch(x, weight, bias, activation, gated, residual, out_dtype or x.dtype)


def _suit_tma(*matrices: Tensor) -> bool:
    return all(
        m.element_size() == 2 and m.size(1) % 64 == m.stride(0) % 8 == m.data_ptr() % 16 == 0
        for m in matrices
    )


def _with_torch(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    gated: bool,
    residual: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    """The twin, and on a GPU the path for many rows."""
    if x.is_cuda and bias is None and activation is None:
        if residual is not None:
            return residual.addmm_(x, weight.t())
        if out_dtype != x.dtype:
            return torch.mm(x, weight.t(), out_dtype=out_dtype)
    if x.dtype == torch.bfloat16 and x.is_cpu and len(x) == 1:
        # oneDNN repacks the weight on every call, which for one token is most of the work.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            out = F.linear(x, weight, bias)
    else:
        out = F.linear(x, weight, bias)
    if activation is not None:
        out = activate(out, activation, gated=gated)
    return out.to(out_dtype) if residual is None else residual.add_(out)
