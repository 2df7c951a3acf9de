"""Output gates: of attention, of a shared expert, and after the norm of a recurrent layer."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_activations, check_tensor
from octavo_kernels.dense.activation import activated
from octavo_kernels.dense.norm import Norm, standardized
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.type_checks import checks_classes

_BLOCK = 1024


@checks_classes
def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """Return `x * sigmoid(gate)` for `x` [tokens, width] and `gate` [tokens, width or 1].

    The result has the type of `x`, which the gate need not share.
    """
    check_activations("x", x)
    check_activations("gate", gate)
    num_tokens, width = x.shape
    per_token = gate.size(1) == 1
    shape = num_tokens, 1 if per_token else width
    check_tensor("gate", gate, shape, gate.dtype, x.device, strided_dims=1)
    gpu = launching.gpu_of(x.device)
    if gpu is None or not num_tokens:
        return (x * gate.sigmoid()).to(x.dtype)
    out = x.new_empty(x.shape)
    launching.launch(
        _sigmoid_gate_kernel, gpu, (num_tokens, launching.ceil_div(width, _BLOCK)),
        x, x.stride(0), gate, gate.stride(0), out, WIDTH=width, BLOCK=_BLOCK, PER_TOKEN=per_token,
    )  # fmt: skip
    return out


def norm_and_gate(x: Tensor, norm: Norm, gate: Tensor, gpu: launching.Gpu) -> None:
    """In place, for a dense `x` [tokens, heads * head_dim]."""
    head_dim = len(norm.weight)
    heads, block = x.size(1) // head_dim, launching.power_of_two(head_dim)
    launching.launch(
        _norm_and_gate_kernel, gpu, (len(x), launching.ceil_div(heads, 16)),
        x, norm.weight, norm.eps, gate, gate.stride(0),
        HEADS=heads, HEAD_DIM=head_dim, ROWS=16, BLOCK=block,
    )  # fmt: skip


def norm_and_gate_twin(heads: Tensor, norm: Norm, gate: Tensor) -> Tensor:
    """For fp32 `heads` [tokens, heads, head_dim]."""
    normed = F.rms_norm(heads, norm.weight.shape, norm.weight.float(), norm.eps).flatten(1)
    return normed.mul_(F.silu(gate.to(torch.float32))).to(gate.dtype)


@triton.jit
def normed_and_gated(
    heads: tl.tensor, gain: tl.tensor, eps: tl.tensor, gate: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """The fp32 `heads` are zero past `HEAD_DIM`."""
    normed = standardized(heads, None, eps, HEAD_DIM, False) * gain
    return normed * activated(gate.to(tl.float32), "silu")


@triton.jit
def _norm_and_gate_kernel(
    x: tl.tensor, norm_gain: tl.tensor, eps: tl.tensor, gate: tl.tensor, gate_stride: tl.tensor,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.arange(0, BLOCK)[None, :]
    columns, inside = heads * HEAD_DIM + channels, (heads < HEADS) & (channels < HEAD_DIM)
    gain = tl.load(norm_gain + channels, channels < HEAD_DIM, 0.0)
    wait_for_previous_kernel(PDL)

    place = x + token * (HEADS * HEAD_DIM) + columns
    values = tl.load(place, inside, 0.0).to(tl.float32)
    gates = tl.load(gate + token * gate_stride + columns, inside, 0.0)
    tl.store(place, normed_and_gated(values, gain, eps, gates, HEAD_DIM), inside)


@triton.jit
def _sigmoid_gate_kernel(
    x: tl.tensor, x_stride: tl.tensor, gate: tl.tensor, gate_stride: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PER_TOKEN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < WIDTH
    wait_for_previous_kernel(PDL)

    row = tl.load(x + token * x_stride + channels, inside, 0.0)
    gate += token * gate_stride
    gates = tl.load(gate) if PER_TOKEN else tl.load(gate + channels, inside, 0.0)
    tl.store(out + token * WIDTH + channels, row * tl.sigmoid(gates.to(tl.float32)), inside)
