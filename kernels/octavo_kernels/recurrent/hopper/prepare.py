"""The matrices and factors of `recurrent.chunks`, for one chunk and value head in each program."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from octavo_kernels.attention.softmax import LOG2_E
from octavo_kernels.language import let_next_kernel_start, wait_for_previous_kernel
from octavo_kernels.recurrent.batch import BATCH_ARGUMENTS, sequence_of
from octavo_kernels.recurrent.heads import Heads, head_columns, log_decay_and_strength, unit_scales
from octavo_kernels.tma import MATRIX_LAYOUT

CHUNK_TOKENS = 64
CHUNK, _LEVELS = gl.constexpr(CHUNK_TOKENS), gl.constexpr(CHUNK_TOKENS.bit_length() - 1)
SQUARE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CHUNK_TOKENS, 16]))
WHOLE_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_TOKENS = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))  # Each warp has all of them.


@gluon.jit
def operand(x: gl.tensor, DTYPE: gl.constexpr, PRODUCT: gl.constexpr) -> gl.tensor:
    """A product as the left side of the next one, in the registers that it already has."""
    return gl.convert_layout(x.to(DTYPE), gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)


@gluon.jit
def _product(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return warpgroup_mma(left, right, gl.zeros([CHUNK, CHUNK], gl.float32, SQUARE), use_acc=False)


@gluon.jit
def _shared(matrix: gl.tensor) -> gl.tensor:
    buffer = gl.allocate_shared_memory(matrix.dtype, matrix.shape, MATRIX_LAYOUT, matrix)
    fence_async_shared()
    return buffer


@gluon.jit
def _by_row(values: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, SQUARE))[:, None]


@gluon.jit
def _by_column(values: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(0, SQUARE))[None, :]


@gluon.jit
def _add_within_sequence(
    total: gl.tensor, sequence: gl.tensor, value: gl.tensor, next_sequence: gl.tensor
) -> gl.tuple:
    return gl.where(sequence == next_sequence, total + value, value), next_sequence


@gluon.jit
def _inverse_of_identity_minus(below: gl.tensor, apart: gl.tensor) -> gl.tensor:
    """Each level joins the inverses of pairs of diagonal blocks. No entry exceeds 1."""
    inverse = gl.where(apart == 0, 1.0, gl.where(apart == 1, below, 0.0))
    shared_below = _shared(below.to(gl.float16))
    for level in gl.static_range(1, _LEVELS):
        blocks = _shared(inverse.to(gl.float16))
        left = _product(operand(inverse, gl.float16, SQUARE), shared_below)
        corners = _product(operand(left, gl.float16, SQUARE), blocks)
        inverse = gl.where(apart >> level == 1, corners, inverse)
    return inverse


@gluon.jit
def _store_matrix(start: gl.tensor, matrix: gl.tensor) -> None:
    rows = gl.arange(0, CHUNK, gl.SliceLayout(1, WHOLE_ROWS))[:, None]
    cells = rows * CHUNK + gl.arange(0, CHUNK, gl.SliceLayout(0, WHOLE_ROWS))[None, :]
    rounded = matrix.to(start.dtype.element_ty)
    buffer = gl.allocate_shared_memory(rounded.dtype, rounded.shape, MATRIX_LAYOUT, rounded)
    gl.store(start + cells, buffer.load(WHOLE_ROWS))


@gluon.jit(do_not_specialize=BATCH_ARGUMENTS)
def hopper_delta_prepare_kernel(
    qkv: gl.tensor, qkv_stride: gl.tensor,
    a: gl.tensor, b: gl.tensor, a_log: gl.tensor, dt_bias: gl.tensor,
    a_stride: gl.tensor, b_stride: gl.tensor, matrices: gl.tensor, factors: gl.tensor,
    starts: gl.tensor, num_sequences: gl.tensor, HEADS: Heads, PDL: gl.constexpr,
) -> None:  # fmt: skip
    program = gl.program_id(0).to(gl.int64)
    head, base = gl.program_id(0) % HEADS.VALUE_HEADS, gl.program_id(0) // HEADS.VALUE_HEADS * CHUNK
    indices, num_tokens = gl.arange(0, CHUNK, _TOKENS), gl.load(starts + num_sequences)
    sequences = sequence_of(base + indices, starts, num_sequences)
    live, tokens = base + indices < num_tokens, (base + indices).to(gl.int64)
    # Where each token's sequence begins and ends within the chunk. Padding is one more sequence.
    first = gl.maximum(gl.load(starts + sequences) - base, 0)
    last = gl.minimum(gl.load(starts + sequences + 1, live, base + CHUNK) - base, CHUNK) - 1
    wait_for_previous_kernel(PDL)

    q_column, k_column, _ = head_columns(head, HEADS)
    own_rows = base + gl.arange(0, CHUNK, gl.SliceLayout(1, WHOLE_ROWS))[:, None]
    channels = gl.arange(0, HEADS.KEY_DIM, gl.SliceLayout(0, WHOLE_ROWS))[None, :]
    cells = qkv + own_rows.to(gl.int64) * qkv_stride + channels
    q = gl.load(cells + q_column, own_rows < num_tokens, 0.0)
    k = gl.load(cells + k_column, own_rows < num_tokens, 0.0)
    log_decay, strength = log_decay_and_strength(
        gl.load(a + tokens * a_stride + head, live, 0.0),
        gl.load(b + tokens * b_stride + head, live, 0.0),
        gl.load(a_log + head), gl.load(dt_bias + head),
    )  # fmt: skip
    q_scale, k_scale = unit_scales(q, k, HEADS.KEY_DIM)
    q, k = _shared(q), _shared(k)
    q_scale, k_scale = gl.convert_layout(q_scale, _TOKENS), gl.convert_layout(k_scale, _TOKENS)
    so_far = gl.associative_scan((log_decay * LOG2_E, sequences), 0, _add_within_sequence)[0]
    factors += program * (4 * CHUNK) + indices
    gl.store(factors, gl.exp2(so_far) * q_scale)
    gl.store(factors + CHUNK, gl.exp2(so_far) * k_scale)
    gl.store(factors + 2 * CHUNK, gl.exp2(gl.gather(so_far, last, 0) - so_far) * k_scale)
    gl.store(factors + 3 * CHUNK, gl.exp2(so_far))

    rows = gl.arange(0, CHUNK, gl.SliceLayout(1, SQUARE))[:, None]
    columns = gl.arange(0, CHUNK, gl.SliceLayout(0, SQUARE))[None, :]
    sees = (columns >= _by_row(first)) & (columns <= rows)
    decay = gl.where(sees, gl.exp2(_by_row(so_far) - _by_column(so_far)), 0.0)
    k_scales = _by_column(k_scale)
    matrices += program * (2 * CHUNK * CHUNK)
    attention = _product(q, k.permute((1, 0))) * _by_row(q_scale) * k_scales
    _store_matrix(matrices, gl.where(sees, attention * decay, 0.0))
    overlaps = _product(k, k.permute((1, 0))) * _by_row(-strength * k_scale) * k_scales
    # The inversion would spread one sequence's NaN to the others in the chunk.
    overlaps = gl.where(sees & (columns != rows) & (gl.abs(overlaps) < 2.0), overlaps, 0.0)
    corrections = _inverse_of_identity_minus(overlaps, rows ^ columns) * decay
    let_next_kernel_start(PDL)
    corrections = gl.where(sees, corrections * _by_column(strength), 0.0)
    _store_matrix(matrices + CHUNK * CHUNK, corrections)
