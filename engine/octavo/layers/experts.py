"""A layer's experts, and the ways in which checkpoints store them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from octavo.layers.linear import by_part
from octavo.loading.weights import Weights
from octavo_kernels import Format, Norm, mix_experts
from octavo_kernels.dense.quantized import Matrix


class ExpertSizes(NamedTuple):
    num_experts: int
    top_k: int
    width: int
    inner: int


@dataclass
class Experts:
    gate_up: Matrix
    down: Matrix
    activation: str
    limit: float | None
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
        """Stored as two tensors for all experts, or as three for each."""
        count, top_k, width, inner = sizes
        with weights.used_by(top_k / count):
            if weights.has(f"{name}.gate_up_proj"):
                gate_up = _fused(weights, f"{name}.gate_up_proj", count, 2 * inner, width)
                down = _fused(weights, f"{name}.down_proj", count, width, inner)
            else:
                parts = ["gate_proj", "up_proj", "down_proj"]
                if weights.has(f"{name}.0.w1.weight"):
                    parts = ["w1", "w3", "w2"]
                gate_up = _gathered(weights, name, parts[:2], count, inner, width)
                down = _gathered(weights, name, parts[2:], count, width, inner)
        return cls(gate_up, down, activation, limit)

    @classmethod
    def interleaved(cls, weights: Weights, name: str, sizes: ExpertSizes, limit: float) -> Experts:
        """gpt-oss's: with biases, and gate and up in alternate rows."""
        count, top_k, width, inner = sizes
        with weights.used_by(top_k / count):
            gate_up, gate_up_bias = _biased(weights, f"{name}.gate_up_proj", count, 2, inner, width)
            down, down_bias = _biased(weights, f"{name}.down_proj", count, 1, width, inner)
        return cls(gate_up, down, "swiglu_oai", limit, gate_up_bias, down_bias)

    def __call__(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        residual: Tensor | None = None,
        *,
        norm: Norm | None = None,
    ) -> Tensor:
        """See `octavo_kernels.mix_experts`."""
        return mix_experts(
            x, chosen, weights, self.gate_up, self.down, self.gate_up_bias, self.down_bias,
            norm=norm, activation=self.activation, limit=self.limit, residual=residual,
        )  # fmt: skip


def _fused(weights: Weights, name: str, *shape: int) -> Matrix:
    matrices = weights.projection(weights.format_of([name]), *shape)
    weights.want_rows(name, *shape, into=matrices)
    return matrices


def _gathered(
    weights: Weights, name: str, parts: list[str], count: int, rows: int, width: int
) -> Matrix:
    places = {
        f"{name}.{expert}.{part}.weight": (expert, slice(index * rows, (index + 1) * rows))
        for expert in range(count)
        for index, part in enumerate(parts)
    }
    matrices = weights.projection(weights.format_of(places), count, len(parts) * rows, width)
    for key, place in places.items():
        weights.want_rows(key, rows, width, into=matrices[place])
    return matrices


def _biased(
    weights: Weights, name: str, count: int, num_parts: int, rows: int, width: int
) -> tuple[Matrix, Tensor]:
    """Stored as [expert, out, in] in MXFP4, and otherwise as [expert, in, out]."""
    total, apart = num_parts * rows, by_part(rows, num_parts, dim=1)
    packed = weights.quantized_as(name) is Format.MXFP4
    format = weights.format_of([name], transposed=not packed)
    matrices = weights.projection(format, count, total, width)
    if packed:
        weights.want_rows(name, count, total, width, into=matrices, convert=apart)
    else:
        weights.want_rows(name, count, width, total, into=matrices, convert=lambda m: apart(m.mT))
    return matrices, weights.want(f"{name}_bias", count, total, convert=apart)
