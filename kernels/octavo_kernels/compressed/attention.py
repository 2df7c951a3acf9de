"""Attention in which one row is key and value for all heads, and each token has its own rows."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import MAX_WINDOW, check_tensor
from octavo_kernels.compressed import gathered
from octavo_kernels.compressed.gathered import HIDDEN, Call
from octavo_kernels.compressed.rounding import Packing, unpack_rows
from octavo_kernels.compressed.rows import PagedRows, Ring, Source, check_queries, stored
from octavo_kernels.fp8 import FP8
from octavo_kernels.type_checks import checks_classes

MAX_VALUE_DIM, MAX_KEY_ONLY = 512, 64
_TWIN_ELEMENTS = 1 << 22


@checks_classes
def compressed_attention(
    q: Tensor,
    positions: Tensor,
    recent: PagedRows | Ring | Tensor,
    window: int,
    sinks: Tensor,
    *,
    sequences: Tensor | None = None,
    compressed: PagedRows | Tensor | None = None,
    ratio: int = 0,
    mask: Tensor | None = None,
    chosen: Tensor | None = None,
    rotated_dim: int = 0,
) -> Tensor:
    """DeepSeek-V4's attention: recent rows, compressed rows and a sink in one softmax.

    `q` and the result are [tokens, heads, width], `sinks` is fp32 [heads], and `positions` and
    `sequences` are int32 [tokens]. `sequences` names each token's row of the tables (by default
    the first); -1 marks padding, which gets zeros. A plain tensor holds one sequence's rows.

    Of the rows given, a token at position p sees the last `window` recent ones up to p, or all of
    those if `window` is 0, and the compressed ones below (p + 1) // `ratio`. The latter can be
    narrowed in one of two ways. `mask`, fp32 [tokens, rows], is added to the scaled logits, and
    hides a row with -1e20 or less. `chosen`, int32 [tokens, k], lists rows in any order; entries
    that are negative or not visible are skipped. A sink of -inf stands for none.

    A token whose own row is not in `recent`, or which sees more rows than `mask` has columns, is
    refused on a CPU. On a GPU its result is NaN.

    Rows have the dtype of `q`, or are uint8, packed by `store_rows` with this `rotated_dim`.
    """
    _check_choices(q, positions, sequences, chosen)
    num_tokens, heads, width = q.shape
    if width > MAX_VALUE_DIM:
        raise ValueError(f"q must be at most {MAX_VALUE_DIM} wide, not {width}")
    if window < 0:
        raise ValueError(f"window must be 0 or more, not {window}")
    window = window if window < MAX_WINDOW else 0
    check_tensor("sinks", sinks, (heads,), torch.float32, q.device)
    packed = stored(recent).dtype == torch.uint8
    packing = Packing.of(width, rotated_dim, q.dtype) if packed else None
    row, dtype = (packing.row_bytes, torch.uint8) if packing else (width, q.dtype)
    near, far = Source.of("recent", recent, row, dtype, q.device), None
    if compressed is None:
        if mask is not None or chosen is not None:
            raise ValueError("mask and chosen select among compressed rows, but there are none")
    elif ratio < 1:
        raise ValueError(f"compressed rows need a ratio of at least 1, not {ratio}")
    else:
        far = Source.of("compressed", compressed, row, dtype, q.device)
        if mask is not None:
            if chosen is not None:
                raise ValueError("give mask or chosen, not both")
            check_tensor("mask", mask, (num_tokens, None), torch.float32, q.device, strided_dims=1)
    return _attend(
        Call(
            q, positions, sequences, width, width**-0.5, near, window, sinks,
            far, ratio, mask, chosen, packing,
        )
    )  # fmt: skip


@checks_classes
def sparse_latent_attention(
    q: Tensor,
    positions: Tensor,
    rows: PagedRows | Tensor,
    chosen: Tensor,
    *,
    value_dim: int,
    scale: float,
    sequences: Tensor | None = None,
) -> Tensor:
    """DeepSeek-V3.2's attention over each token's `chosen` latent rows, up to its own position.

    `q` is [tokens, heads, width]. A row's first `value_dim` channels are its value, and the result
    is [tokens, heads, value_dim]. Rows have the dtype of `q`, or are FP8.
    The rest is as for `compressed_attention`.
    """
    _check_choices(q, positions, sequences, chosen)
    width = q.size(2)
    if not max(width - MAX_KEY_ONLY, 1) <= value_dim <= min(width, MAX_VALUE_DIM):
        raise ValueError(
            f"value_dim must be at most {MAX_VALUE_DIM}, and leave up to {MAX_KEY_ONLY} "
            f"of the {width} channels of q, not {value_dim}"
        )
    if not 0 < scale < math.inf:
        raise ValueError(f"scale must be positive and finite, not {scale}")
    far = Source.of("rows", rows, width, FP8 if stored(rows).dtype == FP8 else q.dtype, q.device)
    return _attend(
        Call(
            q, positions, sequences, value_dim, scale, None, 0, None,
            far, 1, None, chosen, None,
        )
    )  # fmt: skip


def _check_choices(
    q: Tensor, positions: Tensor, sequences: Tensor | None, chosen: Tensor | None
) -> None:
    check_queries(q, positions, sequences)
    if chosen is not None:
        check_tensor("chosen", chosen, (len(q), None), torch.int32, q.device)
        if not chosen.size(1):
            raise ValueError("chosen must have room for at least one row")


def _attend(call: Call) -> Tensor:
    out = call.q.new_empty(*call.q.shape[:2], call.value_dim)
    if len(out):
        if gpu := launching.gpu_of(out.device):
            gathered.attend(call, out, gpu)
        else:
            _twin(call, out)
    return out


def _twin(call: Call, out: Tensor) -> None:
    sequences = torch.zeros_like(call.positions) if call.sequences is None else call.sequences
    lengths = (call.positions + 1).where(sequences >= 0, 0)[:, None]
    # A source, each token's rows in it, which of them it sees, and their bias.
    lists: list[tuple[Source, Tensor, Tensor, Tensor | None]] = []
    if near := call.near:
        if ((sequences >= 0)[:, None] & ((lengths <= near.first) | (lengths > near.end))).any():
            raise ValueError(
                f"positions must lie among the rows of recent, {near.first} to {near.end - 1}"
            )
        reach = min(call.window or MAX_WINDOW, max(int(lengths.max()) - near.first, 0))
        indexes = lengths - 1 - torch.arange(reach)
        lists.append((near, indexes, indexes >= near.first, None))
    if far := call.far:
        visible = (lengths // call.ratio).clamp(max=far.end)
        every = torch.arange(int(visible.max())).expand(len(out), -1)
        indexes = every if call.chosen is None else call.chosen
        wanted = (indexes >= 0) & (indexes < visible)
        if call.mask is not None and call.mask.size(1) < every.size(1):
            raise ValueError(
                f"mask must have a column for each of the {every.size(1)} rows that a token sees, "
                f"not {call.mask.size(1)}"
            )
        bias = None if call.mask is None else call.mask[:, : every.size(1)]
        lists.append((far, indexes, wanted if bias is None else wanted & (bias > HIDDEN), bias))

    num_rows = sum(indexes.size(1) for _, indexes, _, _ in lists)
    step = max(_TWIN_ELEMENTS // max(num_rows * call.q.size(2), 1), 1)
    for start in range(0, len(out), step):
        part = slice(start, start + step)
        q = call.q[part].float() * call.scale
        sinks = torch.tensor(-math.inf) if call.sinks is None else call.sinks
        logits, values = [sinks.clamp(min=HIDDEN).expand(q.shape[:2])[..., None]], []
        for source, indexes, wanted, bias in lists:
            rows = _decoded(source.gather(sequences[part], indexes[part], wanted[part]), call)
            products = q @ rows.mT if bias is None else q @ rows.mT + bias[part, None]
            logits.append(products.masked_fill_(~wanted[part, None], -math.inf))
            values.append(rows[..., : call.value_dim])
        out[part] = torch.cat(logits, 2).softmax(2)[..., 1:] @ torch.cat(values, 1)


def _decoded(row_bytes: Tensor, call: Call) -> Tensor:
    if call.packing:
        return unpack_rows(row_bytes, call.value_dim, call.packing.rotated, call.q.dtype).float()
    return row_bytes.view(call.row_dtype).float()
