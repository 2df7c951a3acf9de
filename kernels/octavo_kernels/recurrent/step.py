"""The delta rule one token at a time. A program holds one head's state in registers."""

from __future__ import annotations

from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.dense.norm import Norm
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.recurrent.batch import (
    BATCH_ARGUMENTS,
    StateBatch,
    count_of,
    prefetch_state,
    range_of_sequences,
    sequences_at_once,
    source_and_target,
    stepped_tokens,
)
from octavo_kernels.recurrent.gating import normed_and_gated
from octavo_kernels.recurrent.heads import (
    DECAY_WIDTH,
    DeltaGates,
    Heads,
    head_columns,
    log_decay_and_strength,
    unit_scales,
)

_DECAY_WIDTH = tl.constexpr(DECAY_WIDTH)
_FEW_TOKENS = 8


def advance_by_tokens(
    qkv: Tensor,
    gates: DeltaGates,
    pools: tuple[Tensor, Tensor | None],
    batch: StateBatch,
    has_deferred: bool,
    heads: Heads,
    out: Tensor,
    gpu: launching.Gpu,
    gated_norm: tuple[Norm, Tensor] | None,
    longest: int,
) -> None:
    """Of a sequence with more than `longest` tokens, this only replays the accepted drafts.

    With `has_deferred`, the batch's drafts are deferred tokens.
    """
    states, records = pools
    recording = (None, 0, 0) if records is None else (records, *records.stride()[:2])
    epilogue: tuple[Tensor | float | None, ...] = None, 0.0, None, 0
    if gated_norm:
        norm, gate = gated_norm
        epilogue = norm.weight, norm.eps, gate, gate.stride(0)
    arguments = (
        qkv, qkv.stride(0), *gates.arguments(), states, states.stride(0), *recording, *epilogue,
        out, *batch.arguments(), len(batch.sources), longest, heads.constants(),
    )  # fmt: skip
    grid = heads.VALUE_HEADS, sequences_at_once(batch, heads.VALUE_HEADS, gpu)
    aligned = (heads.KEY_DIM | heads.VALUE_DIM | states.stride(0) | states.data_ptr()) % 16 == 0
    room = 0 if records is None else records.size(2)
    if aligned and _suits_hopper(heads, room, longest, gpu):
        from octavo_kernels.recurrent.hopper.step import hopper_delta_step_kernel

        if batch.decode_only:  # Few of these are empty, and short programs keep memory busy.
            grid = heads.VALUE_HEADS, len(batch.sources)
        launching.launch(
            hopper_delta_step_kernel, gpu, grid, *arguments,
            ROOM=room, DEFERS=has_deferred, HAS_PROMPTS=not batch.decode_only,
            num_warps=4, maxnreg=248,
        )  # fmt: skip
        return
    # Few tokens wait for latency, which more warps and an early fetch hide. Many are bound by
    # bandwidth, and there both cost time. The number of warps affects rounding.
    few = len(qkv) <= _FEW_TOKENS and not launching.is_batch_invariant()
    num_warps = max(heads.KEY_BLOCK * heads.VALUE_BLOCK // (2048 if few else 4096), 1)
    launching.launch(
        _delta_step_kernel, gpu, grid, *arguments,
        PREFETCH=few and gpu.architecture >= 90 and aligned,
        SINGLE=longest == 1 and records is None, DEFERS=has_deferred,
        num_warps=num_warps, num_stages=1, maxnreg=128 if few else 248,
    )  # fmt: skip


def _suits_hopper(heads: Heads, room: int, longest: int, gpu: launching.Gpu) -> bool:
    fits = heads.KEY_DIM == heads.VALUE_DIM == 128 and longest <= 1 + room <= 8
    return gpu.runs_hopper_kernels and fits


@triton.jit
def _written(decayed: tl.tensor, k: tl.tensor, update: tl.tensor) -> tl.tensor:
    """The rounding is spelled out, so that a replayed draft leaves the same bits as a token."""
    keys, updates = tl.broadcast(k[:, None], update[None, :])
    return tl.fma(keys, updates, decayed)


@triton.jit
def _replay(state: tl.tensor, record: tl.tensor, HEADS: Heads) -> tl.tensor:
    keys, values = tl.arange(0, HEADS.KEY_BLOCK), tl.arange(0, HEADS.VALUE_BLOCK)
    k = tl.load(record + keys, keys < HEADS.KEY_DIM, 0.0)
    update = tl.load(record + HEADS.KEY_DIM + values, values < HEADS.VALUE_DIM, 0.0)
    return _written(state * tl.load(record + HEADS.KEY_DIM + HEADS.VALUE_DIM), k, update)


@triton.jit
def _advance(
    state: tl.tensor, token: tl.tensor, inputs: tl.tuple, out: tl.tensor,
    norm: tl.tuple, gate: tl.tensor, record: tl.tensor, HEADS: Heads,
) -> tl.tensor:  # fmt: skip
    """Write a token's output, and its `record` if it is a draft. Returns the new state."""
    qkv, qkv_stride, a, a_stride, b, b_stride, a_log, dt_bias = inputs
    gain, eps, gate_stride = norm
    head, row = tl.program_id(0), qkv + token * qkv_stride
    q_column, k_column, v_column = head_columns(head, HEADS)
    keys, values = tl.arange(0, HEADS.KEY_BLOCK), tl.arange(0, HEADS.VALUE_BLOCK)
    is_key, is_value = keys < HEADS.KEY_DIM, values < HEADS.VALUE_DIM
    columns = head * HEADS.VALUE_DIM + values
    q = tl.load(row + q_column + keys, is_key, 0.0)
    k = tl.load(row + k_column + keys, is_key, 0.0)
    v = tl.load(row + v_column + values, is_value, 0.0)
    if gate is not None:
        gates = tl.load(gate + token * gate_stride + columns, is_value, 0.0)
    log_decay, strength = log_decay_and_strength(
        tl.load(a + token * a_stride + head), tl.load(b + token * b_stride + head), a_log, dt_bias
    )
    q_scale, k_scale = unit_scales(q, k, HEADS.KEY_DIM)
    q, k, decay = q * q_scale, k * k_scale, tl.exp(log_decay)

    state *= decay
    update = strength * (v - tl.sum(k[:, None] * state, 0))
    state = _written(state, k, update)
    result = tl.sum(q[:, None] * state, 0)
    if gate is not None:
        result = normed_and_gated(result, gain, eps, gates, HEADS.VALUE_DIM)
    tl.store(out + token * (HEADS.VALUE_HEADS * HEADS.VALUE_DIM) + columns, result, is_value)
    if record is not None:
        tl.store(record + keys, k, is_key)
        tl.store(record + HEADS.KEY_DIM + values, update, is_value)
        tl.store(record + HEADS.KEY_DIM + HEADS.VALUE_DIM, decay)
    return state


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def _delta_step_kernel(
    qkv: tl.tensor, qkv_stride: tl.tensor,
    a: tl.tensor, b: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor,
    a_stride: tl.tensor, b_stride: tl.tensor, states: tl.tensor, state_stride: tl.tensor,
    records: tl.tensor, record_stride: tl.tensor, record_head_stride: tl.tensor,
    norm_gain: tl.tensor, eps: tl.tensor, gate: tl.tensor, gate_stride: tl.tensor, out: tl.tensor,
    starts: tl.tensor, sources: tl.tensor, targets: tl.tensor,
    draft_counts: tl.tensor, accepted_counts: tl.tensor,
    num_sequences: tl.tensor, longest: tl.tensor,
    HEADS: Heads, PREFETCH: tl.constexpr, SINGLE: tl.constexpr, DEFERS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`SINGLE` says that `longest` is 1 and there are no drafts."""
    let_next_kernel_start(PDL)
    RECORD: tl.constexpr = HEADS.KEY_DIM + HEADS.VALUE_DIM + _DECAY_WIDTH
    head = tl.program_id(0)
    keys, values = tl.arange(0, HEADS.KEY_BLOCK)[:, None], tl.arange(0, HEADS.VALUE_BLOCK)
    is_value = values < HEADS.VALUE_DIM
    states += head * (HEADS.KEY_DIM * HEADS.VALUE_DIM)
    cells = keys * HEADS.VALUE_DIM + values[None, :]
    head_a_log, head_dt_bias = tl.load(a_log + head), tl.load(dt_bias + head)
    inputs = qkv, qkv_stride, a, a_stride, b, b_stride, head_a_log, head_dt_bias
    norm = eps if gate is None else tl.load(norm_gain + values, is_value, 0.0), eps, gate_stride
    lanes = tl.arange(0, 1024)
    first, last = range_of_sequences(lanes, starts, accepted_counts, num_sequences, 1, longest)
    if PREFETCH:
        own_first, size = first + tl.program_id(1), HEADS.KEY_DIM * HEADS.VALUE_DIM
        prefetch_state(tl.arange(0, 256), states, state_stride, sources, own_first, last, size)
    wait_for_previous_kernel(PDL)

    for sequence in range(first + tl.program_id(1), last, tl.num_programs(1)):
        start, length = stepped_tokens(starts, sequence, longest)
        source, target = source_and_target(sources, targets, None, sequence)
        accepted, num_drafts = count_of(accepted_counts, sequence), count_of(draft_counts, sequence)
        if length + accepted > 0:
            stored = (keys < tl.where(source < 0, 0, HEADS.KEY_DIM)) & is_value[None, :]
            state = tl.load(states + source * state_stride + cells, stored, 0.0)
            if records is not None:
                recorded = records + source * record_stride + head * record_head_stride
                for draft in range(accepted):
                    state = _replay(state, recorded + draft * RECORD, HEADS)
            for offset in range(1 if SINGLE else length - num_drafts):
                state = _advance(state, start + offset, inputs, out, norm, gate, None, HEADS)
            inside = (keys < HEADS.KEY_DIM) & is_value[None, :]
            if not DEFERS or num_drafts == 0:
                tl.store(states + target * state_stride + cells, state, inside)
            if records is not None:
                tl.debug_barrier()  # The new records may replace those that other threads read.
                recorded = records + target * record_stride + head * record_head_stride
                if DEFERS:
                    recorded += accepted * RECORD
                for draft in range(num_drafts):
                    token, record = start + length - num_drafts + draft, recorded + draft * RECORD
                    state = _advance(state, token, inputs, out, norm, gate, record, HEADS)
