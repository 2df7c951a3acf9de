"""The memory behind the blocks.

Layers declare what they keep in a `CacheRegistry`. Its `place` then fixes where each of them lies
in a block, and returns the `KVCache` that allocates the memory.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import lcm, prod

import torch
from torch import Tensor

from octavo.errors import StartupError
from octavo.kv_cache.placement import Need, Placement, place_pages
from octavo_kernels import PagedAttention, PagedGeometry

# A geometry, and whether its layers can read a shared prefix once for many queries.
AttentionKind = tuple[PagedGeometry, bool]
_MAX_DEFERRED = 3  # On an H100, 7 made the kernel 1% quicker and each state 6% larger.


@dataclass(frozen=True)
class CacheConfig:
    dtype: torch.dtype
    device: torch.device
    block_size: int  # a multiple of the family's `block_size_multiple`
    max_length: int
    max_num_seqs: int
    kv_dtype: torch.dtype | None = None  # of stored keys and values, if it is not `dtype`
    indexer_dtype: str = "auto"
    batch_invariant: bool = False
    max_drafts: int = 0  # that a request verifies in one step
    whole_blocks: bool = False  # each lies in one piece, so that one copy moves it to the host

    @property
    def max_blocks(self) -> int:
        return -(-self.max_length // self.block_size)

    @property
    def max_deferred(self) -> int:
        """Steps in a row that may leave a state unwritten, which saves bandwidth on a GPU.

        Their records use the room that drafts would, so it is 0 with drafts.
        """
        return _MAX_DEFERRED if self.device.type == "cuda" and not self.max_drafts else 0


@dataclass(eq=False)
class Pages:
    """One layer's keys and values, which `attention` reads through the block table `table`."""

    attention: PagedAttention
    window: int
    readers: list[Pages] = field(default_factory=list)  # the same memory, under other ops
    table: int = field(init=False)
    k_pool: Tensor = field(init=False)
    v_pool: Tensor = field(init=False)

    @property
    def page_bytes(self) -> int:
        return self.attention.geometry.page_bytes

    def bind(self, memory: Tensor) -> None:
        self.k_pool, self.v_pool = self.attention.view_pools(memory, transposed=True)
        for each in self.readers:
            each.k_pool, each.v_pool, each.table = self.k_pool, self.v_pool, self.table


@dataclass(eq=False)
class AuxiliaryPages:
    """Anything else that a layer keeps by position, such as an indexer's keys."""

    page_shape: tuple[int, int]  # the rows of one block, and their width
    dtype: torch.dtype
    window: int
    tokens_per_row: int
    table: int = field(init=False)
    pool: Tensor = field(init=False)  # [blocks, *page_shape], with gaps between the blocks

    @property
    def page_bytes(self) -> int:
        return prod(self.page_shape) * self.dtype.itemsize

    def bind(self, memory: Tensor) -> None:
        self.pool = memory.view(self.dtype).unflatten(1, self.page_shape)


@dataclass(eq=False)
class State:
    """What a layer keeps for each sequence, whatever its length."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    pool: Tensor = field(init=False)  # [states, *shape]


class CacheRegistry:
    """Collects what layers keep. Models that declare in the same registry share their blocks."""

    def __init__(self, config: CacheConfig) -> None:
        self.config = config
        self._paged: list[Pages | AuxiliaryPages] = []
        self._states: list[State] = []
        self._attentions: dict[AttentionKind, PagedAttention] = {}
        self._readers: dict[PagedGeometry, PagedAttention] = {}

    def pages(
        self,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        latent_dim: int = 0,
        window: int = 0,
        alibi: bool = False,
    ) -> Pages:
        """With `latent_dim`, a token's value is that many channels of its key."""
        config, window = self.config, self._effective(window)
        try:
            geometry = PagedGeometry(
                num_heads=num_heads,
                num_kv_heads=num_kv_heads,
                head_dim=head_dim,
                value_dim=latent_dim or head_dim,
                page_size=config.block_size,
                max_pages=config.max_blocks,
                max_batch=config.max_num_seqs,
                dtype=config.dtype,
                pool_dtype=config.kv_dtype,
                latent=bool(latent_dim),
                max_queries=1 + config.max_drafts,
            )
        except ValueError as error:
            raise StartupError(f"This model's attention is not supported: {error}.") from None
        shares = config.device.type == "cuda" and not (window or alibi or config.batch_invariant)
        if (geometry, shares) not in self._attentions:
            self._attentions[geometry, shares] = PagedAttention(
                geometry, config.device, batch_invariant=config.batch_invariant
            )
        self._paged.append(pages := Pages(self._attentions[geometry, shares], window))
        return pages

    def reader(self, pages: Pages, num_heads: int, max_batch: int = 0) -> Pages:
        """`pages`, for another layer to read. With other sizes it can only decode single tokens."""
        own, config = pages.attention.geometry, self.config
        geometry = replace(own, num_heads=num_heads, max_batch=max_batch or own.max_batch)
        if geometry == own:
            return pages
        if geometry not in self._readers:
            self._readers[geometry] = PagedAttention(
                replace(geometry, max_queries=1), config.device
            )
        pages.readers.append(reader := Pages(self._readers[geometry], pages.window))
        return reader

    def auxiliary(
        self,
        width: int,
        *,
        dtype: torch.dtype | None = None,
        window: int = 0,
        tokens_per_row: int = 1,
    ) -> AuxiliaryPages:
        """A row of `width` elements for every `tokens_per_row` tokens."""
        num_rows, left_over = divmod(self.config.block_size, tokens_per_row)
        assert not left_over, "the family's block_size_multiple must cover tokens_per_row"
        dtype, window = dtype or self.config.dtype, self._effective(window)
        self._paged.append(rows := AuxiliaryPages((num_rows, width), dtype, window, tokens_per_row))
        return rows

    def state(self, *shape: int, dtype: torch.dtype) -> State:
        self._states.append(state := State(shape, dtype))
        return state

    def place(self) -> KVCache:
        """Give each layer its block table and its place in a block, once all have declared."""
        placement = place_pages([Need(each.page_bytes, each.window) for each in self._paged])
        for each, place in zip(self._paged, placement.places, strict=True):
            each.table = place.table
        declared = tuple(self._paged), tuple(self._states), dict(self._attentions)
        return KVCache(self.config, *declared, placement)

    def _effective(self, window: int) -> int:
        """A window that no sequence can outgrow is the same as none."""
        return window if window < self.config.max_length else 0


@dataclass(frozen=True, eq=False)
class KVCache:
    config: CacheConfig
    paged: Sequence[Pages | AuxiliaryPages]
    states: Sequence[State]
    attentions: Mapping[AttentionKind, PagedAttention]
    placement: Placement
    # The bytes behind the pools: arrays with a row for each block, and those for each state.
    memory: tuple[list[Tensor], list[Tensor]] = field(default_factory=lambda: ([], []))

    @property
    def windows(self) -> tuple[int, ...]:
        """The window of each block table, in ascending order. 0 stands for no window."""
        return self.placement.windows

    @property
    def readers(self) -> set[tuple[PagedAttention, int]]:
        """Each attention op, with each block table that it reads through."""
        owners = [each for each in self.paged if isinstance(each, Pages)]
        return {(each.attention, own.table) for own in owners for each in (own, *own.readers)}

    @property
    def block_bytes(self) -> int:
        total = sum(self.placement.cell_bytes)
        if not self.config.whole_blocks:
            return total
        # The quickest kernels need pages to lie a whole number of heads' runs apart.
        geometries = (op.geometry for op in self.attentions.values())
        unit = lcm(*(g.page_size * g.head_dim * g.stored_dtype.itemsize for g in geometries), 16)
        return -(-total // unit) * unit

    @property
    def state_bytes(self) -> int:
        return sum(prod(state.shape) * state.dtype.itemsize for state in self.states)

    def allocate(self, num_blocks: int, num_states: int) -> None:
        """Give every layer new pools, in place of any that it had."""
        device, cells = self.config.device, self.placement.cell_bytes
        blocks, states = self.memory
        blocks[:] = columns = [
            torch.empty(num_blocks, width, dtype=torch.uint8, device=device)
            for width in ([self.block_bytes] if self.config.whole_blocks else cells)
        ]
        if self.config.whole_blocks:
            columns = list(blocks[0][:, : sum(cells)].split(cells, 1))
        for each, (_, column, offset) in zip(self.paged, self.placement.places, strict=True):
            each.bind(columns[column].narrow(1, offset, each.page_bytes))
        for state in self.states:
            state.pool = torch.empty(num_states, *state.shape, dtype=state.dtype, device=device)
        states[:] = [state.pool.flatten(1).view(torch.uint8) for state in self.states]
