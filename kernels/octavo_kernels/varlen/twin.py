"""Packed attention in PyTorch, which also differentiates it."""

from __future__ import annotations

import torch
from torch import Tensor

from octavo_kernels.varlen.problem import Problem

_QUERIES_AT_ONCE = 256  # bounds the logits, and leaves out most hidden keys
_NO_SINK = -1e30  # finite, so that a query that sees no key has no NaN in its gradient


def attend_twin(
    problem: Problem, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    if sinks is None:
        sinks = q.new_full((q.size(1),), _NO_SINK, dtype=torch.float32)
    sinks = sinks.clamp(min=_NO_SINK).view(k.size(1), -1, 1, 1)
    # [KV heads, heads that read each, tokens, width], for each sequence
    sequences = (
        x.float().unflatten(1, (k.size(1), -1)).movedim(0, 2).split(offsets.lengths or [0], 2)
        for x, offsets in ((q, problem.q_offsets), (k, problem.k_offsets), (v, problem.k_offsets))
    )
    results = []
    for queries, keys, values in zip(*sequences, strict=True):
        position = keys.size(2) - queries.size(2) if problem.end_aligned else 0
        for chunk in queries.split(_QUERIES_AT_ONCE, 2):
            results.append(_attend(problem, chunk, keys, values, sinks, position))
            position += _QUERIES_AT_ONCE
    out, lse = (torch.cat(x, 2).movedim(2, 0).flatten(1, 2) for x in zip(*results, strict=True))
    return out.to(q.dtype).contiguous(), lse.where(lse != _NO_SINK, -torch.inf).contiguous()


def _attend(
    problem: Problem, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, position: int
) -> tuple[Tensor, Tensor]:
    """`position` is the first query's."""
    first_key = max(position + 1 - problem.window, 0) if problem.window else 0
    end_key = max(position + q.size(2), 0) if problem.causal else k.size(2)
    k, v = k[:, 0, first_key:end_key], v[:, 0, first_key:end_key]
    logits = torch.einsum("hgqd,hkd->hgqk", q * problem.scale, k)
    if problem.soft_cap:
        logits = problem.soft_cap * torch.tanh(logits / problem.soft_cap)
    if problem.causal:
        diagonal = position - first_key
        visible = torch.ones(logits.shape[2:], dtype=torch.bool).tril(diagonal)
        if problem.window:
            visible = visible.triu(diagonal + 1 - problem.window)
        logits = logits.where(visible, -torch.inf)
    lse = torch.cat([logits, sinks.expand(-1, -1, q.size(2), 1)], 3).logsumexp(3)
    return torch.einsum("hgqk,hkd->hgqd", torch.exp(logits - lse[..., None]), v), lse
