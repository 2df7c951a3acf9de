"""Decoder layers. Each adds attention and a feed-forward part into the hidden states."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from octavo.layers.attention import Attention
from octavo.layers.batch import Batch
from octavo.layers.linear import Linear
from octavo.layers.mlp import FeedForward
from octavo_kernels import Norm, add_normalized


class Mixer(Protocol):
    """The part of a layer that looks at other tokens: attention, or a recurrence."""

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

    def store(self, x: Tensor, batch: Batch, norm: Norm | None) -> None:
        """Only fill the cache. That is all that later tokens need of a model's last layer."""
        self.attend.store(self.qkv(x, norm=norm), batch)


@dataclass
class AdjustedAttention:
    """Attention that changes the output of its QKV projection before RoPE."""

    plain: SelfAttention
    adjust: Callable[[Tensor, Batch], Tensor]

    def __call__(
        self, x: Tensor, batch: Batch, *, norm: Norm, residual: Tensor | None = None
    ) -> Tensor:
        qkv = self.adjust(self.plain.qkv(x, norm=norm), batch)
        return self.plain.out(self.plain.attend(qkv, batch), residual=residual)


@dataclass
class DecoderLayer:
    """The usual pre-norm layer."""

    attention_norm: Norm
    attention: Mixer
    mlp_norm: Norm
    mlp: FeedForward

    def __call__(self, hidden: Tensor, batch: Batch) -> None:
        self.attention(hidden, batch, norm=self.attention_norm, residual=hidden)
        self.mlp(hidden, norm=self.mlp_norm, residual=hidden)


@dataclass
class SandwichLayer:
    """A layer with a norm before each part and another after it, as in Gemma."""

    attention_norms: tuple[Norm, Norm]
    attention: Mixer
    mlp_norms: tuple[Norm, Norm]
    mlp: FeedForward

    def __call__(self, hidden: Tensor, batch: Batch, scale: Tensor | None = None) -> None:
        """`scale` [1] multiplies the hidden states at the end."""
        self.attend(hidden, batch)
        before, after = self.mlp_norms
        add_normalized(self.mlp(hidden, norm=before), after, hidden, scale)

    def attend(self, hidden: Tensor, batch: Batch) -> None:
        before, after = self.attention_norms
        add_normalized(self.attention(hidden, batch, norm=before), after, hidden)
