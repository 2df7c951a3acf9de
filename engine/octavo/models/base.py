"""What all families share: embed, run the layers, project to the vocabulary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.layers.batch import Batch
from octavo.layers.linear import Linear
from octavo.loading.config import Config
from octavo.loading.weights import Weights
from octavo_kernels import Norm


@dataclass
class CausalModel:
    embedding: Tensor
    layers: Sequence[Callable[[Tensor, Batch], Tensor]]  # each may change its input in place
    final_norm: Norm
    head: Linear

    @property
    def vocab_size(self) -> int:
        return len(self.embedding)

    def forward(self, batch: Batch) -> Tensor:
        hidden = self.embedding.index_select(0, batch.tokens)
        for layer in self.layers:
            hidden = layer(hidden, batch)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden, norm=self.final_norm, out_dtype=torch.float32)


def vocabulary(
    config: Config, weights: Weights, embedding_name: str, head_name: str
) -> tuple[Tensor, Linear]:
    """The embedding and the head, which may be one matrix."""
    embedding = weights.want(f"{embedding_name}.weight", config.vocab_size, config.hidden_size)
    if config.tie_word_embeddings:
        weights.allow_unused(f"{head_name}.weight")
        return embedding, Linear(embedding)
    return embedding, Linear.named(weights, head_name, config.hidden_size, config.vocab_size, False)
