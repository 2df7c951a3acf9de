"""The backward pass, as one kernel that holds queries and one that holds keys.

Both recompute the weights. In return nothing is summed atomically, so gradients are reproducible.
The first leaves two numbers a query in `summaries` for the second: the log-sum-exp in base 2, and
delta, the weights' gradient averaged under the weights. They are padded to TMA's minimum, 16 bytes.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from octavo_kernels.attention.softmax import LOG2_E
from octavo_kernels.language import tl, triton, wait_for_previous_kernel
from octavo_kernels.launching import Gpu
from octavo_kernels.varlen.problem import Problem, launch
from octavo_kernels.varlen.rows import load_rows, store_rows
from octavo_kernels.varlen.tiles import find_tile, held_queries, held_rows, hide, unscaled_logits


def backward(
    gpu: Gpu,
    problem: Problem,
    saved: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor, Tensor],
    d_out: Tensor,
    d_lse: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of q, k, v and the sinks. `saved` is those four, the output and the lse."""
    q, k, v, sinks, out, lse = saved
    d_q, d_k, d_v = (x.new_empty(x.shape) for x in (q, k, v))
    d_out, d_lse = d_out.contiguous(), None if d_lse is None else d_lse.contiguous()
    summaries = lse.new_empty(*lse.shape, 4)
    others = lse, d_lse, summaries, d_q
    launch(_queries_kernel, "queries", gpu, problem, [q, out, d_out], [k, v], *others)
    launch(_keys_kernel, "keys", gpu, problem, [q, d_out], [k, v], d_k, d_v, summaries=summaries)
    if sinks is None:
        return d_q, d_k, d_v, None
    sink_weights = torch.exp(sinks - summaries[..., 0] * math.log(2))
    return d_q, d_k, d_v, -(sink_weights * summaries[..., 1]).sum(0)


@triton.jit
def _weights_and_gradients(
    logits: tl.tensor, d_weights: tl.tensor, log_total: tl.tensor, delta: tl.tensor,
    scale: tl.tensor, cap: tl.tensor,
    first_position: tl.tensor, first_key: tl.tensor, num_keys: tl.tensor,
    SHAPE: tl.constexpr, KEY_AXIS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile's weights, and the gradient of its scaled logits before any cap."""
    visible = hide(logits, first_position, first_key, num_keys, SHAPE, KEY_AXIS)
    weights = tl.exp2(visible * scale - tl.expand_dims(log_total, KEY_AXIS))
    d_logits = weights * (d_weights - tl.expand_dims(delta, KEY_AXIS))
    if cap is not None:
        tanh = logits * (1.0 / cap)
        d_logits *= 1.0 - tanh * tanh
    return weights, d_logits


@triton.jit
def _queries_kernel(
    q: tl.tensor, out: tl.tensor, d_out: tl.tensor, k: tl.tensor, v: tl.tensor,
    tiles: tl.tensor, q_offsets: tl.tensor, k_offsets: tl.tensor, scale: tl.tensor, cap: tl.tensor,
    lse: tl.tensor, d_lse: tl.tensor, summaries: tl.tensor, d_q: tl.tensor,
    SHAPE: tl.constexpr, HELD: tl.constexpr, STEP: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel(PDL)
    head = tl.program_id(0) % SHAPE.heads
    kv_head = head // (SHAPE.heads // SHAPE.kv_heads)
    place, q_row, num_queries, k_row, num_keys, shift = find_tile(
        tiles + tl.program_id(0) // SHAPE.heads * 2, q_offsets, k_offsets, SHAPE
    )
    first, first_key, end_key = held_queries(place, num_queries, num_keys, shift, SHAPE, HELD)
    head_rows, live = held_rows(head, q_row, first, num_queries, SHAPE.heads, HELD)
    log_total = tl.load(lse + head_rows, live, 0.0) * LOG2_E
    log_total = tl.where(log_total == float("-inf"), 0.0, log_total)  # its logits are -inf too
    outs = load_rows(out, head, q_row, first, num_queries)
    d_outs = load_rows(d_out, head, q_row, first, num_queries)
    delta = tl.sum(outs.to(tl.float32) * d_outs.to(tl.float32), 1)
    if d_lse is not None:
        delta -= tl.load(d_lse + head_rows, live, 0.0)
    tl.store(summaries + head_rows * 4, log_total, live)
    tl.store(summaries + head_rows * 4 + 1, delta, live)
    queries = load_rows(q, head, q_row, first, num_queries)

    d_queries = tl.zeros((HELD, SHAPE.key_block), tl.float32)
    for start in range(first_key, end_key, STEP):
        keys = load_rows(k, kv_head, k_row, start, end_key)
        values = load_rows(v, kv_head, k_row, start, end_key)
        logits = unscaled_logits(queries, keys, cap)
        d_weights = tl.dot(d_outs, tl.trans(values), input_precision="ieee")
        _, d_logits = _weights_and_gradients(
            logits, d_weights, log_total, delta, scale, cap,
            first + shift, start, num_keys, SHAPE, 1,
        )  # fmt: skip
        d_queries = tl.dot(d_logits.to(keys.dtype), keys, d_queries, input_precision="ieee")
    store_rows(d_q, head_rows, live, d_queries * (scale / LOG2_E), SHAPE.key_dim)


@triton.jit
def _keys_kernel(
    q: tl.tensor, d_out: tl.tensor, k: tl.tensor, v: tl.tensor, summaries: tl.tensor,
    tiles: tl.tensor, q_offsets: tl.tensor, k_offsets: tl.tensor, scale: tl.tensor, cap: tl.tensor,
    d_k: tl.tensor, d_v: tl.tensor,
    SHAPE: tl.constexpr, HELD: tl.constexpr, STEP: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Each tile of queries is walked once for every query head that reads this KV head."""
    wait_for_previous_kernel(PDL)
    GROUP: tl.constexpr = SHAPE.heads // SHAPE.kv_heads
    kv_head = tl.program_id(0) % SHAPE.kv_heads
    place, q_row, num_queries, k_row, num_keys, shift = find_tile(
        tiles + tl.program_id(0) // SHAPE.kv_heads * 2, q_offsets, k_offsets, SHAPE
    )
    first = place * HELD
    first_query, end_query = 0, num_queries
    if SHAPE.causal:
        first_query = tl.maximum(first - shift, 0)
    if SHAPE.window:
        end_query = tl.minimum(first + HELD - 1 + SHAPE.window - shift, num_queries)
    keys = load_rows(k, kv_head, k_row, first, num_keys)
    values = load_rows(v, kv_head, k_row, first, num_keys)

    d_keys = tl.zeros((HELD, SHAPE.key_block), tl.float32)
    d_values = tl.zeros((HELD, SHAPE.value_block), tl.float32)
    # If the loop could be skipped, ptxas would wait after each of Hopper's matmul instructions.
    for index in range(tl.maximum(tl.cdiv(end_query - first_query, STEP) * GROUP, 1)):
        step = index // GROUP
        start, head = first_query + step * STEP, (kv_head - step) * GROUP + index
        # Queries past the end are zeros with no gradient, and so add nothing.
        queries = load_rows(q, head, q_row, start, end_query)
        d_outs = load_rows(d_out, head, q_row, start, end_query)
        logits = unscaled_logits(keys, queries, cap)
        d_weights = tl.dot(values, tl.trans(d_outs), input_precision="ieee")
        padded = tl.reshape(load_rows(summaries, head, q_row, start, end_query), (STEP, 2, 2))
        log_total, delta = tl.split(tl.split(tl.permute(padded, (0, 2, 1)))[0])
        weights, d_logits = _weights_and_gradients(
            logits, d_weights, log_total, delta, scale, cap,
            start + shift, first, num_keys, SHAPE, 0,
        )  # fmt: skip
        d_values = tl.dot(weights.to(keys.dtype), d_outs, d_values, input_precision="ieee")
        d_keys = tl.dot(d_logits.to(keys.dtype), queries, d_keys, input_precision="ieee")
    head_rows, live = held_rows(kv_head, k_row, first, num_keys, SHAPE.kv_heads, HELD)
    store_rows(d_k, head_rows, live, d_keys * (scale / LOG2_E), SHAPE.key_dim)
    store_rows(d_v, head_rows, live, d_values, SHAPE.value_dim)
