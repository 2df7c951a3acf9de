"""Projections, and the ways in which checkpoints store them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.errors import StartupError
from octavo.loading.weights import Weights
from octavo_kernels import Norm, linear

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass
class Linear:
    weight: Tensor
    bias: Tensor | None = None

    @classmethod
    def stacked(
        cls, weights: Weights, in_width: int, out_widths: dict[str, int], bias: bool
    ) -> Linear:
        """One projection whose outputs are those of the named ones, side by side."""
        total = sum(out_widths.values())
        layer = cls(weights.matrix(total, in_width), weights.empty(total) if bias else None)
        end = 0
        for name, width in out_widths.items():
            rows = slice(end, end := end + width)
            weights.want(f"{name}.weight", width, in_width, into=layer.weight[rows])
            if layer.bias is not None:
                weights.want(f"{name}.bias", width, into=layer.bias[rows])
        return layer

    @classmethod
    def named(
        cls, weights: Weights, name: str, in_width: int, out_width: int, bias: bool
    ) -> Linear:
        return cls.stacked(weights, in_width, {name: out_width}, bias)

    @classmethod
    def qkv_by_head(
        cls, weights: Weights, name: str, width: int, num_heads: int, bias: bool
    ) -> Linear:
        """Stored as [head][q, k, v]; held as [q, k, v][head]."""
        layer = cls(weights.matrix(3 * width, width), weights.empty(3 * width) if bias else None)
        for suffix, tensor in (("weight", layer.weight), ("bias", layer.bias)):
            if tensor is not None:
                by_head = tensor.unflatten(0, (3, num_heads, -1)).transpose(0, 1)
                weights.want(f"{name}.{suffix}", *tensor.shape, into=by_head)
        return layer

    def __call__(
        self,
        x: Tensor,
        *,
        norm: Norm | None = None,
        activation: str | None = None,
        gated: bool = False,
        residual: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """See `octavo_kernels.linear`."""
        return linear(
            x, self.weight, self.bias,
            norm=norm, activation=activation, gated=gated, residual=residual, out_dtype=out_dtype,
        )  # fmt: skip


def activation_named(hidden_act: str) -> str:
    """The kernels' name for a configuration's activation."""
    if hidden_act not in _ACTIVATIONS:
        raise StartupError(
            f"The activation {hidden_act!r} is not supported: "
            f"choose a model that uses {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[hidden_act]
