"""Projections, and the ways in which checkpoints store them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from octavo.distributed.shard import Split, Width, held
from octavo.errors import StartupError
from octavo.layers.input_order import InputOrder
from octavo.loading.parameter import Convert
from octavo.loading.weights import Weights
from octavo_kernels import (
    Matrix,
    Norm,
    Prepacked,
    Quantized,
    activate,
    linear,
    normalize,
    prepack_weight,
)

if TYPE_CHECKING:
    from octavo.distributed.group import Group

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
    """The constructors hold the weight in the checkpoint's number format, where they can.

    With a `Split` for its outputs, a rank computes its own. With one for its inputs, a rank is
    given its own, and the ranks' results are summed.
    """

    weight: Matrix | Prepacked
    bias: Tensor | None = None
    summed_over: Group | None = None
    input_order: InputOrder | None = None
    beside: Sequence[Linear] = ()  # further outputs, whose weights are in other formats

    @classmethod
    def stacked(
        cls,
        weights: Weights,
        in_width: Width,
        out_widths: Mapping[str, Width],
        bias: bool,
        reorder: Mapping[str, Convert] | None = None,
        transposed: bool = False,
    ) -> Linear:
        """One projection whose outputs are those of the named ones, side by side.

        `reorder` gives some of them a function that permutes the rank's rows. `transposed` ones
        are stored as [in, out].
        """

        def kind(name: str) -> tuple[object, object]:
            format = weights.format_of([f"{name}.weight"], transposed)
            order = weights.input_order(f"{name}.weight", in_width) if format else None
            return format, None if order is None else order.tolist()

        first, *others = (
            cls._alike(
                weights, in_width, {name: out_widths[name] for name in names},
                bias, reorder or {}, transposed,
            )
            for _, names in groupby(out_widths, kind)
        )  # fmt: skip
        first.beside = others
        return first

    @classmethod
    def _alike(
        cls,
        weights: Weights,
        in_width: Width,
        out_widths: Mapping[str, Width],
        bias: bool,
        reorder: Mapping[str, Convert],
        transposed: bool,
    ) -> Linear:
        """`stacked`, for projections that one matrix can hold."""
        total, first = sum(map(held, out_widths.values())), f"{next(iter(out_widths))}.weight"
        format = weights.format_of([first], transposed)
        layer = cls(matrix := weights.projection(format, total, in_width))
        weights.prepackers.append(layer.prepack)
        if isinstance(in_width, Split):
            layer.summed_over = weights.shard.group
        order = weights.input_order(first, in_width) if isinstance(matrix, Quantized) else None
        if order is not None:
            layer.input_order = InputOrder(order.to(weights.device), in_width, layer.summed_over)
        if bias and weights.shard.adds_bias(in_width):
            layer.bias = weights.empty(total)
        end = 0
        for name, width in out_widths.items():
            rows, convert = slice(end, end := end + held(width)), reorder.get(name)
            weights.want_rows(
                f"{name}.weight", width, in_width,
                into=matrix[rows], convert=convert, transposed=transposed,
                sorts_inputs=order is not None,
            )  # fmt: skip
            if layer.bias is not None:
                weights.want(f"{name}.bias", width, into=layer.bias[rows], convert=convert)
            elif bias:
                weights.allow_unused(f"{name}.bias")
        return layer

    @classmethod
    def named(
        cls,
        weights: Weights,
        name: str,
        in_width: Width,
        out_width: Width,
        bias: bool,
        transposed: bool = False,
    ) -> Linear:
        return cls.stacked(weights, in_width, {name: out_width}, bias, transposed=transposed)

    @classmethod
    def qkv_by_head(
        cls, weights: Weights, name: str, width: int, heads: Split, bias: bool
    ) -> Linear:
        """Stored as [head][q, k, v]; held as [q, k, v][head]."""
        outputs = heads * (3 * width // heads.whole)
        return cls.stacked(weights, width, {name: outputs}, bias, {name: by_part(heads.held, 3)})

    def prepack(self) -> None:
        assert not isinstance(self.weight, Prepacked)
        self.weight = prepack_weight(self.weight)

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
        if self.summed_over:
            assert norm is None and activation is None and out_dtype is None
            return self.summed_over.all_reduce(self.term(x), residual)
        if norm is not None and (self.input_order or self.beside):
            x, norm = normalize(x, norm), None
        if self.beside:
            out = torch.cat([part._product(x, out_dtype) for part in (self, *self.beside)], 1)
            if activation is not None:
                out = activate(out, activation, gated=gated, limit=limit)
            return out if residual is None else residual.add_(out)
        return linear(
            self.input_order(x) if self.input_order else x, self.weight, self.bias,
            norm=norm, activation=activation, gated=gated, limit=limit,
            residual=residual, out_dtype=out_dtype,
        )  # fmt: skip

    def term(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """What this rank adds to the sum over the ranks."""
        assert not self.beside
        return self._product(x, None, residual)

    def _product(
        self, x: Tensor, out_dtype: torch.dtype | None, residual: Tensor | None = None
    ) -> Tensor:
        x = self.input_order(x) if self.input_order else x
        return linear(x, self.weight, self.bias, residual=residual, out_dtype=out_dtype)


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
