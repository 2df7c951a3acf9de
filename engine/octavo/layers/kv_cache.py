"""The memory behind the blocks. Layers declare what they keep, and the cache provides it."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from octavo.errors import StartupError
from octavo_kernels import PagedAttention, PagedGeometry


@dataclass(eq=False)
class Pages:
    """One layer's keys and values. Block b of the scheduler is page b of every layer."""

    geometry: PagedGeometry
    window: int
    k_pool: Tensor = field(init=False)
    v_pool: Tensor = field(init=False)


class KVCache:
    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        block_size: int,
        max_length: int,
        max_num_seqs: int,
    ) -> None:
        self.device, self.max_length = device, max_length
        self._dtype, self._block_size, self._max_num_seqs = dtype, block_size, max_num_seqs
        self._layers: list[Pages] = []

    def declare(self, num_heads: int, num_kv_heads: int, head_dim: int, window: int) -> Pages:
        try:
            geometry = PagedGeometry(
                num_heads=num_heads,
                num_kv_heads=num_kv_heads,
                head_dim=head_dim,
                value_dim=head_dim,
                page_size=self._block_size,
                max_pages=-(-self.max_length // self._block_size),
                max_batch=self._max_num_seqs,
                dtype=self._dtype,
            )
        except ValueError as error:
            raise StartupError(f"This model's attention is not supported: {error}.") from None
        self._layers.append(Pages(geometry, window if window < self.max_length else 0))
        return self._layers[-1]

    @cached_property
    def attention(self) -> PagedAttention:
        [geometry] = {layer.geometry for layer in self._layers}
        return PagedAttention(geometry, self.device)

    @property
    def has_windows(self) -> bool:
        return any(layer.window for layer in self._layers)

    @property
    def block_bytes(self) -> int:
        sizes = self.attention.geometry
        token_values = len(self._layers) * sizes.num_kv_heads * (sizes.head_dim + sizes.value_dim)
        return token_values * self._block_size * self._dtype.itemsize

    def allocate(self, num_blocks: int) -> None:
        for layer in self._layers:
            layer.k_pool, layer.v_pool = self.attention.allocate_pools(num_blocks)
