"""Prefill attention: each program takes tiles of a plan, with a KV head's query heads packed."""

from __future__ import annotations

from typing import NamedTuple

from octavo_kernels.attention.geometry import PagedGeometry
from octavo_kernels.attention.keys import attend_keys, load_queries, with_value_scale
from octavo_kernels.attention.plan import TILE_FIELDS
from octavo_kernels.attention.softmax import empty_state, store_output, store_part, with_sinks
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.launching import Gpu, power_of_two


class PrefillTile(NamedTuple):
    rows: int  # tokens times the query heads of one KV head
    keys: int
    num_warps: int
    num_stages: int


def choose_tile(sizes: PagedGeometry, gpu: Gpu) -> PrefillTile:
    """The largest tiles that fit in the registers and in shared memory, of which Ada has 99 KiB."""
    row_bytes = sizes.padded_row_bytes
    if row_bytes > 1024:
        tile = PrefillTile(16, 16, 8, 1)
    elif sizes.dtype.itemsize == 4:
        tile = PrefillTile(32, 16 if row_bytes > 512 else 32, 4, 2)
    elif row_bytes > 512 and gpu.architecture == 90:  # wgmma takes no fewer than 64 rows
        has_room = sizes.latent and sizes.head_dim - sizes.value_dim <= 64
        tile = PrefillTile(64, 64 if has_room else 32, 8, 2)
    elif row_bytes > 512:
        tile = PrefillTile(32, 16, 8, 2)
    elif row_bytes > 256:
        tile = PrefillTile(128, 64, 8, 2) if gpu.architecture == 90 else PrefillTile(64, 32, 4, 2)
    else:
        tile = PrefillTile(128, 128 if gpu.architecture == 90 else 64, 8, 2)
    return tile._replace(rows=max(tile.rows, power_of_two(sizes.group)))


@triton.jit
def load_tile(tiles: tl.tensor, index: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """The fields of a `plan.Tile`, with the keys behind its first query's window left out."""
    tile = tiles + index * TILE_FIELDS
    position, first_key = tl.load(tile + 3), tl.load(tile + 4)
    if SHAPE.window:
        first_key = tl.maximum(first_key, position - SHAPE.window + 1)
    return (
        tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), position,
        first_key, tl.load(tile + 5), tl.load(tile + 6), tl.load(tile + 7),
    )  # fmt: skip


@triton.jit
def prefill_kernel(
    q: tl.tensor, k_pool: tl.tensor, v_pool: tl.tensor, out: tl.tensor, scale: tl.tensor,
    sinks: tl.tensor, slopes: tl.tensor, kv_scales: tl.tensor,
    table: tl.tensor, table_stride: tl.tensor, counts: tl.tensor, tiles: tl.tensor,
    parts: tl.tensor, part_lse: tl.tensor,
    SHAPE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    kv_head = tl.program_id(0)
    tokens = tl.arange(0, ROWS) // SHAPE.group
    heads = kv_head * SHAPE.group + tl.arange(0, ROWS) % SHAPE.group
    num_tiles = tl.load(counts)
    wait_for_previous_kernel(PDL)

    for index in range(tl.program_id(1), num_tiles, tl.num_programs(1)):
        first_token, num_tokens, row, position, first_key, end_key, part, part_stride = load_tile(
            tiles, index, SHAPE
        )
        live = tokens < num_tokens
        places = (first_token + tokens).to(tl.int64)
        queries = load_queries(
            q, places, heads, position + tokens, live, k_pool, scale, slopes, kv_scales, SHAPE
        )
        pages = table + row * table_stride
        state = empty_state(ROWS, SHAPE)

        # Whole key tiles that every query sees need no mask: they lie in [open_start, open_end).
        open_start = first_key
        if SHAPE.window:
            last_hidden = tl.maximum(position + num_tokens - SHAPE.window, first_key)
            open_start = tl.minimum(tl.cdiv(last_hidden, KEYS) * KEYS, end_key)
            state = attend_keys(
                state, queries, k_pool, v_pool, pages, kv_head,
                first_key, open_start, SHAPE, KEYS, MASKED=True,
            )  # fmt: skip
        open_end = tl.maximum(tl.minimum(position + 1, end_key) // KEYS * KEYS, open_start)
        state = attend_keys(
            state, queries, k_pool, v_pool, pages, kv_head,
            open_start, open_end, SHAPE, KEYS, MASKED=False,
        )  # fmt: skip
        state = attend_keys(
            state, queries, k_pool, v_pool, pages, kv_head,
            open_end, end_key, SHAPE, KEYS, MASKED=True,
        )  # fmt: skip

        state = with_value_scale(state, kv_scales)
        if part < 0:
            whole = with_sinks(state, sinks, heads, live)
            store_output(whole, out, places * SHAPE.heads + heads, live, SHAPE)
        else:
            part_rows = (part + tokens * part_stride) * SHAPE.heads + heads
            store_part(state, parts, part_lse, part_rows, live, SHAPE)
