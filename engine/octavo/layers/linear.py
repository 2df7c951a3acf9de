"""Projections, and the ways in which checkpoints store them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.distributed.shard import Split, Width, held
from octavo.errors import StartupError
from octavo.layers.lora import Lora, Target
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


class InputOrder:
    """Sorts a projection's inputs, for weights that were quantized in activation order.

    The groups of such weights are scattered over the inputs. The weights are held sorted by
    group, so that the kernels can read them like any others.
    """

    def __init__(self, order: Tensor, inputs: Width, group: Group | None) -> None:
        self._order, self._group, self._margins = order, group, (0, 0)
        if isinstance(inputs, Split):
            [span] = inputs.spans
            self._order, self._margins = inputs.of(order), (span.start, inputs.whole - span.stop)

    def __call__(self, x: Tensor) -> Tensor:
        if self._group:
            # A rank's groups have inputs on every rank. The ranks' widths may differ, so the
            # inputs are gathered by padding them with zeros and summing.
            x = self._group.all_reduce(F.pad(x, self._margins), None)
        return x.index_select(1, self._order)


@dataclass
class Linear:
    """A projection, whose weight stays in the checkpoint's number format where it can.

    With a `Split` for its outputs it is column-parallel: a rank computes its own outputs. With one
    for its inputs it is row-parallel: a rank is given its own inputs, and the results are
    all-reduced over `reduce_group`.
    """

    weight: Matrix | Prepacked
    bias: Tensor | None = None
    reduce_group: Group | None = None
    input_order: InputOrder | None = None
    # Stacked projections in different formats need a matrix each. These give the later outputs.
    other_parts: Sequence[Linear] = ()
    targets: Sequence[Target] = ()  # what an adapter may name
    lora: Lora | None = None
    owns_weight: bool = False  # Nothing else reads it, so a prepacked one needs no plain copy.
    _unpacked: tuple[Tensor, int] | None = None  # while prepacked: the weight and its bytes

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
            cls._in_one_matrix(
                weights,
                in_width,
                {name: out_widths[name] for name in names},
                bias,
                reorder or {},
                transposed,
            )
            for _, names in groupby(out_widths, kind)
        )
        first.other_parts = others
        first.targets = [
            Target(name, in_width, width, (reorder or {}).get(name))
            for name, width in out_widths.items()
        ]
        weights.linears.append(first)
        return first

    @classmethod
    def _in_one_matrix(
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
        layer.owns_weight = True
        weights.packable.append(layer)
        if isinstance(in_width, Split):
            layer.reduce_group = weights.shard.group
        order = weights.input_order(first, in_width) if isinstance(matrix, Quantized) else None
        if order is not None:
            layer.input_order = InputOrder(order.to(weights.device), in_width, layer.reduce_group)
        if bias and weights.shard.adds_bias(in_width):
            layer.bias = weights.empty(total)
        end = 0
        for name, width in out_widths.items():
            rows, convert = slice(end, end := end + held(width)), reorder.get(name)
            weights.declare_matrix(
                f"{name}.weight",
                width,
                in_width,
                into=matrix[rows],
                convert=convert,
                transposed=transposed,
                sorts_inputs=order is not None,
            )
            if layer.bias is not None:
                weights.declare(f"{name}.bias", width, into=layer.bias[rows], convert=convert)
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
        """A fused QKV that is stored as [head][q, k, v]. It is held as [q, k, v][head]."""
        outputs = heads * (3 * width // heads.whole)
        return cls.stacked(weights, width, {name: outputs}, bias, {name: by_part(heads.held, 3)})

    def last_outputs(self, count: int) -> Linear:
        """A projection that gives at least these, and shares this one's weights."""
        if not isinstance(self.weight, Tensor) or self.other_parts:
            return self
        self.owns_weight = False
        return Linear(self.weight[-count:], None if self.bias is None else self.bias[-count:])

    def prepack(self) -> None:
        if not isinstance(plain := self.weight, Tensor):
            return
        self.weight, storage = prepack_weight(plain), plain.untyped_storage()
        if isinstance(self.weight, Prepacked):
            self._unpacked = plain, storage.nbytes()
            if self.weight.values and self.owns_weight:
                storage.resize_(0)  # Its parameters' views of it stay, for an update.

    def unpack(self) -> None:
        if isinstance(packed := self.weight, Prepacked) and self._unpacked:
            (self.weight, num_bytes), self._unpacked = self._unpacked, None
            if packed.values and self.owns_weight:
                self.weight.untyped_storage().resize_(num_bytes)
                self.weight.copy_(packed.values())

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
        if self.reduce_group:
            assert norm is None and activation is None and out_dtype is None
            return self.reduce_group.all_reduce(self.partial(x), residual)
        project: Callable[..., Tensor] | None = linear  # an op that does it all, if there is one
        if lora := self._lora_in_use():
            project = None if self.input_order else lora.fused(x, self.weight)
        if norm is not None and (self.input_order or self.other_parts or not project):
            x, norm = normalize(x, norm), None
        if project and not self.other_parts:
            return project(
                self.input_order(x) if self.input_order else x,
                self.weight,
                self.bias,
                norm=norm,
                activation=activation,
                gated=gated,
                limit=limit,
                residual=residual,
                out_dtype=out_dtype,
            )
        assert activation is None or residual is None
        product = functools.partial(self._all_parts, residual=residual, out_dtype=out_dtype)
        if lora:
            return lora.around(product, x, activation=activation, gated=gated, limit=limit)
        out = product(x)
        return activate(out, activation, gated=gated, limit=limit) if activation else out

    def partial(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """This rank's share of a row-parallel product, before the all-reduce."""
        if lora := self._lora_in_use():
            return lora.around(functools.partial(self._all_parts, residual=residual), x)
        return self._all_parts(x, residual)

    def _lora_in_use(self) -> Lora | None:
        return self.lora if self.lora and self.lora.step.plan else None

    def _all_parts(
        self, x: Tensor, residual: Tensor | None, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        if not self.other_parts:
            return self._product(x, out_dtype, residual)
        out = torch.cat([part._product(x, out_dtype) for part in (self, *self.other_parts)], 1)
        return out if residual is None else residual.add_(out)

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
