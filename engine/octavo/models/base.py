"""What all families share: embed, run the layers, project to the vocabulary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.layers.batch import Batch
from octavo.layers.kv_cache import KVCache
from octavo.layers.linear import Linear
from octavo.loading.config import Config
from octavo.loading.quantization import Quantization
from octavo.loading.weights import Weights
from octavo_kernels import Norm


@dataclass
class CausalModel:
    """A family that starts differently overrides `embed`. One whose layers pass on more than the
    hidden states overrides `forward`."""

    embedding: Tensor
    layers: Sequence[Callable[..., None]]  # (hidden, batch): each adds into the hidden states
    final_norm: Norm
    head: Linear

    @property
    def vocab_size(self) -> int:
        return len(self.embedding)

    def embed(self, batch: Batch, hidden: Tensor) -> None:
        torch.index_select(self.embedding, 0, batch.tokens, out=hidden)

    def forward(self, batch: Batch, hidden: Tensor) -> None:
        """Leave each token's last state in `hidden`."""
        self.embed(batch, hidden)
        for layer in self.layers:
            layer(hidden, batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden, norm=self.final_norm, out_dtype=torch.float32)


class Family(Config, kw_only=True):
    """A configuration that can build its model."""

    def build(self, weights: Weights, cache: KVCache) -> CausalModel:
        raise NotImplementedError

    def sketch(
        self, dtype: torch.dtype, quantization: Quantization | None = None
    ) -> tuple[Weights, KVCache]:
        """The model's sizes, with the smallest blocks, and no memory behind them."""
        nowhere = torch.device("meta")
        weights, cache = (
            Weights(dtype, nowhere, quantization),
            KVCache(dtype, nowhere, 1, self.context_limit(None), 1),
        )
        self.build(weights, cache)
        return weights, cache

    def vocabulary(
        self, weights: Weights, embedding_name: str, head_name: str
    ) -> tuple[Tensor, Linear]:
        """The embedding and the head, which may be one matrix."""
        shape = self.vocab_size, self.hidden_size
        shared = weights.matrix(*shape) if self.tie_word_embeddings else None
        embedding = weights.want(f"{embedding_name}.weight", *shape, into=shared)
        if self.tie_word_embeddings:
            weights.allow_unused(f"{head_name}.weight")
            return embedding, Linear(embedding)
        return embedding, Linear.named(weights, head_name, self.hidden_size, self.vocab_size, False)
