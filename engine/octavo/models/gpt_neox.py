"""GPT-NeoX and Pythia: layer norms, partly rotated heads, attention beside the MLP."""

from typing import ClassVar

from torch import Tensor

from octavo.layers.attention import Attention, Rotary
from octavo.layers.batch import Batch
from octavo.layers.kv_cache import KVCache
from octavo.layers.linear import Linear, activation_named
from octavo.layers.norms import layer_norm
from octavo.layers.rotary import angle_table
from octavo.loading.config import Size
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

    def build(self, weights: Weights, cache: KVCache) -> CausalModel:
        embedding, head = self.vocabulary(weights, "gpt_neox.embed_in", "embed_out")
        width, share = self.hidden_size, self.rope_parameters.partial_rotary_factor
        rotated_dim = int(width // self.num_attention_heads * share)
        angles = angle_table(self.rope_parameters, rotated_dim, cache)
        layers = [Layer(self, weights, cache, angles, i) for i in range(self.num_hidden_layers)]
        final_norm = layer_norm(weights, "gpt_neox.final_layer_norm", width, self.layer_norm_eps)
        return CausalModel(embedding, layers, final_norm, head)


class Layer:
    def __init__(
        self, config: GptNeoX, weights: Weights, cache: KVCache, angles: Tensor, index: int
    ) -> None:
        name, width, eps = f"gpt_neox.layers.{index}", config.hidden_size, config.layer_norm_eps
        heads, inner, bias = (
            config.num_attention_heads,
            config.intermediate_size,
            config.attention_bias,
        )
        self.parallel = config.use_parallel_residual
        self.input_norm = layer_norm(weights, f"{name}.input_layernorm", width, eps)
        self.qkv = Linear.qkv_by_head(
            weights, f"{name}.attention.query_key_value", width, heads, bias
        )
        self.attention = Attention(cache, heads, heads, width // heads, Rotary(angles))
        self.dense = Linear.named(weights, f"{name}.attention.dense", width, width, bias)
        self.mlp_norm = layer_norm(weights, f"{name}.post_attention_layernorm", width, eps)
        self.up = Linear.named(weights, f"{name}.mlp.dense_h_to_4h", width, inner, True)
        self.activation = activation_named(config.hidden_act)
        self.down = Linear.named(weights, f"{name}.mlp.dense_4h_to_h", inner, width, True)

    def __call__(self, hidden: Tensor, batch: Batch) -> None:
        attended = self.attention(self.qkv(hidden, norm=self.input_norm), batch)
        if not self.parallel:
            self.dense(attended, residual=hidden)
        inner = self.up(hidden, norm=self.mlp_norm, activation=self.activation)
        if self.parallel:
            self.dense(attended, residual=hidden)
        self.down(inner, residual=hidden)
