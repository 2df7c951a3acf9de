"""Mamba-2 for sequences of many tokens, as matrix products over chunks.

Let S be the state before a chunk, and D[i, j] the decay from token j to token i, times j's step.
The chunk gives the outputs Y and leaves the state S':

    Y = decayed C S + (C B' * D) X + d X        S' = decayed S + B' (D[last] X)

A program carries some of a head's channels along a sequence, whose chunks begin where it does.
"""

from __future__ import annotations

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.recurrent.batch import (
    ANY_LENGTH,
    BATCH_ARGUMENTS,
    StateBatch,
    range_of_sequences,
    sequences_at_once,
    source_and_target,
)
from octavo_kernels.recurrent.heads import Heads
from octavo_kernels.recurrent.mamba.inputs import MambaGates, columns_of, step_size

_ANY_LENGTH = tl.constexpr(ANY_LENGTH)


def scan_by_chunks(
    xbc: Tensor,
    gates: MambaGates,
    states: Tensor,
    batch: StateBatch,
    heads: Heads,
    out: Tensor,
    gpu: launching.Gpu,
) -> None:
    """Takes the sequences that are longer than a decode."""
    # These sizes are chosen to fit registers and shared memory. They have not been timed.
    chunk, values = 16 if xbc.dtype == torch.float32 else 32, min(heads.VALUE_BLOCK, 32)
    parts = launching.ceil_div(heads.VALUE_DIM, values)
    grid = parts, heads.VALUE_HEADS, sequences_at_once(batch, parts * heads.VALUE_HEADS, gpu)
    accepted = batch.drafts.accepted if batch.drafts else None
    launching.launch(
        _mamba_chunks_kernel, gpu, grid,
        xbc, xbc.stride(0), *gates.arguments(), states, states.stride(0), out,
        *batch[:3], accepted, len(batch.sources), batch.decode_length, heads.constants(),
        CHUNK=chunk, VALUES=values, num_warps=4 if heads.KEY_BLOCK <= 128 else 8, num_stages=2,
    )  # fmt: skip


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def _mamba_chunks_kernel(
    xbc: tl.tensor, xbc_stride: tl.tensor,
    dt: tl.tensor, dt_bias: tl.tensor, a_log: tl.tensor, d: tl.tensor, dt_stride: tl.tensor,
    states: tl.tensor, state_stride: tl.tensor, out: tl.tensor,
    starts: tl.tensor, sources: tl.tensor, targets: tl.tensor, accepted_counts: tl.tensor,
    num_sequences: tl.tensor, longest: tl.tensor,
    HEADS: Heads, CHUNK: tl.constexpr, VALUES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = HEADS.VALUE_HEADS * HEADS.VALUE_DIM
    head = tl.program_id(1)
    x_column, b_column, c_column = columns_of(head, HEADS)
    indices, keys = tl.arange(0, CHUNK), tl.arange(0, HEADS.KEY_BLOCK)
    values = tl.program_id(0) * VALUES + tl.arange(0, VALUES)[None, :]
    is_key, is_value = keys < HEADS.KEY_DIM, values < HEADS.VALUE_DIM
    cells = (head * HEADS.KEY_DIM + keys[:, None]) * HEADS.VALUE_DIM + values
    inside, sees = is_key[:, None] & is_value, indices[None, :] <= indices[:, None]
    rate, bias, direct = -tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head), tl.load(d + head)
    lanes = tl.arange(0, 1024)
    first, last = range_of_sequences(lanes, starts, None, num_sequences, longest + 1, _ANY_LENGTH)
    wait_for_previous_kernel(PDL)

    for sequence in range(first + tl.program_id(2), last, tl.num_programs(2)):
        start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
        if end - start > longest:
            source, target = source_and_target(sources, targets, accepted_counts, sequence)
            stored = inside & (keys[:, None] < tl.where(source < 0, 0, HEADS.KEY_DIM))
            state = tl.load(states + source * state_stride + cells, stored, 0.0)
            for base in range(start, end, CHUNK):
                own, tokens = base + indices < end, (base + indices).to(tl.int64)
                rows, has_key = xbc + tokens[:, None] * xbc_stride, own[:, None] & is_key[None, :]
                x = tl.load(rows + x_column + values, own[:, None] & is_value, 0.0)
                b = tl.load(rows + b_column + keys[None, :], has_key, 0.0)
                c = tl.load(rows + c_column + keys[None, :], has_key, 0.0)
                step = step_size(tl.load(dt + tokens * dt_stride + head, own, 0.0), bias)
                step = tl.where(own, step, 0.0)
                log_decay = rate * step
                so_far = tl.sum(tl.where(sees, log_decay[None, :], 0.0), 1)
                to_come = tl.sum(tl.where(sees, 0.0, log_decay[None, :]), 1)

                decay = tl.exp(tl.minimum(so_far[:, None] - so_far[None, :], 0.0))
                mixing = tl.dot(c, b.T, input_precision="ieee") * decay * step[None, :]
                recalled = tl.dot(c, state.to(c.dtype), input_precision="ieee")
                result = recalled * tl.exp(so_far)[:, None] + x * direct
                mixing = tl.where(sees, mixing, 0.0).to(x.dtype)
                result = tl.dot(mixing, x, result, input_precision="ieee")
                place = out + tokens[:, None] * WIDTH + x_column + values
                tl.store(place, result, own[:, None] & is_value)
                written = (x * (tl.exp(to_come) * step)[:, None]).to(b.dtype)
                state *= tl.exp(tl.sum(log_decay))
                state = tl.dot(b.T, written, state, input_precision="ieee")
            tl.store(states + target * state_stride + cells, state, inside)
    let_next_kernel_start(PDL)
