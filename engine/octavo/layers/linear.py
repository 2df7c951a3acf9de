"""Projections, and the ways in which checkpoints store them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.errors import StartupError
from octavo.loading.weights import Convert, Weights
from octavo_kernels import Norm, linear
from octavo_kernels.dense.quantized import Matrix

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
    """The constructors hold the weight in the checkpoint's number format, where they can."""

    weight: Matrix
    bias: Tensor | None = None

    @classmethod
    def stacked(
        cls,
        weights: Weights,
        in_width: int,
        out_widths: dict[str, int],
        bias: bool,
        reorder: dict[str, Convert] | None = None,
    ) -> Linear:
        """One projection whose outputs are those of the named ones, side by side.

        `reorder` gives some of them a function that permutes a tensor's first dimension.
        """
        total = sum(out_widths.values())
        format = weights.format_of(f"{name}.weight" for name in out_widths)
        matrix = weights.projection(format, total, in_width)
        layer = cls(matrix, weights.empty(total) if bias else None)
        end = 0
        for name, width in out_widths.items():
            rows, convert = slice(end, end := end + width), (reorder or {}).get(name)
            weights.want_rows(f"{name}.weight", width, in_width, into=matrix[rows], convert=convert)
            if layer.bias is not None:
                weights.want(f"{name}.bias", width, into=layer.bias[rows], convert=convert)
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
        return cls.stacked(weights, width, {name: 3 * width}, bias, {name: by_part(num_heads, 3)})

    @classmethod
    def transposed(
        cls, weights: Weights, name: str, in_width: int, out_width: int, bias: bool
    ) -> Linear:
        """Stored as [in, out]."""
        key = f"{name}.weight"
        matrix = weights.projection(weights.format_of([key], transposed=True), out_width, in_width)
        weights.want_rows(key, in_width, out_width, into=matrix, convert=torch.t)
        return cls(matrix, weights.want(f"{name}.bias", out_width) if bias else None)

    def __call__(
        self,
        x: Tensor,
        *,
        norm: Norm | None = None,
        activation: str | None = None,
        gated: bool = False,
        limit: float | None = None,
        residual: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """See `octavo_kernels.linear`."""
        return linear(
            x, self.weight, self.bias,
            norm=norm, activation=activation, gated=gated, limit=limit,
            residual=residual, out_dtype=out_dtype,
        )  # fmt: skip


def by_part(num_heads: int, num_parts: int, dim: int = 0) -> Convert:
    """Reorders a dimension from [head][part] to [part][head]."""

    def reordered(rows: Tensor) -> Tensor:
        by_head = rows.unflatten(dim, (num_heads, num_parts, -1))
        return by_head.transpose(dim, dim + 1).reshape(rows.shape)

    return reordered


def activation_named(hidden_act: str) -> str:
    """The kernels' name for a configuration's activation."""
    if hidden_act not in _ACTIVATIONS:
        raise StartupError(
            f"The activation {hidden_act!r} is not supported: "
            f"choose a model that uses {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[hidden_act]
