"""The forward pass: a program holds a tile of one head's queries, and walks their keys."""

from __future__ import annotations

import torch
from torch import Tensor

from octavo_kernels.attention.softmax import LOG2_E, empty_state, store_output, weigh, with_sinks
from octavo_kernels.language import tl, triton, wait_for_previous_kernel
from octavo_kernels.launching import Gpu
from octavo_kernels.varlen.problem import Problem, launch
from octavo_kernels.varlen.rows import load_rows
from octavo_kernels.varlen.tiles import find_tile, held_queries, held_rows, hide, unscaled_logits


def forward(
    gpu: Gpu, problem: Problem, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    out = q.new_empty(*q.shape[:2], v.size(2))
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    launch(_forward_kernel, "forward", gpu, problem, [q], [k, v], sinks, out, lse)
    return out, lse


@triton.jit
def _forward_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor,
    tiles: tl.tensor, q_offsets: tl.tensor, k_offsets: tl.tensor, scale: tl.tensor, cap: tl.tensor,
    sinks: tl.tensor, out: tl.tensor, lse: tl.tensor,
    SHAPE: tl.constexpr, HELD: tl.constexpr, STEP: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel(PDL)
    head = tl.program_id(0) % SHAPE.heads
    kv_head = head // (SHAPE.heads // SHAPE.kv_heads)
    place, q_row, num_queries, k_row, num_keys, shift = find_tile(
        tiles + tl.program_id(0) // SHAPE.heads * 2, q_offsets, k_offsets, SHAPE
    )
    first, first_key, end_key = held_queries(place, num_queries, num_keys, shift, SHAPE, HELD)
    queries = load_rows(q, head, q_row, first, num_queries)

    weighted, total, largest = empty_state(HELD, SHAPE)
    for start in range(first_key, end_key, STEP):
        keys = load_rows(k, kv_head, k_row, start, end_key)
        values = load_rows(v, kv_head, k_row, start, end_key)
        logits = hide(unscaled_logits(queries, keys, cap), first + shift, start, num_keys, SHAPE, 1)
        weights, decay, total, largest = weigh(logits, scale, total, largest)
        weighted *= decay[:, None]
        weighted = tl.dot(weights.to(values.dtype), values, weighted, input_precision="ieee")

    head_rows, live = held_rows(head, q_row, first, num_queries, SHAPE.heads, HELD)
    state = with_sinks((weighted, total, largest), sinks, head + tl.zeros_like(head_rows), live)
    store_output(state, out, head_rows, live, SHAPE)
    _, total, largest = state
    log_total = tl.where(total == 0, float("-inf"), largest + tl.log2(tl.maximum(total, 1e-30)))
    tl.store(lse + head_rows, log_total * (1 / LOG2_E), live)
