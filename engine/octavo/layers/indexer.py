"""DeepSeek's indexer, a small attention whose scores pick the rows that the real one reads."""

from typing import Annotated, NamedTuple

import torch
from msgspec import Meta
from torch import Tensor

from octavo.errors import StartupError
from octavo.kv_cache.storage import AuxiliaryPages, CacheRegistry
from octavo.layers.batch import Batch
from octavo.layers.linear import Linear
from octavo.loading.weights import Weights
from octavo_kernels import (
    INDEXER_WIDTHS,
    MAX_SIZE,
    PagedRows,
    apply_rope,
    choose_rows,
    round_for_indexer,
    store_rows,
)

IndexerSize = Annotated[int, Meta(gt=0, le=MAX_SIZE)]


class IndexerSizes(NamedTuple):
    width: int
    q_rank: int
    num_heads: int
    head_dim: int
    top_k: int
    ratio: int  # tokens for each key


class Indexer:
    def __init__(
        self,
        weights: Weights,
        cache: CacheRegistry,
        name: str,
        sizes: IndexerSizes,
        angles: Tensor,
        *,
        rotates_tail: bool,
    ) -> None:
        """Its RoPE turns the last channels in adjacent pairs, or else the first in halves."""
        width, q_rank, heads, head_dim, self._top_k, ratio = sizes
        self._angles, self._rotates_tail = angles, rotates_tail
        self._rounds = cache.config.indexer_dtype == "fp4"
        if self._rounds and head_dim not in INDEXER_WIDTHS:
            raise StartupError(
                f"--indexer-dtype fp4 cannot round indexer heads of {head_dim}: leave it out."
            )
        self._q_proj = Linear.named(weights, f"{name}.wq_b", q_rank, heads * head_dim, False)
        self._weights_proj = Linear.named(weights, f"{name}.weights_proj", width, heads, False)
        self._keys = cache.auxiliary(head_dim, tokens_per_row=ratio)

    def __call__(self, x: Tensor, q_low: Tensor, keys: Tensor, batch: Batch) -> Tensor:
        """Keep the tokens' rotated `keys`, and return each token's chosen rows."""
        q = self._q_proj(q_low).unflatten(1, (-1, keys.size(1)))
        apply_rope(
            q, positions=batch.positions, angles=self._angles,
            adjacent=self._rotates_tail, last=self._rotates_tail, in_place=True,
        )  # fmt: skip
        if self._rounds:
            q, keys = round_for_indexer(q.flatten(0, 1)).view(q.shape), round_for_indexer(keys)
        return choose_rows(
            q, self._weights_proj(x, out_dtype=torch.float32), keep(self._keys, keys, batch),
            batch.positions, self._top_k, ratio=self._keys.tokens_per_row, sequences=batch.rows,
        )  # fmt: skip


def keep(rows: AuxiliaryPages, x: Tensor, batch: Batch, rotated_dim: int = 0) -> PagedRows:
    """Store this step's rows, and return them together with those before."""
    slots = batch.slot_mappings[rows.table]
    store_rows(x, rows.pool, slots, ratio=rows.tokens_per_row, rotated_dim=rotated_dim)
    return PagedRows(rows.pool, batch.block_tables[rows.table])
