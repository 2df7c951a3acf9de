"""Joins the parts of each token whose keys were split between programs.

A part is the attention over some of a token's keys, with its log-sum-exp, as in Flash-Decoding.
"""

from __future__ import annotations

from octavo_kernels.attention.plan import MERGE_FIELDS
from octavo_kernels.attention.softmax import LOG2_E, NO_LOGIT
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel

MAX_TOKEN_PROGRAMS = 256
FEW_TOKENS = 64  # up to here, many small programs are the quickest


@triton.jit(do_not_specialize=["num_seqs"])
def merge_kernel(
    out: tl.tensor, sinks: tl.tensor, parts: tl.tensor, part_lse: tl.tensor,
    lengths: tl.tensor, split_seqs: tl.tensor, num_seqs: tl.tensor, num_queries: tl.tensor,
    counts: tl.tensor, merges: tl.tensor,
    SHAPE: tl.constexpr, HEADS: tl.constexpr, PARTS: tl.constexpr, CHANNELS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A token has the decode kernel's parts (`split_seqs`) and the plan's (`merges`)."""
    let_next_kernel_start(PDL)
    heads = tl.minimum(tl.program_id(1) * HEADS + tl.arange(0, HEADS), SHAPE.heads - 1)[:, None]
    channels = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)
    inside = channels < SHAPE.value_dim
    num_tokens = num_seqs * num_queries
    if merges is not None:
        num_tokens = tl.maximum(num_tokens, tl.load(counts + 1))
    wait_for_previous_kernel(PDL)

    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        decode_first, decode_count, plan_first, plan_count = 0, 0, 0, 0
        decodes = False
        if lengths is not None:
            seq = token // num_queries
            in_batch = seq < num_seqs
            decodes = tl.load(lengths + seq, in_batch, 0) > 0
            first_part = tl.load(split_seqs + 2 * seq, in_batch, 0)
            decode_first = token + (first_part - seq) * num_queries
            decode_count = tl.where(decodes, tl.load(split_seqs + 2 * seq + 1, in_batch, 0), 0)
        if merges is not None:
            plan_first = tl.load(merges + token * MERGE_FIELDS)
            plan_count = tl.load(merges + token * MERGE_FIELDS + 1)
        count = decode_count + plan_count
        unwritten = count > 0
        if merges is None:
            unwritten |= decodes == 0  # an empty sequence gets zeros

        if unwritten:
            weighted = tl.zeros((HEADS, CHANNELS), tl.float32)
            total = tl.zeros((HEADS, 1), tl.float32)
            largest = tl.full((HEADS, 1), NO_LOGIT, tl.float32)
            if sinks is not None:
                sink = tl.load(sinks + heads) * LOG2_E
                largest = tl.maximum(largest, sink)
                total = tl.exp2(sink - largest)
            for start in range(0, count, PARTS):
                index = start + tl.arange(0, PARTS)[None, :]
                decode_part = decode_first + (index - plan_count) * num_queries
                part = tl.where(index < plan_count, plan_first + index, decode_part)
                head_rows = part * SHAPE.heads + heads
                lse = tl.load(part_lse + head_rows, index < count, float("-inf"))
                values = tl.load(
                    parts + head_rows[:, :, None] * SHAPE.value_dim + channels[None, None, :],
                    (index < count)[:, :, None] & inside[None, None, :],
                    0.0,
                )
                new_largest = tl.maximum(largest, tl.max(lse, 1, keep_dims=True))
                weights, decay = tl.exp2(lse - new_largest), tl.exp2(largest - new_largest)
                weighted = weighted * decay + tl.sum(weights[:, :, None] * values, 1)
                total = total * decay + tl.sum(weights, 1, keep_dims=True)
                largest = new_largest
            target = (
                out
                + (tl.cast(token, tl.int64) * SHAPE.heads + heads) * SHAPE.value_dim
                + channels[None, :]
            )
            tl.store(target, weighted / tl.maximum(total, 1e-30), inside[None, :])
