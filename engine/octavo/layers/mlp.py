"""The feed-forward block: widen, activate, and project back."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from octavo.layers.linear import Linear, activation_named
from octavo.loading.weights import Weights
from octavo_kernels import Norm


@dataclass
class Mlp:
    up: Linear  # [gate | up] if there is a gate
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
    ) -> Mlp:
        """`parts` are the checkpoint's names: two, where gate and up are stored as one matrix."""
        *ups, down = (f"{name}.{part}" for part in parts)
        up = Linear.stacked(weights, width, dict.fromkeys(ups, 2 * inner // len(ups)), bias)
        activation = activation_named(hidden_act)
        return cls(up, Linear.named(weights, down, inner, width, bias), activation, has_gate=True)

    def __call__(
        self, x: Tensor, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """The block's output for `norm(x)`, added into `residual` if given, which may be `x`."""
        inner = self.up(x, norm=norm, activation=self.activation, gated=self.has_gate)
        return self.down(inner, residual=residual)
