"""Llama, and the families that differ from it in a detail: Mistral, Qwen2 and Qwen3."""

from torch import Tensor

from octavo.layers.attention import Attention
from octavo.layers.batch import Batch
from octavo.layers.kv_cache import KVCache
from octavo.layers.linear import Linear, activation_named
from octavo.layers.norms import rms_norm
from octavo.layers.rotary import angle_table
from octavo.loading.config import Config
from octavo.loading.weights import Weights
from octavo.models.base import CausalModel, vocabulary


class Layer:
    def __init__(
        self, config: Config, weights: Weights, cache: KVCache, angles: Tensor, index: int
    ) -> None:
        name, width, eps = f"model.layers.{index}", config.hidden_size, config.rms_norm_eps
        attn, mlp = f"{name}.self_attn", f"{name}.mlp"
        heads, kv_heads, head_dim = (
            config.num_attention_heads,
            config.num_key_value_heads,
            _head_dim(config),
        )
        attention_bias = getattr(config, "attention_bias", False)
        mlp_bias = getattr(config, "mlp_bias", False)

        self.input_norm = rms_norm(weights, f"{name}.input_layernorm", width, eps)
        qkv_widths = {
            f"{attn}.{part}_proj": count * head_dim
            for part, count in (("q", heads), ("k", kv_heads), ("v", kv_heads))
        }
        qkv_bias = attention_bias or config.model_type == "qwen2"
        self.qkv_proj = Linear.stacked(weights, width, qkv_widths, qkv_bias)
        q_norm, k_norm = (
            rms_norm(weights, f"{attn}.{part}_norm", head_dim, eps)
            if config.model_type == "qwen3"
            else None
            for part in "qk"
        )
        self.attention = Attention(
            cache,
            heads,
            kv_heads,
            head_dim,
            angles,
            window=_window(config, index),
            q_norm=q_norm,
            k_norm=k_norm,
        )
        self.o_proj = Linear.named(
            weights, f"{attn}.o_proj", heads * head_dim, width, attention_bias
        )

        self.mlp_norm = rms_norm(weights, f"{name}.post_attention_layernorm", width, eps)
        inner = config.intermediate_size
        gate_up_widths = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        self.gate_up_proj = Linear.stacked(weights, width, gate_up_widths, mlp_bias)
        self.activation = activation_named(config.hidden_act)
        self.down_proj = Linear.named(weights, f"{mlp}.down_proj", inner, width, mlp_bias)

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        attended = self.attention(self.qkv_proj(hidden, norm=self.input_norm), batch)
        hidden = self.o_proj(attended, residual=hidden)
        inner = self.gate_up_proj(
            hidden, norm=self.mlp_norm, activation=self.activation, gated=True
        )
        return self.down_proj(inner, residual=hidden)


def llama(config: Config, weights: Weights, cache: KVCache) -> CausalModel:
    embedding, head = vocabulary(config, weights, "model.embed_tokens", "lm_head")
    angles = angle_table(config.rope_parameters, _head_dim(config), cache.max_length, cache.device)
    layers = [Layer(config, weights, cache, angles, i) for i in range(config.num_hidden_layers)]
    final_norm = rms_norm(weights, "model.norm", config.hidden_size, config.rms_norm_eps)
    return CausalModel(embedding, layers, final_norm, head)


def _head_dim(config: Config) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _window(config: Config, index: int) -> int:
    if config.model_type in ("qwen2", "qwen3"):
        slides = config.layer_types[index] == "sliding_attention"
    else:
        slides = config.model_type == "mistral"
    return (config.sliding_window or 0) if slides else 0
