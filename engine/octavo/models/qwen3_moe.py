"""Qwen3-MoE: Qwen3's attention, with many small experts in place of the MLP."""

from typing import ClassVar

from octavo.layers.experts import Experts, ExpertSizes
from octavo.layers.linear import Linear, activation_named
from octavo.layers.mlp import FeedForward
from octavo.layers.moe import MoE
from octavo.loading.config import Count, Size
from octavo.loading.weights import Weights
from octavo.models.qwen import Qwen3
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

    def is_dense(self, layer: int) -> bool:
        is_listed = layer in (self.mlp_only_layers or ())
        return is_listed or not self.num_experts or (layer + 1) % self.decoder_sparse_step != 0

    @property
    def expert_sizes(self) -> ExpertSizes | None:
        if all(map(self.is_dense, range(self.num_hidden_layers))):
            return None
        counts = self.num_experts, self.num_experts_per_tok
        return ExpertSizes(*counts, self.hidden_size, self.moe_intermediate_size)

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        if self.is_dense(layer) or (sizes := self.expert_sizes) is None:
            return super().feed_forward(weights, name, layer)
        count, top_k, width, _ = sizes
        return MoE(
            Linear.named(weights, f"{name}.gate", width, count, bias=False),
            Routing(top_k, renormalize=self.norm_topk_prob),
            Experts.named(weights, f"{name}.experts", sizes, activation_named(self.hidden_act)),
        )
