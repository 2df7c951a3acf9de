"""The usual transformer layers. Each adds attention and a feed-forward part into the states."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from octavo.layers.attention import Attention
from octavo.layers.batch import Batch
from octavo.layers.linear import Linear
from octavo.layers.mlp import FeedForward
from octavo_kernels import Norm, add_normalized


class Mixer(Protocol):
    """The part of a layer that looks at other tokens."""

    def __call__(
        self, x: Tensor, batch: Batch, *, norm: Norm, residual: Tensor | None = None
    ) -> Tensor: ...


@dataclass
class SelfAttention:
    qkv: Linear
    attend: Attention
    out: Linear

    def __call__(
        self, x: Tensor, batch: Batch, *, norm: Norm, residual: Tensor | None = None
    ) -> Tensor:
        return self.out(self.attend(self.qkv(x, norm=norm), batch), residual=residual)


@dataclass
class Block:
    """A norm before each part."""

    attention_norm: Norm
    attention: Mixer
    mlp_norm: Norm
    mlp: FeedForward

    def __call__(self, hidden: Tensor, batch: Batch) -> None:
        self.attention(hidden, batch, norm=self.attention_norm, residual=hidden)
        self.mlp(hidden, norm=self.mlp_norm, residual=hidden)


@dataclass
class SandwichBlock:
    """A norm before each part, and another after it."""

    attention_norms: tuple[Norm, Norm]
    attention: Mixer
    mlp_norms: tuple[Norm, Norm]
    mlp: FeedForward

    def __call__(self, hidden: Tensor, batch: Batch, scale: Tensor | None = None) -> None:
        """`scale` [1] multiplies the states at the end."""
        before, after = self.attention_norms
        add_normalized(self.attention(hidden, batch, norm=before), after, hidden)
        before, after = self.mlp_norms
        add_normalized(self.mlp(hidden, norm=before), after, hidden, scale)
