"""DeepSeek's multi-head latent attention (MLA) over the paged cache."""

from torch import Tensor

from octavo.distributed.shard import Split
from octavo.kv_cache.storage import CacheRegistry
from octavo.layers.attention import AttentionOptions, attend
from octavo.layers.batch import Batch
from octavo.layers.rotary import Rotary
from octavo_kernels import rotate_and_store_latent


class LatentAttention:
    """MLA with absorbed queries: a token's one latent vector is every head's key and value.

    The cache cannot be divided by head, so every rank holds all of it.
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
        self._rotary, self._options = rotary, AttentionOptions(scale=scale)
        self.pages = cache.pages(heads.held, 1, latent_dim + rotated_dim, latent_dim=latent_dim)

    def store(
        self, q_latent: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, batch: Batch
    ) -> Tensor:
        """Cache the tokens' latents, and return the queries [tokens, heads, latent | rotated]."""
        pages, (cos_sin_cache, interleaved) = self.pages, self._rotary
        return rotate_and_store_latent(
            q_latent,
            q_rope,
            latent,
            k_rope,
            pages.k_pool,
            batch.slot_mappings[pages.table],
            batch.positions,
            cos_sin_cache,
            adjacent=interleaved,
        )

    def __call__(
        self, q_latent: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, batch: Batch
    ) -> Tensor:
        q = self.store(q_latent, q_rope, latent, k_rope, batch)
        return attend(q, self.pages, batch, self._options)
