"""The gated delta rule in PyTorch. `chunks.py` explains the matrix form."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels.recurrent.batch import StateBatch
from octavo_kernels.recurrent.heads import DECAY_WIDTH, L2_EPS, DeltaGates, Heads

_CHUNK = 64
_FORGOTTEN = -30.0  # lower log decays are cut off: a CPU is slow with subnormal numbers


def advance(
    qkv: Tensor,
    gates: DeltaGates,
    states: Tensor,
    draft_updates: Tensor | None,
    batch: StateBatch,
    heads: Heads,
    has_deferred: bool,
) -> Tensor:
    """Return fp32 [tokens, value heads, value_dim]."""
    queries_and_keys, v = qkv.float().tensor_split([2 * heads.KEY_HEADS * heads.KEY_DIM], 1)
    unit = queries_and_keys.unflatten(1, (-1, heads.KEY_DIM))
    q, k = (unit * unit.square().sum(2, keepdim=True).add_(L2_EPS).rsqrt_()).chunk(2, 1)
    v = v.unflatten(1, (-1, heads.VALUE_DIM))
    log_decay = (F.softplus(gates.a + gates.dt_bias) * -gates.a_log.exp()).clamp_(min=_FORGOTTEN)
    out = v.new_zeros(v.shape)
    # From here on, tensors are [heads, tokens, channels].
    inputs = q, k, v, log_decay[..., None], gates.b.float().sigmoid()[..., None]
    by_head, out_by_head = [each.transpose(0, 1) for each in inputs], out.transpose(0, 1)

    def inputs_of(start: int, end: int) -> tuple[Tensor, ...]:
        q, k, *others = (each[:, start:end] for each in by_head)
        q, k = (each.repeat_interleave(heads.VALUE_HEADS // len(each), 0) for each in (q, k))
        return q, k, *others

    records = states[:, :, :0] if draft_updates is None else draft_updates
    for span in batch.spans(len(qkv), records.size(2), has_deferred):
        is_deferred = has_deferred and span.first_draft < span.end
        state = states[span.source].clone() if is_deferred else span.starting_state(states)
        for draft in range(span.accepted):
            _replay(state, records[span.source, :, draft, None])
        for start in range(span.start, span.first_draft, _CHUNK):
            end = min(start + _CHUNK, span.first_draft)
            rule = _one_token if end - start == 1 else _chunk
            out_by_head[:, start:end] = rule(state, *inputs_of(start, end))
        for draft, token in enumerate(range(span.first_draft, span.end)):
            state = state if draft else state.clone()
            record = records[span.target, :, span.accepted if is_deferred else draft, None]
            q, k, v, log_decay, strength = inputs_of(token, token + 1)
            out_by_head[:, token, None] = _one_token(state, q, k, v, log_decay, strength, record)
    return out.mul_(heads.KEY_DIM**-0.5)


def _one_token(
    state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    record: Tensor | None = None,
) -> Tensor:
    state.mul_(decay := log_decay.exp())
    update = strength * (v - k @ state)
    if record is not None:
        record.copy_(torch.cat([k, update, decay.expand(-1, -1, DECAY_WIDTH)], 2))
    return q @ state.addcmul_(k.mT, update)


def _replay(state: Tensor, record: Tensor) -> None:
    k, update, decay = record.split([*state.shape[1:], DECAY_WIDTH], 2)
    state.mul_(decay[..., :1]).addcmul_(k.mT, update)


def _chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor
) -> Tensor:
    so_far = log_decay.cumsum(1)
    from_start = so_far.clamp(min=_FORGOTTEN).exp_()
    decay = (so_far - so_far.mT).clamp_(_FORGOTTEN, 0).exp_().tril_()
    overlaps, strengths = (k @ k.mT).mul_(strength), strength.squeeze(2).diag_embed()
    corrections = torch.linalg.solve_triangular(
        overlaps, strengths, upper=False, unitriangular=True
    )
    updates = (corrections * decay) @ v.addcmul(k @ state, from_start, value=-1)
    result = (q @ state).mul_(from_start).baddbmm_((q @ k.mT).mul_(decay), updates)
    state.mul_(from_start[:, -1:]).baddbmm_(k.mT, updates.mul_(decay[:, -1:].mT))
    return result
