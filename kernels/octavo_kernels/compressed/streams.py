"""DeepSeek-V4's hyper-connections: n residual streams, gathered for a block and mixed after it."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_heads, check_tensor
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.launching import padded_width
from octavo_kernels.type_checks import checks_classes

MAX_STREAMS = 8
_PIECE = 512  # of a token's channels, for one program of the projection
_TOKENS = 32
_BLOCK = 1024


class HyperConnection(NamedTuple):
    """fp32 weights for n gathering gates, then n spreading gates and an n by n mixing matrix.

    The connection that ends a model has only the first n, and one scale.
    """

    projection: Tensor  # [gates, n * width]
    base: Tensor  # [gates]
    scales: Tensor  # one for each kind of gate
    norm_eps: float
    eps: float
    iterations: int  # of Sinkhorn's scaling


@checks_classes
def gather_streams(streams: Tensor, connection: HyperConnection) -> tuple[Tensor, Tensor]:
    """From `streams` [tokens, n, width], a block's input [tokens, width] and the mixing.

    The mixing, fp32 [tokens, n + 1, n], says how much of each stream, and last of the block's
    output, goes to each new stream. It is empty for the connection that ends a model.
    """
    _check_streams(streams)
    (num_tokens, n, width), device = streams.shape, streams.device
    projection, base, scales, norm_eps, eps, iterations = connection
    mixes = len(base) != n
    gates = n * (n + 2) if mixes else n
    check_tensor("projection", projection, (gates, n * width), torch.float32, device)
    check_tensor("base", base, (gates,), torch.float32, device)
    check_tensor("scales", scales, (3 if mixes else 1,), torch.float32, device)
    gpu = launching.gpu_of(device)
    if gpu is None or not num_tokens:
        return _gather_twin(streams, connection)

    pieces, columns = launching.ceil_div(n * width, _PIECE), padded_width(gates + 1)
    sums = base.new_empty(num_tokens, pieces, columns)
    launching.launch(
        _project_kernel, gpu, (launching.ceil_div(num_tokens, _TOKENS), pieces),
        streams, projection, sums, num_tokens,
        WIDTH=n * width, GATES=gates, COLUMNS=columns, PIECE=_PIECE, TOKENS=_TOKENS,
        DEPTH=min(4096 // columns, 128), num_stages=2,
    )  # fmt: skip
    x, mixing = streams.new_empty(num_tokens, width), base.new_empty(num_tokens, (n + 1) * mixes, n)
    launching.launch(
        _gather_kernel, gpu, (num_tokens, launching.ceil_div(width, _BLOCK) + mixes),
        streams, sums, base, scales, norm_eps, eps, x, mixing if mixes else None,
        N=n, WIDTH=width, GATES=gates, COLUMNS=columns, PIECES=pieces, BLOCK=_BLOCK,
        ITERATIONS=iterations, num_warps=1,
    )  # fmt: skip
    return x, mixing


@checks_classes
def spread_streams(streams: Tensor, output: Tensor, mixing: Tensor) -> Tensor:
    """The new streams, from the old ones and the block's `output` [tokens, width]."""
    _check_streams(streams)
    (num_tokens, n, width), device = streams.shape, streams.device
    check_tensor("output", output, (num_tokens, width), streams.dtype, device)
    check_tensor("mixing", mixing, (num_tokens, n + 1, n), torch.float32, device)
    gpu = launching.gpu_of(device)
    if gpu is None or not num_tokens:
        return (mixing.mT @ torch.cat([streams, output[:, None]], 1).float()).to(streams.dtype)
    out = torch.empty_like(streams)
    launching.launch(
        _spread_kernel, gpu, (num_tokens, launching.ceil_div(width, _BLOCK)),
        streams, output, mixing, out, N=n, WIDTH=width, BLOCK=_BLOCK,
    )  # fmt: skip
    return out


def _check_streams(streams: Tensor) -> None:
    check_heads("streams", streams)
    check_tensor("streams", streams, streams.shape, streams.dtype, streams.device)
    if streams.size(1) > MAX_STREAMS:
        raise ValueError(f"there may be at most {MAX_STREAMS} streams, not {streams.size(1)}")


def _gather_twin(streams: Tensor, connection: HyperConnection) -> tuple[Tensor, Tensor]:
    projection, base, scales, norm_eps, eps, iterations = connection
    exact, n = streams.float(), streams.size(1)
    logits = F.rms_norm(exact.flatten(1), projection.shape[1:], eps=norm_eps) @ projection.T
    gates = (logits[:, None, :n] * scales[0] + base[:n]).sigmoid() + eps
    x = (gates @ exact)[:, 0].to(streams.dtype)
    if len(base) == n:
        return x, base.new_empty(len(x), 0, n)
    spread = 2 * (logits[:, None, n : 2 * n] * scales[1] + base[n : 2 * n]).sigmoid()
    matrix = (logits[:, 2 * n :] * scales[2] + base[2 * n :]).unflatten(1, (n, n)).softmax(2) + eps
    for turn in range(2 * max(iterations, 1) - 1):
        matrix /= matrix.sum(1 + turn % 2, keepdim=True).add_(eps)
    return x, torch.cat([matrix, spread], 1)


@triton.jit(do_not_specialize=["num_tokens"])
def _project_kernel(
    streams: tl.tensor, projection: tl.tensor, sums: tl.tensor, num_tokens: tl.tensor,
    WIDTH: tl.constexpr, GATES: tl.constexpr, COLUMNS: tl.constexpr, PIECE: tl.constexpr,
    TOKENS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One piece's share of each gate's product, and after those of the sum of squares."""
    let_next_kernel_start(PDL)
    # TF32 holds 16-bit streams exactly, and the weights more finely than those are.
    PRECISION: tl.constexpr = "ieee" if streams.dtype.element_ty == tl.float32 else "tf32"
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    piece, gates = tl.program_id(1), tl.arange(0, COLUMNS)[None, :]
    wait_for_previous_kernel(PDL)

    products, squares = tl.zeros((TOKENS, COLUMNS), tl.float32), tl.zeros((TOKENS, 1), tl.float32)
    for first in range(0, PIECE, DEPTH):
        channels = piece * PIECE + first + tl.arange(0, DEPTH)
        inside = (tokens < num_tokens) & (channels[None, :] < WIDTH)
        tile = tl.load(streams + tokens * WIDTH + channels[None, :], inside, 0.0).to(tl.float32)
        used = (gates < GATES) & (channels[:, None] < WIDTH)
        weights = tl.load(projection + gates * WIDTH + channels[:, None], used, 0.0)
        products = tl.dot(tile, weights, products, input_precision=PRECISION)
        squares += tl.sum(tile * tile, 1, keep_dims=True)
    target = sums + (tokens * tl.num_programs(1) + piece) * COLUMNS + gates
    tl.store(target, tl.where(gates == GATES, squares, products), tokens < num_tokens)


@triton.jit
def _pick(values: tl.tensor, indexes: tl.tensor) -> tl.tensor:
    """A vector's values at a matrix of indexes."""
    matches = indexes[:, :, None] == tl.arange(0, values.shape[0])[None, None, :]
    return tl.sum(tl.where(matches, values[None, None, :], 0.0), 2)


@triton.jit
def _gather_kernel(
    streams: tl.tensor, sums: tl.tensor, base: tl.tensor, scales: tl.tensor,
    norm_eps: tl.tensor, eps: tl.tensor, x: tl.tensor, mixing: tl.tensor,
    N: tl.constexpr, WIDTH: tl.constexpr, GATES: tl.constexpr, COLUMNS: tl.constexpr,
    PIECES: tl.constexpr, BLOCK: tl.constexpr, ITERATIONS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A token's last program works out the mixing while the others gather its channels."""
    let_next_kernel_start(PDL)
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    gates, pieces = tl.arange(0, COLUMNS), tl.arange(0, triton.next_power_of_2(PIECES))[:, None]
    scale = tl.load(scales + tl.minimum(gates // N, 2), gates < GATES, 0.0)
    shift = tl.load(base + gates, gates < GATES, 0.0)
    wait_for_previous_kernel(PDL)

    parts = sums + (token * PIECES + pieces) * COLUMNS + gates[None, :]
    totals = tl.sum(tl.load(parts, pieces < PIECES, 0.0), 0)
    squares = tl.sum(tl.where(gates == GATES, totals, 0.0))
    logits = totals * tl.rsqrt(squares / (N * WIDTH) + norm_eps) * scale + shift
    if first < WIDTH:
        channels = first + tl.arange(0, BLOCK)
        gathered = tl.zeros((BLOCK,), tl.float32)
        for index in tl.static_range(N):
            stream = tl.load(
                streams + (token * N + index) * WIDTH + channels, channels < WIDTH, 0.0
            )
            gathered += (tl.sigmoid(tl.sum(tl.where(gates == index, logits, 0.0))) + eps) * stream
        tl.store(x + token * WIDTH + channels, gathered, channels < WIDTH)
    elif mixing is not None:
        old = tl.arange(0, triton.next_power_of_2(N))[:, None]
        new = tl.arange(0, triton.next_power_of_2(N))[None, :]
        target = mixing + token * (N + 1) * N
        tl.store(target + N * N + new, 2 * tl.sigmoid(_pick(logits, N + new)), new < N)

        cells, inside = old * N + new, (old < N) & (new < N)
        matrix = tl.where(inside, _pick(logits, 2 * N + cells), -1e30)
        matrix = tl.exp(matrix - tl.max(matrix, 1, keep_dims=True))
        padding = tl.where((old >= N) & (new >= N), 1.0, 0.0)  # so that no sum is zero
        matrix = tl.where(inside, matrix / tl.sum(matrix, 1, keep_dims=True) + eps, padding)
        matrix /= tl.sum(matrix, 0, keep_dims=True) + eps
        for _ in range(ITERATIONS - 1):
            matrix /= tl.sum(matrix, 1, keep_dims=True) + eps
            matrix /= tl.sum(matrix, 0, keep_dims=True) + eps
        tl.store(target + cells, matrix, inside)


@triton.jit
def _spread_kernel(
    streams: tl.tensor, output: tl.tensor, mixing: tl.tensor, out: tl.tensor,
    N: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    new = tl.arange(0, triton.next_power_of_2(N))[:, None]
    shares, inside = mixing + token * (N + 1) * N + new, channels < WIDTH
    wait_for_previous_kernel(PDL)

    total = tl.load(shares + N * N, new < N, 0.0) * tl.load(
        output + token * WIDTH + channels, inside, 0.0
    )
    for old in tl.static_range(N):
        stream = tl.load(streams + (token * N + old) * WIDTH + channels, inside, 0.0)
        total += tl.load(shares + old * N, new < N, 0.0) * stream
    tl.store(out + (token * N + new) * WIDTH + channels, total, (new < N) & inside)
