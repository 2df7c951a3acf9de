"""Takes a rank's part from a stored tensor. What it leaves of a mapped file is never read."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octavo.loading.shard import CannotSplit, Shard, Split, Width
from octavo_kernels import Format, Quantized
from octavo_kernels.dense.formats import FP8_BLOCK
from octavo_kernels.dense.quantized import Matrix


def split_channels(shard: Shard, count: int, format: Format | None) -> Split:
    """An MLP's inner channels, which are the inputs of a projection stored in `format`."""
    run = max(format.group_size if format else 0, Format.MXFP4.group_size)  # which aligns any rows
    # Ranks may share an FP8 block, each with a copy of its scale. None then straddles two.
    while format is not Format.MXFP4 and run > 1 and count < run * shard.num_ranks:
        run //= 2
    return shard.in_runs(count, run, "inner channels")


def check_scales_follow(name: str, inputs: Width, format: Format | None) -> None:
    """A rank's inputs must be whole blocks of scales, or lie inside one."""
    if isinstance(inputs, Split) and format and format.group_size == FP8_BLOCK:
        is_last = inputs.spans[-1].stop == inputs.whole
        if inputs.held % FP8_BLOCK and FP8_BLOCK % inputs.held and not is_last:
            raise CannotSplit(f"{name} would be cut inside its FP8 blocks")


def cut(value: Matrix, shape: Sequence[Width]) -> Matrix:
    """Dimensions beyond `shape` stay whole."""
    for dim, width in enumerate(shape):
        if not isinstance(width, Split) or width.held == width.whole:
            continue
        if isinstance(value, Tensor):
            value = _take(value, dim, width.spans)
        elif dim < len(value.shape) - 1:
            codes = _take(value.codes.view(torch.uint8), dim, width.spans)
            value = Quantized(codes.view(value.codes.dtype), _take(value.scales, dim, width.spans))
        else:
            value = _take_inputs(value, *width.spans)
    return value


def _take(tensor: Tensor, dim: int, spans: Sequence[range]) -> Tensor:
    parts = [tensor.narrow(dim, span.start, len(span)) for span in spans]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _take_inputs(matrix: Quantized, span: range) -> Quantized:
    per_code, per_scale = {
        Format.FP8_ROWS: (1, matrix.shape[-1]),
        Format.FP8_BLOCKS: (1, FP8_BLOCK),
        Format.MXFP4: (2, Format.MXFP4.group_size),
    }[matrix.format]
    return Quantized(
        matrix.codes[..., span.start // per_code : span.stop // per_code],
        matrix.scales[..., span.start // per_scale : -(-span.stop // per_scale)],
    )
