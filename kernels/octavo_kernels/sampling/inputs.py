"""Works out a step's tokens, positions and slots on the device, so that the host need not wait."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_tensor
from octavo_kernels.language import tl, triton
from octavo_kernels.sampling.progress import (
    LAST_TOKEN,
    LAST_TOKEN_AT,
    NUM_COMPUTED,
    NUM_COMPUTED_AT,
    NUM_SAMPLED,
    NUM_SAMPLED_AT,
)

NUM_OUTLINE_FIELDS, NUM_INPUT_FIELDS = 5, 6
_TILE = 256


def prepare_inputs(
    outline: Tensor,
    progress: Tensor,
    block_tables: Tensor,
    block_size: int,
    out: Tensor,
    num_queries: int = 1,
) -> None:
    """Everything is int32, and `outline` and `out` have a column for each token.

    outline       what the host knows: the request index, or -1 for padding; the token; its
                  position; a shift of that for RoPE; and 1 if decode attention serves it.
                  A token or position of -1 - j stands for the j-th after the request's last.
    block_tables  [tables, requests, blocks]
    out           the token; its position; that shifted; three rows about the decodes; and then
                  the token's slot in each table, or -1 for padding

    The decodes come first, with `num_queries` tokens each. Column i of those three rows holds the
    length of decode i, or 0 if there is none; its request index; and the drafts that it accepted
    in its previous step.

    It takes no part in PDL. So later kernels start only once it has finished, and may read `out`
    before their wait.
    """
    (num_tables, height, width), size = block_tables.shape, outline.size(1)
    device = progress.device
    check_tensor("outline", outline, (NUM_OUTLINE_FIELDS, size), torch.int32, device)
    check_tensor("out", out, (NUM_INPUT_FIELDS + num_tables, size), torch.int32, device)
    gpu = launching.gpu_of(device)
    if gpu is None:
        tables = block_tables.numpy()
        return _twin(
            outline.numpy(), progress.numpy(), tables, block_size, out.numpy(), num_queries
        )
    launching.launch(
        _inputs_kernel, gpu, (launching.ceil_div(size, _TILE),),
        outline, progress, block_tables, out, size, num_queries,
        PROGRESS_WIDTH=progress.size(1), TABLES=num_tables, HEIGHT=height, WIDTH=width,
        BLOCK_SIZE=block_size, TILE=_TILE, PDL=False, launch_pdl=False,
    )  # fmt: skip


def _twin(
    outline: np.ndarray,
    progress: np.ndarray,
    tables: np.ndarray,
    block_size: int,
    out: np.ndarray,
    num_queries: int,
) -> None:
    req_indexes, tokens, positions, shifts, decodes = outline
    held = progress[req_indexes, LAST_TOKEN - 1 - np.minimum(tokens, -1)]
    positions = np.where(
        positions < 0, progress[req_indexes, NUM_COMPUTED] - 1 - positions, positions
    )
    out[:3] = np.where(tokens < 0, held, tokens), positions, positions + shifts
    accepted = np.maximum(progress[req_indexes, NUM_SAMPLED] - 1, 0) * (tokens < 0)
    of_decodes = np.array([positions + 1, req_indexes, accepted]) * decodes
    out[3:NUM_INPUT_FIELDS] = 0
    out[3:NUM_INPUT_FIELDS, : len(tokens) // num_queries] = of_decodes[
        :, num_queries - 1 :: num_queries
    ]
    columns, offsets = np.divmod(positions, block_size)
    slots = tables[:, req_indexes, columns] * block_size + offsets
    out[NUM_INPUT_FIELDS:] = np.where(req_indexes < 0, -1, slots)


@triton.jit
def _load_outline(
    outline: tl.tensor, progress: tl.tensor, index: tl.tensor, size: tl.tensor,
    PROGRESS_WIDTH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A column's request index, its record in `progress`, its token as given, and its position."""
    req_index = tl.load(outline + index, index < size, -1)
    token = tl.load(outline + size + index, index < size, 0)
    position = tl.load(outline + 2 * size + index, index < size, 0)
    record = progress + req_index * PROGRESS_WIDTH
    num_computed = tl.load(record + NUM_COMPUTED_AT, position < 0, 0)
    return req_index, record, token, tl.where(position < 0, num_computed - 1 - position, position)


@triton.jit(do_not_specialize=["size", "num_queries"])
def _inputs_kernel(
    outline: tl.tensor, progress: tl.tensor, tables: tl.tensor, out: tl.tensor,
    size: tl.tensor, num_queries: tl.tensor,
    PROGRESS_WIDTH: tl.constexpr, TABLES: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside, last = index < size, (index + 1) * num_queries - 1
    shift = tl.load(outline + 3 * size + index, inside, 0)
    decodes = tl.load(outline + 4 * size + last, last < size, 0)
    req_index, record, token, position = _load_outline(
        outline, progress, index, size, PROGRESS_WIDTH
    )
    decode = _load_outline(outline, progress, last, size, PROGRESS_WIDTH)
    token = tl.load(record + LAST_TOKEN_AT - 1 - token, token < 0, token)
    num_sampled = tl.load(decode[1] + NUM_SAMPLED_AT, decode[2] < 0, 0)

    tl.store(out + index, token, inside)
    tl.store(out + size + index, position, inside)
    tl.store(out + 2 * size + index, position + shift, inside)
    tl.store(out + 3 * size + index, decodes * (decode[3] + 1), inside)
    tl.store(out + 4 * size + index, decodes * decode[0], inside)
    tl.store(out + 5 * size + index, decodes * tl.maximum(num_sampled - 1, 0), inside)
    for table in tl.static_range(TABLES):
        entry = (table * HEIGHT + req_index).to(tl.int64) * WIDTH + position // BLOCK_SIZE
        slot = tl.load(tables + entry, req_index >= 0, 0) * BLOCK_SIZE + position % BLOCK_SIZE
        tl.store(out + (6 + table) * size + index, tl.where(req_index >= 0, slot, -1), inside)
