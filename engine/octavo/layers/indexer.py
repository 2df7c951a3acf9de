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
    MAX_INDEXER_SIZE,
    PagedRows,
    apply_rope,
    choose_rows,
    round_for_indexer,
    store_rows,
)

IndexerSize = Annotated[int, Meta(gt=0, le=MAX_INDEXER_SIZE)]


class IndexerSizes(NamedTuple):
    width: int
    q_rank: int
    num_heads: int
    head_dim: int
    top_k: int
    ratio: int  # This many tokens share one key.


class Indexer:
    def __init__(
        self,
        weights: Weights,
        cache: CacheRegistry,
        name: str,
        sizes: IndexerSizes,
        cos_sin_cache: Tensor,
        *,
        rotates_tail: bool,
        interleaved: bool,
    ) -> None:
        """If it `rotates_tail`, RoPE turns the last channels, not the first."""
        width, q_rank, heads, head_dim, self._top_k, ratio = sizes
        self._cos_sin_cache, self._rotates_tail = cos_sin_cache, rotates_tail
        self._interleaved = interleaved
        self._rounds = cache.config.indexer_dtype == "fp4"
        if self._rounds and head_dim not in INDEXER_WIDTHS:
            raise StartupError(
                f"--indexer-dtype fp4 cannot round indexer heads of {head_dim}: leave it out."
            )
        self._q_proj = Linear.named(weights, f"{name}.wq_b", q_rank, heads * head_dim, False)
        self._weights_proj = Linear.named(weights, f"{name}.weights_proj", width, heads, False)
        self._keys = cache.auxiliary(head_dim, tokens_per_row=ratio)

    def __call__(self, x: Tensor, q_low: Tensor, keys: Tensor, batch: Batch) -> Tensor:
        """Cache the tokens' rotated `keys`, and return the rows that each token attends to."""
        q = self._q_proj(q_low).unflatten(1, (-1, keys.size(1)))
        apply_rope(
            q,
            positions=batch.positions,
            angles=self._cos_sin_cache,
            adjacent=self._interleaved,
            last=self._rotates_tail,
            in_place=True,
        )
        if self._rounds:
            q, keys = round_for_indexer(q.flatten(0, 1)).view(q.shape), round_for_indexer(keys)
        return choose_rows(
            q,
            self._weights_proj(x, out_dtype=torch.float32),
            store_auxiliary(self._keys, keys, batch),
            batch.positions,
            self._top_k,
            ratio=self._keys.tokens_per_row,
            sequences=batch.req_indexes,
        )


def store_auxiliary(
    rows: AuxiliaryPages, x: Tensor, batch: Batch, rotated_dim: int = 0
) -> PagedRows:
    """Cache this step's rows, and return a view of all the cached rows."""
    slot_mapping = batch.slot_mappings[rows.table]
    store_rows(x, rows.pool, slot_mapping, ratio=rows.tokens_per_row, rotated_dim=rotated_dim)
    return PagedRows(rows.pool, batch.block_tables[rows.table])
