"""Qwen3-MoE: Qwen3's attention, with many small experts in place of the MLP."""

from typing import ClassVar

from octavo.layers.experts import Experts, ExpertSizes
from octavo.layers.linear import Linear, activation_named
from octavo.layers.mixture import Mixture
from octavo.layers.mlp import FeedForward
from octavo.loading.config import Count, Size
from octavo.loading.weights import Weights
from octavo.models.llama import Qwen3
from octavo_kernels import Routing


class Qwen3Moe(Qwen3, kw_only=True):
    reads_layer_types: ClassVar = False
    other_names: ClassVar = {"num_local_experts": "num_experts"}

    num_key_value_heads: Size | None = 4
    head_dim: Size | None = None
    num_experts: Count = 128
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def usually_slides(self, layer: int) -> bool:
        return True

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        count, top_k, width = self.num_experts, self.num_experts_per_tok, self.hidden_size
        dense = layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step
        if dense or not count:
            return super().feed_forward(weights, name, layer)
        sizes = ExpertSizes(count, top_k, width, self.moe_intermediate_size)
        return Mixture(
            Linear.named(weights, f"{name}.gate", width, count, bias=False),
            Routing(top_k, renormalize=self.norm_topk_prob),
            Experts.named(weights, f"{name}.experts", sizes, activation_named(self.hidden_act)),
        )
