"""The scan of `recurrent.chunks`, in which a producer warp fetches the chunks ahead.

A program carries 64 value channels of one head's state, transposed, so that the left side of each
product is already in registers.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from octavo_kernels.language import let_next_kernel_start, wait_for_previous_kernel
from octavo_kernels.recurrent.batch import (
    ANY_LENGTH,
    BATCH_ARGUMENTS,
    range_of_sequences,
    source_and_target,
)
from octavo_kernels.recurrent.heads import Heads, head_columns
from octavo_kernels.recurrent.hopper.prepare import CHUNK, CHUNK_TOKENS, SQUARE, WHOLE_ROWS, operand
from octavo_kernels.tma import (
    MATRIX_LAYOUT,
    claim,
    copy_to_shared,
    give_back,
    new_buffers,
    new_ring,
    sync_warps,
    take,
    tensor_descriptor,
)

_VALUES, _STAGES, _ANY_LENGTH = CHUNK, gl.constexpr(3), gl.constexpr(ANY_LENGTH)


def describe_inputs(qkv: Tensor, matrices: Tensor, factors: Tensor, heads: Heads) -> list[Any]:
    """For copying a chunk's queries or keys, its values, one of its matrices, and a factor."""
    size, layout = CHUNK_TOKENS, gl.NVMMASharedLayout(0, element_bitwidth=32, rank=1)
    rows = list(qkv.shape), [qkv.stride(0), 1]
    return [
        tensor_descriptor(qkv, *rows, [size, heads.KEY_DIM]),
        tensor_descriptor(qkv, *rows, [size, size]),
        tensor_descriptor(matrices, [matrices.numel() // size, size], [size, 1], [size, size]),
        TensorDescriptor(factors, [factors.numel()], [1], [size], layout),
    ]


@gluon.jit
def _produce(
    inputs: gl.tuple, ring: gl.tuple, span: gl.tuple, starts: gl.tensor, HEADS: Heads
) -> None:
    keys, values, matrices, factors = inputs
    q, k, v, attention, corrections, q_reads, k_reads, k_writes = ring[0]
    NUM_BYTES: gl.constexpr = (
        2 * keys.block_type.nbytes + 3 * values.block_type.nbytes + 3 * factors.block_type.nbytes
    )
    head, step = gl.program_id(1), 0
    q_column, k_column, v_column = head_columns(head, HEADS)
    v_column += gl.program_id(0) * _VALUES
    for sequence in range(span[0] + gl.program_id(2), span[1], gl.num_programs(2)):
        start, end = gl.load(starts + sequence), gl.load(starts + sequence + 1)
        for base in range(start // CHUNK * CHUNK, gl.where(end - start > span[2], end, 0), CHUNK):
            stage, arrival = claim(ring, step, NUM_BYTES)
            prepared = base * HEADS.VALUE_HEADS + head * CHUNK
            copy_to_shared(keys, [base, q_column], arrival, q.index(stage))
            copy_to_shared(keys, [base, k_column], arrival, k.index(stage))
            copy_to_shared(values, [base, v_column], arrival, v.index(stage))
            copy_to_shared(matrices, [2 * prepared, 0], arrival, attention.index(stage))
            copy_to_shared(matrices, [2 * prepared + CHUNK, 0], arrival, corrections.index(stage))
            copy_to_shared(factors, [4 * prepared], arrival, q_reads.index(stage))
            copy_to_shared(factors, [4 * prepared + CHUNK], arrival, k_reads.index(stage))
            copy_to_shared(factors, [4 * prepared + 2 * CHUNK], arrival, k_writes.index(stage))
            step += 1


@gluon.jit
def _keep_tokens(buffer: gl.tensor, first: gl.tensor, end: gl.tensor) -> None:
    """Zero the others in a matrix's rows or a vector."""
    tokens = gl.arange(0, CHUNK, gl.SliceLayout(1, WHOLE_ROWS))
    own = (tokens >= first) & (tokens < end)
    if len(buffer.shape) == 2:
        buffer.store(gl.where(own[:, None], buffer.load(WHOLE_ROWS), 0.0))
    else:
        buffer.store(gl.where(own, buffer.load(own.type.layout), 0.0))


@gluon.jit
def _by_column(factor: gl.tensor) -> gl.tensor:
    return factor.load(gl.SliceLayout(0, SQUARE))[None, :]


@gluon.jit
def _start_product(left: gl.tensor, by_token: gl.tensor) -> gl.tensor:
    unused = gl.zeros([_VALUES, CHUNK], gl.float32, SQUARE)
    return warpgroup_mma(left, by_token.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _store_output(result: gl.tensor, out: gl.tensor, own: gl.tuple, WIDTH: gl.constexpr) -> None:
    by_token = gl.allocate_shared_memory(out.dtype.element_ty, [CHUNK, _VALUES], MATRIX_LAYOUT)
    by_token.permute((1, 0)).store(result.to(by_token.dtype))
    tokens = gl.arange(0, CHUNK, gl.SliceLayout(1, WHOLE_ROWS))[:, None]
    cells = tokens * WIDTH + gl.arange(0, _VALUES, gl.SliceLayout(0, WHOLE_ROWS))[None, :]
    gl.store(out + cells, by_token.load(WHOLE_ROWS), (tokens >= own[0]) & (tokens < own[1]))


@gluon.jit
def _advance(
    state: gl.tensor, decay: gl.tensor, buffers: gl.tuple, stage: gl.tensor,
    out: gl.tensor, own: gl.tuple, WIDTH: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """The state after a chunk, of which `own` are the first token and the end."""
    q, k, v, attention, corrections, q_reads, k_reads, k_writes = [
        each.index(stage) for each in buffers
    ]
    DTYPE: gl.constexpr = k.dtype
    STATE: gl.constexpr = state.type.layout
    if (own[0] > 0) | (own[1] < CHUNK):  # The other sequences' tokens may hold NaN.
        _keep_tokens(k, own[0], own[1])
        _keep_tokens(v, own[0], own[1])
        _keep_tokens(corrections, own[0], own[1])
        _keep_tokens(k_reads, own[0], own[1])
        _keep_tokens(k_writes, own[0], own[1])
        fence_async_shared()
        sync_warps()
    before = operand(state, DTYPE, SQUARE)
    recalling = _start_product(before, k)
    values, factor = v.permute((1, 0)).load(SQUARE), _by_column(k_reads)
    state *= decay
    errors = operand(values - warpgroup_mma_wait(0, deps=(recalling,)) * factor, DTYPE, SQUARE)
    correcting = _start_product(errors, corrections)
    reading = _start_product(before, q)
    factor = _by_column(k_writes)
    updates = warpgroup_mma_wait(1, deps=(correcting, errors))[0]
    seen, written = operand(updates, DTYPE, SQUARE), operand(updates * factor, DTYPE, STATE)
    result = warpgroup_mma_wait(0, deps=(reading, before))[0] * _by_column(q_reads)
    attending = warpgroup_mma(seen, attention.permute((1, 0)), result, is_async=True)
    writing = warpgroup_mma(written, k, state, is_async=True)
    _store_output(warpgroup_mma_wait(1, deps=(attending, seen))[0], out, own, WIDTH)
    return warpgroup_mma_wait(0, deps=(writing, written))[0]


@gluon.jit
def _load_decay(factors: gl.tensor, base: gl.tensor, end: gl.tensor, HEADS: Heads) -> gl.tensor:
    """Over a sequence's tokens in the chunk at `base`, if it has any."""
    prepared = base * HEADS.VALUE_HEADS + gl.program_id(1) * CHUNK
    return gl.load(
        factors + 4 * prepared + 3 * CHUNK + gl.minimum(end - base, CHUNK) - 1, base < end, 0.0
    )


@gluon.jit
def _consume(
    ring: gl.tuple, span: gl.tuple, batch: gl.tuple, factors: gl.tensor,
    states: gl.tensor, state_stride: gl.tensor, out: gl.tensor, accepted_counts: gl.tensor,
    HEADS: Heads,
) -> None:  # fmt: skip
    starts, sources, targets = batch
    STATE: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEADS.KEY_DIM, 16])
    WIDTH: gl.constexpr = HEADS.VALUE_HEADS * HEADS.VALUE_DIM
    head, first_value, step = gl.program_id(1), gl.program_id(0) * _VALUES, 0
    keys = gl.arange(0, HEADS.KEY_DIM, gl.SliceLayout(0, STATE))[None, :]
    states += head * HEADS.KEY_DIM * HEADS.VALUE_DIM + first_value
    out += head * HEADS.VALUE_DIM + first_value
    for sequence in range(span[0] + gl.program_id(2), span[1], gl.num_programs(2)):
        start, end = gl.load(starts + sequence), gl.load(starts + sequence + 1)
        source, target = source_and_target(sources, targets, accepted_counts, sequence)
        if end - start > span[2]:
            values = gl.arange(0, _VALUES, gl.SliceLayout(1, STATE))[:, None]
            state = gl.load(
                states + source * state_stride + values + keys * HEADS.VALUE_DIM, source >= 0, 0.0
            )
            decay = _load_decay(factors, start // CHUNK * CHUNK, end, HEADS)
            for base in range(start // CHUNK * CHUNK, end, CHUNK):
                next_decay = _load_decay(factors, base + CHUNK, end, HEADS)
                place, own = (
                    out + gl.to_tensor(base).to(gl.int64) * WIDTH,
                    (start - base, end - base),
                )
                state = _advance(state, decay, ring[0], take(ring, step), place, own, WIDTH)
                give_back(ring, step)
                decay, step = next_decay, step + 1
            gl.store(states + target * state_stride + values + keys * HEADS.VALUE_DIM, state)


@gluon.jit(do_not_specialize=BATCH_ARGUMENTS)
def hopper_delta_scan_kernel(
    keys: gl.tensor, values: gl.tensor, matrices: gl.tensor, vectors: gl.tensor,
    factors: gl.tensor, states: gl.tensor, state_stride: gl.tensor, out: gl.tensor,
    starts: gl.tensor, sources: gl.tensor, targets: gl.tensor, accepted_counts: gl.tensor,
    num_sequences: gl.tensor, longest: gl.tensor, HEADS: Heads, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """The first four are from `describe_inputs`."""
    lanes = gl.arange(0, 1024, gl.BlockedLayout([1], [32], [4], [0]))
    first, last = range_of_sequences(lanes, starts, None, num_sequences, longest + 1, _ANY_LENGTH)
    span = first, last, longest
    copied = keys, keys, values, matrices, matrices, vectors, vectors, vectors
    ring = new_ring([new_buffers(each, _STAGES) for each in copied], _STAGES, 1, 1)
    wait_for_previous_kernel(PDL)
    batch = starts, sources, targets
    gl.warp_specialize(
        [
            (
                _consume,
                (ring, span, batch, factors, states, state_stride, out, accepted_counts, HEADS),
            ),
            (_produce, ((keys, values, matrices, vectors), ring, span, starts, HEADS)),
        ],
        [1],  # the producer's warps and registers
        [40],
    )
    let_next_kernel_start(PDL)
