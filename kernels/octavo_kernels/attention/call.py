"""One call of paged attention, checked."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from octavo_kernels.attention.plan import PlanViews


class Call(NamedTuple):
    q: Tensor
    k_pool: Tensor
    v_pool: Tensor
    out: Tensor
    table: Tensor
    lengths: Tensor | None
    rows: Tensor | None
    num_queries: int  # of each sequence that decodes
    plan: PlanViews | None
    scale: float
    window: int
    soft_cap: float
    sinks: Tensor | None
    slopes: Tensor | None
    kv_scales: Tensor | None

    def common_arguments(self, k_pool: Any, v_pool: Any) -> tuple[Any, ...]:
        """What every attention kernel takes first, used or not. Pools may be TMA descriptors."""
        return (
            self.q, k_pool, v_pool, self.out, self.scale * math.log2(math.e),
            self.sinks, self.slopes, self.kv_scales, self.table, self.table.stride(0),
        )  # fmt: skip
