"""Phi-3 and Phi-4: a Llama with fused projections, partly rotated heads and LongRoPE."""

from typing import ClassVar

from octavo.layers.linear import Linear
from octavo.layers.mlp import MLP, FeedForward
from octavo.loading.config import Fields, Size
from octavo.loading.weights import Weights
from octavo.models.windowed import Windowed


class Phi3(Windowed, kw_only=True):
    has_partial_rotary: ClassVar = True
    reads_layer_types: ClassVar = False

    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Size = 4096
    rms_norm_eps: float = 1e-5
    sliding_window: Size | None = None

    @classmethod
    def rope_from(cls, fields: Fields, *sources: Fields | None) -> Fields:
        rope = super().rope_from(fields, *sources)
        if rope.get("rope_type") in ("su", "yarn"):  # The first releases called LongRoPE this.
            return super().rope_from(fields, rope, {"rope_type": "longrope"})
        return rope

    def qkv(self, weights: Weights, name: str) -> Linear:
        heads, kv_heads = self.heads(weights)
        width = (heads + kv_heads + kv_heads) * self.head_width
        return Linear.named(weights, f"{name}.qkv_proj", self.hidden_size, width, bias=False)

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        sizes = self.hidden_size, self.intermediate_size
        return MLP.gated(
            weights, name, *sizes, self.hidden_act, parts=("gate_up_proj", "down_proj")
        )
