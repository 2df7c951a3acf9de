"""A fused QKV projection's bias and its split into heads, without a cache."""

from __future__ import annotations

from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import FLOAT_TYPES, check_tensor
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.positions.rotation import load_channels, store_channels
from octavo_kernels.type_checks import checks_classes


@checks_classes
def split_qkv(
    qkv: Tensor,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    *,
    bias: Tensor | None = None,
    head_major: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Add `bias` to `qkv`, and return contiguous Q, K and V.

    `qkv` is [tokens, Q | K | V] or [batch, tokens, Q | K | V]. Its last dimension becomes
    [heads, head_dim]. With `head_major`, the results are [batch, heads, tokens, head_dim].
    """
    if min(num_heads, num_kv_heads, head_dim) < 1:
        raise ValueError("num_heads, num_kv_heads and head_dim must be at least 1")
    if qkv.dtype not in FLOAT_TYPES:
        raise ValueError(f"qkv must be bfloat16, float16 or float32, not {qkv.dtype}")
    counts = [num_heads, num_kv_heads, num_kv_heads]
    width, leading = sum(counts) * head_dim, 2 if qkv.ndim > 2 else 1
    shape = (*[None] * leading, width)
    check_tensor("qkv", qkv, shape, qkv.dtype, qkv.device, strided_dims=leading)
    if bias is not None:
        check_tensor("bias", bias, (width,), qkv.dtype, qkv.device)

    *batch, length, _ = qkv.shape
    q, k, v = (
        qkv.new_empty(*batch, *((count, length) if head_major else (length, count)), head_dim)
        for count in counts
    )
    gpu = launching.gpu_of(qkv.device)
    if gpu is None:
        heads = (qkv if bias is None else qkv + bias).unflatten(-1, (-1, head_dim))
        for out, part in zip((q, k, v), heads.split(counts, -2), strict=True):
            out.copy_(part.transpose(-3, -2) if head_major else part)
    elif num_tokens := qkv.numel() // width:
        tokens, warps = choose_tile(head_dim)
        launching.launch(
            _split_kernel, gpu, (launching.ceil_div(num_tokens, tokens) * sum(counts),),
            qkv, qkv.stride(0) if batch else 0, qkv.stride(-2), bias, q, k, v, num_tokens, length,
            HEADS=num_heads, KV_HEADS=num_kv_heads, WIDTH=head_dim, HEAD_MAJOR=head_major,
            TOKENS=tokens, num_warps=warps,
        )  # fmt: skip
    return q, k, v


def choose_tile(head_dim: int) -> tuple[int, int]:
    """A program's tokens and warps."""
    return max(2048 // launching.power_of_two(head_dim), 1), 4


@triton.jit(do_not_specialize=["num_tokens", "length"])
def _split_kernel(
    qkv: tl.tensor, batch_stride: tl.tensor, token_stride: tl.tensor, bias: tl.tensor,
    q: tl.tensor, k: tl.tensor, v: tl.tensor, num_tokens: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, HEAD_MAJOR: tl.constexpr,
    TOKENS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one head of TOKENS tokens."""
    let_next_kernel_start(PDL)
    wait_for_previous_kernel(PDL)
    head = tl.program_id(0) % (HEADS + 2 * KV_HEADS)
    tokens = tl.program_id(0) // (HEADS + 2 * KV_HEADS) * TOKENS + tl.arange(0, TOKENS)[:, None]
    sequence, index = (tokens // length).to(tl.int64), (tokens % length).to(tl.int64)
    live = tokens < num_tokens
    source = qkv + sequence * batch_stride + index * token_stride
    x = load_channels(source + head * WIDTH, live, WIDTH)
    if bias is not None:
        x += load_channels(bias + head * WIDTH + tl.zeros_like(tokens), live, WIDTH)

    count = tl.where(head < HEADS, HEADS, KV_HEADS)
    own_head = tl.where(head < HEADS, head, (head - HEADS) % KV_HEADS)
    if HEAD_MAJOR:
        places = ((sequence * count + own_head) * length + index) * WIDTH
    else:
        places = (tokens.to(tl.int64) * count + own_head) * WIDTH
    if head < HEADS:
        store_channels(q + places, x, live, WIDTH)
    elif head < HEADS + KV_HEADS:
        store_channels(k + places, x, live, WIDTH)
    else:
        store_channels(v + places, x, live, WIDTH)
