"""Llama, and the families that differ from it in a detail: Mistral, Qwen2 and Qwen3."""

from typing import ClassVar

from torch import Tensor

from octavo.layers.attention import Attention, Rotary
from octavo.layers.batch import Batch
from octavo.layers.kv_cache import KVCache
from octavo.layers.linear import Linear
from octavo.layers.mlp import Mlp
from octavo.layers.norms import rms_norm
from octavo.layers.rotary import angle_table
from octavo.loading.config import Size
from octavo.loading.weights import Weights
from octavo.models.base import CausalModel, Family


class Llama(Family, kw_only=True):
    always_qkv_bias: ClassVar[bool] = False
    norms_heads: ClassVar[bool] = False

    intermediate_size: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def window(self, layer: int) -> int:
        return 0

    def build(self, weights: Weights, cache: KVCache) -> CausalModel:
        embedding, head = self.vocabulary(weights, "model.embed_tokens", "lm_head")
        angles = angle_table(self.rope_parameters, self.head_width, cache)
        layers = [Layer(self, weights, cache, angles, i) for i in range(self.num_hidden_layers)]
        final_norm = rms_norm(weights, "model.norm", self.hidden_size, self.rms_norm_eps)
        return CausalModel(embedding, layers, final_norm, head)


class Mistral(Llama, kw_only=True):
    max_position_embeddings: Size = 131072
    num_key_value_heads: Size | None = 8
    sliding_window: Size | None = 4096

    def window(self, layer: int) -> int:
        return self.sliding_window or 0


class _Qwen(Llama, kw_only=True):
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28  # the layers before it see everything
    layer_types: list[str] | None = None

    def window(self, layer: int) -> int:
        slides = layer >= self.max_window_layers
        if self.layer_types and layer < len(self.layer_types):
            slides = self.layer_types[layer] == "sliding_attention"
        return (self.sliding_window or 0) if slides and self.use_sliding_window else 0


class Qwen2(_Qwen, kw_only=True):
    always_qkv_bias: ClassVar[bool] = True


class Qwen3(_Qwen, kw_only=True):
    norms_heads: ClassVar[bool] = True

    head_dim: Size | None = 128


class Layer:
    def __init__(
        self, config: Llama, weights: Weights, cache: KVCache, angles: Tensor, index: int
    ) -> None:
        name, width, eps = f"model.layers.{index}", config.hidden_size, config.rms_norm_eps
        attn, mlp, inner = f"{name}.self_attn", f"{name}.mlp", config.intermediate_size
        heads, head_dim = config.num_attention_heads, config.head_width
        kv_heads = config.num_key_value_heads or heads

        self.input_norm = rms_norm(weights, f"{name}.input_layernorm", width, eps)
        counts = {"q_proj": heads, "k_proj": kv_heads, "v_proj": kv_heads}
        widths = {f"{attn}.{part}": count * head_dim for part, count in counts.items()}
        bias = config.attention_bias
        self.qkv_proj = Linear.stacked(weights, width, widths, bias or config.always_qkv_bias)
        q_norm = k_norm = None
        if config.norms_heads:
            q_norm = rms_norm(weights, f"{attn}.q_norm", head_dim, eps)
            k_norm = rms_norm(weights, f"{attn}.k_norm", head_dim, eps)
        window = config.window(index)
        self.attention = Attention(
            cache,
            heads,
            kv_heads,
            head_dim,
            Rotary(angles),
            window=window,
            q_norm=q_norm,
            k_norm=k_norm,
            kv_scales=weights.kv_scales(attn),
        )
        self.o_proj = Linear.named(weights, f"{attn}.o_proj", heads * head_dim, width, bias)

        self.mlp_norm = rms_norm(weights, f"{name}.post_attention_layernorm", width, eps)
        self.mlp = Mlp.gated(weights, mlp, width, inner, config.hidden_act, config.mlp_bias)

    def __call__(self, hidden: Tensor, batch: Batch) -> None:
        attended = self.attention(self.qkv_proj(hidden, norm=self.input_norm), batch)
        self.o_proj(attended, residual=hidden)
        self.mlp(hidden, norm=self.mlp_norm, residual=hidden)
