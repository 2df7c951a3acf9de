"""The short causal convolution before a recurrent layer, with its SiLU.

One kernel convolves the packed tokens as if they were one sequence. A second redoes the first few
tokens of each sequence from its history, and then replaces that. Decoding needs only the second,
or without drafts a third, which takes one token.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_activations, check_tensor
from octavo_kernels.dense.activation import activated
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.recurrent.batch import (
    BATCH_ARGUMENTS,
    StateBatch,
    count_of,
    source_and_target,
    stepped_tokens,
)
from octavo_kernels.type_checks import checks_classes

_BULK_TOKENS, _CHANNELS, _EDGE_CELLS = 8, 1024, 2048


@checks_classes
def short_convolution(x: Tensor, weight: Tensor, histories: Tensor, batch: StateBatch) -> Tensor:
    """Return the SiLU of each channel's causal convolution, for `x` [tokens, channels].

    `weight` is [taps, channels], and its last row multiplies the current token. `histories` is
    [states, taps - 1, channels]: a sequence's state is its last inputs, oldest first. With
    `batch.drafts`, each history has further rows, one for each draft that it can record.
    """
    room = check_convolution(x, weight, histories, batch)
    (num_tokens, width), taps = x.shape, len(weight)
    gpu = launching.gpu_of(x.device)
    if gpu is None or not num_tokens or not len(batch.sources):
        return convolution_twin(x, weight, histories, batch)
    out, blocks = x.new_empty(x.shape), launching.ceil_div(width, _CHANNELS)
    if batch.decode_only and not batch.drafts:
        launching.launch(
            _convolve_token_kernel, gpu, (len(batch.sources), blocks),
            x, x.stride(0), weight, histories, histories.stride(0), out, *batch[:3],
            WIDTH=width, TAPS=taps, BLOCK=_CHANNELS, **launching.loads_together(),
        )  # fmt: skip
        return out
    if not batch.decode_only:
        tiles = launching.ceil_div(num_tokens, _BULK_TOKENS)
        launching.launch(
            _convolve_bulk_kernel, gpu, (tiles * blocks,),
            x, x.stride(0), weight, out, num_tokens,
            WIDTH=width, TAPS=taps, TOKENS=_BULK_TOKENS, BLOCK=_CHANNELS,
        )  # fmt: skip
    rows = launching.power_of_two(taps - 1 + room)
    channels = max(_EDGE_CELLS // rows, 64)
    grid = len(batch.sources), launching.ceil_div(width, channels)
    launching.launch(
        _convolve_edges_kernel, gpu, grid,
        x, x.stride(0), weight, histories, histories.stride(0), out, *batch.arguments(),
        WIDTH=width, TAPS=taps, ROWS=rows, BLOCK=channels, **launching.loads_together(),
    )  # fmt: skip
    return out


def check_convolution(x: Tensor, weight: Tensor, histories: Tensor, batch: StateBatch) -> int:
    """Returns the number of drafts that a history can record."""
    check_activations("x", x)
    width = x.size(1)
    check_tensor("weight", weight, (None, width), x.dtype, x.device)
    if (taps := len(weight)) < 2:
        raise ValueError(f"weight must have at least 2 taps, not {taps}")
    shape = None, None if batch.drafts else taps - 1, width
    check_tensor("histories", histories, shape, x.dtype, x.device, strided_dims=1)
    if (room := histories.size(1) - (taps - 1)) < 0:
        raise ValueError(f"histories must have {taps - 1} rows or more, not {histories.size(1)}")
    batch.check(x.device, room)
    return room


def convolution_twin(
    x: Tensor,
    weight: Tensor,
    histories: Tensor,
    batch: StateBatch,
    bias: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """A `gate` takes the SiLU's place."""
    out, weight = torch.zeros_like(x), weight.float()
    kept = len(weight) - 1
    fresh = histories.new_zeros(kept, x.size(1))
    for span in batch.spans(len(x), histories.size(1) - kept):
        past = fresh if span.source < 0 else histories[span.source, span.accepted :][:kept]
        tokens, length = slice(span.start, span.end), span.end - span.start
        inputs = torch.cat([past, x[tokens]]).float()
        total = inputs[:length] * weight[0]
        for tap in range(1, len(weight)):
            total.addcmul_(inputs[tap : tap + length], weight[tap])
        if bias is not None:
            total += bias
        out[tokens] = F.silu(total, inplace=True) if gate is None else total.mul_(gate[tokens])
        last = inputs[span.first_draft - span.start :]
        histories[span.target, : len(last)] = last
    return out


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def _convolve_bulk_kernel(
    x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor, out: tl.tensor, num_tokens: tl.tensor,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    first = (tl.program_id(0) // BLOCKS).to(tl.int64) * TOKENS
    channels = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    inside = channels < WIDTH
    # A thread has the same channels of every token, and so loads each input and weight once.
    weights, inputs = (), ()
    for tap in tl.static_range(TAPS):
        weights += (tl.load(weight + tap * WIDTH + channels, inside, 0.0),)  # type: ignore[assignment]
    wait_for_previous_kernel(PDL)

    for offset in tl.static_range(1 - TAPS, TOKENS):
        token = tl.minimum(tl.maximum(first + offset, 0), num_tokens - 1)
        inputs += (tl.load(x + token * x_stride + channels, inside, 0.0).to(tl.float32),)  # type: ignore[assignment]
    for offset in tl.static_range(TOKENS):
        total = tl.zeros((BLOCK,), tl.float32)
        for tap in tl.static_range(TAPS):
            total += inputs[offset + tap] * weights[tap]
        place, is_token = out + (first + offset) * WIDTH + channels, first + offset < num_tokens
        tl.store(place, activated(total, "silu"), channels < tl.where(is_token, WIDTH, 0))


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def _convolve_token_kernel(
    x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor,
    histories: tl.tensor, state_stride: tl.tensor, out: tl.tensor,
    starts: tl.tensor, sources: tl.tensor, targets: tl.tensor,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The edges kernel's sums, in the same order. With few registers, a batch runs at once."""
    let_next_kernel_start(PDL)
    sequence = tl.program_id(0)
    start, length = stepped_tokens(starts, sequence, 1)
    source, target = source_and_target(sources, targets, None, sequence)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    factors, inputs = (), ()  # type: tl.tuple, tl.tuple
    for tap in tl.static_range(TAPS):
        factors += (tl.load(weight + tap * WIDTH + channels, channels < WIDTH, 0.0),)
    wait_for_previous_kernel(PDL)

    live = channels < tl.where(length > 0, WIDTH, 0)
    has_past = channels < tl.where(source < 0, 0, WIDTH)
    past = histories + source * state_stride + channels
    for tap in tl.static_range(TAPS - 1):
        inputs += (tl.load(past + tap * WIDTH, live & has_past, 0.0),)
    inputs += (tl.load(x + start * x_stride + channels, live, 0.0),)
    total = tl.zeros((BLOCK,), tl.float32)
    for tap in tl.static_range(TAPS):
        total += inputs[tap].to(tl.float32) * factors[tap]
    tl.store(out + start * WIDTH + channels, activated(total, "silu"), live)
    tl.debug_barrier()  # the target may be the source, which other threads may read
    for tap in tl.static_range(TAPS - 1):
        tl.store(histories + target * state_stride + tap * WIDTH + channels, inputs[tap + 1], live)


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def _convolve_edges_kernel(
    x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor,
    histories: tl.tensor, state_stride: tl.tensor, out: tl.tensor,
    starts: tl.tensor, sources: tl.tensor, targets: tl.tensor,
    draft_counts: tl.tensor, accepted_counts: tl.tensor,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    KEPT: tl.constexpr = TAPS - 1
    sequence = tl.program_id(0)
    start = tl.load(starts + sequence).to(tl.int64)
    length = tl.load(starts + sequence + 1) - start
    source, target = source_and_target(sources, targets, None, sequence)
    accepted = count_of(accepted_counts, sequence)
    num_kept = KEPT + count_of(draft_counts, sequence)
    rows = tl.arange(0, ROWS)[:, None]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    factors = ()  # type: tl.tuple
    for tap in tl.static_range(TAPS):
        factors += (tl.load(weight + tap * WIDTH + channels + rows * 0, channels < WIDTH, 0.0),)
    wait_for_previous_kernel(PDL)

    if length + accepted > 0:
        # Both are indexed by the distance from the sequence's first token.
        present = x + start * x_stride + channels
        past = histories + source * state_stride + (KEPT + accepted) * WIDTH + channels
        oldest = tl.where(source < 0, 0, -KEPT)
        kept = (rows < num_kept) & (channels < WIDTH)
        redone = (rows < length) & (channels < WIDTH)
        total = tl.zeros((ROWS, BLOCK), tl.float32)
        for tap in tl.static_range(TAPS):
            inputs = _inputs_at(rows + (tap - KEPT), redone, oldest, past, WIDTH, present, x_stride)
            total += inputs * factors[tap]
        last = _inputs_at(rows + (length - num_kept), kept, oldest, past, WIDTH, present, x_stride)
        tl.store(out + (start + rows) * WIDTH + channels, activated(total, "silu"), redone)
        tl.debug_barrier()  # the target may be the source, which other threads read
        tl.store(histories + target * state_stride + rows * WIDTH + channels, last, kept)


@triton.jit
def _inputs_at(
    offsets: tl.tensor, wanted: tl.tensor, oldest: tl.tensor,
    past: tl.tensor, past_stride: tl.constexpr, present: tl.tensor, present_stride: tl.tensor,
) -> tl.tensor:  # fmt: skip
    earlier = tl.load(
        past + offsets * past_stride, wanted & (offsets < 0) & (offsets >= oldest), 0.0
    )
    later = tl.load(present + offsets * present_stride, wanted & (offsets >= 0), 0.0)
    return tl.where(offsets < 0, earlier, later).to(tl.float32)
