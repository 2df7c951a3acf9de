"""Rotary position embedding (RoPE) on its own."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_heads, check_tensor
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.positions.frequencies import Frequencies
from octavo_kernels.positions.rotation import (
    angles_at,
    check_angles,
    load_angles,
    load_channels,
    load_pairs,
    rotate_twin,
    store_channels,
    store_pairs,
    turn,
)
from octavo_kernels.type_checks import checks_classes


class RaggedPositions(NamedTuple):
    """Sequence b has tokens `offsets[b]` to `offsets[b + 1] - 1`, from position `starts[b]` on."""

    offsets: Tensor
    starts: Tensor


@checks_classes
def apply_rope(
    q: Tensor,
    k: Tensor | None = None,
    *,
    positions: Tensor | RaggedPositions,
    angles: Tensor | Frequencies,
    adjacent: bool = False,
    last: bool = False,
    inverse: bool = False,
    in_place: bool = False,
) -> tuple[Tensor, ...]:
    """Return `(q, k)` rotated, or `(q,)`. Each is [tokens, heads, width], with dense heads.

    `positions` is int32 [tokens], or ragged. `angles` is an fp32 table [positions, R] of cosines
    then sines, or frequencies on the device, from which they are computed. The first R channels
    rotate, or the `last` R. Among them channel i pairs with i + R/2, or 2i with 2i + 1 if
    `adjacent`. `inverse` negates the angles, which also makes it the gradient.

    A position outside the table is refused on a CPU. On a GPU its rotated channels become NaN.
    """
    tensors = _check_inputs(q, k, in_place)
    (num_tokens, _, width), device = q.shape, q.device
    if isinstance(positions, Tensor):
        check_tensor("positions", positions, (num_tokens,), torch.int32, device)
        starts, offsets = positions, None
    else:
        offsets, starts = positions
        check_tensor("positions.starts", starts, (None,), torch.int32, device)
        check_tensor("positions.offsets", offsets, (len(starts) + 1,), torch.int32, device)
        if num_tokens and not len(starts):
            raise ValueError(f"positions.offsets must end at the {num_tokens} tokens")
    if isinstance(angles, Tensor):
        rotated = check_angles(angles, width, device)
    else:
        check_tensor("angles.values", angles.values, (None,), torch.float32, device)
        if not 0 < (rotated := 2 * len(angles.values)) <= width:
            raise ValueError(f"angles must rotate from 2 to {width} channels, not {rotated}")

    outs = tensors if in_place else tuple(x.new_empty(x.shape) for x in tensors)
    gpu = launching.gpu_of(device)
    if gpu is None:
        ids = starts if offsets is None else _position_ids(offsets, starts, num_tokens)
        rows = angles_at(angles, ids) if isinstance(angles, Tensor) else angles.at(ids)
        if inverse:
            rows[:, rotated // 2 :].neg_()
        for x, out in zip(tensors, outs, strict=True):
            out.copy_(rotate_twin(x, rows, adjacent, last))
    elif num_tokens:
        table, frequencies, magnitude = (
            (angles, None, 1.0) if isinstance(angles, Tensor) else (None, *angles)
        )
        heads = q.size(1), 0 if k is None else k.size(1)
        programs, blocks, warps = _choose_blocks(heads, rotated if in_place else width)
        launching.launch(
            _rope_kernel, gpu, (num_tokens * programs,),
            q, *q.stride()[:2], None if in_place else outs[0],
            k, *tensors[-1].stride()[:2], None if in_place else outs[-1],
            starts, offsets, len(starts), table, 0 if table is None else len(table),
            frequencies, float(magnitude),
            HEADS=heads, BLOCKS=blocks, PROGRAMS=programs, WIDTH=width, ROTATED=rotated,
            ADJACENT=adjacent, LAST=last, INVERSE=inverse, num_warps=warps,
        )  # fmt: skip
    return outs


def _choose_blocks(heads: tuple[int, int], width: int) -> tuple[int, tuple[int, ...], int]:
    """Programs for each token, the heads of q and of k that each takes, and its warps."""
    width = launching.power_of_two(width)
    programs = launching.ceil_div(max(heads), max(4096 // width, 1))
    blocks = tuple(launching.power_of_two(launching.ceil_div(count, programs)) for count in heads)
    return programs, blocks, min(max(max(blocks) * width // 1024, 1), 4)


def _check_inputs(q: Tensor, k: Tensor | None, in_place: bool) -> tuple[Tensor, ...]:
    check_heads("q", q)
    if k is not None:
        check_tensor("k", k, (q.size(0), None, q.size(2)), q.dtype, q.device, strided_dims=2)
    tensors = (q,) if k is None else (q, k)
    if in_place:
        for name, x in zip("qk", tensors, strict=False):
            if any(x.size(dim) > 1 and x.stride(dim) < x.size(2) for dim in (0, 1)):
                raise ValueError(f"{name} cannot be rotated in place: its heads share memory")
    return tensors


def _position_ids(offsets: Tensor, starts: Tensor, num_tokens: int) -> Tensor:
    lengths = offsets.diff()
    if offsets[0] != 0 or offsets[-1] != num_tokens or (lengths < 0).any():
        raise ValueError(f"positions.offsets must rise from 0 to the {num_tokens} tokens")
    return (starts - offsets[:-1]).repeat_interleave(lengths) + torch.arange(num_tokens)


@triton.jit
def _ragged_position(
    token: tl.tensor, starts: tl.tensor, offsets: tl.tensor, num_sequences: tl.tensor
) -> tl.tensor:
    sequence, beyond = num_sequences * 0, num_sequences
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        begun = tl.load(offsets + middle) <= token
        sequence, beyond = tl.where(begun, middle, sequence), tl.where(begun, beyond, middle)
    return tl.load(starts + sequence) + token - tl.load(offsets + sequence)


@triton.jit
def _rotate_block(
    x: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor, out: tl.tensor,
    token: tl.tensor, block: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    HEADS: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr, ROTATED: tl.constexpr,
    ADJACENT: tl.constexpr, LAST: tl.constexpr,
) -> None:  # fmt: skip
    """Without `out`, in place."""
    PAIRS_AT: tl.constexpr = WIDTH - ROTATED if LAST else 0
    REST_AT: tl.constexpr = 0 if LAST else ROTATED
    heads = block * BLOCK + tl.arange(0, BLOCK)[:, None].to(tl.int64)
    live = heads < HEADS
    source = x + token * token_stride + heads * head_stride
    target = source if out is None else out + (token * HEADS + heads) * WIDTH
    first, second = load_pairs(source + PAIRS_AT, live, ROTATED, ADJACENT)
    if out is not None and WIDTH > ROTATED:
        rest = load_channels(source + REST_AT, live, WIDTH - ROTATED)
        store_channels(target + REST_AT, rest, live, WIDTH - ROTATED)
    first, second = turn(first, second, cos, sin)
    store_pairs(target + PAIRS_AT, first, second, live, ROTATED, ADJACENT)


@triton.jit(do_not_specialize=["num_sequences", "table_length"])
def _rope_kernel(
    q: tl.tensor, q_token: tl.tensor, q_head: tl.tensor, q_out: tl.tensor,
    k: tl.tensor, k_token: tl.tensor, k_head: tl.tensor, k_out: tl.tensor,
    starts: tl.tensor, offsets: tl.tensor, num_sequences: tl.tensor,
    table: tl.tensor, table_length: tl.tensor, frequencies: tl.tensor, magnitude: tl.tensor,
    HEADS: tl.constexpr, BLOCKS: tl.constexpr, PROGRAMS: tl.constexpr,
    WIDTH: tl.constexpr, ROTATED: tl.constexpr,
    ADJACENT: tl.constexpr, LAST: tl.constexpr, INVERSE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a block of one token's heads from q, and another from k."""
    let_next_kernel_start(PDL)
    wait_for_previous_kernel(PDL)
    token, block = (tl.program_id(0) // PROGRAMS).to(tl.int64), tl.program_id(0) % PROGRAMS
    if offsets is None:
        position = tl.load(starts + token)
    else:
        position = _ragged_position(token, starts, offsets, num_sequences)
    if table is None:
        radians = position.to(tl.float32) * load_channels(frequencies, True, ROTATED // 2)
        cos, sin = tl.cos(radians) * magnitude, tl.sin(radians) * magnitude
    else:
        known = (position >= 0) & (position < table_length)
        cos, sin = load_angles(table, tl.where(known, position, 0), True, ROTATED)
        cos += tl.where(known, 0.0, float("nan"))
    if INVERSE:
        sin = -sin
    _rotate_block(
        q, q_token, q_head, q_out, token, block, cos, sin,
        HEADS[0], BLOCKS[0], WIDTH, ROTATED, ADJACENT, LAST,
    )  # fmt: skip
    if k is not None:
        _rotate_block(
            k, k_token, k_head, k_out, token, block, cos, sin,
            HEADS[1], BLOCKS[1], WIDTH, ROTATED, ADJACENT, LAST,
        )  # fmt: skip
