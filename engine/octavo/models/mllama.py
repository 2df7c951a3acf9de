"""The text model of Llama 3.2 Vision: Llama, with layers between its own that look at images.

Without an image those layers are passed over, so they are not loaded.
"""

from typing import ClassVar

from msgspec import field

from octavo.kv_cache.storage import CacheRegistry
from octavo.layers.linear import Linear
from octavo.layers.lm_head import LMHead, split_vocabulary
from octavo.loading.config import Size
from octavo.loading.weights import Weights
from octavo.models.base import CausalModel
from octavo.models.llama import Llama

_IMAGE_TOKENS = 8  # The embedding has this many more rows than the head.


class Mllama(Llama, kw_only=True):
    rope_defaults: ClassVar = {"rope_theta": 5e5}
    only: ClassVar = {"tie_word_embeddings": (False,)}

    vocab_size: Size = 128256
    hidden_size: Size = 4096
    intermediate_size: Size = 14336
    num_hidden_layers: Size = 40
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    rms_norm_eps: float = 1e-5
    cross_attention_layers: list[int] = field(default_factory=lambda: [*range(3, 40, 5)])

    def build(self, weights: Weights, cache: CacheRegistry) -> CausalModel:
        size, width = self.vocab_size, self.hidden_size
        embedding = weights.declare("model.embed_tokens.weight", size + _IMAGE_TOKENS, width)
        head = Linear.named(weights, "lm_head", width, split_vocabulary(weights.shard, size), False)
        weights.skip(*(f"model.layers.{layer}." for layer in self.cross_attention_layers))
        layers = [
            self.layer_at(weights, cache, index, rotary)
            for index, rotary in enumerate(self.rotaries(cache))
            if index not in self.cross_attention_layers
        ]
        norm = self.norm(weights, "model.norm")
        return CausalModel(embedding[:size], layers, norm, LMHead(head, weights.shard, size))
