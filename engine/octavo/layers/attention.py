"""Self-attention over the paged cache."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from octavo.distributed.shard import Split
from octavo.kv_cache.storage import CacheRegistry, Pages
from octavo.layers.batch import Batch
from octavo_kernels import Norm, allocate_rows, rotate_and_store, rotate_and_store_latent


class Rotary(NamedTuple):
    angles: Tensor | None
    adjacent: bool = False  # pairs channels 2i and 2i + 1, not i and i + half


class Attention:
    """Takes a fused QKV projection's output; with `keys_of`, Q alone, over that layer's cache."""

    def __init__(
        self,
        cache: CacheRegistry,
        heads: Split,
        kv_heads: Split,
        head_dim: int,
        rotary: Rotary | None,
        *,
        window: int = 0,
        scale: float | None = None,
        soft_cap: float = 0.0,
        sinks: Tensor | None = None,
        slopes: Tensor | None = None,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
        v_norm: Norm | None = None,
        kv_scales: Tensor | None = None,
        keys_of: Attention | None = None,
    ) -> None:
        self._stores, self._head_dim = keys_of is None, head_dim
        self._rotary = rotary or Rotary(None)
        self._norms: dict[str, Any] = {"q_norm": q_norm, "k_norm": k_norm, "v_norm": v_norm}
        self._options = {"scale": scale, "soft_cap": soft_cap, "sinks": sinks, "slopes": slopes}
        self.kv_scales: Tensor | None = keys_of.kv_scales if keys_of else kv_scales
        if cache.config.kv_dtype is None:
            self.kv_scales = None
        biased = slopes is not None
        self.pages: Pages = (
            keys_of.pages
            if keys_of
            else cache.pages(heads.held, kv_heads.held, head_dim, window=window, alibi=biased)
        )

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        pages, (angles, adjacent) = self.pages, self._rotary
        if self._stores:
            q = rotate_and_store(
                qkv, pages.k_pool, pages.v_pool, batch.slot_mappings[pages.table], batch.positions,
                angles, adjacent=adjacent, kv_scales=self.kv_scales, **self._norms,
            )  # fmt: skip
        else:
            q = rotate_and_store(
                qkv, None, None, batch.slot_mappings[pages.table], batch.positions, angles,
                adjacent=adjacent, q_norm=self._norms["q_norm"], head_dim=self._head_dim,
            )  # fmt: skip
        return _attend(q, pages, batch, kv_scales=self.kv_scales, **self._options).flatten(1)


class LatentAttention:
    """MLA with absorbed queries: one row for each token is every head's key and value.

    So every rank keeps all the rows.
    """

    def __init__(
        self,
        cache: CacheRegistry,
        heads: Split,
        latent_dim: int,
        rotated_dim: int,
        rotary: Rotary,
        scale: float,
    ) -> None:
        self._rotary, self._scale = rotary, scale
        self.pages = cache.pages(heads.held, 1, latent_dim + rotated_dim, latent_dim=latent_dim)

    def store(
        self, q_latent: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, batch: Batch
    ) -> Tensor:
        """Cache the tokens' rows, and return their queries [tokens, heads, latent | rotated]."""
        pages, (angles, adjacent) = self.pages, self._rotary
        assert angles is not None
        return rotate_and_store_latent(
            q_latent, q_rope, latent, k_rope, pages.k_pool, batch.slot_mappings[pages.table],
            batch.positions, angles, adjacent=adjacent,
        )  # fmt: skip

    def __call__(
        self, q_latent: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, batch: Batch
    ) -> Tensor:
        q = self.store(q_latent, q_rope, latent, k_rope, batch)
        return _attend(q, self.pages, batch, scale=self._scale)


def _attend(q: Tensor, pages: Pages, batch: Batch, **options: Any) -> Tensor:
    out = allocate_rows(q, *q.shape[:2], pages.attention.geometry.value_dim)
    paged = batch.paged[pages.attention, pages.table]
    return pages.attention(
        q, pages.k_pool, pages.v_pool, paged, out, window=pages.window, **options
    )
