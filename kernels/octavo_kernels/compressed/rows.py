"""Rows that all heads share: where they are kept, and how they get there."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_activations, check_heads, check_tensor
from octavo_kernels.compressed.rounding import Packing, pack_row, pack_rows_twin
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.type_checks import checks_classes


class PagedRows(NamedTuple):
    """Row j of sequence b is `pool[table[b, j // page_size], j % page_size]`."""

    pool: Tensor  # [pages, page_size, width]; pages may lie apart
    table: Tensor  # int32 [sequences, max_pages]


class Ring(NamedTuple):
    """One sequence's `count` newest rows, the oldest in slot `start`, the newest at `end` - 1."""

    buffer: Tensor  # [capacity, width]
    start: int
    count: int  # type: ignore[assignment]
    end: int


class Source(NamedTuple):
    """Paged rows, a ring or a plain [rows, width] tensor, checked and in one form.

    It holds rows `first` to `end` - 1. Without a table, row j is in slot (j + shift) % page_size.
    """

    pool: Tensor
    table: Tensor | None
    first: int
    end: int
    shift: int

    @classmethod
    def of(
        cls,
        name: str,
        rows: PagedRows | Ring | Tensor,
        width: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Source:
        if isinstance(rows, PagedRows):
            pool, table = rows
            check_tensor(f"{name}.pool", pool, (None, None, width), dtype, device, strided_dims=1)
            check_tensor(f"{name}.table", table, (None, None), torch.int32, device, strided_dims=1)
            return cls(pool, table, 0, table.size(1) * pool.size(1), 0)
        check_tensor(name, stored(rows), (None, width), dtype, device)
        if isinstance(rows, Tensor):
            return cls(rows[None], None, 0, len(rows), 0)
        buffer, start, count, end = rows
        if not (0 < count <= min(len(buffer), end) and 0 <= start < len(buffer)):
            raise ValueError(
                f"{name} has {len(buffer)} slots, so it cannot hold {count} rows "
                f"from slot {start} on that end at position {end}"
            )
        return cls(buffer[None], None, end - count, end, (start - end + count) % len(buffer))

    @property
    def arguments(self) -> tuple[Tensor | int | None, ...]:
        """For a kernel: the pool, the table, its stride or else the slots, and the bounds."""
        size = max(self.pool.size(1), 1) if self.table is None else self.table.stride(0)
        return self.pool, self.table, size, self.first, self.end, self.shift

    @property
    def layout(self) -> tuple[int, int, int]:
        """What `locate` is compiled for: the page size and page stride, or zeros, and the width."""
        page_size, page_stride = self.pool.size(1), self.pool.stride(0)
        return (*((0, 0) if self.table is None else (page_size, page_stride)), self.pool.size(2))

    def gather(self, sequences: Tensor, indexes: Tensor, wanted: Tensor) -> Tensor:
        """The twin of a load: rows `indexes` [tokens, n], as bytes, zero where not `wanted`."""
        pool, page_size = self.pool.view(torch.uint8), self.pool.size(1)
        if not wanted.any():
            return pool.new_zeros(*indexes.shape, pool.size(2))
        indexes = indexes.where(wanted, 0)
        if self.table is None:
            rows = pool[0, (indexes + self.shift) % page_size]
        else:
            pages = self.table[sequences.clamp(min=0)[:, None], indexes // page_size]
            rows = pool[pages.where(wanted, 0), indexes % page_size]
        rows[~wanted] = 0
        return rows


def stored(rows: PagedRows | Ring | Tensor) -> Tensor:
    return rows if isinstance(rows, Tensor) else rows[0]


def check_queries(q: Tensor, positions: Tensor, sequences: Tensor | None) -> None:
    check_heads("q", q)
    check_tensor("q", q, q.shape, q.dtype, q.device)
    check_tensor("positions", positions, (len(q),), torch.int32, q.device)
    if sequences is not None:
        check_tensor("sequences", sequences, (len(q),), torch.int32, q.device)


@checks_classes
def store_rows(
    x: Tensor, pool: Tensor, slots: Tensor, *, ratio: int = 1, rotated_dim: int = 0
) -> None:
    """Write each token's row of `x` [tokens, width] into `pool` [pages, page_size, width].

    `slots[t]` is page times page_size plus offset, or -1 for nowhere. With a `ratio`, slots count
    tokens and a row stands for `ratio` of them, so only the last of each group writes.
    A uint8 pool of `packed_row_bytes` gets rows rounded to FP8, but for the last `rotated_dim`.
    """
    check_activations("x", x)
    check_tensor("slots", slots, (len(x),), torch.int32, x.device)
    if ratio < 1:
        raise ValueError(f"ratio must be at least 1, not {ratio}")
    packing = Packing.of(x.size(1), rotated_dim, x.dtype) if pool.dtype == torch.uint8 else None
    width, dtype = (packing.row_bytes, torch.uint8) if packing else (x.size(1), x.dtype)
    check_tensor("pool", pool, (None, None, width), dtype, x.device, strided_dims=1)
    page_size = pool.size(1)
    gpu = launching.gpu_of(x.device)
    if gpu is None:
        writes = (slots >= 0) & (slots % ratio == ratio - 1)
        x, places = x[writes], slots[writes] // ratio
        pool[places // page_size, places % page_size] = pack_rows_twin(x, packing) if packing else x
    elif len(x):
        launching.launch(
            _store_rows_kernel, gpu, (len(x),), x, x.stride(0), pool, slots,
            PAGE_SIZE=page_size, PAGE_STRIDE=pool.stride(0), WIDTH=width, RATIO=ratio,
            PACKING=packing and packing.for_kernel(), num_warps=2,
        )  # fmt: skip


@triton.jit
def _store_rows_kernel(
    x: tl.tensor, x_stride: tl.tensor, pool: tl.tensor, slots: tl.tensor,
    PAGE_SIZE: tl.constexpr, PAGE_STRIDE: tl.constexpr, WIDTH: tl.constexpr, RATIO: tl.constexpr,
    PACKING: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    wait_for_previous_kernel(PDL)

    if (slot >= 0) & (slot % RATIO == RATIO - 1):
        source, place = x + token * x_stride, slot // RATIO
        target = pool + place // PAGE_SIZE * PAGE_STRIDE + place % PAGE_SIZE * WIDTH
        if PACKING is not None:
            pack_row(source, target, PACKING)
        else:
            channels = tl.arange(0, triton.next_power_of_2(WIDTH))
            row = tl.load(source + channels, channels < WIDTH)
            tl.store(target + channels, row, channels < WIDTH)


@triton.jit
def load_place(positions: tl.tensor, sequences: tl.tensor, token: tl.tensor) -> tl.tuple:
    """A token's sequence, and how many of its tokens it sees: none if it is padding."""
    sequence, length = tl.full((), 0, tl.int64), tl.load(positions + token) + 1
    if sequences is not None:
        sequence = tl.load(sequences + token).to(tl.int64)
    return sequence, tl.where(sequence >= 0, length, 0)


@triton.jit
def locate(
    source: tl.tuple, sequence: tl.tensor, indexes: tl.tensor, wanted: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pointers to a sequence's rows, from a `Source`'s arguments and layout."""
    pool, table, size, shift = source[0], source[1], source[2], source[5]
    if table is None:
        offsets = ((indexes + shift) % size).to(tl.int64) * LAYOUT[2]
    else:
        pages = tl.load(table + sequence * size + indexes // LAYOUT[0], wanted, 0).to(tl.int64)
        offsets = pages * LAYOUT[1] + indexes % LAYOUT[0] * LAYOUT[2]
    return pool + offsets
