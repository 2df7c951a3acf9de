"""GPT-2: learned positions, layer norms, and projections stored the other way round."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from octavo.kv_cache.storage import CacheRegistry
from octavo.layers.attention import Attention, AttentionOptions
from octavo.layers.batch import Batch
from octavo.layers.decoder_layer import DecoderLayer, SelfAttention
from octavo.layers.linear import Linear
from octavo.layers.mlp import MLP
from octavo.layers.norms import layer_norm
from octavo.loading.config import Size
from octavo.loading.weights import Weights
from octavo.models.base import CausalModel, Family


@dataclass
class Gpt2Model(CausalModel):
    position_embedding: Tensor

    def embed(self, batch: Batch, hidden: Tensor) -> None:
        super().embed(batch, hidden)
        hidden += self.position_embedding.index_select(0, batch.positions)


class Gpt2(Family, kw_only=True):
    reads_positions: ClassVar = True
    other_names: ClassVar = {
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_layer": "num_hidden_layers",
        "n_positions": "max_position_embeddings",
    }

    max_position_embeddings: Size = 1024
    tie_word_embeddings: bool = True
    n_inner: Size | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False

    def build(self, weights: Weights, cache: CacheRegistry) -> CausalModel:
        weights.rename(r"^transformer\.", "")
        embedding, head = self.vocabulary(weights, "wte", "lm_head")
        positions = weights.declare("wpe.weight", self.max_position_embeddings, self.hidden_size)
        layers = [
            self.decoder_layer(weights, cache, layer) for layer in range(self.num_hidden_layers)
        ]
        final_norm = layer_norm(weights, "ln_f", self.hidden_size, self.layer_norm_epsilon)
        return Gpt2Model(embedding, layers, final_norm, head, positions)

    def decoder_layer(self, weights: Weights, cache: CacheRegistry, layer: int) -> DecoderLayer:
        name, width, eps = f"h.{layer}", self.hidden_size, self.layer_norm_epsilon
        heads = weights.shard.evenly(self.num_attention_heads)
        head_dim, inner = width // heads.whole, self.n_inner or 4 * width
        scale = head_dim**-0.5 if self.scale_attn_weights else 1.0
        if self.scale_attn_by_inverse_layer_idx:
            scale /= layer + 1
        options = AttentionOptions(scale=scale, kv_scales=weights.kv_scales(f"{name}.attn"))
        part = heads * head_dim
        attention = SelfAttention(
            Linear.named(
                weights,
                f"{name}.attn.c_attn",
                width,
                part + part + part,
                bias=True,
                transposed=True,
            ),
            Attention(cache, heads, heads, head_dim, None, options),
            Linear.named(weights, f"{name}.attn.c_proj", part, width, bias=True, transposed=True),
        )
        act, parts = self.activation_function, ("c_fc", "c_proj")
        mlp = MLP.plain(weights, f"{name}.mlp", width, inner, act, parts, transposed=True)
        attention_norm = layer_norm(weights, f"{name}.ln_1", width, eps)
        return DecoderLayer(
            attention_norm, attention, layer_norm(weights, f"{name}.ln_2", width, eps), mlp
        )
