"""The delta rule one token at a time. A program holds one head's state in registers."""

from __future__ import annotations

from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.dense.norm import Norm
from octavo_kernels.language import (
    let_next_kernel_start,
    prefetch,
    tl,
    triton,
    wait_for_previous_kernel,
)
from octavo_kernels.recurrent.batch import (
    BATCH_ARGUMENTS,
    StateBatch,
    count_lanes,
    span_of_sequences,
)
from octavo_kernels.recurrent.gating import normed_and_gated
from octavo_kernels.recurrent.heads import (
    DeltaGates,
    Heads,
    head_columns,
    log_decay_and_strength,
    unit_scales,
)

_MODE = 1


def advance_by_tokens(
    qkv: Tensor,
    gates: DeltaGates,
    states: Tensor,
    batch: StateBatch,
    heads: Heads,
    out: Tensor,
    gpu: launching.Gpu,
    gated_norm: tuple[Norm, Tensor] | None,
    longest: int,
) -> None:
    """Leaves sequences of more than `longest` tokens alone."""
    epilogue: tuple[Tensor | float | None, ...] = None, 0.0, None, 0
    if gated_norm:
        norm, gate = gated_norm
        epilogue = norm.weight, norm.eps, gate, gate.stride(0)
    grid = heads.VALUE_HEADS, count_lanes(batch, heads.VALUE_HEADS, gpu)
    at_once = max(16 // _choose_warps(heads) * gpu.num_sms // heads.VALUE_HEADS, 1)
    if _MODE == 2:
        grid = heads.VALUE_HEADS, min(at_once, len(batch.sources))
    launching.launch(
        _delta_step_kernel, gpu, grid,
        qkv, qkv.stride(0), *gates.arguments(), states, states.stride(0), *epilogue, out,
        *batch[:3], len(batch.sources), heads.constants(),
        AHEAD=at_once if gpu.architecture >= 90 and _MODE else 0,
        LONGEST=longest, num_warps=_choose_warps(heads), num_stages=1, maxnreg=128,
    )  # fmt: skip


def _choose_warps(heads: Heads) -> int:
    return max(heads.KEY_BLOCK * heads.VALUE_BLOCK // 2048, 1)


@triton.jit
def _warm_l2(
    states: tl.tensor, slot_stride: tl.tensor, sources: tl.tensor,
    sequence: tl.tensor, end: tl.tensor, HEADS: Heads,
) -> None:  # fmt: skip
    """Ask for a head's state, one piece for each thread, unless `sequence` is past the `end`."""
    source = tl.load(sources + sequence, sequence < end, -1).to(tl.int64)
    pieces = tl.arange(0, 256)
    PIECE: tl.constexpr = HEADS.KEY_DIM * HEADS.VALUE_DIM // 8
    prefetch(
        states + source * slot_stride + pieces // 32 * PIECE,
        tl.where((source >= 0) & (pieces % 32 == 0), PIECE, 0),
    )


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def _delta_step_kernel(
    qkv: tl.tensor, qkv_stride: tl.tensor,
    a: tl.tensor, b: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor,
    a_stride: tl.tensor, b_stride: tl.tensor, states: tl.tensor, slot_stride: tl.tensor,
    norm_gain: tl.tensor, eps: tl.tensor, gate: tl.tensor, gate_stride: tl.tensor, out: tl.tensor,
    starts: tl.tensor, sources: tl.tensor, targets: tl.tensor, num_sequences: tl.tensor,
    HEADS: Heads, AHEAD: tl.constexpr, LONGEST: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    head = tl.program_id(0)
    q_column, k_column, v_column = head_columns(head, HEADS)
    keys, values = tl.arange(0, HEADS.KEY_BLOCK), tl.arange(0, HEADS.VALUE_BLOCK)
    is_key, is_value = keys < HEADS.KEY_DIM, values < HEADS.VALUE_DIM
    states += head * (HEADS.KEY_DIM * HEADS.VALUE_DIM)
    cells = keys[:, None] * HEADS.VALUE_DIM + values[None, :]
    columns = head * HEADS.VALUE_DIM + values
    head_a_log, head_dt_bias = tl.load(a_log + head), tl.load(dt_bias + head)
    if norm_gain is not None:
        gain = tl.load(norm_gain + values, is_value, 0.0)
    first, last = span_of_sequences(tl.arange(0, 1024), starts, num_sequences, 1, LONGEST)
    if AHEAD:
        _warm_l2(
            states,
            slot_stride,
            sources,
            first + tl.program_id(1),
            tl.minimum(last, first + AHEAD),
            HEADS,
        )
    wait_for_previous_kernel(PDL)

    for sequence in range(first + tl.program_id(1), last, tl.num_programs(1)):
        start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
        source = tl.load(sources + sequence).to(tl.int64)
        target = tl.load(targets + sequence).to(tl.int64)
        if AHEAD:
            _warm_l2(states, slot_stride, sources, sequence + AHEAD, last, HEADS)
        if (end > start) & (end - start <= LONGEST):
            stored = (keys < tl.where(source < 0, 0, HEADS.KEY_DIM))[:, None] & is_value[None, :]
            state = tl.load(states + source * slot_stride + cells, stored, 0.0)
            for offset in range(1 if LONGEST == 1 else end - start):
                token = start.to(tl.int64) + offset
                row = qkv + token * qkv_stride
                q = tl.load(row + q_column + keys, is_key, 0.0)
                k = tl.load(row + k_column + keys, is_key, 0.0)
                v = tl.load(row + v_column + values, is_value, 0.0)
                if norm_gain is not None:
                    gates = tl.load(gate + token * gate_stride + columns, is_value, 0.0)
                log_decay, strength = log_decay_and_strength(
                    tl.load(a + token * a_stride + head), tl.load(b + token * b_stride + head),
                    head_a_log, head_dt_bias,
                )  # fmt: skip
                q_scale, k_scale = unit_scales(q, k, HEADS.KEY_DIM)
                q, k = (q * q_scale)[:, None], (k * k_scale)[:, None]

                state *= tl.exp(log_decay)
                state += k * (strength * (v - tl.sum(k * state, 0)))[None, :]
                result = tl.sum(q * state, 0)
                if norm_gain is not None:
                    result = normed_and_gated(result, gain, eps, gates, HEADS.VALUE_DIM)
                place = out + token * (HEADS.VALUE_HEADS * HEADS.VALUE_DIM)
                tl.store(place + columns, result, is_value)
            inside = is_key[:, None] & is_value[None, :]
            tl.store(states + target * slot_stride + cells, state, inside)
