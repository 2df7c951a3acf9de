"""What the DeepSeek families share: many routed experts beside one that every token uses."""

from octavo.layers.experts import ExpertSizes
from octavo.loading.config import Positive, Size
from octavo.models.base import Family
from octavo_kernels import Routing


class DeepSeek(Family, kw_only=True):
    moe_intermediate_size: Size = 2048
    n_routed_experts: Size = 256
    num_experts_per_tok: Size = 8
    routed_scaling_factor: Positive = 2.5
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6

    @property
    def routing(self) -> Routing:
        raise NotImplementedError

    @property
    def expert_sizes(self) -> ExpertSizes:
        counts = self.n_routed_experts, self.num_experts_per_tok
        return ExpertSizes(*counts, self.hidden_size, self.moe_intermediate_size)
