"""The memory behind the blocks. Layers declare what they keep, and the cache provides it."""

from dataclasses import dataclass, field
from functools import cached_property
from math import lcm, prod

import torch
from torch import Tensor

from octavo.errors import StartupError
from octavo.kv_cache.placement import Need, Packing, pack
from octavo_kernels import PagedAttention, PagedGeometry


@dataclass(eq=False)
class Pages:
    """One layer's keys and values, for `attention` to read through block table `table`."""

    attention: PagedAttention
    window: int
    table: int = field(init=False)
    k_pool: Tensor = field(init=False)
    v_pool: Tensor = field(init=False)

    def page_bytes(self, block_size: int) -> int:
        assert block_size == self.attention.geometry.page_size
        return self.attention.geometry.page_bytes

    def place(self, memory: Tensor) -> None:
        self.k_pool, self.v_pool = self.attention.view_pools(memory, transposed=True)


@dataclass(eq=False)
class Rows:
    """Anything else that a layer keeps by position. Pages of `pool` may lie apart."""

    row_shape: tuple[int, ...]
    dtype: torch.dtype
    window: int
    tokens_per_row: int
    table: int = field(init=False)
    pool: Tensor = field(init=False)  # [blocks, block_size // tokens_per_row, *row_shape]

    def page_bytes(self, block_size: int) -> int:
        return block_size // self.tokens_per_row * prod(self.row_shape) * self.dtype.itemsize

    def place(self, memory: Tensor) -> None:
        self.pool = memory.view(self.dtype).unflatten(1, (-1, *self.row_shape))


@dataclass(eq=False)
class State:
    """What a layer keeps for each sequence, whatever its length."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    pool: Tensor = field(init=False)  # [slots, *shape]


@dataclass(eq=False)
class KVCache:
    dtype: torch.dtype
    device: torch.device
    block_size: int  # grows if a row spans more tokens
    max_length: int
    max_num_seqs: int
    kv_dtype: torch.dtype | None = None  # of stored keys and values, if not `dtype`
    indexer_dtype: str = "auto"
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        self.turning_point = 0
        self.paged: list[Pages | Rows] = []
        self.states: list[State] = []
        # By geometry, and whether its layers can read a shared prefix once for many queries.
        self.attentions: dict[tuple[PagedGeometry, bool], PagedAttention] = {}

    def pages(
        self,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        latent_dim: int = 0,
        window: int = 0,
        biased: bool = False,
    ) -> Pages:
        """With `latent_dim`, a value is that many channels of its key."""
        try:
            geometry = PagedGeometry(
                num_heads=num_heads,
                num_kv_heads=num_kv_heads,
                head_dim=head_dim,
                value_dim=latent_dim or head_dim,
                page_size=self.block_size,
                max_pages=self.max_blocks,
                max_batch=self.max_num_seqs,
                dtype=self.dtype,
                pool_dtype=self.kv_dtype,
                latent=bool(latent_dim),
            )
        except ValueError as error:
            raise StartupError(f"This model's attention is not supported: {error}.") from None
        window = self._in_reach(window)
        shares = self.device.type == "cuda" and not (window or biased or self.batch_invariant)
        if (geometry, shares) not in self.attentions:
            self.attentions[geometry, shares] = PagedAttention(
                geometry, self.device, batch_invariant=self.batch_invariant
            )
        self.paged.append(pages := Pages(self.attentions[geometry, shares], window))
        return pages

    def rows(
        self,
        *row_shape: int,
        dtype: torch.dtype | None = None,
        window: int = 0,
        tokens_per_row: int = 1,
    ) -> Rows:
        self.block_size = lcm(self.block_size, tokens_per_row)
        rows = Rows(row_shape, dtype or self.dtype, self._in_reach(window), tokens_per_row)
        self.paged.append(rows)
        return rows

    def state(self, *shape: int, dtype: torch.dtype) -> State:
        self.states.append(State(shape, dtype))
        return self.states[-1]

    def recompute_past(self, length: int) -> None:
        """A request longer than this is computed anew, with `length` added to its positions."""
        self.turning_point = self._in_reach(length)

    @property
    def max_blocks(self) -> int:
        return -(-self.max_length // self.block_size)

    @cached_property
    def packing(self) -> Packing:
        """Read it once every layer has declared."""
        packing = pack([Need(each.page_bytes(self.block_size), each.window) for each in self.paged])
        for each, place in zip(self.paged, packing.places, strict=True):
            each.table = place.table
        return packing

    @property
    def block_bytes(self) -> int:
        return sum(self.packing.cell_bytes)

    @property
    def state_bytes(self) -> int:
        return sum(prod(state.shape) * state.dtype.itemsize for state in self.states)

    def allocate(self, num_blocks: int, num_states: int) -> None:
        columns = [
            torch.empty(num_blocks, cell_bytes, dtype=torch.uint8, device=self.device)
            for cell_bytes in self.packing.cell_bytes
        ]
        for each, (_, column, offset) in zip(self.paged, self.packing.places, strict=True):
            each.place(columns[column].narrow(1, offset, each.page_bytes(self.block_size)))
        for state in self.states:
            state.pool = torch.empty(
                num_states, *state.shape, dtype=state.dtype, device=self.device
            )

    def _in_reach(self, length: int) -> int:
        return length if length < self.max_length else 0
