"""The layouts in which a CPU multiplies by a weight most quickly."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.dense.quantized import Matrix

_BOUND_BY_MEMORY = 96  # tokens. With more, oneDNN has no lead over BLAS in float32


class Prepacked(NamedTuple):
    """A weight in a library's own order, good only for multiplying."""

    outline: Tensor  # has its shape and type, but not its values
    multiply: Callable[[Tensor, Tensor | None], Tensor]  # of activations and a bias
    values: Callable[[], Tensor] | None = None  # if it holds them itself, in place of the weight

    @property
    def shape(self) -> torch.Size:
        return self.outline.shape


def allocate_weight(
    out_width: int, in_width: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """An unfilled [out, in] weight, in the layout that `linear` is quickest with."""
    if dtype == torch.float32 and launching.gpu_of(device) is None:
        # For a few tokens, a CPU's BLAS is over twice as quick with the inputs outermost.
        return torch.empty(in_width, out_width, dtype=dtype, device=device).t()
    return torch.empty(out_width, in_width, dtype=dtype, device=device)


def prepack_weight(weight: Matrix) -> Matrix | Prepacked:
    """What should replace a filled weight, which libraries would otherwise reorder in each call."""
    if not isinstance(weight, Tensor) or launching.gpu_of(weight.device) or not weight.numel():
        return weight
    outline, is_float32 = weight.new_empty(()).expand_as(weight), weight.dtype == torch.float32
    if is_float32 and _has_fbgemm() and _fits_float16(weight):
        # Half the bytes to read. Activations and sums stay float32.
        halves = torch.ops.quantized.linear_prepack_fp16(weight, None)
        return Prepacked(outline, partial(_with_fbgemm, halves), partial(_unpacked, halves))
    if not _has_onednn():
        return weight
    if is_float32:
        token_counts = range(2, _BOUND_BY_MEMORY)
    elif weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        token_counts = range(2, sys.maxsize)
    else:
        return weight
    reordered = torch.ops.mkldnn._reorder_linear_weight(weight)
    return Prepacked(outline, partial(_with_onednn, weight, reordered, token_counts))


def _has_fbgemm() -> bool:
    return (
        torch.backends.quantized.engine in ("x86", "fbgemm")
        and _has(torch.ops.quantized, "linear_prepack_fp16", "linear_unpack_fp16")
        and _has(torch.ops.quantized, "linear_dynamic_fp16")
        and _has(torch._C, "DisableTorchFunction")
    )


def _has_onednn() -> bool:
    names = "_is_mkldnn_bf16_supported", "_reorder_linear_weight", "_linear_pointwise"
    return torch.backends.mkldnn.is_available() and _has(torch.ops.mkldnn, *names)


def _has(module: object, *names: str) -> bool:
    """PyTorch does not document these. Without them, weights are used as they are."""
    return all(hasattr(module, name) for name in names)


def _fits_float16(weight: Tensor) -> bool:
    """To within float32's own rounding, as the weights of 16-bit checkpoints nearly always do."""
    error = weight.half().float().sub_(weight).norm()
    return bool(error <= torch.finfo(torch.float32).eps * weight.norm())


def _with_fbgemm(halves: torch.ScriptObject, x: Tensor, bias: Tensor | None) -> Tensor:
    with torch._C.DisableTorchFunction():  # asking `halves` for overrides costs a small product
        out: Tensor = torch.ops.quantized.linear_dynamic_fp16.op(x, halves)
    return out if bias is None else out.add_(bias)


def _unpacked(halves: torch.ScriptObject) -> Tensor:
    weight: Tensor = torch.ops.quantized.linear_unpack_fp16(halves)[0]
    return weight


def _with_onednn(
    weight: Tensor, reordered: Tensor, token_counts: range, x: Tensor, bias: Tensor | None
) -> Tensor:
    if x.size(0) not in token_counts:
        return multiply(x, weight, bias)
    out: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, reordered, bias, "none", [], "")
    return out


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.dtype != torch.bfloat16 or x.size(0) != 1:
        return F.linear(x, weight, bias)
    # One token is quickest without oneDNN. Its `flags` would cost as much as the product.
    onednn = torch.backends.mkldnn
    was_enabled, onednn.enabled = onednn.enabled, False  # type: ignore[assignment]
    try:
        return F.linear(x, weight, bias)
    finally:
        onednn.enabled = was_enabled
