"""Self-attention over the paged cache."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from octavo.distributed.shard import Split
from octavo.kv_cache.storage import CacheRegistry, Pages
from octavo.layers.batch import Batch
from octavo.layers.rotary import Rotary
from octavo_kernels import Norm, allocate_rows, rotate_and_store


@dataclass(frozen=True, kw_only=True)
class AttentionOptions:
    """The ways in which a layer's attention can differ from Llama's."""

    window: int = 0  # A token sees this many tokens, itself included. 0 means all.
    scale: float | None = None  # None means head_dim ** -0.5.
    soft_cap: float = 0.0
    sinks: Tensor | None = None  # [heads]
    alibi_slopes: Tensor | None = None  # [heads]
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    kv_scales: Tensor | None = None  # [2], which only an FP8 cache uses
    keys_are_values: bool = False  # The projection then gives [q | k].


class Attention:
    """Applies RoPE to a fused QKV projection's output, caches K and V, and attends.

    A layer that `shares_kv_with` an earlier one is given Q alone, and reads that layer's cache.
    """

    def __init__(
        self,
        cache: CacheRegistry,
        heads: Split,
        kv_heads: Split,
        head_dim: int,
        rotary: Rotary | None,
        options: AttentionOptions,
        shares_kv_with: Attention | None = None,
    ) -> None:
        self._stores_kv, self._head_dim, self._rotary = shares_kv_with is None, head_dim, rotary
        kv_scales = (shares_kv_with.options if shares_kv_with else options).kv_scales
        self.options: AttentionOptions = replace(
            options, kv_scales=None if cache.config.kv_dtype is None else kv_scales
        )
        if shares_kv_with:
            self.pages: Pages = cache.reader(shares_kv_with.pages, heads.held)
        else:
            alibi = options.alibi_slopes is not None
            self.pages = cache.pages(
                heads.held, kv_heads.held, head_dim, window=options.window, alibi=alibi
            )

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        pages, options = self.pages, self.options
        out = attend(q := self.store(qkv, batch), pages, batch, options)
        if batch.images:
            table, scale = batch.block_tables[pages.table], options.scale or self._head_dim**-0.5
            batch.images.attend_bidirectionally(q, out, pages, table, scale, options.kv_scales)
        return out.flatten(1)

    def store(self, qkv: Tensor, batch: Batch) -> Tensor:
        """Cache the tokens' keys and values, and return the queries [tokens, heads, head_dim]."""
        pages, options = self.pages, self.options
        cos_sin_cache, interleaved = self._rotary or (None, False)
        positions = batch.positions
        if batch.images and cos_sin_cache is not None:
            positions, cos_sin_cache = batch.images.rotation(positions, cos_sin_cache)
        return rotate_and_store(
            qkv,
            pages.k_pool if self._stores_kv else None,
            pages.v_pool if self._stores_kv else None,
            batch.slot_mappings[pages.table],
            positions,
            cos_sin_cache,
            adjacent=interleaved,
            q_norm=options.q_norm,
            k_norm=options.k_norm,
            v_norm=options.v_norm,
            kv_scales=options.kv_scales,
            head_dim=self._head_dim,
            keys_are_values=options.keys_are_values,
        )


def attend(q: Tensor, pages: Pages, batch: Batch, options: AttentionOptions) -> Tensor:
    return pages.attention(
        q,
        pages.k_pool,
        pages.v_pool,
        batch.paged[pages.attention, pages.table],
        allocate_rows(q, *q.shape[:2], pages.attention.geometry.value_dim),
        window=pages.window,
        scale=options.scale,
        soft_cap=options.soft_cap,
        sinks=options.sinks,
        slopes=options.alibi_slopes,
        kv_scales=options.kv_scales,
    )
