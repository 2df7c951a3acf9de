"""BLOOM: ALiBi in place of positions, and a layer norm straight after the embedding."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from octavo.distributed.shard import Split
from octavo.kv_cache.storage import CacheRegistry
from octavo.layers.attention import Attention, AttentionOptions
from octavo.layers.batch import Batch
from octavo.layers.decoder_layer import DecoderLayer, SelfAttention
from octavo.layers.linear import Linear
from octavo.layers.mlp import MLP
from octavo.layers.norms import layer_norm
from octavo.loading.weights import Weights
from octavo.models.base import CausalModel, Family
from octavo_kernels import Norm, alibi_slopes, normalize


@dataclass
class BloomModel(CausalModel):
    embedding_norm: Norm

    def embed(self, batch: Batch, hidden: Tensor) -> None:
        hidden.copy_(
            normalize(self.embedding.index_select(0, batch.input_ids), self.embedding_norm)
        )


class Bloom(Family, kw_only=True):
    other_names: ClassVar = {
        "n_embed": "hidden_size",
        "n_head": "num_attention_heads",
        "n_layer": "num_hidden_layers",
        "seq_length": "max_position_embeddings",
    }
    only: ClassVar = {"apply_residual_connection_post_layernorm": (False,)}

    tie_word_embeddings: bool = True
    layer_norm_epsilon: float = 1e-5
    slow_but_exact: bool = False
    pretraining_tp: int = 1

    def __post_init__(self) -> None:
        # With these settings, transformers drops two biases.
        if self.slow_but_exact and self.pretraining_tp > 1:
            raise ValueError("slow_but_exact is not supported")

    def longrope_threshold(self, max_length: int) -> int:
        return 0

    def build(self, weights: Weights, cache: CacheRegistry) -> CausalModel:
        weights.rename(r"^transformer\.", "")
        embedding, head = self.vocabulary(weights, "word_embeddings", "lm_head")
        heads = weights.shard.evenly(self.num_attention_heads)
        # The kernels need an aligned address, which a slice may not have.
        slopes = heads.of(alibi_slopes(heads.whole, cache.config.device)).clone()
        names = (f"h.{layer}" for layer in range(self.num_hidden_layers))
        layers = [self.decoder_layer(weights, name, cache, heads, slopes) for name in names]
        first_norm = self.norm(weights, "word_embeddings_layernorm")
        return BloomModel(embedding, layers, self.norm(weights, "ln_f"), head, first_norm)

    def decoder_layer(
        self, weights: Weights, name: str, cache: CacheRegistry, heads: Split, slopes: Tensor
    ) -> DecoderLayer:
        attn, width = f"{name}.self_attention", self.hidden_size
        head_dim = width // heads.whole
        options = AttentionOptions(alibi_slopes=slopes, kv_scales=weights.kv_scales(attn))
        attention = SelfAttention(
            Linear.qkv_by_head(weights, f"{attn}.query_key_value", width, heads, bias=True),
            Attention(cache, heads, heads, head_dim, None, options),
            Linear.named(weights, f"{attn}.dense", heads * head_dim, width, bias=True),
        )
        mlp = MLP.plain(weights, f"{name}.mlp", width, 4 * width, "gelu_pytorch_tanh")
        attention_norm = self.norm(weights, f"{name}.input_layernorm")
        mlp_norm = self.norm(weights, f"{name}.post_attention_layernorm")
        return DecoderLayer(attention_norm, attention, mlp_norm, mlp)

    def norm(self, weights: Weights, name: str) -> Norm:
        return layer_norm(weights, name, self.hidden_size, self.layer_norm_epsilon)
