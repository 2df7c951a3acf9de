"""Self-attention over the paged cache, from a fused QKV projection's output."""

from torch import Tensor

from octavo.layers.batch import Batch
from octavo.layers.kv_cache import KVCache
from octavo_kernels import Norm, rotate_and_store


class Attention:
    def __init__(
        self,
        cache: KVCache,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        angles: Tensor,
        window: int = 0,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
    ) -> None:
        self._cache, self._angles, self._q_norm, self._k_norm = cache, angles, q_norm, k_norm
        self._pages = cache.declare(num_heads, num_kv_heads, head_dim, window)

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        k_pool, v_pool, window = self._pages.k_pool, self._pages.v_pool, self._pages.window
        q = rotate_and_store(
            qkv, k_pool, v_pool, batch.slots, batch.positions, self._angles,
            q_norm=self._q_norm, k_norm=self._k_norm,
        )  # fmt: skip
        out = q.new_empty(q.shape)
        return self._cache.attention(q, k_pool, v_pool, batch.paged, out, window=window).flatten(1)
