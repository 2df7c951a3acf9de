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
}
_BLOCK = 1024


def activate(x: Tensor, activation: str, *, gated: bool = False) -> Tensor:
    """Apply "silu", "gelu", "gelu_tanh" or "relu" to `x` [tokens, width].

    If `gated`, a row is [gate | up] and the result, half as wide, is `activation(gate) * up`.
    """
    check_activations("x", x)
    width = activated_width("x", x.size(1), activation, gated)
    gpu = launching.describe(x.device)
    if gpu is None or not len(x):
        return activate_twin(x, activation, gated)
    out = x.new_empty(len(x), width)
    launching.launch(
        _activate_kernel, gpu, (len(x) * launching.ceil_div(width, _BLOCK),),
        x, x.stride(0), out, WIDTH=width, BLOCK=_BLOCK, ACTIVATION=activation, GATED=gated,
    )  # fmt: skip
    return out


def activated_width(name: str, width: int, activation: str | None, gated: bool) -> int:
    if activation not in _TWINS and (gated or activation is not None):
        raise ValueError(f"activation must be one of {', '.join(_TWINS)}, not {activation!r}")
    if gated and width % 2:
        raise ValueError(f"{name} must split evenly into gate and up, but is {width} wide")
    return width // 2 if gated else width


def activate_twin(x: Tensor, activation: str, gated: bool) -> Tensor:
    if not gated:
        return _TWINS[activation](x)
    gate, up = x.chunk(2, -1)
    return _TWINS[activation](gate).mul_(up)


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y)
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0.0, 0.0, x)
    return x


@triton.jit
def _activate_kernel(
    x: tl.tensor, x_stride: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(OVERLAP)
    BLOCKS_PER_TOKEN: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS_PER_TOKEN).to(tl.int64)
    channels = tl.program_id(0) % BLOCKS_PER_TOKEN * BLOCK + tl.arange(0, BLOCK)
    inside = channels < WIDTH
    source = x + token * x_stride + channels
    wait_for_previous_kernel(OVERLAP)

    row = activated(tl.load(source, inside, 0.0).to(tl.float32), ACTIVATION)
    if GATED:
        row *= tl.load(source + WIDTH, inside, 0.0)
    tl.store(out + token * WIDTH + channels, row, inside)
