"""`recurrent/step.py` for Hopper, where a token waits for neither memory nor other warps.

Each warp holds whole columns of the head's state, so its sums over keys need only shuffles. All of
a sequence's tokens and records are fetched together with the state, and put in shared memory.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octavo_kernels.language import let_next_kernel_start, wait_for_previous_kernel
from octavo_kernels.recurrent.batch import (
    BATCH_ARGUMENTS,
    count_of,
    prefetch_state,
    range_of_sequences,
    source_and_target,
    stepped_tokens,
)
from octavo_kernels.recurrent.gating import normed_and_gated
from octavo_kernels.recurrent.heads import (
    DECAY_WIDTH,
    L2_EPS,
    Heads,
    head_columns,
    log_decay_and_strength,
)

_DIM = gl.constexpr(128)
_RECORD = gl.constexpr(2 * 128 + DECAY_WIDTH)
_L2_EPS = gl.constexpr(L2_EPS)


@gluon.jit
def _load_token(
    qkv: gl.tensor, gate: gl.tensor, is_live: gl.tensor, HEADS: Heads, PARTS: gl.constexpr
) -> gl.tuple:
    """[query, key, value, gate] of one head, in two tensors that each have zeros for the other."""
    parts = gl.arange(0, 4, gl.SliceLayout(1, PARTS))[:, None]
    channels = gl.arange(0, _DIM, gl.SliceLayout(0, PARTS))[None, :]
    q_column, k_column, v_column = head_columns(gl.program_id(0), HEADS)
    columns = gl.where(parts == 0, q_column, gl.where(parts == 1, k_column, v_column))
    own, gates = gl.load(qkv + columns + channels, is_live & (parts < 3), 0.0), 0.0
    if gate is not None:
        gate += gl.program_id(0) * _DIM + parts * 0 + channels
        gates = gl.load(gate, is_live & (parts == 3), 0.0)
    return own, gates


@gluon.jit
def _with_unit_lengths(token: gl.tuple) -> gl.tensor:
    """What `_load_token` gave, as one row, with the query and key scaled as by `unit_scales`."""
    values = token[0].to(gl.float32) + token[1]
    parts = gl.arange(0, 4, gl.SliceLayout(1, values.type.layout))
    scales = gl.rsqrt(gl.sum(values * values, 1) + _L2_EPS)
    scales = gl.where(parts == 0, scales * 128**-0.5, gl.where(parts == 1, scales, 1.0))
    return (values * scales[:, None]).reshape(4 * _DIM)


@gluon.jit
def _part(row: gl.tensor, INDEX: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return row.slice(INDEX * _DIM, _DIM).load(LAYOUT)


@gluon.jit
def _at(values: gl.tensor, index: gl.tensor) -> gl.tensor:
    places = gl.arange(0, values.shape[0], values.type.layout)
    return gl.sum(gl.where(places == index, values, 0.0), 0)


@gluon.jit
def _advance(
    state: gl.tensor, staged: gl.tuple, offset: gl.tensor, out: gl.tensor, norm: gl.tuple,
    record: gl.tensor, GATED: gl.constexpr, HEADS: Heads,
) -> gl.tensor:  # fmt: skip
    """Write a token's output, and its `record` if it is a draft. Returns the new state."""
    KEYS: gl.constexpr = gl.SliceLayout(1, state.type.layout)
    VALUES: gl.constexpr = gl.SliceLayout(0, state.type.layout)
    row, decay, strength = staged[0].index(offset), _at(staged[1], offset), _at(staged[2], offset)
    k, values = _part(row, 1, KEYS), gl.arange(0, _DIM, VALUES)
    state *= decay
    update = strength * (_part(row, 2, VALUES) - gl.sum(k[:, None] * state, 0))
    state += k[:, None] * update[None, :]
    if record is not None:
        FLAT: gl.constexpr = staged[1].type.layout
        gl.store(record + gl.arange(0, _DIM, FLAT), _part(row, 1, FLAT))
        gl.store(record + _DIM + values, update)
        gl.store(record + 2 * _DIM, decay)
    result = gl.sum(_part(row, 0, KEYS)[:, None] * state, 0)[None, :]
    if GATED:
        gates = _part(row, 3, VALUES)[None, :]
        result = normed_and_gated(result, norm[0][None, :], norm[1], gates, _DIM)
    gl.store(out + offset * (HEADS.VALUE_HEADS * _DIM) + values[None, :], result)
    return state


@gluon.jit(do_not_specialize=BATCH_ARGUMENTS)
def hopper_delta_step_kernel(
    qkv: gl.tensor, qkv_stride: gl.tensor,
    a: gl.tensor, b: gl.tensor, a_log: gl.tensor, dt_bias: gl.tensor,
    a_stride: gl.tensor, b_stride: gl.tensor, states: gl.tensor, state_stride: gl.tensor,
    records: gl.tensor, record_stride: gl.tensor, record_head_stride: gl.tensor,
    norm_gain: gl.tensor, eps: gl.tensor, gate: gl.tensor, gate_stride: gl.tensor, out: gl.tensor,
    starts: gl.tensor, sources: gl.tensor, targets: gl.tensor,
    draft_counts: gl.tensor, accepted_counts: gl.tensor,
    num_sequences: gl.tensor, longest: gl.tensor,
    HEADS: Heads, ROOM: gl.constexpr, DEFERS: gl.constexpr, HAS_PROMPTS: gl.constexpr,
    PDL: gl.constexpr,
) -> None:  # fmt: skip
    """A state has `ROOM` for up to 7 records. `HAS_PROMPTS` is the opposite of `decode_only`."""
    let_next_kernel_start(PDL)
    WARPS: gl.constexpr = gl.num_warps()
    TOKENS: gl.constexpr = 1 if DEFERS else 1 + ROOM
    STATE: gl.constexpr = gl.BlockedLayout([4, 4], [WARPS, 32 // WARPS], [1, WARPS], [1, 0])
    PARTS: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [WARPS, 1], [1, 0])
    FLAT: gl.constexpr = gl.BlockedLayout([1], [32], [WARPS], [0])
    SHARED: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    KEYS: gl.constexpr = gl.SliceLayout(1, STATE)
    VALUES: gl.constexpr = gl.SliceLayout(0, STATE)
    token_rows = gl.allocate_shared_memory(gl.float32, [TOKENS, 4 * _DIM], SHARED)
    if ROOM:
        record_rows = gl.allocate_shared_memory(gl.float32, [ROOM, 2 * _DIM], SHARED)
    head, offsets = gl.program_id(0), gl.arange(0, 8 if ROOM else 1, FLAT)
    keys, values = gl.arange(0, _DIM, KEYS)[:, None], gl.arange(0, _DIM, VALUES)
    states += head * (_DIM * _DIM)
    cells = keys * _DIM + values[None, :]
    head_a_log, head_dt_bias = gl.load(a_log + head), gl.load(dt_bias + head)
    norm = eps if gate is None else gl.load(norm_gain + values), eps
    first, last = 0, num_sequences
    if HAS_PROMPTS:
        lanes = gl.arange(0, 1024, FLAT)
        first, last = range_of_sequences(lanes, starts, accepted_counts, num_sequences, 1, longest)
    own_first, threads = first + gl.program_id(1), gl.arange(0, 32 * WARPS, FLAT)
    prefetch_state(threads, states, state_stride, sources, own_first, last, _DIM * _DIM)
    wait_for_previous_kernel(PDL)

    for sequence in range(own_first, last, gl.num_programs(1)):
        start, length = stepped_tokens(starts, sequence, longest)
        source, target = source_and_target(sources, targets, None, sequence)
        accepted, num_drafts = count_of(accepted_counts, sequence), count_of(draft_counts, sequence)
        # The second part always holds. It makes those two loads early, with no trips of their own.
        if (length + accepted > 0) & ((target >= 0) | (source != target)):
            tokens, replays = (), ()  # type: gl.tuple, gl.tuple
            for each in gl.static_range(TOKENS):
                row = qkv + (start + each) * qkv_stride
                if gate is None:
                    tokens += (_load_token(row, None, each < length, HEADS, PARTS),)
                else:
                    gates = gate + (start + each) * gate_stride
                    tokens += (_load_token(row, gates, each < length, HEADS, PARTS),)
            a_values = gl.load(a + (start + offsets) * a_stride + head, offsets < length, 0.0)
            b_values = gl.load(b + (start + offsets) * b_stride + head, offsets < length, 0.0)
            if ROOM:
                recorded = records + source * record_stride + head * record_head_stride
                decays = gl.load(recorded + offsets * _RECORD + 2 * _DIM, offsets < accepted, 0.0)
                for each in gl.static_range(ROOM):
                    places = recorded + each * _RECORD + gl.arange(0, 2 * _DIM, FLAT)
                    replays += (gl.load(places, each < accepted, 0.0),)
            state = gl.load(states + source * state_stride + cells, source >= 0, 0.0)

            for each in gl.static_range(ROOM):
                record_rows.index(each).store(replays[each])
            for each in gl.static_range(TOKENS):
                token_rows.index(each).store(_with_unit_lengths(tokens[each]))
            log_decays, strengths = log_decay_and_strength(
                a_values, b_values, head_a_log, head_dt_bias
            )
            staged = token_rows, gl.exp(log_decays), strengths
            if ROOM:
                for draft in range(accepted):
                    replay = record_rows.index(draft)
                    written = _part(replay, 0, KEYS)[:, None] * _part(replay, 1, VALUES)[None, :]
                    state = state * _at(decays, draft) + written
            own = out + (start * HEADS.VALUE_HEADS + head) * _DIM
            for offset in range(length - num_drafts if ROOM else 1):
                state = _advance(state, staged, offset, own, norm, None, gate is not None, HEADS)
            if not DEFERS or num_drafts == 0:
                gl.store(states + target * state_stride + cells, state)
            if ROOM:
                # The new records may replace the old, which every warp has read by now.
                recorded = records + target * record_stride + head * record_head_stride
                if DEFERS:
                    recorded += accepted * _RECORD
                for draft in range(num_drafts):
                    place, record = length - num_drafts + draft, recorded + draft * _RECORD
                    state = _advance(
                        state, staged, place, own, norm, record, gate is not None, HEADS
                    )
