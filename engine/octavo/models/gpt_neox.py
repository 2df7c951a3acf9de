"""GPT-NeoX and Pythia: layer norms, partly rotated heads, attention beside the MLP."""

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
from octavo.layers.rotary import Rotary, build_cos_sin_cache
from octavo.loading.config import Fields, Size
from octavo.loading.weights import Weights
from octavo.models.base import CausalModel, Family


class GptNeoX(Family, kw_only=True):
    other_names: ClassVar = {"rotary_emb_base": "rope_theta", "rotary_pct": "partial_rotary_factor"}
    rope_defaults: ClassVar = {"partial_rotary_factor": 0.25}

    intermediate_size: Size
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-5
    attention_bias: bool = True
    use_parallel_residual: bool = True

    @classmethod
    def in_current_names(cls, fields: Fields) -> Fields:
        """Beside `rope_parameters`, transformers reads only the older names for this family."""
        width, heads = fields.get("hidden_size"), fields.get("num_attention_heads")
        if width and heads and fields.get("head_dim") not in (None, width // heads):
            raise ValueError("head_dim must be hidden_size over num_attention_heads")
        return super().in_current_names(fields | dict.fromkeys(cls.other_names.values()))

    def build(self, weights: Weights, cache: CacheRegistry) -> CausalModel:
        weights.rename(r"^lm_head\.", "embed_out.")  # transformers 5 saves it under this name.
        embedding, head = self.vocabulary(weights, "gpt_neox.embed_in", "embed_out")
        width, rope = self.hidden_size, self.rope_parameters
        rotated_dim = int(width // self.num_attention_heads * rope.partial_rotary_factor)
        rotary = Rotary(build_cos_sin_cache(rope, rotated_dim, cache))
        names = (f"gpt_neox.layers.{layer}" for layer in range(self.num_hidden_layers))
        layers = [self.decoder_layer(weights, name, cache, rotary) for name in names]
        final_norm = layer_norm(weights, "gpt_neox.final_layer_norm", width, self.layer_norm_eps)
        return CausalModel(embedding, layers, final_norm, head)

    def decoder_layer(
        self, weights: Weights, name: str, cache: CacheRegistry, rotary: Rotary
    ) -> DecoderLayer:
        width, heads = self.hidden_size, weights.shard.evenly(self.num_attention_heads)
        head_dim = width // heads.whole
        attn, bias, eps = f"{name}.attention", self.attention_bias, self.layer_norm_eps
        options = AttentionOptions(kv_scales=weights.kv_scales(attn))
        attention = SelfAttention(
            Linear.qkv_by_head(weights, f"{attn}.query_key_value", width, heads, bias),
            Attention(cache, heads, heads, head_dim, rotary, options),
            Linear.named(weights, f"{attn}.dense", heads * head_dim, width, bias),
        )
        mlp = MLP.plain(weights, f"{name}.mlp", width, self.intermediate_size, self.hidden_act)
        attention_norm = layer_norm(weights, f"{name}.input_layernorm", width, eps)
        mlp_norm = layer_norm(weights, f"{name}.post_attention_layernorm", width, eps)
        kind = ParallelLayer if self.use_parallel_residual else DecoderLayer
        return kind(attention_norm, attention, mlp_norm, mlp)


@dataclass
class ParallelLayer(DecoderLayer):
    """Attention and the MLP both read the hidden states before either adds to them."""

    attention: SelfAttention

    def __call__(self, hidden: Tensor, batch: Batch) -> None:
        attention = self.attention
        attended = attention.attend(attention.qkv(hidden, norm=self.attention_norm), batch)
        self.mlp(hidden, norm=self.mlp_norm, residual=hidden)
        attention.out(attended, residual=hidden)
