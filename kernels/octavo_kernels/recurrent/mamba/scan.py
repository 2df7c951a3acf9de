"""Mamba-2's selective scan: a state that decays by each token's own step."""

from __future__ import annotations

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_activations, check_tensor
from octavo_kernels.recurrent.batch import ANY_LENGTH, StateBatch
from octavo_kernels.recurrent.delta_rule import check_draft_updates
from octavo_kernels.recurrent.heads import Heads
from octavo_kernels.recurrent.mamba.chunks import scan_by_chunks
from octavo_kernels.recurrent.mamba.inputs import MambaGates
from octavo_kernels.recurrent.mamba.step import scan_by_tokens
from octavo_kernels.recurrent.mamba.twin import scan_twin
from octavo_kernels.type_checks import checks_classes

MAX_MAMBA_STATE_DIM, MAX_MAMBA_HEAD_DIM = 256, 128


@checks_classes
def mamba_scan(
    xbc: Tensor,
    gates: MambaGates,
    states: Tensor,
    batch: StateBatch,
    *,
    draft_updates: Tensor | None = None,
) -> Tensor:
    """Advance each sequence's state by its tokens, and return [tokens, heads * head_dim].

    `xbc` is [tokens, x | B | C] and `states` is fp32 [states, heads, state_dim, head_dim]. B and C
    have `state_dim` channels for each group of consecutive heads. For each token and head:

        S = decay * S + step * outer(B, x);   output = C S + d x

    `draft_updates` and `batch_invariant` are as for `gated_delta_rule`.
    """
    heads = _check(xbc, gates, states)
    batch.check(xbc.device, check_draft_updates(draft_updates, states, batch))
    gpu = launching.gpu_of(xbc.device)
    if gpu is None or not len(xbc) or not len(batch.sources):
        return scan_twin(xbc, gates, states, draft_updates, batch, heads)
    out = xbc.new_empty(len(xbc), heads.VALUE_HEADS * heads.VALUE_DIM)
    pools = states, draft_updates if batch.drafts else None
    invariant = launching.is_batch_invariant()
    longest = ANY_LENGTH if invariant else batch.decode_length
    scan_by_tokens(xbc, gates, pools, batch, heads, out, gpu, longest)
    if not (invariant or batch.decode_only):
        scan_by_chunks(xbc, gates, states, batch, heads, out, gpu)
    return out


def _check(xbc: Tensor, gates: MambaGates, states: Tensor) -> Heads:
    check_activations("xbc", xbc)
    (num_tokens, width), device = xbc.shape, xbc.device
    check_tensor("states", states, (None,) * 4, torch.float32, device, strided_dims=1)
    _, heads, state_dim, head_dim = states.shape
    if not (heads and 0 < state_dim <= MAX_MAMBA_STATE_DIM and 0 < head_dim <= MAX_MAMBA_HEAD_DIM):
        raise ValueError(
            f"states must have heads of at most {MAX_MAMBA_STATE_DIM} by {MAX_MAMBA_HEAD_DIM}, "
            f"not {list(states.shape)}"
        )
    groups, leftover = divmod(width - heads * head_dim, 2 * state_dim)
    if groups < 1 or leftover or heads % groups:
        raise ValueError(f"xbc is {width} wide, which is not whole groups of these states' heads")
    check_tensor("gates.dt", gates.dt, (num_tokens, heads), xbc.dtype, device, strided_dims=1)
    for name in ("dt_bias", "a_log", "d"):
        check_tensor(f"gates.{name}", getattr(gates, name), (heads,), torch.float32, device)
    return Heads.of(groups, heads, state_dim, head_dim)
