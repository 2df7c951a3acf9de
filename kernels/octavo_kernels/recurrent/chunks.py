"""The delta rule for sequences of many tokens, as matrix products over chunks.

Let S be the state before a chunk, and D[i, j] the decay from token j to token i. The chunk writes
the values U and gives the outputs O:

    U = C (V - decayed K S)     C = inverse(I + below_diagonal(strength K K')) * D * strength
    O = decayed Q S + A U       A = Q K' * D

C and A do not depend on S, so a first kernel computes them for all chunks at once. Its chunks cut
the packed batch evenly, and D is zero between the sequences in one. A second kernel carries S
along each sequence. Q and K are read unscaled, so that neither is rounded again. Their scales
go into four `factors` for each token: what its query and its key read of S, what its key writes to
the next S, and the decay so far.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.recurrent.batch import (
    ANY_LENGTH,
    BATCH_ARGUMENTS,
    StateBatch,
    range_of_sequences,
    sequence_of,
    sequences_at_once,
    source_and_target,
)
from octavo_kernels.recurrent.heads import (
    DeltaGates,
    Heads,
    head_columns,
    log_decay_and_strength,
    unit_scales,
)

_ANY_LENGTH = tl.constexpr(ANY_LENGTH)


class _Tile(NamedTuple):
    chunk: int
    values: int  # the channels of a value head that one program carries
    num_warps: int
    num_stages: int


def _choose_tile(heads: Heads, dtype: torch.dtype, gpu: launching.Gpu) -> _Tile:
    if dtype == torch.float32:  # without tensor cores
        return _Tile(16, min(heads.VALUE_BLOCK, 32), 4, 1)
    return _Tile(64 if gpu.architecture == 90 else 32, min(heads.VALUE_BLOCK, 64), 4, 3)


def _suits_hopper(qkv: Tensor, heads: Heads, gpu: launching.Gpu) -> bool:
    return (
        gpu.runs_hopper_kernels
        and qkv.dtype != torch.float32
        and {heads.KEY_DIM, heads.VALUE_DIM} <= {64, 128}
        and qkv.data_ptr() % 16 == qkv.stride(0) % 16 == 0
    )


def advance_by_chunks(
    qkv: Tensor,
    gates: DeltaGates,
    states: Tensor,
    batch: StateBatch,
    heads: Heads,
    out: Tensor,
    gpu: launching.Gpu,
) -> None:
    tile = _choose_tile(heads, qkv.dtype, gpu)
    num_chunks = launching.ceil_div(len(qkv), tile.chunk)
    matrices = qkv.new_empty(num_chunks, heads.VALUE_HEADS, 2, tile.chunk, tile.chunk)
    factors = states.new_empty(num_chunks, heads.VALUE_HEADS, 4, tile.chunk)
    inputs, prepared, sizes = (qkv, qkv.stride(0)), (matrices, factors), heads.constants()
    preparing = *inputs, *gates.arguments(), *prepared, batch.starts, len(batch.sources), sizes
    accepted = batch.drafts.accepted if batch.drafts else None
    sequences = *batch[:3], accepted, len(batch.sources), batch.decode_length
    scanning = states, states.stride(0), out, *sequences, sizes
    chunk_grid = (num_chunks * heads.VALUE_HEADS,)
    parts = launching.ceil_div(heads.VALUE_DIM, tile.values)
    grid = parts, heads.VALUE_HEADS, sequences_at_once(batch, parts * heads.VALUE_HEADS, gpu)
    if _suits_hopper(qkv, heads, gpu):
        from octavo_kernels.recurrent.hopper.prepare import hopper_delta_prepare_kernel
        from octavo_kernels.recurrent.hopper.scan import describe_inputs, hopper_delta_scan_kernel

        launching.launch(
            hopper_delta_prepare_kernel, gpu, chunk_grid, *preparing, **launching.loads_together()
        )
        copied = describe_inputs(qkv, matrices, factors, heads)
        launching.launch(hopper_delta_scan_kernel, gpu, grid, *copied, factors, *scanning)
        return
    launching.launch(
        _delta_prepare_kernel, gpu, chunk_grid, *preparing,
        CHUNK=tile.chunk, LEVELS=tile.chunk.bit_length() - 1,
    )  # fmt: skip
    launching.launch(
        _delta_scan_kernel, gpu, grid, *inputs, *prepared, *scanning,
        CHUNK=tile.chunk, VALUES=tile.values, STAGES=tile.num_stages, num_warps=tile.num_warps,
    )  # fmt: skip


@triton.jit
def _product(left: tl.tensor, right: tl.tensor, onto: tl.tensor = None) -> tl.tensor:
    return tl.dot(left.to(right.dtype), right, onto, input_precision="ieee")


@triton.jit
def _inverse_with_unit_diagonal(below: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """Of I + `below`. Each level joins the inverses of pairs of diagonal blocks."""
    indices = tl.arange(0, 1 << LEVELS)
    apart = indices[:, None] ^ indices[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -below.to(tl.float32), 0.0))
    for level in range(1, LEVELS):
        corners = tl.where(apart >> level == 1, below, 0.0)
        blocks = inverse.to(below.dtype)
        inverse = _product(-_product(blocks, corners), blocks, inverse)
    return inverse


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def _delta_prepare_kernel(
    qkv: tl.tensor, qkv_stride: tl.tensor,
    a: tl.tensor, b: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor,
    a_stride: tl.tensor, b_stride: tl.tensor, matrices: tl.tensor, factors: tl.tensor,
    starts: tl.tensor, num_sequences: tl.tensor,
    HEADS: Heads, CHUNK: tl.constexpr, LEVELS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    head = tl.program_id(0) % HEADS.VALUE_HEADS
    q_column, k_column, _ = head_columns(head, HEADS)
    indices, keys = tl.arange(0, CHUNK), tl.arange(0, HEADS.KEY_BLOCK)[None, :]
    tokens = tl.program_id(0) // HEADS.VALUE_HEADS * CHUNK + indices
    sequences = sequence_of(tokens, starts, num_sequences)
    live, tokens = tokens < tl.load(starts + num_sequences), tokens.to(tl.int64)
    wait_for_previous_kernel(PDL)

    rows, inside = qkv + tokens[:, None] * qkv_stride + keys, live[:, None] & (keys < HEADS.KEY_DIM)
    q, k = tl.load(rows + q_column, inside, 0.0), tl.load(rows + k_column, inside, 0.0)
    log_decay, strength = log_decay_and_strength(
        tl.load(a + tokens * a_stride + head, live, 0.0),
        tl.load(b + tokens * b_stride + head, live, 0.0),
        tl.load(a_log + head), tl.load(dt_bias + head),
    )  # fmt: skip
    q_scale, k_scale = unit_scales(q, k, HEADS.KEY_DIM)
    together = sequences[:, None] == sequences[None, :]
    sees = together & (indices[None, :] <= indices[:, None])
    so_far = tl.sum(tl.where(sees, log_decay[None, :], 0.0), 1)
    to_come = tl.sum(tl.where(together & ~sees, log_decay[None, :], 0.0), 1)
    factors += program * (4 * CHUNK) + indices
    tl.store(factors, tl.exp(so_far) * q_scale)
    tl.store(factors + CHUNK, tl.exp(so_far) * k_scale)
    tl.store(factors + 2 * CHUNK, tl.exp(to_come) * k_scale)
    tl.store(factors + 3 * CHUNK, tl.exp(so_far))

    decay = tl.exp(so_far[:, None] - so_far[None, :])
    matrices += (program * (2 * CHUNK) + indices[:, None]) * CHUNK + indices[None, :]
    attention = _product(q, k.T) * q_scale[:, None] * k_scale[None, :]
    tl.store(matrices, tl.where(sees, attention * decay, 0.0))
    overlaps = _product(k, k.T) * (strength * k_scale)[:, None] * k_scale[None, :]
    # The inversion would spread one sequence's NaN to the others in the chunk.
    kept = sees & (indices[None, :] != indices[:, None]) & (tl.abs(overlaps) < 2.0)
    overlaps = tl.where(kept, overlaps, 0.0)
    if q.dtype != tl.float32:  # no entry here or in the inverse exceeds 1, which suits float16
        overlaps = overlaps.to(tl.float16)
    corrections = _inverse_with_unit_diagonal(overlaps, LEVELS) * decay * strength[None, :]
    let_next_kernel_start(PDL)
    tl.store(matrices + CHUNK * CHUNK, tl.where(sees, corrections, 0.0))


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def _delta_scan_kernel(
    qkv: tl.tensor, qkv_stride: tl.tensor, matrices: tl.tensor, factors: tl.tensor,
    states: tl.tensor, state_stride: tl.tensor, out: tl.tensor,
    starts: tl.tensor, sources: tl.tensor, targets: tl.tensor, accepted_counts: tl.tensor,
    num_sequences: tl.tensor, longest: tl.tensor,
    HEADS: Heads, CHUNK: tl.constexpr, VALUES: tl.constexpr, STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Everything is transposed, so that each product's left side is already in registers.

    Sequences of up to `longest` tokens are left to the step kernel.
    """
    head = tl.program_id(1)
    q_column, k_column, v_column = head_columns(head, HEADS)
    indices, keys = tl.arange(0, CHUNK), tl.arange(0, HEADS.KEY_BLOCK)[None, :]
    values = tl.program_id(0) * VALUES + tl.arange(0, VALUES)[:, None]
    is_key, is_value = keys < HEADS.KEY_DIM, values < HEADS.VALUE_DIM
    cells = (head * HEADS.KEY_DIM + keys) * HEADS.VALUE_DIM + values
    lanes = tl.arange(0, 1024)
    first, last = range_of_sequences(lanes, starts, None, num_sequences, longest + 1, _ANY_LENGTH)
    wait_for_previous_kernel(PDL)

    for sequence in range(first + tl.program_id(2), last, tl.num_programs(2)):
        start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
        source, target = source_and_target(sources, targets, accepted_counts, sequence)
        if end - start > longest:
            stored = is_value & (keys < tl.where(source < 0, 0, HEADS.KEY_DIM))
            state = tl.load(states + source * state_stride + cells, stored, 0.0)
            for chunk in tl.range(start // CHUNK, tl.cdiv(end, CHUNK), num_stages=STAGES):
                base = tl.cast(chunk, tl.int64) * CHUNK
                own = (chunk * CHUNK + indices >= start) & (chunk * CHUNK + indices < end)
                row = qkv + base * qkv_stride
                rows = indices[:, None] * qkv_stride + keys
                q = tl.load(row + q_column + rows, own[:, None] & is_key, 0.0)
                k = tl.load(row + k_column + rows, own[:, None] & is_key, 0.0)
                written = is_value & own[None, :]
                v = tl.load(row + v_column + (indices[None, :] * qkv_stride + values), written, 0.0)
                prepared = base * HEADS.VALUE_HEADS + head * CHUNK
                square = indices[:, None] * CHUNK + indices[None, :]
                matrix, factor = matrices + prepared * (2 * CHUNK), factors + prepared * 4
                attention = tl.load(matrix + square, own[:, None], 0.0)
                corrections = tl.load(matrix + CHUNK * CHUNK + square, own[:, None], 0.0)
                q_reads, k_reads = tl.load(factor + indices), tl.load(factor + CHUNK + indices)
                k_writes = tl.load(factor + 2 * CHUNK + indices)
                decay = tl.load(factor + 3 * CHUNK + tl.minimum(end - chunk * CHUNK, CHUNK) - 1)

                before = state.to(k.dtype)
                errors = v - _product(before, k.T) * tl.where(own, k_reads, 0.0)[None, :]
                updates = _product(errors, corrections.T)
                result = _product(updates, attention.T, _product(before, q.T) * q_reads[None, :])
                state = _product(updates * tl.where(own, k_writes, 0.0)[None, :], k, state * decay)
                WIDTH: tl.constexpr = HEADS.VALUE_HEADS * HEADS.VALUE_DIM
                place = out + base * WIDTH + head * HEADS.VALUE_DIM
                tl.store(place + (indices[None, :] * WIDTH + values), result, written)
            tl.store(states + target * state_stride + cells, state, is_value & is_key)
    let_next_kernel_start(PDL)
