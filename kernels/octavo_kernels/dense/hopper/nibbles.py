"""Widens interleaved 4-bit codes to 16-bit weights, two in an instruction, without conversions.

An integer is put into the low bits of a float whose last place is worth 1. An FP4 code's bits go
to the sign, the lowest two of the exponent and the highest of the mantissa.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octavo_kernels.dense.formats import Format
from octavo_kernels.fp8 import from_fp8

# Those bits are worth 2^-126 of their code in bfloat16. The scale makes up 2^62 of that, and the
# finished sum this much.
FP4_SHORTFALL = gl.constexpr(2.0**64)
_FP4_BOOST = gl.constexpr(62)

# Multiplying copies a code to two places at once.
_SPREAD_FP4 = gl.constexpr("""{ .reg .b32 upper, code;
    shr.b32 upper, $4, 8;
    and.b32 code, $4, 0x000F000F; mul.lo.u32 code, code, 0x1040; and.b32 $0, code, 0x81C081C0;
    and.b32 code, $4, 0x00F000F0; mul.lo.u32 code, code, 0x104; and.b32 $1, code, 0x81C081C0;
    and.b32 code, upper, 0x000F000F; mul.lo.u32 code, code, 0x1040; and.b32 $2, code, 0x81C081C0;
    and.b32 code, upper, 0x00F000F0; mul.lo.u32 code, code, 0x104; and.b32 $3, code, 0x81C081C0;
}""")


@gluon.constexpr_function
def _integer_base(dtype: gl.dtype) -> int:
    """The bits of 128 in bfloat16, or of 1,024 in float16."""
    return 0x4300 if dtype == gl.bfloat16 else 0x6400


@gluon.constexpr_function
def _spread_integers(base: int) -> str:
    both = base * 0x10001
    steps = (
        f"shr.b32 code, $4, {4 * place}; lop3.b32 ${place}, code, 0x000F000F, {both}, 0xEA;"
        for place in range(4)
    )
    return f"{{ .reg .b32 code; {' '.join(steps)} }}"


@gluon.constexpr_function
def _four(dtype: gl.dtype) -> tuple[gl.dtype, ...]:
    return (dtype,) * 4


@gluon.constexpr_function
def _on_pairs(operation: str, dtype: gl.dtype) -> str:
    return f"{operation}.rn.{'bf16x2' if dtype == gl.bfloat16 else 'f16x2'} $0, $1, $2;"


@gluon.jit
def _apply(OPERATION: gl.constexpr, values: gl.tensor, terms: gl.tensor) -> gl.tensor:
    ASM: gl.constexpr = _on_pairs(OPERATION, values.dtype)
    return gl.inline_asm_elementwise(ASM, "=r,r,r", [values, terms], values.dtype, True, 2)


@gluon.constexpr_function
def scales_late(format: Format, piece: int) -> bool:
    """Where `piece` channels have one scale, it is less work to scale their sum than each."""
    return format.element == "int4" and format.group_size >= piece


@gluon.jit
def widened(
    words: gl.tensor, scales: gl.tensor, zeros: gl.tensor, like: gl.tensor, FORMAT: gl.constexpr
) -> gl.tensor:
    """The weights of `words` [rows, depth / 4], as `like` [rows, groups, members] is.

    If `scales` is None, the caller applies them.
    """
    DTYPE: gl.constexpr = like.dtype
    BASE: gl.constexpr = _integer_base(DTYPE)
    ROWS: gl.constexpr = words.shape[0]
    ASM: gl.constexpr = _SPREAD_FP4 if FORMAT.element == "fp4" else _spread_integers(BASE)
    a, b, c, d = gl.inline_asm_elementwise(ASM, "=&r,=&r,=&r,=&r,r", [words], _four(DTYPE), True, 2)
    values = gl.join(gl.join(a, c), gl.join(b, d)).reshape(ROWS, words.shape[1] // 8, 8, 4)
    values = values.permute(0, 1, 3, 2).reshape(like.shape)
    values = gl.convert_layout(values, like.type.layout, assert_trivial=True)
    if FORMAT.element == "int4":
        if FORMAT.has_zeros:
            origins = (zeros.to(gl.uint16) | BASE).to(gl.uint16)[:, :, None]
        else:
            origins = gl.full(like.shape, BASE | 8, gl.uint16, like.type.layout)
        values = _apply("sub", values, origins.to(DTYPE, bitcast=True))
    if FORMAT.group_size and scales is not None:
        values = _apply("mul", values, _factors(scales, DTYPE, FORMAT)[:, :, None])
    return values


@gluon.jit
def _factors(scales: gl.tensor, DTYPE: gl.constexpr, FORMAT: gl.constexpr) -> gl.tensor:
    BOOST: gl.constexpr = _FP4_BOOST if FORMAT.element == "fp4" else 0
    if FORMAT.scale_type == "e8m0" and gl.bfloat16 == DTYPE:
        factors = ((scales.to(gl.uint16) + BOOST) << 7).to(gl.uint16).to(DTYPE, bitcast=True)
    elif FORMAT.scale_type == "e4m3":
        factors = (from_fp8(scales).to(gl.float32) * 2.0**BOOST).to(DTYPE)
    elif BOOST:
        factors = (scales.to(gl.float32) * 2.0**BOOST).to(DTYPE)
    else:
        factors = scales.to(DTYPE)
    return factors
