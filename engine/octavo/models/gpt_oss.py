"""gpt-oss: attention sinks, a short window in every other layer, and clamped, biased experts."""

from dataclasses import replace
from typing import ClassVar

import torch

from octavo.layers.attention import AttentionOptions
from octavo.layers.experts import Experts, ExpertSizes
from octavo.layers.linear import Linear
from octavo.layers.mlp import FeedForward
from octavo.layers.moe import MoE
from octavo.loading.config import Fields, Positive, Size
from octavo.loading.weights import Weights
from octavo.models.windowed import Windowed
from octavo_kernels import Routing


class GptOss(Windowed, kw_only=True):
    fits_float16: ClassVar = False
    other_names: ClassVar = {"num_experts": "num_local_experts"}
    rope_defaults: ClassVar = {"rope_theta": 150000.0}
    only: ClassVar = {"hidden_act": ("silu",), "swiglu_alpha": (1.702,)}

    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Size = 131072
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    sliding_window: Size | None = 128
    num_local_experts: Size = 128
    num_experts_per_tok: Size = 4
    swiglu_limit: Positive = 7.0

    @classmethod
    def in_current_names(cls, fields: Fields) -> Fields:
        if fields.get("rope_parameters") is None:
            yarn = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
            fields = fields | {"rope_parameters": yarn | {"truncate": False}}
        return super().in_current_names(fields)

    def usually_slides(self, layer: int) -> bool:
        return layer % 2 == 0

    def attention_options(self, weights: Weights, name: str, layer: int) -> AttentionOptions:
        heads, _ = self.heads(weights)
        sinks = weights.declare(f"{name}.sinks", heads, dtype=torch.float32)
        return replace(super().attention_options(weights, name, layer), sinks=sinks)

    @property
    def expert_sizes(self) -> ExpertSizes:
        counts = self.num_local_experts, self.num_experts_per_tok
        return ExpertSizes(*counts, self.hidden_size, self.intermediate_size)

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        count, top_k, width, _ = sizes = self.expert_sizes
        return MoE(
            Linear.named(weights, f"{name}.router", width, count, bias=True),
            Routing(top_k),
            Experts.interleaved(weights, f"{name}.experts", sizes, self.swiglu_limit),
        )
