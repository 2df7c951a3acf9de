"""A layer's feed-forward part, and its plainest kind: one MLP."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from octavo.layers.linear import Linear, activation_named
from octavo.loading.weights import Weights
from octavo_kernels import Norm


class FeedForward(Protocol):
    def __call__(self, x: Tensor, *, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """Return the output for `norm(x)`. It is added into `residual`, which may be `x`."""


@dataclass
class MLP:
    up: Linear  # With a gate, its outputs are [gate | up].
    down: Linear
    activation: str
    has_gate: bool

    @classmethod
    def gated(
        cls,
        weights: Weights,
        name: str,
        width: int,
        inner: int,
        hidden_act: str,
        bias: bool = False,
        parts: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj"),
    ) -> MLP:
        """`parts` are the checkpoint's names. There are two if gate and up are one matrix."""
        *ups, down = (f"{name}.{part}" for part in parts)
        channels = weights.split_inputs(f"{down}.weight", inner)
        widths = dict.fromkeys(ups, channels if len(ups) == 2 else channels + channels)
        return cls(
            Linear.stacked(weights, width, widths, bias),
            Linear.named(weights, down, channels, width, bias),
            activation_named(hidden_act),
            has_gate=True,
        )

    @classmethod
    def plain(
        cls,
        weights: Weights,
        name: str,
        width: int,
        inner: int,
        hidden_act: str,
        parts: tuple[str, str] = ("dense_h_to_4h", "dense_4h_to_h"),
        transposed: bool = False,
    ) -> MLP:
        """An MLP with biases and no gate, as in GPT-2."""
        up, down = (f"{name}.{part}" for part in parts)
        channels = weights.split_inputs(f"{down}.weight", inner)
        return cls(
            Linear.named(weights, up, width, channels, True, transposed),
            Linear.named(weights, down, channels, width, True, transposed),
            activation_named(hidden_act),
            has_gate=False,
        )

    def __call__(self, x: Tensor, *, norm: Norm | None, residual: Tensor | None = None) -> Tensor:
        inner = self.up(x, norm=norm, activation=self.activation, gated=self.has_gate)
        return self.down(inner, residual=residual)


@dataclass
class SquaredReluMLP:
    up: Linear
    down: Linear

    @classmethod
    def named(
        cls, weights: Weights, name: str, width: int, inner: int, bias: bool
    ) -> SquaredReluMLP:
        channels = weights.split_inputs(f"{name}.down_proj.weight", inner)
        return cls(
            Linear.named(weights, f"{name}.up_proj", width, channels, bias),
            Linear.named(weights, f"{name}.down_proj", channels, width, bias),
        )

    def __call__(self, x: Tensor, *, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return self.down(self.inner(x, norm), residual=residual)

    def inner(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        return self.up(x, norm=norm, activation="relu").square_()
