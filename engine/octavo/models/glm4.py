"""GLM-4: a norm on each side of attention and the MLP, and half of each head rotated in pairs."""

from typing import ClassVar

from octavo.kv_cache.storage import CacheRegistry
from octavo.layers.decoder_layer import Mixer, SandwichLayer
from octavo.layers.mlp import MLP, FeedForward
from octavo.layers.rotary import Rotary
from octavo.loading.config import Size
from octavo.loading.weights import Weights
from octavo.models.llama import Llama


class Glm4(Llama, kw_only=True):
    fits_float16: ClassVar = False
    has_partial_rotary: ClassVar = True
    rope_defaults: ClassVar = {"partial_rotary_factor": 0.5}

    num_key_value_heads: Size | None = 2
    head_dim: Size | None = 128
    max_position_embeddings: Size = 131072
    rms_norm_eps: float = 1.5625e-07
    attention_bias: bool = True

    @property
    def biases(self) -> tuple[bool, bool]:
        return self.attention_bias, False

    def decoder_layer(
        self, weights: Weights, name: str, attention: Mixer, mlp: FeedForward
    ) -> SandwichLayer:
        parts = "input", "post_self_attn", "post_attention", "post_mlp"
        a, b, c, d = (self.norm(weights, f"{name}.{part}_layernorm") for part in parts)
        return SandwichLayer((a, b), attention, (c, d), mlp)

    def rotaries(self, cache: CacheRegistry) -> list[Rotary]:
        return [
            Rotary(cos_sin_cache, interleaved=True) for cos_sin_cache, _ in super().rotaries(cache)
        ]

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        sizes = self.hidden_size, self.intermediate_size
        return MLP.gated(
            weights, name, *sizes, self.hidden_act, parts=("gate_up_proj", "down_proj")
        )
