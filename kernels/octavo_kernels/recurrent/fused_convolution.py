"""Short convolutions in one launch: Mamba-2's with a bias, and LFM2's between two gates.

The first programs each take the opening tokens of one sequence, which need its history, and then
replace that. The others take tiles of the packed tokens, and leave out those openings.
"""

from __future__ import annotations

from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_activations, check_tensor
from octavo_kernels.dense.activation import activated
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.recurrent.batch import BATCH_ARGUMENTS, StateBatch, count_of, sequence_of
from octavo_kernels.recurrent.convolution import check_convolution, convolution_twin
from octavo_kernels.type_checks import checks_classes

_CELLS = 2048


@checks_classes
def biased_convolution(
    x: Tensor, weight: Tensor, bias: Tensor, histories: Tensor, batch: StateBatch
) -> Tensor:
    """`short_convolution`, with `bias` [channels] added before the SiLU."""
    check_convolution(x, weight, histories, batch)
    check_tensor("bias", bias, (x.size(1),), x.dtype, x.device)
    if gpu := _gpu_for(x, batch):
        return _launch(gpu, x, weight, bias, histories, batch)
    return convolution_twin(x, weight, histories, batch, bias)


@checks_classes
def gated_convolution(bcx: Tensor, weight: Tensor, histories: Tensor, batch: StateBatch) -> Tensor:
    """Return `c` times the causal convolution of `b * x`, for `bcx` [tokens, b | c | x].

    There is no SiLU. The other arguments are `short_convolution`'s, and histories hold `b * x`.
    """
    check_activations("bcx", bcx)
    if bcx.size(1) % 3:
        raise ValueError(f"bcx must have three equal parts, not {bcx.size(1)} channels")
    b, c, x = bcx.chunk(3, 1)
    check_convolution(b, weight, histories, batch)
    if gpu := _gpu_for(b, batch):
        return _launch(gpu, b, weight, None, histories, batch)
    return convolution_twin(b * x, weight, histories, batch, gate=c)


def _gpu_for(x: Tensor, batch: StateBatch) -> launching.Gpu | None:
    return launching.gpu_of(x.device) if len(x) and len(batch.sources) else None


def _launch(
    gpu: launching.Gpu,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    histories: Tensor,
    batch: StateBatch,
) -> Tensor:
    """Without a bias, `x` is the first third of its rows, and the other two follow it."""
    num_tokens, width = x.shape
    # An opening is at least as long as a history, so it holds a whole decode with its drafts.
    rows = launching.power_of_two(histories.size(1))
    channels = max(_CELLS // rows, 64)
    num_tiles = 0 if batch.decode_only else launching.ceil_div(num_tokens, rows)
    grid = len(batch.sources) + num_tiles, launching.ceil_div(width, channels)
    launching.launch(
        _fused_convolution_kernel, gpu, grid,
        x, x.stride(0), weight, bias, histories, histories.stride(0), out := x.new_empty(x.shape),
        *batch.arguments(), len(batch.sources),
        WIDTH=width, TAPS=len(weight), ROWS=rows, BLOCK=channels, GATED=bias is None,
    )  # fmt: skip
    return out


@triton.jit
def _load(
    place: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    value = tl.load(place, wanted, 0.0)
    if GATED:  # It is rounded as in a history, so that chunks do not change the result.
        other = tl.load(place + 2 * WIDTH, wanted, 0.0)
        value = (value.to(tl.float32) * other.to(tl.float32)).to(value.dtype)
    return value


@triton.jit
def _finished(
    total: tl.tensor, place: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    if GATED:
        total *= tl.load(place + WIDTH, wanted, 0.0).to(tl.float32)
    else:
        total = activated(total, "silu")
    return total


@triton.jit
def _input(
    place: tl.tensor, wanted: tl.tensor, opening: tl.tensor, x_stride: tl.tensor,
    history_end: tl.tensor, earliest: tl.tensor, WIDTH: tl.constexpr, GATED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The input `place` tokens after a sequence's first. Negative places are in its history."""
    past = tl.load(history_end + place * WIDTH, wanted & (place < 0) & (place >= earliest), 0.0)
    present = _load(opening + place * x_stride, wanted & (place >= 0), WIDTH, GATED)
    return tl.where(place < 0, past, present)


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def _fused_convolution_kernel(
    x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    histories: tl.tensor, state_stride: tl.tensor, out: tl.tensor,
    starts: tl.tensor, sources: tl.tensor, targets: tl.tensor,
    draft_counts: tl.tensor, accepted_counts: tl.tensor, num_sequences: tl.tensor,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    GATED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    KEPT: tl.constexpr = TAPS - 1
    program, rows = tl.program_id(0), tl.arange(0, ROWS)[:, None]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = channels < WIDTH
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    if not GATED:
        total += tl.load(bias + channels, inside, 0.0)
    wait_for_previous_kernel(PDL)

    if program >= num_sequences:
        tokens = (program - num_sequences) * ROWS + rows
        sequences = sequence_of(tokens, starts, num_sequences)
        is_later = (sequences < num_sequences) & (tokens - tl.load(starts + sequences) >= ROWS)
        tokens, wanted = tokens.to(tl.int64), is_later & inside
        current = x + tokens * x_stride + channels
        for tap in tl.static_range(TAPS):
            inputs = _load(current + (tap - KEPT) * x_stride, wanted, WIDTH, GATED)
            total += inputs.to(tl.float32) * tl.load(weight + tap * WIDTH + channels, inside, 0.0)
        total = _finished(total, current, wanted, WIDTH, GATED)
        tl.store(out + tokens * WIDTH + channels, total, wanted)
    else:
        start = tl.load(starts + program).to(tl.int64)
        length = tl.load(starts + program + 1) - start
        accepted = count_of(accepted_counts, program)
        if length + accepted > 0:
            source = tl.load(sources + program).to(tl.int64)
            target = tl.load(targets + program).to(tl.int64)
            history_end = histories + source * state_stride + (KEPT + accepted) * WIDTH + channels
            earliest = tl.where(source < 0, 0, -KEPT)
            sequence = x + start * x_stride + channels, x_stride, history_end, earliest
            own = (rows < length) & inside
            for tap in tl.static_range(TAPS):
                window = _input(rows + (tap - KEPT), own, *sequence, WIDTH, GATED).to(tl.float32)
                total += window * tl.load(weight + tap * WIDTH + channels, inside, 0.0)
            total = _finished(total, x + (start + rows) * x_stride + channels, own, WIDTH, GATED)
            tl.store(out + (start + rows) * WIDTH + channels, total, own)
            num_kept = KEPT + count_of(draft_counts, program)
            kept = (rows < num_kept) & inside
            latest = _input(rows + (length - num_kept), kept, *sequence, WIDTH, GATED)
            tl.debug_barrier()  # The target may be the source, which other threads read.
            tl.store(histories + target * state_stride + rows * WIDTH + channels, latest, kept)
