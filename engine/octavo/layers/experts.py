"""A layer's experts, and the ways in which checkpoints store them."""

from __future__ import annotations

from contextvars import ContextVar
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

# Where it is set, each layer appends the experts that its tokens chose.
routing_log: ContextVar[list[Tensor] | None] = ContextVar("routing_log", default=None)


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
        shared: str | None = None,
    ) -> Experts:
        """The MLP named `shared` becomes one more expert, the last. See `can_join`."""
        count, _, width, _ = sizes
        *ups, down = _names(weights, name)
        inner = weights.split_inputs(down.format(0), sizes.inner)
        extra = _mlp_names(shared) if shared else []
        return cls(
            _stack(weights, ups, extra[:2], count, inner, width, inner + inner),
            _stack(weights, [down], extra[2:], count, width, inner, width),
            activation,
            limit,
            weights.shard.group,
        )

    @classmethod
    def squared_relu(cls, weights: Weights, name: str, sizes: ExpertSizes) -> Experts:
        """Nemotron's experts have no gate."""
        count, _, width, _ = sizes
        up, down = f"{name}.up_proj", f"{name}.down_proj"
        if not weights.has(up):
            up, down = f"{name}.{{}}.up_proj.weight", f"{name}.{{}}.down_proj.weight"
        inner = weights.split_inputs(down.format(0), sizes.inner)
        return cls(
            _stack(weights, [up], [], count, inner, width, inner),
            _stack(weights, [down], [], count, width, inner, width),
            "relu2",
            None,
            weights.shard.group,
        )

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
        if (log := routing_log.get()) is not None:
            log.append(topk_ids)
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


def stack_projections(weights: Weights, name: str, count: int, rows: Width, width: int) -> Matrix:
    """[experts, rows, width], for experts that are one projection each."""
    return _stack(weights, [f"{name}.{{}}.weight"], [], count, rows, width, rows)


def can_join(weights: Weights, name: str, shared: str) -> bool:
    """Whether the MLP `shared`, if it has their size, is stored like the experts `name`."""
    names = _names(weights, name)
    return all(
        weights.quantized_as(own.format(0)) == weights.quantized_as(other)
        and not weights.is_scattered(other)
        for own, other in zip((names[0], names[-2], names[-1]), _mlp_names(shared), strict=True)
    )


def _mlp_names(name: str) -> list[str]:
    return [f"{name}.{part}.weight" for part in ("gate_proj", "up_proj", "down_proj")]


def _names(weights: Weights, name: str) -> list[str]:
    """Two stacked tensors for all experts, or three for each, with `{}` for its number."""
    for end in (".weight", ""):
        if weights.has(stacked := f"{name}.gate_up_proj{end}"):
            return [stacked, f"{name}.down_proj{end}"]
    if weights.has(f"{name}.0.w1.weight"):
        return [f"{name}.{{}}.{part}.weight" for part in ("w1", "w3", "w2")]
    return _mlp_names(f"{name}.{{}}")


def _stack(
    weights: Weights,
    names: list[str],
    shared_names: list[str],
    count: int,
    rows: Width,
    width: Width,
    all_rows: Width,
) -> Matrix:
    """An expert's matrix has `all_rows`, and each of its parts, such as the gate, has `rows`."""
    height, is_stacked = held(rows), "{}" not in names[0]
    experts = {} if is_stacked else {e: [each.format(e) for each in names] for e in range(count)}
    places = {
        key: (expert, slice(index * height, (index + 1) * height))
        for expert, keys in (experts | {count: shared_names}).items()
        for index, key in enumerate(keys)
    }
    format = weights.format_of([*places, *(names if is_stacked else [])])
    matrices = weights.projection(format, count + bool(shared_names), all_rows, width)
    if is_stacked:
        weights.declare_matrix(names[0], count, all_rows, width, into=matrices[:count])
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
