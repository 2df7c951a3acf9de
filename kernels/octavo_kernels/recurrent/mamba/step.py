"""Mamba-2 one token at a time. A program holds one head's state in registers."""

from __future__ import annotations

from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.recurrent.batch import (
    BATCH_ARGUMENTS,
    StateBatch,
    count_of,
    range_of_sequences,
    sequences_at_once,
    stepped_tokens,
)
from octavo_kernels.recurrent.heads import DECAY_WIDTH, Heads
from octavo_kernels.recurrent.mamba.inputs import MambaGates, columns_of, step_size

_DECAY_WIDTH = tl.constexpr(DECAY_WIDTH)


def scan_by_tokens(
    xbc: Tensor,
    gates: MambaGates,
    pools: tuple[Tensor, Tensor | None],
    batch: StateBatch,
    heads: Heads,
    out: Tensor,
    gpu: launching.Gpu,
    longest: int,
) -> None:
    """Of a sequence with more than `longest` tokens, this only replays the accepted drafts."""
    states, records = pools
    recording = (None, 0, 0) if records is None else (records, *records.stride()[:2])
    grid = heads.VALUE_HEADS, sequences_at_once(batch, heads.VALUE_HEADS, gpu)
    launching.launch(
        _mamba_step_kernel, gpu, grid,
        xbc, xbc.stride(0), *gates.arguments(), states, states.stride(0), *recording, out,
        *batch.arguments(), len(batch.sources), longest, heads.constants(),
        num_warps=min(max(heads.KEY_BLOCK * heads.VALUE_BLOCK // 2048, 1), 8), num_stages=1,
    )  # fmt: skip


@triton.jit
def _updated(state: tl.tensor, decay: tl.tensor, b: tl.tensor, written: tl.tensor) -> tl.tensor:
    """With an explicit FMA, a replayed draft rounds exactly as its token did."""
    rows, columns = tl.broadcast(b[:, None], written[None, :])
    return tl.fma(rows, columns, state * decay)


@triton.jit
def _advance(
    state: tl.tensor, token: tl.tensor, inputs: tl.tuple, out: tl.tensor, record: tl.tensor,
    HEADS: Heads,
) -> tl.tensor:  # fmt: skip
    """Write a token's output, and its `record` if it is a draft. Returns the new state."""
    xbc, xbc_stride, dt, dt_stride, dt_bias, rate, d = inputs
    head, row = tl.program_id(0), xbc + token * xbc_stride
    x_column, b_column, c_column = columns_of(head, HEADS)
    keys, values = tl.arange(0, HEADS.KEY_BLOCK), tl.arange(0, HEADS.VALUE_BLOCK)
    is_key, is_value = keys < HEADS.KEY_DIM, values < HEADS.VALUE_DIM
    x = tl.load(row + x_column + values, is_value, 0.0).to(tl.float32)
    b = tl.load(row + b_column + keys, is_key, 0.0).to(tl.float32)
    c = tl.load(row + c_column + keys, is_key, 0.0).to(tl.float32)
    step = step_size(tl.load(dt + token * dt_stride + head), dt_bias)
    decay, written = tl.exp(rate * step), x * step

    state = _updated(state, decay, b, written)
    result = tl.fma(x, d, tl.sum(c[:, None] * state, 0))
    tl.store(
        out + token * (HEADS.VALUE_HEADS * HEADS.VALUE_DIM) + x_column + values, result, is_value
    )
    if record is not None:
        tl.store(record + keys, b, is_key)
        tl.store(record + HEADS.KEY_DIM + values, written, is_value)
        tl.store(record + HEADS.KEY_DIM + HEADS.VALUE_DIM, decay)
    return state


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def _mamba_step_kernel(
    xbc: tl.tensor, xbc_stride: tl.tensor,
    dt: tl.tensor, dt_bias: tl.tensor, a_log: tl.tensor, d: tl.tensor, dt_stride: tl.tensor,
    states: tl.tensor, state_stride: tl.tensor,
    records: tl.tensor, record_stride: tl.tensor, record_head_stride: tl.tensor, out: tl.tensor,
    starts: tl.tensor, sources: tl.tensor, targets: tl.tensor,
    draft_counts: tl.tensor, accepted_counts: tl.tensor,
    num_sequences: tl.tensor, longest: tl.tensor, HEADS: Heads, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    RECORD: tl.constexpr = HEADS.KEY_DIM + HEADS.VALUE_DIM + _DECAY_WIDTH
    head = tl.program_id(0)
    keys, values = tl.arange(0, HEADS.KEY_BLOCK), tl.arange(0, HEADS.VALUE_BLOCK)
    is_key, is_value = keys < HEADS.KEY_DIM, values < HEADS.VALUE_DIM
    cells = (head * HEADS.KEY_DIM + keys[:, None]) * HEADS.VALUE_DIM + values[None, :]
    inside = is_key[:, None] & is_value[None, :]
    rate = -tl.exp(tl.load(a_log + head))
    inputs = xbc, xbc_stride, dt, dt_stride, tl.load(dt_bias + head), rate, tl.load(d + head)
    lanes = tl.arange(0, 1024)
    first, last = range_of_sequences(lanes, starts, accepted_counts, num_sequences, 1, longest)
    wait_for_previous_kernel(PDL)

    for sequence in range(first + tl.program_id(1), last, tl.num_programs(1)):
        start, length = stepped_tokens(starts, sequence, longest)
        accepted, num_drafts = count_of(accepted_counts, sequence), count_of(draft_counts, sequence)
        if length + accepted > 0:
            source = tl.load(sources + sequence).to(tl.int64)
            target = tl.load(targets + sequence).to(tl.int64)
            stored = inside & (keys[:, None] < tl.where(source < 0, 0, HEADS.KEY_DIM))
            state = tl.load(states + source * state_stride + cells, stored, 0.0)
            if records is not None:
                for draft in range(accepted):
                    old = records + source * record_stride + head * record_head_stride
                    old += draft * RECORD
                    b = tl.load(old + keys, is_key, 0.0)
                    written = tl.load(old + HEADS.KEY_DIM + values, is_value, 0.0)
                    decay = tl.load(old + HEADS.KEY_DIM + HEADS.VALUE_DIM)
                    state = _updated(state, decay, b, written)
            for offset in range(length - num_drafts):
                state = _advance(state, start + offset, inputs, out, None, HEADS)
            tl.debug_barrier()  # The target may be the source, which other threads read.
            tl.store(states + target * state_stride + cells, state, inside)
            if records is not None:
                new = records + target * record_stride + head * record_head_stride
                for draft in range(num_drafts):
                    token = start + length - num_drafts + draft
                    state = _advance(state, token, inputs, out, new + draft * RECORD, HEADS)
