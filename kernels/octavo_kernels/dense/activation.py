"""Activation functions, plain or gated."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_activations
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel

_TWINS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "swiglu_oai": lambda x: x * (1.702 * x).sigmoid(),
}
_BLOCK = 1024


def activate(
    x: Tensor, activation: str, *, gated: bool = False, limit: float | None = None
) -> Tensor:
    """Apply "silu", "gelu", "gelu_tanh", "relu" or "swiglu_oai" to `x` [tokens, width].

    If `gated`, a row is [gate | up] and the result, half as wide, is `activation(gate) * up`.
    A `limit` first caps the gate, and the size of up. "swiglu_oai" is gpt-oss's
    `gate * sigmoid(1.702 * gate) * (up + 1)`.
    """
    if launching.is_checked():
        check_activations("x", x)
        activated_width("x", x.size(1), activation, gated, limit)
    gpu = launching.gpu_of(x.device)
    if gpu is None or not len(x):
        return activate_twin(x, activation, gated, limit)
    width = x.size(1) // (1 + gated)
    out = launching.allocate_rows(x, len(x), width)
    launching.launch(
        _activate_kernel, gpu, (len(x) * launching.ceil_div(width, _BLOCK),),
        x, x.stride(0), out,
        WIDTH=width, BLOCK=_BLOCK, ACTIVATION=activation, GATED=gated, LIMIT=limit,
    )  # fmt: skip
    return out


def activated_width(
    name: str, width: int, activation: str | None, gated: bool, limit: float | None
) -> int:
    if limit is not None and not (gated and limit > 0):
        raise ValueError(f"limit must be positive and go with a gated activation, not {limit}")
    if activation not in _TWINS and (gated or activation is not None):
        raise ValueError(f"activation must be one of {', '.join(_TWINS)}, not {activation!r}")
    if gated and width % 2:
        raise ValueError(f"{name} must split evenly into gate and up, but is {width} wide")
    return width // 2 if gated else width


def activate_twin(x: Tensor, activation: str, gated: bool, limit: float | None) -> Tensor:
    if not gated:
        return _TWINS[activation](x)
    gate, up = x.chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return _TWINS[activation](gate).mul_(up + 1 if activation == "swiglu_oai" else up)


@triton.jit
def _sigmoid(x: tl.tensor, SLOPE: tl.constexpr) -> tl.tensor:
    """A third of `tl.sigmoid`'s instructions, since `exp2` and `rsqrt` ignore subnormal numbers."""
    root = tl.rsqrt(1.0 + tl.exp2(x * (-1.4426950408889634 * SLOPE)))
    return root * root


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = x * _sigmoid(x, 1.0)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y)
        x = x * _sigmoid(x + 0.044715 * x * x * x, 1.5957691216057308)
    elif ACTIVATION == "relu":
        x = tl.where(x < 0.0, 0.0, x)
    elif ACTIVATION == "swiglu_oai":
        x = x * _sigmoid(x, 1.702)
    return x


@triton.jit
def gated_product(
    gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    if LIMIT is not None:  # comparisons let NaN through, as the twin does
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    if ACTIVATION == "swiglu_oai":
        up += 1.0
    return activated(gate, ACTIVATION) * up


@triton.jit
def _activate_kernel(
    x: tl.tensor, x_stride: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    LIMIT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    BLOCKS_PER_TOKEN: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS_PER_TOKEN).to(tl.int64)
    channels = tl.program_id(0) % BLOCKS_PER_TOKEN * BLOCK + tl.arange(0, BLOCK)
    inside = channels < WIDTH
    source = x + token * x_stride + channels
    wait_for_previous_kernel(PDL)

    row = tl.load(source, inside, 0.0).to(tl.float32)
    if GATED:
        up = tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
        row = gated_product(row, up, ACTIVATION, LIMIT)
    else:
        row = activated(row, ACTIVATION)
    tl.store(out + token * WIDTH + channels, row, inside)
