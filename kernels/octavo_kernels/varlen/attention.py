"""Attention over packed sequences of any lengths, with gradients."""

from __future__ import annotations

import math
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from octavo_kernels import launching
from octavo_kernels.checks import MAX_WINDOW, check_heads, check_tensor
from octavo_kernels.type_checks import checks_classes
from octavo_kernels.varlen.backward import backward
from octavo_kernels.varlen.forward import forward
from octavo_kernels.varlen.offsets import Offsets
from octavo_kernels.varlen.problem import Problem
from octavo_kernels.varlen.twin import attend_twin

MAX_WIDTH = 256


@checks_classes
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Offsets,
    k_offsets: Offsets | None = None,
    *,
    causal: bool = False,
    align: Literal["end", "start"] = "end",
    window: int = 0,
    scale: float | None = None,
    soft_cap: float = 0.0,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output [q tokens, heads, Dv] and its log-sum-exp, fp32 [q tokens, heads].

    `q` is [q tokens, heads, D], `k` [k tokens, KV heads, D] and `v` [k tokens, KV heads, Dv], with
    any token and head strides. `k_offsets` defaults to `q_offsets`, and `scale` to D ** -0.5.

    If `causal`, a query sees the keys up to its own position, or the last `window` of those. A
    sequence's last query is at its last key; with `align="start"`, its first is at the first.
    `soft_cap` makes each scaled logit `soft_cap * tanh(logit / soft_cap)`. `sinks`, fp32 [heads],
    are one more logit, without a value. A query that sees no key gives zeros, and its sink or -inf.

    Gradients flow from both results to `q`, `k`, `v` and `sinks`.
    """
    k_offsets = q_offsets if k_offsets is None else k_offsets
    _check_tensors(q, k, v, sinks)
    _check_offsets("q_offsets", q_offsets, q)
    _check_offsets("k_offsets", k_offsets, k)
    if (count := len(k_offsets.lengths)) != len(q_offsets.lengths):
        raise ValueError(f"k_offsets must hold {len(q_offsets.lengths)} sequences, not {count}")
    if align not in ("end", "start"):
        raise ValueError(f"align must be 'end' or 'start', not {align!r}")
    if window < 0 or (window and not causal):
        raise ValueError(f"window must be 0, or positive with causal=True, not {window}")
    if not 0 < (scale := q.size(2) ** -0.5 if scale is None else scale) < math.inf:
        raise ValueError(f"scale must be positive and finite, not {scale}")
    if not 0 <= soft_cap < math.inf:
        raise ValueError(f"soft_cap must be finite and not negative, not {soft_cap}")

    window = window if window < MAX_WINDOW else 0
    problem = Problem(q_offsets, k_offsets, causal, align == "end", window, scale, soft_cap)
    gpu = launching.gpu_of(q.device)
    if gpu is None:
        return attend_twin(problem, q, k, v, sinks)
    return _Attention.apply(gpu, problem, q, k, v, sinks)


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_heads(name, x)
        if x.size(2) > MAX_WIDTH:
            raise ValueError(f"{name} must be at most {MAX_WIDTH} wide, not {x.size(2)}")
    check_tensor("k", k, (None, None, q.size(2)), q.dtype, q.device, strided_dims=2)
    check_tensor("v", v, (*k.shape[:2], None), q.dtype, q.device, strided_dims=2)
    if q.size(1) % k.size(1):
        raise ValueError(f"q has {q.size(1)} heads, which is not a multiple of k's {k.size(1)}")
    if sinks is not None:
        check_tensor("sinks", sinks, (q.size(1),), torch.float32, q.device)


def _check_offsets(name: str, offsets: Offsets, x: Tensor) -> None:
    if offsets.num_tokens != x.size(0):
        raise ValueError(f"{name} must end at the {x.size(0)} rows, not at {offsets.num_tokens}")
    if offsets.tensor.device != x.device:
        raise ValueError(f"{name} must be built for {x.device}, not {offsets.tensor.device}")


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        gpu: launching.Gpu,
        problem: Problem,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        out, lse = forward(gpu, problem, q, k, v, sinks)
        ctx.gpu, ctx.problem = gpu, problem
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        *_, out, _ = saved = ctx.saved_tensors
        d_out = torch.zeros_like(out) if d_out is None else d_out
        return None, None, *backward(ctx.gpu, ctx.problem, saved, d_out, d_lse)
