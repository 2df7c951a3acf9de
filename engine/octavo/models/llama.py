"""Llama, which most other families subclass.

This file builds the model from the parts in `layers/`. Together they compute:

    hidden = embed_tokens[input_ids]                      # CausalModel.forward, in base.py
    for layer in layers:                                  # DecoderLayer
        q, k, v = qkv_proj(RMSNorm(hidden))               #   SelfAttention
        q, k = RoPE(q, positions), RoPE(k, positions)     #     Attention
        kv_cache[slot_mapping] = k, v
        hidden += o_proj(paged_attention(q, kv_cache))
        gate, up = gate_up_proj(RMSNorm(hidden))          #   MLP
        hidden += down_proj(silu(gate) * up)
    logits = lm_head(RMSNorm(hidden))                     # CausalModel.logits

Norms, activations and residual sums are passed to `Linear` as arguments, so that its kernel can
fuse them. Each part is built by a method, and another family overrides only those that differ.
"""

from collections.abc import Callable
from typing import ClassVar

from msgspec.structs import astuple

from octavo.distributed.shard import Split
from octavo.kv_cache.storage import CacheRegistry
from octavo.layers.attention import Attention, AttentionOptions
from octavo.layers.decoder_layer import DecoderLayer, Mixer, SelfAttention
from octavo.layers.linear import Linear
from octavo.layers.mlp import MLP, FeedForward
from octavo.layers.norms import rms_norm
from octavo.layers.rotary import Rotary, build_cos_sin_cache
from octavo.loading.config import Rope, Size
from octavo.loading.weights import Weights
from octavo.models.base import CausalModel, Family
from octavo_kernels import Norm


class Llama(Family, kw_only=True):
    has_qk_norm: ClassVar[bool] = False
    has_partial_rotary: ClassVar[bool] = False

    intermediate_size: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def biases(self) -> tuple[bool, bool]:
        """Whether the QKV projection has a bias, and whether the output projection has."""
        return self.attention_bias, self.attention_bias

    def heads(self, weights: Weights) -> tuple[Split, Split]:
        """The rank's query heads and KV heads."""
        shard = weights.shard
        return shard.evenly(self.num_attention_heads), shard.key_heads(self.kv_heads)

    def build(self, weights: Weights, cache: CacheRegistry) -> CausalModel:
        embedding, head = self.vocabulary(weights, "model.embed_tokens", "lm_head")
        layers = [
            self.layer_at(weights, cache, layer, rotary)
            for layer, rotary in enumerate(self.rotaries(cache))
        ]
        return CausalModel(embedding, layers, self.norm(weights, "model.norm"), head)

    def layer_at(
        self, weights: Weights, cache: CacheRegistry, layer: int, rotary: Rotary
    ) -> Callable[..., None]:
        name = f"model.layers.{layer}"
        attention = self.mixer(weights, name, cache, layer, rotary)
        mlp = self.feed_forward(weights, f"{name}.mlp", layer)
        return self.decoder_layer(weights, name, attention, mlp)

    def decoder_layer(
        self, weights: Weights, name: str, attention: Mixer, mlp: FeedForward
    ) -> Callable[..., None]:
        attention_norm = self.norm(weights, f"{name}.input_layernorm")
        mlp_norm = self.norm(weights, f"{name}.post_attention_layernorm")
        return DecoderLayer(attention_norm, attention, mlp_norm, mlp)

    def mixer(
        self, weights: Weights, name: str, cache: CacheRegistry, layer: int, rotary: Rotary
    ) -> Mixer:
        return self.attention(weights, f"{name}.self_attn", cache, layer, rotary)

    def attention(
        self, weights: Weights, name: str, cache: CacheRegistry, layer: int, rotary: Rotary | None
    ) -> SelfAttention:
        (heads, kv_heads), head_dim = self.heads(weights), self.head_width
        options = self.attention_options(weights, name, layer)
        attend = Attention(cache, heads, kv_heads, head_dim, rotary, options)
        sizes = heads * head_dim, self.hidden_size
        out = Linear.named(weights, f"{name}.o_proj", *sizes, bias=self.biases[1])
        return SelfAttention(self.qkv(weights, name), attend, out)

    def qkv(self, weights: Weights, name: str) -> Linear:
        heads, kv_heads = self.heads(weights)
        counts = {"q": heads, "k": kv_heads, "v": kv_heads}
        widths = {f"{name}.{part}_proj": count * self.head_width for part, count in counts.items()}
        return Linear.stacked(weights, self.hidden_size, widths, bias=self.biases[0])

    def attention_options(self, weights: Weights, name: str, layer: int) -> AttentionOptions:
        q_norm = k_norm = None
        if self.has_qk_norm:
            q_norm = self.norm(weights, f"{name}.q_norm", self.head_width)
            k_norm = self.norm(weights, f"{name}.k_norm", self.head_width)
        window, kv_scales = self.window(layer), weights.kv_scales(name)
        return AttentionOptions(window=window, q_norm=q_norm, k_norm=k_norm, kv_scales=kv_scales)

    def window(self, layer: int) -> int:
        return 0

    def rotaries(self, cache: CacheRegistry) -> list[Rotary]:
        """Each layer's RoPE."""
        share = self.rope_parameters.partial_rotary_factor if self.has_partial_rotary else 1
        cos_sin_cache = build_cos_sin_cache(
            self.rope_parameters, int(self.head_width * share), cache
        )
        return [Rotary(cos_sin_cache)] * self.num_hidden_layers

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        sizes = self.hidden_size, self.intermediate_size
        return MLP.gated(weights, name, *sizes, self.hidden_act, self.mlp_bias)

    def norm(self, weights: Weights, name: str, width: int = 0) -> Norm:
        return rms_norm(weights, name, width or self.hidden_size, self.rms_norm_eps)

    def __post_init__(self) -> None:
        for rope in (field for field in astuple(self) if isinstance(field, Rope)):
            whole = rope.partial_rotary_factor == 1 or rope.rope_type == "proportional"
            if not whole and not self.has_partial_rotary:
                raise ValueError(f"{self.model_type} has no partial_rotary_factor")
