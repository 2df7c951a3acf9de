"""The norm after Mamba-2's scan. Unlike the delta rule's, it follows the gate and spans heads."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_activations, check_tensor
from octavo_kernels.dense.activation import activated
from octavo_kernels.dense.norm import Norm, standardized
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.type_checks import checks_classes


@checks_classes
def gated_group_norm(x: Tensor, gate: Tensor, norm: Norm, groups: int) -> Tensor:
    """The RMS norm of `x * silu(gate)` [tokens, width], over each of `groups` runs of channels."""
    check_activations("x", x)
    num_tokens, width = x.shape
    check_tensor("gate", gate, x.shape, x.dtype, x.device, strided_dims=1)
    norm.check("norm", width, x)
    norm.check_plain("norm")
    if groups < 1 or width % groups:
        raise ValueError(f"groups must divide the {width} channels, not be {groups}")
    gpu, size = launching.gpu_of(x.device), width // groups
    if gpu is None or not num_tokens:
        gated = (x.float() * F.silu(gate.float())).unflatten(1, (groups, size))
        return (F.rms_norm(gated, [size], eps=norm.eps).flatten(1) * norm.weight).to(x.dtype)
    out, block = launching.allocate_rows(x, *x.shape), launching.power_of_two(size)
    launching.launch(
        _gated_group_norm_kernel, gpu, (num_tokens, groups),
        x, x.stride(0), gate, gate.stride(0), norm.weight, norm.eps, out,
        WIDTH=width, SIZE=size, BLOCK=block, num_warps=min(max(block // 256, 1), 8),
    )  # fmt: skip
    return out


@triton.jit
def _gated_group_norm_kernel(
    x: tl.tensor, x_stride: tl.tensor, gate: tl.tensor, gate_stride: tl.tensor,
    gain: tl.tensor, eps: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    token, offsets = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    channels, inside = tl.program_id(1) * SIZE + offsets, offsets < SIZE
    gains = tl.load(gain + channels, inside, 0.0)
    wait_for_previous_kernel(PDL)

    row = tl.load(x + token * x_stride + channels, inside, 0.0).to(tl.float32)
    gates = tl.load(gate + token * gate_stride + channels, inside, 0.0).to(tl.float32)
    normed = standardized(row * activated(gates, "silu"), None, eps, SIZE, False)
    tl.store(out + token * WIDTH + channels, normed * gains, inside)
