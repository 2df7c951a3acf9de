"""What the DeepSeek families share: many routed experts beside one that every token uses."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.layers.experts import Experts, ExpertSizes
from octavo.layers.linear import Linear
from octavo.layers.mlp import Mlp
from octavo.loading.config import Positive, Size
from octavo.models.base import Family
from octavo_kernels import Norm, Routing, normalize, route


class DeepSeek(Family, kw_only=True):
    moe_intermediate_size: Size = 2048
    n_routed_experts: Size = 256
    num_experts_per_tok: Size = 8
    routed_scaling_factor: Positive = 2.5
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6

    def __post_init__(self) -> None:
        self.routing.check(self.n_routed_experts)

    @property
    def routing(self) -> Routing:
        raise NotImplementedError

    @property
    def expert_sizes(self) -> ExpertSizes:
        counts = self.n_routed_experts, self.num_experts_per_tok
        return ExpertSizes(*counts, self.hidden_size, self.moe_intermediate_size)


@dataclass
class SharedAndRouted:
    router: Linear
    routing: Routing
    experts: Experts
    shared: Mlp

    def __call__(
        self, x: Tensor, *, norm: Norm, residual: Tensor | None = None, chosen: Tensor | None = None
    ) -> Tensor:
        """As `Mlp`. With `chosen` experts, the router only weighs them."""
        x = normalize(x, norm)
        chosen, weights = route(self.router(x, out_dtype=torch.float32), self.routing, chosen)
        shared, limit = self.shared, self.experts.limit
        inner = shared.up(x, activation=shared.activation, gated=True, limit=limit)
        return self.experts(x, chosen, weights, residual, shared=(shared.down, inner))
