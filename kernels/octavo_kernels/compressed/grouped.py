"""Projections in which each group of channels has a matrix of its own.

Q8_0 weights are uint8 [rows, 34 * ceil(inputs / 32)]: a block is a float16 scale and 32 int8 codes.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_heads, check_tensor
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.type_checks import checks_classes

_CODES, _BLOCK_BYTES = 32, 34
_MAX_KERNEL_TOKENS = 16  # for float weights; more go to cuBLAS
_GEMV_DEPTH = 2048
_SUM_BLOCK = 256


@checks_classes
def quantize_q8_0(weight: Tensor) -> Tensor:
    """Encode `weight` [rows, inputs]."""
    if weight.ndim != 2:
        raise ValueError(f"weight must be [rows, inputs], not {list(weight.shape)}")
    blocks = F.pad(weight.float(), (0, -weight.size(1) % _CODES)).unflatten(1, (-1, _CODES))
    scales = blocks.abs().amax(2, keepdim=True) / 127
    codes = (blocks / scales).nan_to_num(0.0).round().to(torch.int8)
    return torch.cat([scales.half().view(torch.uint8), codes.view(torch.uint8)], 2).flatten(1)


@checks_classes
def grouped_projection(
    x: Tensor, down: Tensor, up: Tensor, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """DeepSeek-V4's output projection: `grouped_linear` by `down`, then all of that by `up`."""
    return grouped_linear(grouped_linear(x, down)[:, None], up, out_dtype=out_dtype)


@checks_classes
def grouped_linear(x: Tensor, weight: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """Multiply each group of `x` [tokens, groups, inputs] by its own rows of `weight`.

    `weight` is [groups * rank, inputs] in the dtype of `x`, or Q8_0. The result is
    [tokens, groups * rank], in the dtype of `x` or in float32.
    """
    check_heads("x", x)
    num_tokens, groups, inputs = x.shape
    quantized = weight.dtype == torch.uint8
    row = _BLOCK_BYTES * launching.ceil_div(inputs, _CODES) if quantized else inputs
    check_tensor("weight", weight, (None, row), torch.uint8 if quantized else x.dtype, x.device)
    if not len(weight) or len(weight) % groups:
        raise ValueError(f"weight's {len(weight)} rows must divide among the {groups} groups of x")
    if out_dtype not in (None, x.dtype, torch.float32):
        raise ValueError(f"out_dtype must be x's or float32, not {out_dtype}")

    rank, out = len(weight) // groups, x.new_empty(num_tokens, len(weight), dtype=out_dtype)
    gpu = launching.gpu_of(x.device)
    suits_cublas = not quantized and out.dtype == x.dtype
    if gpu is None or not num_tokens or (suits_cublas and num_tokens > _MAX_KERNEL_TOKENS):
        return _with_torch(x, weight, out)
    sizes = {"RANK": rank, "INPUTS": inputs, "STRIDE": row // 2 if quantized else row}
    weight = weight.view(torch.int16) if quantized else weight
    if num_tokens == 1:
        _project_one(x, weight, out, sizes, gpu)
        return out
    few = num_tokens <= _MAX_KERNEL_TOKENS
    tokens, rows, depth = (16, 32, 256) if few else (64, 64, 64)
    depth = min(depth * 2 // x.element_size(), max(launching.power_of_two(inputs), _CODES))
    grid = launching.ceil_div(num_tokens, tokens), launching.ceil_div(rank, rows), groups
    launching.launch(
        _grouped_kernel, gpu, grid, x, x.stride(0), x.stride(1), weight, out, num_tokens,
        **sizes, TOKENS=tokens, ROWS=rows, DEPTH=depth,
    )  # fmt: skip
    return out


def _project_one(
    x: Tensor, weight: Tensor, out: Tensor, sizes: dict[str, int], gpu: launching.Gpu
) -> None:
    """Long rows are cut into pieces, whose sums a second kernel adds in a fixed order."""
    depth = min(max(launching.power_of_two(x.size(2)), _CODES), _GEMV_DEPTH)
    rows, pieces = 4 * _GEMV_DEPTH // depth, launching.ceil_div(x.size(2), depth)
    sums = out.new_empty(pieces, len(weight), dtype=torch.float32) if pieces > 1 else out
    launching.launch(
        _gemv_kernel, gpu, (launching.ceil_div(sizes["RANK"], rows), x.size(1), pieces),
        x, x.stride(1), weight, sums, **sizes, ROWS=rows, DEPTH=depth,
    )  # fmt: skip
    if pieces > 1:
        launching.launch(
            _sum_kernel, gpu, (launching.ceil_div(len(weight), _SUM_BLOCK),), sums, out,
            WIDTH=len(weight), PIECES=pieces, BLOCK=_SUM_BLOCK,
        )  # fmt: skip


def _with_torch(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    """The twin, and on a GPU the path for many tokens."""
    if weight.dtype == torch.uint8:
        blocks = weight.unflatten(1, (-1, _BLOCK_BYTES))
        values = blocks[..., :2].view(torch.float16).float() * blocks[..., 2:].view(torch.int8)
        weight = values.flatten(1)[:, : x.size(2)]
    groups = x.size(1)
    matrices = weight.to(out.dtype).unflatten(0, (groups, -1)).mT
    by_group = out.unflatten(1, (groups, -1)).transpose(0, 1)
    torch.bmm(x.to(out.dtype).transpose(0, 1), matrices, out=by_group)
    return out


@triton.jit
def _load_weights(
    rows: tl.tensor, first: tl.tensor, INPUTS: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """DEPTH inputs from `first` on of the rows that `rows` [N, 1] points to. int16 means Q8_0."""
    if rows.dtype.element_ty == tl.int16:
        # A block is 17 words: the scale, and then 16 pairs of codes.
        blocks = first // 32 + tl.arange(0, DEPTH // 32)[None, :]
        starts, inside = (rows + blocks * 17)[:, :, None], (blocks * 32 < INPUTS)[:, :, None]
        scales = tl.load(starts, inside, 0).to(tl.float16, bitcast=True).to(tl.float32)
        pairs = tl.load(starts + 1 + tl.arange(0, 16)[None, None, :], inside, 0)
        codes = tl.join(pairs.to(tl.int8) * scales, (pairs >> 8) * scales)
        tile = tl.reshape(codes, (rows.shape[0], DEPTH))
    else:
        channels = first + tl.arange(0, DEPTH)[None, :]
        tile = tl.load(rows + channels, channels < INPUTS, 0.0)
    return tile


@triton.jit
def _gemv_kernel(
    x: tl.tensor, group_stride: tl.tensor, weight: tl.tensor, sums: tl.tensor,
    RANK: tl.constexpr, INPUTS: tl.constexpr, STRIDE: tl.constexpr,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    group, piece = tl.program_id(1).to(tl.int64), tl.program_id(2)
    ranks = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = group * RANK + tl.minimum(ranks, RANK - 1)
    held = _load_weights(weight + rows[:, None] * STRIDE, piece * DEPTH, INPUTS, DEPTH)
    channels = piece * DEPTH + tl.arange(0, DEPTH)[None, :]
    wait_for_previous_kernel(PDL)

    token = tl.load(x + group * group_stride + channels, channels < INPUTS, 0.0).to(tl.float32)
    total = tl.sum(held.to(tl.float32) * token, 1)
    tl.store(sums + piece * tl.num_programs(1) * RANK + rows, total, ranks < RANK)


@triton.jit
def _sum_kernel(
    sums: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, PIECES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wait_for_previous_kernel(PDL)

    total = tl.zeros((BLOCK,), tl.float32)
    for piece in tl.static_range(PIECES):
        total += tl.load(sums + piece * WIDTH + columns, columns < WIDTH, 0.0)
    tl.store(out + columns, total, columns < WIDTH)


@triton.jit(do_not_specialize=["num_tokens"])
def _grouped_kernel(
    x: tl.tensor, token_stride: tl.tensor, group_stride: tl.tensor,
    weight: tl.tensor, out: tl.tensor, num_tokens: tl.tensor,
    RANK: tl.constexpr, INPUTS: tl.constexpr, STRIDE: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[None, :]
    ranks = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    group = tl.program_id(2).to(tl.int64)
    rows = group * RANK + tl.minimum(ranks, RANK - 1)
    x += tl.minimum(tokens, num_tokens - 1) * token_stride + group * group_stride
    wait_for_previous_kernel(PDL)

    total = tl.zeros((ROWS, TOKENS), tl.float32)
    for first in range(0, INPUTS, DEPTH):
        channels = first + tl.arange(0, DEPTH)[:, None]
        tile = tl.load(x + channels, channels < INPUTS, 0.0)
        weights = _load_weights(weight + rows * STRIDE, first, INPUTS, DEPTH).to(tile.dtype)
        total = tl.dot(weights, tile, total, input_precision="ieee")
    let_next_kernel_start(PDL)
    inside = (tokens < num_tokens) & (ranks < RANK)
    tl.store(out + tokens * tl.num_programs(2) * RANK + rows, total, inside)
