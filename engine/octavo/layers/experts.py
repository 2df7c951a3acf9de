"""A layer's experts, and the ways in which checkpoints store them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from octavo.distributed.shard import Width, held
from octavo.layers.linear import Linear, by_part
from octavo.loading.parameter import Convert
from octavo.loading.weights import Weights
from octavo_kernels import Format, Matrix, Norm, mix_experts

if TYPE_CHECKING:
    from octavo.distributed.group import Group


class ExpertSizes(NamedTuple):
    num_experts: int
    top_k: int
    width: int
    inner: int


@dataclass
class Experts:
    """A rank holds some inner channels of every expert, so all ranks have the same work."""

    gate_up: Matrix
    down: Matrix
    activation: str
    limit: float | None
    reduce_group: Group | None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    @classmethod
    def named(
        cls,
        weights: Weights,
        name: str,
        sizes: ExpertSizes,
        activation: str = "silu",
        limit: float | None = None,
    ) -> Experts:
        """The checkpoint has two stacked tensors for all experts, or three tensors for each."""
        count, _, width, _ = sizes
        end = ".weight" if weights.has(f"{name}.gate_up_proj.weight") else ""
        if weights.has(first := f"{name}.gate_up_proj{end}"):
            inner = weights.split_inputs(second := f"{name}.down_proj{end}", sizes.inner)
            gate_up = _stacked(weights, first, count, inner + inner, width)
            down = _stacked(weights, second, count, width, inner)
        else:
            parts = ["gate_proj", "up_proj", "down_proj"]
            if weights.has(f"{name}.0.w1.weight"):
                parts = ["w1", "w3", "w2"]
            inner = weights.split_inputs(f"{name}.0.{parts[2]}.weight", sizes.inner)
            gate_up = _one_by_one(weights, name, parts[:2], count, inner, width)
            down = _one_by_one(weights, name, parts[2:], count, width, inner)
        return cls(gate_up, down, activation, limit, weights.shard.group)

    @classmethod
    def interleaved(cls, weights: Weights, name: str, sizes: ExpertSizes, limit: float) -> Experts:
        """gpt-oss's experts have biases, and store gate and up in alternate rows."""
        count, _, width, _ = sizes
        inner = weights.split_inputs(f"{name}.down_proj", sizes.inner)
        gate_up, gate_up_bias = _biased(
            weights, f"{name}.gate_up_proj", count, inner * 2, width, by_part(inner.held, 2, 1)
        )
        down, down_bias = _biased(weights, f"{name}.down_proj", count, width, inner)
        return cls(gate_up, down, "swiglu_oai", limit, weights.shard.group, gate_up_bias, down_bias)

    def __call__(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        residual: Tensor | None = None,
        *,
        norm: Norm | None = None,
        shared: tuple[Linear, Tensor] | None = None,
    ) -> Tensor:
        """See `octavo_kernels.mix_experts`.

        `shared` is a shared expert's down projection and its input, so that one all-reduce
        serves both. With it, `residual` must not be `x`.
        """
        out = None if self.reduce_group else residual
        if shared:
            down, inner = shared
            out = down.partial(inner, residual=out)
        out = mix_experts(
            x,
            topk_ids,
            topk_weights,
            self.gate_up,
            self.down,
            self.gate_up_bias,
            self.down_bias,
            norm=norm,
            activation=self.activation,
            limit=self.limit,
            residual=out,
        )
        return self.reduce_group.all_reduce(out, residual) if self.reduce_group else out


def _stacked(weights: Weights, name: str, *shape: Width) -> Matrix:
    matrices = weights.projection(weights.format_of([name]), *shape)
    weights.declare_matrix(name, *shape, into=matrices)
    return matrices


def _one_by_one(
    weights: Weights, name: str, parts: list[str], count: int, rows: Width, width: Width
) -> Matrix:
    height = held(rows)
    places = {
        f"{name}.{expert}.{part}.weight": (expert, slice(index * height, (index + 1) * height))
        for expert in range(count)
        for index, part in enumerate(parts)
    }
    matrices = weights.projection(weights.format_of(places), count, len(parts) * height, width)
    for key, place in places.items():
        weights.declare_matrix(key, rows, width, into=matrices[place])
    return matrices


def _biased(
    weights: Weights,
    name: str,
    count: int,
    rows: Width,
    width: Width,
    reorder: Convert | None = None,
) -> tuple[Matrix, Tensor | None]:
    """gpt-oss stores [expert, out, in] in MXFP4, but [expert, in, out] in floats."""
    transposed = weights.quantized_as(name) != Format.MXFP4
    shape = count, rows, width
    matrices = weights.projection(weights.format_of([name], transposed), *shape)
    weights.declare_matrix(name, *shape, into=matrices, convert=reorder, transposed=transposed)
    if weights.shard.adds_bias(width):
        return matrices, weights.declare(f"{name}_bias", count, rows, convert=reorder)
    weights.allow_unused(f"{name}_bias")
    return matrices, None
