"""Gemma 4's assistant: a few layers that have only queries, and read the target's keys and values.

It keeps no cache, so every draft is made at the last token's position.
"""

from typing import ClassVar

import torch
from msgspec import Struct
from torch import Tensor

from octavo.errors import StartupError
from octavo.kv_cache.storage import CacheRegistry
from octavo.layers.attention import Attention
from octavo.layers.batch import Batch
from octavo.layers.linear import Linear
from octavo.loading.config import Fields, Size, config_from
from octavo.loading.weights import Weights
from octavo.models.base import CausalModel, Family
from octavo.models.gemma4 import Gemma4
from octavo.speculation.drafters.base import Drafter
from octavo_kernels import normalize


class AssistantConfig(Struct):
    text_config: Fields
    use_ordered_embeddings: bool = False
    num_centroids: Size = 2048
    centroid_intermediate_top_k: Size = 32
    tie_word_embeddings: bool = True


class _Layers(Gemma4, kw_only=True):
    @property
    def first_sharing_layer(self) -> int:
        return 0

    def __post_init__(self) -> None:
        """Gemma 4 would ask for layers of its own to share with."""


class GemmaAssistant(Drafter):
    stride: ClassVar = 0
    rope_shift: ClassVar = 1

    def __init__(
        self,
        config: AssistantConfig,
        weights: Weights,
        cache: CacheRegistry,
        target: CausalModel,
        family: Family,
    ) -> None:
        fields = config.text_config | {"model_type": "gemma4_text"}
        fields["tie_word_embeddings"] = config.tie_word_embeddings
        layers = config_from(fields, "the assistant", {"gemma4_text": _Layers})
        self.target, self.width = target, target.embedding.size(1)
        width = layers.hidden_size
        self.pre_projection = Linear.named(weights, "pre_projection", 2 * self.width, width, False)
        self.post_projection = Linear.named(weights, "post_projection", width, self.width, False)
        shared = _last_of_each_kind(target, family, layers)
        self.layers = []
        for index, attention in enumerate(layers.attentions(weights, cache, shared)):
            name = f"model.layers.{index}"
            mlp = layers.feed_forward(weights, f"{name}.mlp", index)
            scale = weights.declare(f"{name}.layer_scalar", 1)
            self.layers.append((layers.decoder_layer(weights, name, attention, mlp), scale))
        self.final_norm = layers.norm(weights, "model.norm")
        _, self.head = layers.vocabulary(weights, "model.embed_tokens", "lm_head")
        self.clusters = None
        if config.use_ordered_embeddings:
            self.clusters = _Clusters(config, weights, width, layers.vocab_size)

    def follow(self, batch: Batch, states: Tensor) -> Tensor:
        return normalize(states, self.target.final_norm)

    def step(self, batch: Batch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        self.target.embed(batch, embedded := torch.empty_like(hidden))
        x = self.pre_projection(torch.cat([embedded, hidden], 1))
        for layer, scale in self.layers:
            layer(x, batch, scale)
        logits = self.head(x := normalize(x, self.final_norm), None)
        return self.post_projection(x), self.clusters.narrow(logits, x) if self.clusters else logits


class _Clusters:
    """The small assistants choose a few clusters of tokens first, and know only their logits."""

    def __init__(self, config: AssistantConfig, weights: Weights, width: int, size: int) -> None:
        name, count = "masked_embedding", config.num_centroids
        self._top_k = config.centroid_intermediate_top_k
        self._centroids = Linear.named(weights, f"{name}.centroids", width, count, bias=False)
        self._cluster_of = weights.declare(
            f"{name}.token_ordering",
            size,
            dtype=torch.int64,
            convert=lambda ordering: ordering.argsort() * count // size,
        )

    def narrow(self, logits: Tensor, hidden: Tensor) -> Tensor:
        scores = self._centroids(hidden, out_dtype=torch.float32)
        left_out = scores < scores.topk(self._top_k).values[:, -1:]
        return logits.masked_fill_(left_out.index_select(1, self._cluster_of), -torch.inf)


def _last_of_each_kind(target: CausalModel, family: Family, layers: _Layers) -> list[Attention]:
    """The target's last local and global attention."""
    own = {layers.attention_kind(index) for index in range(layers.num_hidden_layers)}
    if isinstance(family, Gemma4) and family.vocab_size == layers.vocab_size:
        last = {family.attention_kind(i): layer for i, layer in enumerate(target.layers)}
        if own == last.keys() and len(own) == 2:
            return [last[kind].sandwich.attention.attend for kind in sorted(own, reverse=True)]  # type: ignore[attr-defined]
    raise StartupError(
        "This assistant's tokens or KV heads are not the model's: choose the Gemma 4 model that "
        "it was made for."
    )
