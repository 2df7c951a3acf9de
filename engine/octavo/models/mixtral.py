"""Mixtral: a Mistral in which each token takes two of eight MLPs."""

from typing import ClassVar

from octavo.kv_cache.storage import CacheRegistry
from octavo.layers.experts import Experts, ExpertSizes
from octavo.layers.linear import Linear, activation_named
from octavo.layers.mlp import FeedForward
from octavo.layers.moe import MoE
from octavo.loading.config import Size
from octavo.loading.weights import Weights
from octavo.models.base import CausalModel
from octavo.models.mistral import Mistral
from octavo_kernels import Routing


class Mixtral(Mistral, kw_only=True):
    reads_layer_types: ClassVar = False
    other_names: ClassVar = {"num_experts": "num_local_experts"}
    rope_defaults: ClassVar = {"rope_theta": 1e6}

    rms_norm_eps: float = 1e-5
    sliding_window: Size | None = None
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def build(self, weights: Weights, cache: CacheRegistry) -> CausalModel:
        weights.rename(r"\.block_sparse_moe\.", ".mlp.")
        return super().build(weights, cache)

    @property
    def expert_sizes(self) -> ExpertSizes:
        counts = self.num_local_experts, self.num_experts_per_tok
        return ExpertSizes(*counts, self.hidden_size, self.intermediate_size)

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        count, top_k, width, _ = sizes = self.expert_sizes
        return MoE(
            Linear.named(weights, f"{name}.gate", width, count, bias=False),
            Routing(top_k),
            Experts.named(weights, f"{name}.experts", sizes, activation_named(self.hidden_act)),
        )
