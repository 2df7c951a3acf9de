"""The gated delta rule: linear attention whose state forgets, and corrects what it recalls."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_activations, check_tensor
from octavo_kernels.dense.norm import Norm
from octavo_kernels.recurrent import twin
from octavo_kernels.recurrent.batch import ANY_LENGTH, DeferredWrites, Drafts, StateBatch
from octavo_kernels.recurrent.chunks import advance_by_chunks
from octavo_kernels.recurrent.gating import norm_and_gate, norm_and_gate_twin
from octavo_kernels.recurrent.heads import DECAY_WIDTH, DeltaGates, Heads
from octavo_kernels.recurrent.step import advance_by_tokens
from octavo_kernels.type_checks import checks_classes

MAX_DELTA_HEAD_DIM = 128


@checks_classes
def gated_delta_rule(
    qkv: Tensor,
    gates: DeltaGates,
    states: Tensor,
    batch: StateBatch,
    *,
    gated_norm: tuple[Norm, Tensor] | None = None,
    draft_updates: Tensor | None = None,
    deferred: DeferredWrites | None = None,
) -> Tensor:
    """Advance each sequence's state by its tokens, and return [tokens, value heads * value_dim].

    `qkv` is [tokens, Q | K | V] and `states` is fp32 [states, value heads, key_dim, value_dim].
    Q and K may have fewer heads, each shared by consecutive value heads. They are scaled to the
    length 1, and then for each token and head:

        S = decay * S;   S += strength * outer(k, v - k S);   output = q S / sqrt(key_dim)

    `gated_norm` is an RMS norm for each head's output, and a gate of the result's shape, whose
    SiLU then multiplies it.

    With `batch.drafts`, `draft_updates` is fp32 [states, *draft_updates_shape(...)]. It records
    what each draft would do to the state. A batch without drafts may keep the records of
    `deferred` there instead.

    Under `batch_invariant`, prompts too go token by token. That is slower, and on a GPU gives the
    same bits however a sequence is cut and batched.
    """
    heads = _check(qkv, gates, states, gated_norm)
    room, has_deferred = check_draft_updates(draft_updates, states, batch), deferred is not None
    batch.check(qkv.device, room)
    if deferred is not None:
        batch = _as_drafts(deferred, batch, room)
    gpu = launching.gpu_of(qkv.device)
    if gpu is None or not len(qkv) or not len(batch.sources):
        out = twin.advance(qkv, gates, states, draft_updates, batch, heads, has_deferred)
        return norm_and_gate_twin(out, *gated_norm) if gated_norm else out.flatten(1).to(qkv.dtype)

    out = qkv.new_empty(len(qkv), heads.VALUE_HEADS * heads.VALUE_DIM)
    pools = states, draft_updates if batch.drafts else None
    by_tokens = partial(advance_by_tokens, qkv, gates, pools, batch, has_deferred, heads, out, gpu)
    if (invariant := launching.is_batch_invariant()) or batch.decode_only:
        by_tokens(gated_norm, ANY_LENGTH if invariant else batch.decode_length)
        return out
    by_tokens(None, batch.decode_length)
    advance_by_chunks(qkv, gates, states, batch, heads, out, gpu)
    if gated_norm:
        norm_and_gate(out, *gated_norm, gpu)
    return out


@checks_classes
def draft_updates_shape(
    max_drafts: int, value_heads: int, key_dim: int, value_dim: int
) -> tuple[int, int, int]:
    """Of one state's records. Each holds a key, the value written under it, and the decay."""
    return value_heads, max_drafts, key_dim + value_dim + DECAY_WIDTH


def check_draft_updates(draft_updates: Tensor | None, states: Tensor, batch: StateBatch) -> int:
    """Returns the number of drafts that a state can record."""
    if draft_updates is None:
        if batch.drafts:
            raise ValueError("draft_updates must be given with batch.drafts")
        return 0
    value_heads, _, width = draft_updates_shape(0, *states.shape[1:])
    shape = len(states), value_heads, None, width
    check_tensor(
        "draft_updates", draft_updates, shape, torch.float32, states.device, strided_dims=1
    )
    return draft_updates.size(2)


def _as_drafts(deferred: DeferredWrites, batch: StateBatch, room: int) -> StateBatch:
    """To the kernels, a deferred token is a draft that is sure to be accepted."""
    if batch.drafts or not room:
        raise ValueError("deferred needs room in draft_updates, and a batch without drafts")
    for name, counts in zip(deferred._fields, deferred, strict=True):
        shape, device = batch.sources.shape, batch.sources.device
        check_tensor(f"deferred.{name}", counts, shape, torch.int32, device)
    return batch._replace(drafts=Drafts(*deferred, most=0))


def _check(
    qkv: Tensor, gates: DeltaGates, states: Tensor, gated_norm: tuple[Norm, Tensor] | None
) -> Heads:
    check_activations("qkv", qkv)
    (num_tokens, width), dtype, device = qkv.shape, qkv.dtype, qkv.device
    check_tensor("states", states, (None,) * 4, torch.float32, device, strided_dims=1)
    _, value_heads, key_dim, value_dim = states.shape
    if not value_heads or not all(0 < dim <= MAX_DELTA_HEAD_DIM for dim in (key_dim, value_dim)):
        raise ValueError(
            f"states must have heads 1 to {MAX_DELTA_HEAD_DIM} wide, not {list(states.shape)}"
        )
    key_heads, leftover = divmod(width - value_heads * value_dim, 2 * key_dim)
    if key_heads < 1 or leftover or value_heads % key_heads:
        raise ValueError(f"qkv is {width} wide, which is not whole groups of these states' heads")
    for name, logits in (("gates.a", gates.a), ("gates.b", gates.b)):
        check_tensor(name, logits, (num_tokens, value_heads), dtype, device, strided_dims=1)
    for name, learned in (("gates.a_log", gates.a_log), ("gates.dt_bias", gates.dt_bias)):
        check_tensor(name, learned, (value_heads,), torch.float32, device)
    if gated_norm:
        norm, gate = gated_norm
        norm.check("gated_norm", value_dim, qkv)
        norm.check_plain("gated_norm")
        shape = num_tokens, value_heads * value_dim
        check_tensor("gated_norm's gate", gate, shape, dtype, device, strided_dims=1)
    return Heads.of(key_heads, value_heads, key_dim, value_dim)
