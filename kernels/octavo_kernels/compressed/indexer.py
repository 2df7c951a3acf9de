"""The indexer of DeepSeek-V3.2 and V4, which picks the rows that each token attends to.

Scores pass through a scratch buffer of bounded size. While it has a line for each token, many
programs score a token's rows and a second launch selects. Beyond that, each program takes token
after token through both steps on its own line. Either way only visible rows are touched.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_activations, check_tensor
from octavo_kernels.compressed.rows import PagedRows, Source, check_queries, load_place, locate
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.launching import padded_width
from octavo_kernels.type_checks import checks_classes

_SCRATCH_SCORES = 1 << 26
_TWIN_PRODUCTS = 1 << 22
MAX_INDEXER_SIZE = 128  # for the number of heads, and for their width
_LOWEST = tl.constexpr(-(2**31))


@checks_classes
def choose_rows(
    q: Tensor,
    weights: Tensor,
    keys: PagedRows | Tensor,
    positions: Tensor,
    k: int,
    *,
    ratio: int = 1,
    sequences: Tensor | None = None,
) -> Tensor:
    """Return each token's best `k` rows as int32 [tokens, k], ascending, then padded with -1.

    `q` is [tokens, heads, width] and `weights` [tokens, heads], in any float type. Row c scores
    `sum(weights[h] * relu(q[h] . keys[c]))`, and ties go to the lower index. A token at position p
    chooses among the rows below (p + 1) // `ratio`. `sequences` is as for `compressed_attention`.
    """
    check_queries(q, positions, sequences)
    check_activations("weights", weights)
    num_tokens, heads, width = q.shape
    if max(heads, width) > MAX_INDEXER_SIZE:
        raise ValueError(
            f"q must have at most {MAX_INDEXER_SIZE} heads and channels, not {list(q.shape)}"
        )
    check_tensor("weights", weights, (num_tokens, heads), weights.dtype, q.device, strided_dims=1)
    source = Source.of("keys", keys, width, q.dtype, q.device)
    for name, value in (("k", k), ("ratio", ratio)):
        if value < 1:
            raise ValueError(f"{name} must be at least 1, not {value}")

    chosen = positions.new_empty(num_tokens, k)
    gpu = launching.gpu_of(q.device)
    if gpu is None or not num_tokens:
        return _twin(q, weights, source, positions, sequences, ratio, chosen)
    line = 16 * launching.ceil_div(max(source.end, 1), 16)
    num_lines = max(min(num_tokens, 2 * gpu.num_sms, _SCRATCH_SCORES // line), 1)
    scratch = positions.new_empty(num_lines, line)
    keys_per_tile, num_stages = (32, 1) if q.dtype == torch.float32 else (128, 3)

    def run(splits: int, *, score: bool, select: bool, num_warps: int) -> None:
        launching.launch(
            _indexer_kernel, gpu, (num_lines, splits),
            q, weights, weights.stride(0), positions, sequences, num_tokens, *source.arguments,
            scratch, line, chosen,
            HEADS=heads, HEAD_BLOCK=padded_width(heads), WIDTH_BLOCK=padded_width(width),
            LAYOUT=source.layout, RATIO=ratio, K=k, KEYS=keys_per_tile, SCORE=score, SELECT=select,
            BLOCK=max(launching.power_of_two(k), 512 * num_warps),
            num_warps=num_warps, num_stages=num_stages if gpu.architecture != 89 else 1,
        )  # fmt: skip

    if num_tokens > num_lines:
        run(1, score=True, select=True, num_warps=8)
    else:
        splits = max(2 * gpu.num_sms // num_tokens, 8)
        run(splits, score=True, select=False, num_warps=8)
        run(1, score=False, select=True, num_warps=16)
    return chosen


def _twin(
    q: Tensor,
    weights: Tensor,
    source: Source,
    positions: Tensor,
    sequences: Tensor | None,
    ratio: int,
    chosen: Tensor,
) -> Tensor:
    sequences = torch.zeros_like(positions) if sequences is None else sequences
    visible = ((positions + 1) // ratio).clamp(max=source.end).where(sequences >= 0, 0)[:, None]
    k = chosen.size(1)
    first_rows = torch.arange(k, device=q.device)
    chosen.copy_(first_rows.where(first_rows < visible, -1))
    choosing = visible[:, 0] > k
    for sequence in sequences[choosing].unique():
        tokens = (choosing & (sequences == sequence)).nonzero()[:, 0]
        rows = torch.arange(int(visible[tokens].max()))[None]
        keys = source.gather(sequence[None], rows, rows >= 0)[0].view(q.dtype).float()
        for part in tokens.split(max(_TWIN_PRODUCTS // (len(keys) * q.size(1)), 1)):
            scores = (weights[part, None].float() @ (q[part].float() @ keys.T).relu_())[:, 0]
            scores.masked_fill_(rows >= visible[part], -math.inf)
            best = scores.argsort(dim=1, descending=True, stable=True)[:, :k]
            chosen[part] = best.sort().values.int()
    return chosen


@triton.jit
def _score(
    queries: tl.tensor, weights: tl.tensor, source: tl.tuple, sequence: tl.tensor,
    count: tl.tensor, line: tl.tensor, LAYOUT: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Write this program's part of the scores, as integers in the same order."""
    channels = tl.arange(0, queries.shape[0])[None, :]
    first, step = tl.program_id(1) * KEYS, tl.num_programs(1) * KEYS
    lanes = tl.arange(0, KEYS)
    rows = locate(source, sequence, first + lanes, first + lanes < count, LAYOUT)
    for start in range(first, count, step):
        indexes = start + lanes
        inside = (indexes < count)[:, None] & (channels < LAYOUT[2])
        keys = tl.load(rows[:, None] + channels, inside, 0.0)
        products = tl.dot(keys, queries, input_precision="ieee")
        bits = tl.sum(tl.maximum(products, 0.0) * weights[None, :], 1).to(tl.int32, bitcast=True)
        tl.store(line + indexes, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), indexes < count)
        rows = locate(source, sequence, indexes + step, indexes + step < count, LAYOUT)


@triton.jit
def _select(
    line: tl.tensor, count: tl.tensor, chosen: tl.tensor, K: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Bisect for the K-th best score, then list the rows above it and the first that tie."""
    LANES: tl.constexpr = triton.next_power_of_2(K)
    lanes = tl.arange(0, BLOCK)
    peaks = tl.full((BLOCK,), _LOWEST, tl.int32)
    for start in range(0, count, BLOCK):
        peaks = tl.maximum(peaks, tl.load(line + start + lanes, lanes < count - start, _LOWEST))
    peaks = tl.max(tl.reshape(peaks, (BLOCK // LANES, LANES)), 0)
    # At least K scores reach `low`, as each lane's peak does. `above` of them reach `high`.
    low, high, above = tl.min(peaks).to(tl.int64), tl.max(peaks).to(tl.int64) + 1, 0
    while (above < K) & (high - low > 1):
        middle = (low + high) >> 1
        reach = tl.zeros((BLOCK,), tl.int32)
        for start in range(0, count, BLOCK):
            scores = tl.load(line + start + lanes, lanes < count - start, _LOWEST)
            reach += (scores >= middle.to(tl.int32)).to(tl.int32)
        reached = tl.sum(reach)
        if reached > K:
            low = middle
        else:
            high, above = middle, reached

    bar, room = (high - 1).to(tl.int32), K - above
    winners, ties = 0, 0
    for start in range(0, count, BLOCK):
        scores = tl.load(line + start + lanes, lanes < count - start, _LOWEST)
        wins, tied = (scores > bar).to(tl.int32), (scores == bar).to(tl.int32)
        tie_ranks = ties + tl.cumsum(tied)
        places = winners + tl.cumsum(wins) + tl.minimum(tie_ranks, room) - 1
        taken = (scores > bar) | ((scores == bar) & (tie_ranks <= room))
        tl.store(chosen + places, start + lanes, taken)
        winners += tl.sum(wins)
        ties += tl.sum(tied)


@triton.jit(do_not_specialize=["num_tokens", "size", "first", "end", "shift"])
def _indexer_kernel(
    q: tl.tensor, weights: tl.tensor, weights_stride: tl.tensor,
    positions: tl.tensor, sequences: tl.tensor, num_tokens: tl.tensor,
    pool: tl.tensor, table: tl.tensor, size: tl.tensor,
    first: tl.tensor, end: tl.tensor, shift: tl.tensor,
    scratch: tl.tensor, line_size: tl.tensor, chosen: tl.tensor,
    HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, WIDTH_BLOCK: tl.constexpr,
    LAYOUT: tl.constexpr, RATIO: tl.constexpr, K: tl.constexpr, KEYS: tl.constexpr,
    SCORE: tl.constexpr, SELECT: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = LAYOUT[2]
    source = pool, table, size, first, end, shift
    line = scratch + tl.program_id(0).to(tl.int64) * line_size
    heads, channels = tl.arange(0, HEAD_BLOCK), tl.arange(0, WIDTH_BLOCK)[:, None]
    wait_for_previous_kernel(PDL)

    for index in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        token = tl.cast(index, tl.int64)
        sequence, length = load_place(positions, sequences, token)
        count = tl.minimum(length // RATIO, end)
        if count > K:
            if SCORE:
                inside = (heads[None, :] < HEADS) & (channels < WIDTH)
                queries = tl.load(
                    q + (token * HEADS + heads[None, :]) * WIDTH + channels, inside, 0
                )
                gains = tl.load(weights + token * weights_stride + heads, heads < HEADS, 0.0)
                _score(queries, gains.to(tl.float32), source, sequence, count, line, LAYOUT, KEYS)
            if SELECT:
                tl.debug_barrier()
                _select(line, count, chosen + token * K, K, BLOCK)
                tl.debug_barrier()
        elif SELECT:
            rows = tl.arange(0, triton.next_power_of_2(K))
            tl.store(chosen + token * K + rows, tl.where(rows < count, rows, -1), rows < K)
    let_next_kernel_start(PDL)
