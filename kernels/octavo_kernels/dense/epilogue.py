"""What follows a projection's sums: scale, bias, activation and the sum into a residual."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from octavo_kernels.dense.activation import activated, gated_product
from octavo_kernels.language import tl, triton

# In a gated tile, gate and up rows alternate in runs of this many. A matmul leaves rows that
# are 8 apart in one thread.
GATED_RUN = 8
_RUN = tl.constexpr(GATED_RUN)


class Epilogue(NamedTuple):
    bias: Tensor | None = None
    activation: str | None = None
    gated: bool = False
    limit: float | None = None
    accumulate: bool = False

    @property
    def constants(self) -> dict[str, Any]:
        return {
            "ACTIVATION": self.activation,
            "GATED": self.gated,
            "LIMIT": self.limit,
            "ACCUMULATE": self.accumulate,
        }


@triton.jit
def weight_rows(
    places: tl.tensor, OUT: tl.constexpr, GATED: tl.constexpr, RUN: tl.constexpr = _RUN
) -> tl.tensor:
    """The rows that tiles hold at `places`. Those past the end repeat the last, to need no mask."""
    if GATED:
        columns = places // (2 * RUN) * RUN + places % RUN
        rows = tl.minimum(columns, OUT - 1) + places // RUN % 2 * OUT
    else:
        rows = tl.minimum(places, OUT - 1)
    return rows


@triton.jit
def load_row_terms(rows: tl.tensor, scales: tl.tensor, bias: tl.tensor) -> tl.tuple:
    """What each row's sum is multiplied by, and what is then added to it."""
    factors, shifts = 1.0, 0.0
    if scales is not None:
        factors = tl.load(scales + rows)
    if bias is not None:
        shifts = tl.load(bias + rows).to(tl.float32)
    return factors, shifts


@triton.jit
def finished(
    sums: tl.tensor,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, LIMIT: tl.constexpr, RUN: tl.constexpr = _RUN,
) -> tl.tensor:  # fmt: skip
    """The outputs [columns, tokens] of `sums` [weight rows, tokens], scaled and biased."""
    if GATED:
        COLUMNS: tl.constexpr = sums.shape[0] // 2
        TOKENS: tl.constexpr = sums.shape[1]
        gate, up = sums.reshape(COLUMNS // RUN, 2, RUN, TOKENS).permute(0, 2, 3, 1).split()
        outputs = gated_product(gate, up, ACTIVATION, LIMIT).reshape(COLUMNS, TOKENS)
    else:
        outputs = activated(sums, ACTIVATION)
    return outputs
