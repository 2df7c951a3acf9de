"""DeepSeek-V4's compressor, which pools each group of tokens into one row.

A softmax over some entries equals one entry whose gate is their log-sum-exp and whose candidate is
their pooled value. So a sequence keeps one entry for each unfinished row, however long the group.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.attention.softmax import LOG2_E, NO_LOGIT, weigh
from octavo_kernels.checks import FLOAT_TYPES, check_activations, check_starts, check_tensor
from octavo_kernels.dense.norm import Norm, normalize_twin, standardized
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.positions.rotation import check_angles, rotate_twin, turn
from octavo_kernels.recurrent.batch import Drafts, count_of
from octavo_kernels.type_checks import checks_classes

_SEQUENCES_PER_STEP = tl.constexpr(512)


class Pending(NamedTuple):
    """The sequences' unfinished rows. All but `pool` are int32.

    An empty sequence touches nothing, even one that accepts drafts.
    """

    pool: Tensor  # fp32 [slots, entries, 2, width]: 2 entries if groups overlap, or else 1
    starts: Tensor  # [sequences + 1]: sequence b has tokens starts[b] to starts[b + 1] - 1
    sources: Tensor  # [sequences]: the slot to read, or -1 for a sequence that begins here
    targets: Tensor  # [sequences]: the slot to write, which may be the source, or -1
    # With these, a slot has its entries once more for each draft, as they stand after that draft.
    drafts: Drafts | None = None


class _Shape(NamedTuple):
    width: tl.constexpr
    block: tl.constexpr
    ratio: tl.constexpr
    groups: tl.constexpr
    step: tl.constexpr  # tokens in a tile
    token_stride: tl.constexpr
    slot_stride: tl.constexpr


@checks_classes
def compress(
    projected: Tensor, bias: Tensor, norm: Norm, angles: Tensor, positions: Tensor, pending: Pending
) -> Tensor:
    """Return [tokens, width]: for each group's last token its finished row, and zeros elsewhere.

    `projected` is [tokens, candidates | gates], and `bias`, fp32 [ratio, gates], is added to the
    gates by position. Each channel is pooled by the softmax of its gates over `ratio` tokens.
    If candidates and gates are twice as wide as `norm`, groups overlap: a row pools the first
    halves of the group before it with the second halves of its own.

    The row then takes the RMS `norm`, and has its last R channels turned in adjacent pairs by
    `angles`, fp32 [positions, R], at its group's first position. It has the dtype of `norm`.
    Chunks may begin and end anywhere; `pending` carries what is left over.
    """
    check_activations("projected", projected)
    num_tokens, device, width = len(projected), projected.device, len(norm.weight)
    groups = projected.size(1) // (2 * max(width, 1))
    if width % 2 or groups not in (1, 2) or projected.size(1) != 2 * groups * width:
        raise ValueError(
            f"projected must be 2 or 4 times the even width of norm ({width}), "
            f"not {projected.size(1)} wide"
        )
    if norm.centered or norm.bias is not None or norm.weight.dtype not in FLOAT_TYPES:
        raise ValueError("norm must be an RMS norm without bias, in bfloat16, float16 or float32")
    check_tensor("norm.weight", norm.weight, (width,), norm.weight.dtype, device)
    check_tensor("bias", bias, (None, groups * width), torch.float32, device)
    if not (ratio := len(bias)):
        raise ValueError("bias must have a row for each token of a group")
    rotated = check_angles(angles, width, device)
    check_tensor("positions", positions, (num_tokens,), torch.int32, device)
    pool, starts, sources, targets, drafts = pending
    num_seqs, entries = len(sources), (None, None if drafts else groups, 2, width)
    check_tensor("pending.pool", pool, entries, torch.float32, device, strided_dims=1)
    check_tensor("pending.starts", starts, (num_seqs + 1,), torch.int32, device)
    check_tensor("pending.sources", sources, (num_seqs,), torch.int32, device)
    check_tensor("pending.targets", targets, (num_seqs,), torch.int32, device)
    if drafts:
        drafts.check("pending.drafts", num_seqs, device, pool.size(1) // groups - 1)

    gpu = launching.gpu_of(device)
    if gpu is None or not num_tokens or not num_seqs:
        return _twin(projected, bias, norm, angles, positions, pending)
    out = norm.weight.new_empty(num_tokens, width)
    sizes = (
        width, launching.power_of_two(width), ratio, groups,
        min(launching.power_of_two(groups * ratio), 16), projected.stride(0), pool.stride(0),
    )  # fmt: skip
    counts, accepted = drafts[:2] if drafts else (None, None)
    shared = projected, bias, positions, pool, starts, sources, accepted
    constants = {"SHAPE": _Shape(*map(tl.constexpr, sizes)), "num_warps": 8}
    launching.launch(
        _finish_kernel, gpu, (num_tokens,), *shared, num_seqs, norm.weight, norm.eps, angles, out,
        ROTATED=rotated, **constants,
    )  # fmt: skip
    launching.launch(_keep_kernel, gpu, (num_seqs,), *shared, targets, counts, **constants)
    return out


def _twin(
    projected: Tensor, bias: Tensor, norm: Norm, angles: Tensor, positions: Tensor, pending: Pending
) -> Tensor:
    ratio, width = len(bias), len(norm.weight)
    groups = bias.size(1) // width
    out = norm.weight.new_zeros(len(projected), width)
    starts = pending.starts.tolist() if len(out) else [0]
    check_starts("pending.starts", starts, len(out))
    versions = pending.pool.unflatten(1, (-1, groups))
    drafts = pending.drafts[:2] if pending.drafts else (torch.zeros_like(pending.sources),) * 2
    columns = (each.tolist() for each in (pending.sources, pending.targets, *drafts))
    for start, end, source, target, count, accepted in zip(
        starts, starts[1:], *columns, strict=False
    ):
        if start == end:
            continue
        first_row, skipped = divmod(int(positions[start]), ratio)
        earlier = versions[source, accepted].clone() if source >= 0 else None
        for version, until in enumerate(range(end - count, end + 1)):
            entries = _pool_twin(projected[start:until], bias, skipped, earlier, width)
            if target >= 0:
                versions[target, version] = entries[-groups:]

        rows = normalize_twin(entries[:-groups, 0], norm._replace(weight=norm.weight.float()))
        turns = angles[first_row * ratio :: ratio][: len(rows)].contiguous()
        rows = rotate_twin(rows[:, None], turns, adjacent=True, last=True)
        out[start + ratio - 1 - skipped : end : ratio] = rows[:, 0]
    return out


def _pool_twin(
    projected: Tensor, bias: Tensor, skipped: int, earlier: Tensor | None, width: int
) -> Tensor:
    """One sequence's entries [rows, 2, width]: the finished rows, and then the unfinished."""
    ratio, groups, length = len(bias), bias.size(1) // width, len(projected)
    nothing = torch.tensor([0.0, NO_LOGIT.value], device=bias.device)[:, None]
    num_rows = (skipped + length) // ratio + groups
    # Groups of [candidates, gates]: those that overlap the first row, then one for each row.
    grid = nothing[:, None].repeat((num_rows + groups - 1) * ratio, 1, groups, width)
    chunk = grid[(groups - 1) * ratio + skipped :][:length]
    chunk.copy_(projected.unflatten(1, (2, groups, width)))
    chunk[:, 1].add_(bias[torch.arange(skipped, skipped + length) % ratio].view(-1, groups, width))
    chunk[:, 1].mul_(LOG2_E.value)
    grid = grid.unflatten(0, (-1, ratio))
    kept = nothing.repeat(num_rows, 1, 1, width)
    if earlier is not None:
        kept[:groups, 0] = earlier
    halves = (grid[half : half + num_rows, :, :, half] for half in range(groups))
    candidates, gates = torch.cat([kept, *halves], 1).unbind(2)
    largest = gates.amax(1)
    weights = (gates - largest[:, None]).exp2()
    pooled = (weights * candidates).sum(1) / weights.sum(1)
    return torch.stack([pooled, largest + weights.sum(1).log2()], 1)


@triton.jit
def _pool(
    inputs: tl.tuple, accepted: tl.tensor, sequence: tl.tensor, end: tl.tensor, row: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The entry for `row` as of the tokens before `end`: its candidate, and its gate in base 2."""
    projected, bias, positions, pool, starts, sources = inputs
    WIDTH: tl.constexpr = SHAPE.width
    start = tl.load(starts + sequence)
    source, first_position = tl.load(sources + sequence), tl.load(positions + start)
    channels = tl.arange(0, SHAPE.block)
    ahead = row - first_position // SHAPE.ratio
    kept = channels < tl.where((source >= 0) & (ahead < SHAPE.groups), WIDTH, 0)
    ahead += accepted * SHAPE.groups
    entry = pool + source.to(tl.int64) * SHAPE.slot_stride + ahead * 2 * WIDTH + channels
    weighted, largest = tl.load(entry, kept, 0.0), tl.load(entry + WIDTH, kept, NO_LOGIT)
    total = tl.full((SHAPE.block,), 1.0, tl.float32)

    row_begins = (row + 1 - SHAPE.groups) * SHAPE.ratio
    last = tl.minimum((row + 1) * SHAPE.ratio, first_position + end - start)
    for position in range(tl.maximum(row_begins, first_position), last, SHAPE.step):
        at = position + tl.arange(0, SHAPE.step)[None, :]
        columns = (at - row_begins) // SHAPE.ratio * WIDTH + channels[:, None]
        inside = (at < last) & (channels[:, None] < WIDTH)
        tile = projected + (start + at - first_position).to(tl.int64) * SHAPE.token_stride + columns
        gates = tl.load(tile + SHAPE.groups * WIDTH, inside, float("-inf")).to(tl.float32)
        gates += tl.load(bias + at % SHAPE.ratio * SHAPE.groups * WIDTH + columns, inside, 0.0)
        weights, decay, total, largest = weigh(gates, LOG2_E, total, largest)
        weighted = weighted * decay + tl.sum(weights * tl.load(tile, inside, 0.0), 1)
    return weighted / total, largest + tl.log2(total)


@triton.jit(do_not_specialize=["num_seqs"])
def _finish_kernel(
    projected: tl.tensor, bias: tl.tensor, positions: tl.tensor,
    pool: tl.tensor, starts: tl.tensor, sources: tl.tensor, accepted_counts: tl.tensor,
    num_seqs: tl.tensor, gain: tl.tensor, eps: tl.tensor, angles: tl.tensor, out: tl.tensor,
    SHAPE: tl.constexpr, ROTATED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    token = tl.program_id(0)
    position = tl.load(positions + token)
    finishes = (position % SHAPE.ratio == SHAPE.ratio - 1) & (token < tl.load(starts + num_seqs))
    channels = tl.arange(0, SHAPE.block)
    inside = channels < SHAPE.width
    sequence = 0
    for first in range(0, tl.where(finishes, num_seqs, 0), _SEQUENCES_PER_STEP):
        each = first + tl.arange(0, _SEQUENCES_PER_STEP)
        ends = tl.load(starts + 1 + each, each < num_seqs, token + 1)
        sequence += tl.sum((ends <= token).to(tl.int32))
    wait_for_previous_kernel(PDL)

    row = tl.zeros((SHAPE.block,), tl.float32)
    if finishes:
        inputs = projected, bias, positions, pool, starts, sources
        accepted = count_of(accepted_counts, sequence)
        row, _gate = _pool(inputs, accepted, sequence, token + 1, position // SHAPE.ratio, SHAPE)
        row = standardized(row, inside, eps, SHAPE.width, False)
        even, odd = tl.split(
            tl.reshape(row * tl.load(gain + channels, inside, 0.0), (SHAPE.block // 2, 2))
        )
        pairs = tl.arange(0, SHAPE.block // 2) - (SHAPE.width - ROTATED) // 2
        turns = (pairs >= 0) & (pairs < ROTATED // 2)
        cosines = angles + (position + 1 - SHAPE.ratio).to(tl.int64) * ROTATED + pairs
        cos, sin = tl.load(cosines, turns, 1.0), tl.load(cosines + ROTATED // 2, turns, 0.0)
        even, odd = turn(even, odd, cos, sin)
        row = tl.interleave(even, odd)
    tl.store(out + token.to(tl.int64) * SHAPE.width + channels, row, inside)


@triton.jit
def _keep_kernel(
    projected: tl.tensor, bias: tl.tensor, positions: tl.tensor,
    pool: tl.tensor, starts: tl.tensor, sources: tl.tensor, accepted_counts: tl.tensor,
    targets: tl.tensor, draft_counts: tl.tensor, SHAPE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    sequence = tl.program_id(0)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    target = tl.load(targets + sequence).to(tl.int64)
    channels = tl.arange(0, SHAPE.block)
    wait_for_previous_kernel(PDL)

    if (start < end) & (target >= 0):
        inputs = projected, bias, positions, pool, starts, sources
        accepted, count = count_of(accepted_counts, sequence), count_of(draft_counts, sequence)
        # No entry is overwritten before it is read: the source's version is written last, and
        # within it entries only move towards the front.
        for turn_number in range(count + 1):
            version = (accepted + 1 + turn_number) % (count + 1)
            until = end - count + version
            unfinished = (tl.load(positions + until - 1) + 1) // SHAPE.ratio
            entries = pool + target * SHAPE.slot_stride + version * SHAPE.groups * 2 * SHAPE.width
            for ahead in tl.static_range(SHAPE.groups):
                candidate, gate = _pool(
                    inputs, accepted, sequence, until, unfinished + ahead, SHAPE
                )
                tl.debug_barrier()
                entry = entries + ahead * 2 * SHAPE.width + channels
                tl.store(entry, candidate, channels < SHAPE.width)
                tl.store(entry + SHAPE.width, gate, channels < SHAPE.width)
