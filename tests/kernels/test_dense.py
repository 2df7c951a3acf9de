"""Norms, activations and projections against float64 maths."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compiling import HOPPER, SHARED_KIB, compile_for
from dense_references import (
    ACTIVATIONS,
    FORMATS,
    in_quickest_order,
    random_matrix,
    reference_activation,
    rounded_to_fp8,
)
from kernel_checks import DEVICE, DTYPES, HALF, INTERPRETED, assert_near, randn, reference_norm
from octavo_kernels import (
    Format,
    Norm,
    Quantized,
    activate,
    add_branches,
    add_normalized,
    allocate_weight,
    batch_invariant,
    linear,
    normalize,
    overlapped_launches,
)
from octavo_kernels.dense.cpu import prepack_weight
from octavo_kernels.dense.fp8_inputs import prepare_inputs
from octavo_kernels.launching import gpu_of

FUSIONS = {
    "plain": {},
    "qkv": {"norm": "rms", "bias": True},
    "output": {"residual": True},
    "gated": {"norm": "rms", "activation": "silu", "gated": True},
    "biased-gated": {"bias": True, "activation": "gelu_tanh", "gated": True, "residual": True},
    "limited": {"bias": True, "activation": "swiglu_oai", "gated": True, "limit": 0.7},
    "layer-norm": {"norm": "layer", "bias": True, "activation": "gelu"},
    "logits": {"norm": "rms", "out_dtype": torch.float32},
}


def make_norm(kind, width, dtype):
    bias = randn(width, dtype=dtype) if kind == "layer" else None
    return Norm(randn(width, dtype=dtype), 1e-2, bias, centered=kind == "layer")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["rms", "layer"])
@pytest.mark.parametrize("width", [13, 4096])
def test_normalize(width, kind, dtype):
    x, norm = (randn(7, width + 3, dtype=dtype) + 1)[:, :width], make_norm(kind, width, dtype)
    assert_near(normalize(x, norm), reference_norm(x, norm), dtype)

    residual = randn(7, width, dtype=dtype)
    total = x.double() + residual
    assert_near(normalize(x, norm, residual), reference_norm(total, norm), dtype)
    assert_near(residual, total, dtype)


@pytest.mark.skipif(DEVICE != "cpu" or INTERPRETED, reason="the twin alone is plain PyTorch")
def test_the_norms_twin_takes_gradients_and_meta_tensors():
    x, norm = randn(128, 256).requires_grad_(), make_norm("rms", 256, torch.float32)
    ours, theirs = (
        torch.autograd.grad(f(x, norm).sum(), x)[0] for f in (normalize, reference_norm)
    )
    assert_near(ours, theirs.double(), torch.float32)
    assert normalize(x[:2].detach().to("meta"), Norm(norm.weight.to("meta"), 1e-5)).is_meta


@pytest.mark.parametrize("scaled", [False, True])
def test_add_normalized_with_a_float32_weight(scaled):
    x, residual, norm = randn(5, 70, dtype=HALF), randn(5, 70, dtype=HALF), Norm(randn(70), 1e-2)
    scale = randn(1, dtype=HALF) if scaled else None
    expected = (residual + reference_norm(x, norm)) * (scale if scaled else 1)
    assert add_normalized(x, norm, residual, scale) is residual
    assert_near(residual, expected, HALF)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "scaled"), [(70, False), (2816, True)])
def test_add_branches(width, scaled, dtype):
    a, b = randn(5, width + 8, dtype=dtype, scale=30.0)[:, :width], randn(5, width, dtype=dtype)
    first, second, last = (Norm(randn(width, dtype=dtype), eps) for eps in (100.0, 0.5, 1e-2))
    residual, scale = randn(5, width, dtype=dtype), randn(1, dtype=dtype) if scaled else None
    total = reference_norm(a, first) + reference_norm(b, second)
    expected = (residual + reference_norm(total, last)) * (scale if scaled else 1)
    assert add_branches((a, first), (b, second), last, residual, scale) is residual
    assert_near(residual, expected, dtype)
    with pytest.raises(ValueError, match="must be an RMS norm"):
        add_branches((a, first), (b, make_norm("layer", width, dtype)), last, residual)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name])
def test_activate(activation, gated, dtype):
    x = randn(3, 2600, dtype=dtype, scale=3.0)
    expected = reference_activation(x.double(), activation, gated)
    assert_near(activate(x, activation, gated=gated), expected, dtype)


def check_linear(
    rows, out_width, in_width, dtype, format=None, norm=None, bias=False, residual=False, **options
):
    x = randn(rows, in_width, dtype=dtype)
    weight, values = random_matrix(format, out_width, in_width, dtype=dtype)
    weight = in_quickest_order(weight, dtype)
    norm = norm and make_norm(norm, in_width, dtype)
    bias = randn(out_width, dtype=dtype) if bias else None
    expected = (reference_norm(x, norm) if norm else x.double()) @ values.T
    expected += 0 if bias is None else bias
    expected = reference_activation(expected, *map(options.get, ["activation", "gated", "limit"]))
    residual = randn(*expected.shape, dtype=dtype) if residual else None
    expected += 0 if residual is None else residual
    if x.is_cuda:
        torch.cuda.synchronize()
    with overlapped_launches():
        actual = linear(x, weight, bias, norm=norm, residual=residual, **options)
    assert actual.dtype == options.get("out_dtype", dtype)
    assert residual is None or actual is residual
    assert_near(actual, expected, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize("rows", [1, 7, 30, 33, 300])
@pytest.mark.parametrize("fusion", FUSIONS)
def test_linear(fusion, rows, dtype):
    widths = (150, 320) if FUSIONS[fusion].get("residual") else (330, 192)
    check_linear(rows, *widths, dtype, **FUSIONS[fusion])


@pytest.mark.skipif(DEVICE != "cpu" or INTERPRETED, reason="only a CPU packs weights")
@pytest.mark.parametrize("rows", [1, 2, 17, 300])
@pytest.mark.parametrize("scale", [1.0, 1e-7, 1e6], ids=["usual", "below-float16", "above-float16"])
@pytest.mark.parametrize(
    ("stored", "dtype"),
    [
        (torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, torch.float32),
        (torch.float16, torch.float32),
        (torch.float32, torch.float32),
    ],
)
def test_packing_a_weight_loses_nothing(stored, dtype, scale, rows):
    x, bias = randn(rows, 203, dtype=dtype, scale=1 / scale)[:, :199], randn(75, dtype=dtype)
    weight = allocate_weight(75, 199, dtype, x.device)
    weight.copy_(randn(75, 199, dtype=stored, scale=0.05).float() * scale)
    expected = x.double() @ weight.double().T + bias
    assert_near(linear(x, prepack_weight(weight), bias), expected, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 2, 16, 24, 32, 64, 128, 384])
@pytest.mark.parametrize(
    ("fusion", "out_width", "in_width"),
    [
        ("qkv", 6144, 4096),
        ("gated", 28672, 4096),
        ("output", 4096, 14336),
        ("logits", 151936, 1024),
    ],
)
def test_linear_at_real_widths(fusion, out_width, in_width, rows):
    check_linear(rows, out_width, in_width, torch.bfloat16, **FUSIONS[fusion])


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, Format.FP8_BLOCKS, Format.MXFP4, FORMATS["int8"]])
@pytest.mark.parametrize("in_width", [2560, 5120, 12288, 18944, 28672])
def test_one_token_in_each_kind_of_tile(in_width, format):
    check_linear(1, 1000, in_width, torch.bfloat16, format, **FUSIONS["output"])
    check_linear(1, min(2 * in_width, 12800), in_width, torch.bfloat16, format, **FUSIONS["gated"])


@pytest.mark.gpu
@pytest.mark.parametrize("fusion", ["output", "layer-norm", "logits"])
def test_long_sums_for_few_tokens(fusion):
    check_linear(5, 1100, 8704, torch.bfloat16, **FUSIONS[fusion])  # folded on Hopper


@pytest.mark.parametrize(
    ("rows", "fusion", "dtype"),
    [
        (1, "biased-gated", HALF),
        (1, "qkv", torch.float32),
        (7, "limited", torch.float16),
        (7, "qkv", torch.float32),
        (70, "output", HALF),
        (300, "gated", HALF),
    ],
)
@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_quantized_weights(format, rows, fusion, dtype):
    check_linear(rows, 208, 320, dtype, format, **FUSIONS[fusion])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16, 128, 1100])
@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize(("fusion", "shape"), [("gated", (4224, 2816)), ("output", (4096, 14336))])
def test_quantized_weights_at_real_widths(fusion, shape, format, rows):
    check_linear(rows, *shape, torch.bfloat16, format, **FUSIONS[fusion])


NIBBLES = {name: format for name, format in FORMATS.items() if format.codes_per_byte == 2} | {
    "awq": Format("int4", 128, "float16", has_zeros=True),
    "int4-256": Format("int4", 256),
}
# Rows that end inside a group, a span and a pass, and matrices with several tiles for a program.
NIBBLE_SHAPES = {
    "plain": (16, 32),
    "layer-norm": (20000, 1056),
    "qkv": (7168, 5120),
    "output": (8192, 8160),
    "limited": (9008, 2880),
    "biased-gated": (4112, 18944),
    "logits": (1200, 28672),
}


@pytest.mark.gpu
@pytest.mark.parametrize("fusion", NIBBLE_SHAPES)
@pytest.mark.parametrize("name", NIBBLES)
@pytest.mark.parametrize("counts", [[1], [2, 5, 8]], ids=["one", "few"])
def test_few_tokens_with_4_bit_weights(counts, name, fusion):
    dtype = torch.float16 if name == "awq" else torch.bfloat16
    for rows in counts:
        check_linear(rows, *NIBBLE_SHAPES[fusion], dtype, NIBBLES[name], **FUSIONS[fusion])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["int4", "int4-zeros"])
@pytest.mark.parametrize("shape", [(28672, 4096), (6144, 4096), (4096, 4096), (8192, 8192)])
def test_few_tokens_at_real_widths_repeat_their_bits(shape, name):
    weight, values = random_matrix(NIBBLES[name], *shape, dtype=HALF)
    weight, x = in_quickest_order(weight, HALF), randn(8, shape[1], dtype=HALF)
    first, *others = (linear(x, weight) for _ in range(100))
    assert_near(first, x.double() @ values.T, HALF)
    assert all(torch.equal(first, other) for other in others)
    assert_near(linear(x[:1].clone(), weight), x[:1].double() @ values.T, HALF)


@pytest.mark.gpu
def test_few_tokens_in_rows_that_are_not_aligned_and_lie_before_nan():
    weight, values = random_matrix(NIBBLES["int4"], 208, 320, dtype=HALF)
    weight = in_quickest_order(weight, HALF)
    for start in (0, 1):
        x = torch.full((8, 328), torch.nan, dtype=HALF, device=DEVICE)[:3, start : start + 320]
        x.copy_(randn(3, 320, dtype=HALF))
        assert_near(linear(x, weight), x.double() @ values.T, HALF)


@pytest.mark.compiles
@pytest.mark.parametrize(("name", "fusion"), list(zip(NIBBLES, NIBBLE_SHAPES, strict=True)))
def test_few_tokens_with_4_bit_weights_have_their_own_kernels_on_hopper(name, fusion, monkeypatch):
    compiled = compile_for(HOPPER, monkeypatch)
    (out_width, in_width), options = NIBBLE_SHAPES[fusion], FUSIONS[fusion]
    x = torch.empty(8, in_width, dtype=torch.bfloat16, device="meta")
    format = replace(NIBBLES[name], interleaved=True)
    weight = Quantized.empty(format, (out_width, in_width), x.device)
    gating = {key: options[key] for key in options.keys() & {"activation", "gated"}}
    for rows in (1, 8):
        linear(x[:rows], weight, norm=Norm(x[0], 1e-5), **gating)
    names = [kernel.name for kernel in compiled]
    assert names == ["_nibble_gemv_kernel", "_normalize_kernel", "_nibble_matmul_kernel"]
    assert all(kernel.metadata.shared <= SHARED_KIB[90] << 10 for kernel in compiled)
    # Both fetchers need it, and a race without it is too rare for a run to show.
    assert compiled[-1].asm["ptx"].count("fence.proxy.async") >= 2


@given(
    st.integers(1, 20000), st.integers(1, 2000), st.booleans(),
    st.sampled_from(list(NIBBLES.values())), st.integers(16, 144),
)  # fmt: skip
def test_any_4_bit_matrix_has_a_plan_for_few_tokens(tiles, runs, gated, format, num_sms):
    pytest.importorskip("triton")
    from octavo_kernels.dense.hopper.nibble_tiles import choose_plan

    plan, _ = choose_plan((16 * tiles, 32 * runs), gated, format, num_sms)
    assert plan.blocks * plan.rows <= 16 * tiles  # or the last program would start before row 0
    assert min(2, plan.passes) <= plan.stages <= plan.passes


@pytest.mark.parametrize("name", ["mxfp4", "int4-zeros"])
@pytest.mark.parametrize("rows", [1, 20])
def test_4_bit_codes_in_either_order(name, rows):
    weight, values = random_matrix(FORMATS[name], 48, 96, dtype=HALF)
    x, interleaved = randn(rows, 96, dtype=HALF), replace(weight.format, interleaved=True)
    assert_near(linear(x, weight), x.double() @ values.T, HALF)
    reordered = Quantized.empty(interleaved, weight.shape, x.device).copy_(weight)
    words = reordered.codes.view(torch.int16)
    assert torch.equal(words[:, 9] >> 8 & 15, weight.codes[:, (32 + 1 + 16) // 2].short() >> 4)
    assert_near(reordered.dequantize(torch.float32), values, torch.float32)


@pytest.mark.skipif(INTERPRETED, reason="only Hopper's kernel and the twin round their inputs")
@pytest.mark.parametrize("rows", [2, 30, 100, 700])
@pytest.mark.parametrize("shape", [(208, 320), (1024, 4096)])
@pytest.mark.parametrize("group_size", [0, 128])
def test_fp8_inputs(group_size, shape, rows):
    if DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper rounds its inputs")
    weight, values = random_matrix(Format("fp8", group_size, fp8_inputs=True), *shape, dtype=HALF)
    weight.scales[::3, 0], values[::3, : group_size or None] = 0, 0
    x, bias = randn(rows, shape[1], dtype=HALF), randn(shape[0], dtype=HALF)
    x[:, 0] = 251 / 32  # with a prime as the largest, no value falls halfway between two codes
    expected = reference_activation(rounded_to_fp8(x.double()) @ values.T + bias, "silu", True)
    assert_near(linear(x, weight, bias, activation="silu", gated=True), expected, HALF)
    sizes = 2.0 ** torch.randint(-20, 20, (rows, 1), device=DEVICE).to(HALF)
    assert torch.equal(linear(x * sizes, weight), linear(x, weight) * sizes)
    assert not linear(torch.zeros_like(x), weight).any()


@pytest.mark.skipif(DEVICE == "cpu" and not INTERPRETED, reason="the twin is `Quantized.nearest`")
@pytest.mark.parametrize(("width", "kind"), [(96, "layer"), (2880, "rms")])
def test_a_norm_rounds_to_fp8(width, kind):
    x, norm = randn(37, width + 8)[:, :width], make_norm(kind, width, torch.float32)
    actual = prepare_inputs(x, norm, True, gpu_of(x.device)).dequantize(torch.float32)
    expected = rounded_to_fp8(reference_norm(x, norm))
    assert torch.isclose(actual.double(), expected, rtol=1e-4).double().mean() > 0.999  # but ties


@pytest.mark.parametrize("rows", [1, 150])
@pytest.mark.parametrize("fusion", ["biased-gated", "logits"])
def test_batch_invariant_linear_is_right(fusion, rows):
    with batch_invariant():
        check_linear(rows, 144, 192, HALF, **FUSIONS[fusion])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fusion", "out_width", "in_width", "dtype"),
    [
        ("gated", 28672, 4096, torch.bfloat16),
        ("output", 4096, 14336, torch.bfloat16),
        ("logits", 50257, 768, torch.bfloat16),
        ("layer-norm", 3072, 768, torch.float16),
        ("biased-gated", 330, 200, torch.bfloat16),
    ],
)
def test_a_token_gets_the_same_bits_in_any_batch(fusion, out_width, in_width, dtype):
    options, x = dict(FUSIONS[fusion]), randn(8192, in_width, dtype=dtype)
    weight = randn(out_width, in_width, dtype=dtype, scale=in_width**-0.5)
    bias = randn(out_width, dtype=dtype) if options.pop("bias", False) else None
    norm = make_norm(options.pop("norm"), in_width, dtype) if "norm" in options else None
    width = out_width // (1 + options.get("gated", False))
    stream = randn(8192, width, dtype=dtype) if options.pop("residual", False) else None

    def project(rows):
        residual = None if stream is None else stream[rows].clone()
        with batch_invariant():
            return linear(x[rows].clone(), weight, bias, norm=norm, residual=residual, **options)

    together = project(slice(None))
    for count in (1, 2, 17, 64, 100, 256, 300, 513, 3000):
        rows = slice(1001, 1001 + count)
        assert torch.equal(project(rows), together[rows]), count


def test_no_rows():
    norm = make_norm("rms", 8, torch.float32)
    assert linear(randn(0, 8), randn(6, 8), norm=norm, activation="silu", gated=True).shape == (
        0,
        3,
    )


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("weight", lambda: linear(randn(2, 8), randn(4, 9))),
        ("weight", lambda: linear(randn(2, 8), randn(5, 8), activation="silu", gated=True)),
        ("bias", lambda: linear(randn(2, 8), randn(4, 8), randn(5))),
        ("residual", lambda: linear(randn(2, 8), randn(4, 8), residual=randn(2, 8))),
        ("out_dtype", lambda: linear(randn(2, 8), randn(4, 8), out_dtype=torch.float16)),
        ("norm.weight", lambda: normalize(randn(2, 8), Norm(randn(9), 1e-5))),
        ("activation", lambda: activate(randn(2, 8), "swoosh")),
        ("limit", lambda: activate(randn(2, 8), "silu", limit=7.0)),
        ("weight.codes", lambda: linear(randn(2, 8), Quantized.nearest(randn(4, 9)))),
        ("x", lambda: activate(randn(2, 8).double(), "silu")),
    ],
)
def test_refusals(name, call):
    with pytest.raises(ValueError, match=f"^{name} "):
        call()
