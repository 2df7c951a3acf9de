"""Routing and the mixture of experts against float64 maths, a token at a time."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compiling import GPUS, SHARED_KIB, compile_for
from dense_references import FORMATS, in_quickest_order, random_matrix, reference_activation
from kernel_checks import DEVICE, HALF, INTERPRETED, assert_near, ints, randn, reference_norm
from octavo_kernels import (
    Format,
    Norm,
    Quantized,
    Routing,
    mix_experts,
    mix_projections,
    overlapped_launches,
    route,
)

SCORES = {
    "softmax": lambda logits: logits.exp() / logits.exp().sum(),
    "sigmoid": lambda logits: 1 / (1 + (-logits).exp()),
    "sqrtsoftplus": lambda logits: logits.exp().log1p().sqrt(),
}
MIXED = {"plain": None} | {
    name: FORMATS[name] for name in ("fp8-rows", "fp8-blocks", "mxfp4", "nvfp4", "int4-zeros")
}
ROUTINGS = {
    "mixtral": lambda: (8, Routing(2)),
    "qwen": lambda: (60, Routing(5, renormalize=False)),
    "gemma": lambda: (128, Routing(8, expert_scales=randn(128))),
    "deepseek-v3": lambda: (
        60,
        Routing(4, "sigmoid", scale=2.5, bias=randn(60) - 1, groups=6, top_groups=2),
    ),
    "deepseek-v4": lambda: (384, Routing(6, "sqrtsoftplus", scale=1.5, bias=randn(384))),
}


def reference_route(logits, routing, chosen=None):
    """One token's weights, by expert."""
    scores = SCORES[routing.scoring](logits.double()).tolist()
    bias = [0] * len(scores) if routing.bias is None else routing.bias.tolist()
    merits, size = [a + b for a, b in zip(scores, bias, strict=True)], len(bias) // routing.groups
    starts = sorted(range(0, len(bias), size), key=lambda i: sum(sorted(merits[i : i + size])[-2:]))
    open_to = [start + i for start in starts[-routing.top_groups :] for i in range(size)]
    chosen = chosen or sorted(open_to, key=merits.__getitem__)[-routing.top_k :]
    factor = routing.scale / (sum(scores[e] for e in chosen) if routing.renormalize else 1)
    own = [1] * len(bias) if routing.expert_scales is None else routing.expert_scales.tolist()
    return {expert: scores[expert] * factor * own[expert] for expert in chosen}


@pytest.mark.parametrize("name", ROUTINGS)
def test_route(name):
    count, routing = ROUTINGS[name]()
    logits = randn(7, count + 1, scale=3.0)[:, :count]
    logits[3] -= 12
    logits[4], logits[5, ::2], logits[6] = torch.nan, torch.inf, -torch.inf
    chosen, weights = (each.tolist() for each in route(logits, routing))
    for token in range(4):
        expected = pytest.approx(reference_route(logits[token], routing), rel=1e-4)
        assert dict(zip(chosen[token], weights[token], strict=True)) == expected
    for experts in chosen:
        assert len(set(experts) & set(range(count))) == routing.top_k


@pytest.mark.parametrize("shared", ["plain", "gated"])
@pytest.mark.parametrize("name", ROUTINGS)
def test_route_adds_a_shared_expert(name, shared):
    count, routing = ROUTINGS[name]()
    logits = randn(3, count + (shared == "gated"), scale=3.0)
    chosen, weights = (each.tolist() for each in route(logits, routing._replace(shared=shared)))
    for row, experts, actual in zip(logits, chosen, weights, strict=True):
        gate = row[-1].double().sigmoid().item() if shared == "gated" else 1.0
        expected = reference_route(row[:count], routing) | {count: gate}
        assert dict(zip(experts, actual, strict=True)) == pytest.approx(expected, rel=1e-4)


def test_route_weighs_experts_that_are_given():
    logits, routing = randn(2, 10), Routing(3, "sqrtsoftplus", scale=1.5)
    given = [[9, 0, 4], [1, 2, 3]]
    chosen, weights = route(logits, routing, ints(given))
    assert chosen.tolist() == given
    for row, experts, actual in zip(logits, given, weights.tolist(), strict=True):
        expected = list(reference_route(row, routing, experts).values())
        assert actual == pytest.approx(expected, rel=1e-4)


def check_mix(chosen, count, width, inner, dtype, format=None, fused=False, poisoned=False):
    x, weights = randn(len(chosen), width, dtype=dtype), torch.rand(chosen.shape, device=DEVICE)
    gate_up, first = random_matrix(format, count, 2 * inner, width, dtype=dtype)
    down, second = random_matrix(format, count, width, inner, dtype=dtype)
    gate_up, down = (in_quickest_order(matrix, dtype) for matrix in (gate_up, down))
    biases = [randn(count, rows, dtype=dtype) * fused for rows in (2 * inner, width)]
    activation, limit = ("swiglu_oai", 1.5) if fused else ("silu", None)
    norm = Norm(randn(width, dtype=dtype), 1e-2) if fused else None
    inputs, expected = reference_norm(x, norm) if fused else x.double(), x.double() * fused
    for expert in range(count):
        rows = inputs @ first[expert].T + biases[0][expert]
        rows = reference_activation(rows, activation, True, limit) @ second[expert].T
        expected += (rows + biases[1][expert]) * (weights * (chosen == expert)).sum(1, True)
    sound = slice(1 if poisoned else 0, None)
    if poisoned:
        x[0] = weights[0] = torch.nan
    if x.is_cuda:
        torch.cuda.synchronize()
    with overlapped_launches():
        actual = mix_experts(
            x, chosen, weights, gate_up, down, *(biases if fused else ()),
            norm=norm, activation=activation, limit=limit, residual=x if fused else None,
        )  # fmt: skip
    assert (actual is x) == fused
    assert_near(actual[sound], expected[sound], dtype)


def random_choice(num_tokens, count, top_k):
    return ints(torch.rand(num_tokens, count).topk(top_k).indices)


@pytest.mark.parametrize(
    ("num_tokens", "dtype", "fused"),
    [(1, HALF, True), (1, torch.float32, False), (9, HALF, True), (70, torch.float16, False)],
)
@pytest.mark.parametrize("format", MIXED.values(), ids=MIXED)
def test_mix_experts(format, num_tokens, dtype, fused):
    chosen = random_choice(num_tokens, 5, 3)
    check_mix(chosen, 5, 160, 160 if format else 52, dtype, format, fused, num_tokens > 1)


@pytest.mark.parametrize("format", ["nvfp4", "int4-zeros"])
def test_only_one_of_the_two_matrices_is_interleaved(format, monkeypatch):
    """An inner width of 48 is too awkward for Hopper's matmul, so the plain one reads both."""
    monkeypatch.setattr(
        "octavo_kernels.dense.quantized._can_interleave", lambda _, shape, *__: shape[-1] % 32 == 0
    )
    check_mix(random_choice(3, 3, 2), 3, 160, 48, HALF, MIXED[format])


@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from([0, 1, 15, 16, 17, 32, 33]), min_size=9, max_size=9).filter(any))
def test_any_spread_of_tokens_over_experts(counts):
    experts = torch.arange(9).repeat_interleave(torch.tensor(counts))
    check_mix(ints(experts[torch.randperm(len(experts)), None]), 9, 32, 16, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [1, 16, 100, 250, 2100])
@pytest.mark.parametrize(
    ("format", "count", "top_k", "width", "inner"),
    [
        (None, 128, 8, 2048, 768),
        (Format.FP8_BLOCKS, 128, 8, 2048, 768),
        (Format.MXFP4, 8, 4, 2880, 2880),
        (FORMATS["int4-zeros"], 128, 8, 2816, 704),
    ],
)
def test_mix_experts_at_real_widths(format, count, top_k, width, inner, num_tokens):
    count = min(count, 32)  # the float64 weights are large
    chosen = random_choice(num_tokens, count, top_k)
    check_mix(chosen, count, width, inner, torch.bfloat16, format, format is Format.MXFP4)


@pytest.mark.parametrize("num_tokens", [1, 40])
def test_experts_that_square_a_relu(num_tokens):
    (up, first), (down, second) = (
        random_matrix(None, 3, *shape, dtype=HALF) for shape in ((96, 64), (64, 96))
    )
    x, chosen = randn(num_tokens, 64, dtype=HALF), random_choice(num_tokens, 3, 2)
    weights = torch.rand(chosen.shape, device=DEVICE)
    outputs = (x.double() @ first.mT).relu().square() @ second.mT
    expected = sum(outputs[e] * (weights * (chosen == e)).sum(1, True) for e in range(3))
    with overlapped_launches():
        assert_near(mix_experts(x, chosen, weights, up, down, activation="relu2"), expected, HALF)


def check_projections(num_tokens, shape, format, dtype):
    stack, exact = random_matrix(format, *shape, dtype=dtype)
    x, chosen = randn(num_tokens, shape[2], dtype=dtype), random_choice(num_tokens, shape[0], 4)
    weights = torch.rand(chosen.shape, device=DEVICE)
    outputs = torch.nn.functional.silu(x.double() @ exact.mT)
    expected = sum(outputs[e] * (weights * (chosen == e)).sum(1, True) for e in range(shape[0]))
    with overlapped_launches():
        actual = mix_projections(x, chosen, weights, in_quickest_order(stack, dtype))
    assert_near(actual, expected, dtype)


@pytest.mark.parametrize("num_tokens", [1, 20])
@pytest.mark.parametrize("format", ["plain", "int4-zeros"])
def test_mix_projections(format, num_tokens):
    check_projections(num_tokens, (5, 48, 128), MIXED[format], HALF)


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [1, 16, 250, 2100])
@pytest.mark.parametrize(
    ("format", "rows"), [("plain", 1024), ("plain", 128), ("fp8-blocks", 512), ("int4-zeros", 512)]
)
def test_mix_projections_at_real_widths(format, rows, num_tokens):
    check_projections(num_tokens, (64, rows, 2560), MIXED[format], torch.bfloat16)


def test_more_pairs_than_one_program_sorts():
    skewed = ints((torch.rand(700, 6) + torch.arange(6) / 8).topk(3).indices)
    check_mix(skewed, 7, 32, 32, HALF)


@pytest.mark.skipif(INTERPRETED, reason="only Hopper's kernel and the twin round their inputs")
@pytest.mark.parametrize("num_tokens", [5, 60, 200, 1500])
@pytest.mark.parametrize("group_size", [0, 128])
def test_experts_with_fp8_inputs(group_size, num_tokens):
    """Rounding twice hides nothing: a wrong scale for any token would be off by a factor."""
    format = Format("fp8", group_size, fp8_inputs=True)
    (gate_up, first), (down, second) = (
        random_matrix(format, 12, *shape, dtype=HALF) for shape in ((704, 320), (320, 352))
    )
    x = randn(num_tokens, 320, dtype=HALF) * 2 ** randn(num_tokens, 1, dtype=HALF)
    chosen, weights = random_choice(num_tokens, 12, 3), torch.rand(num_tokens, 3, device=DEVICE)
    expected = 0
    for expert in range(12):
        rows = reference_activation(x.double() @ first[expert].T, "silu", True) @ second[expert].T
        expected += rows * (weights * (chosen == expert)).sum(1, True)
    errors = mix_experts(x, chosen, weights, gate_up, down) - expected
    assert (errors.norm(dim=1) < 0.1 * expected.norm(dim=1)).all()


@pytest.mark.gpu
def test_a_graph_follows_new_logits():
    x, logits = randn(16, 128, dtype=HALF), randn(16, 8)
    matrices = [random_matrix(None, 8, *shape, dtype=HALF)[0] for shape in ((128, 128), (128, 64))]

    def mixed():
        with overlapped_launches():
            return [mix_experts(x[:n], *route(logits[:n], Routing(2)), *matrices) for n in (1, 16)]

    mixed()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = mixed()
    logits.normal_()
    graph.replay()
    assert all(map(torch.equal, replayed, mixed()))


@pytest.mark.compiles
@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run for real")
@pytest.mark.parametrize(
    ("gpu", "format"), [*zip(GPUS, [Format.FP8_BLOCKS, None, Format.MXFP4], strict=True)]
)
def test_compiles_within_shared_memory(gpu, format, monkeypatch):
    compiled = compile_for(gpu, monkeypatch)
    shapes = (4, 512, 256), (4, 256, 256)
    matrices = [random_matrix(format, *shape, dtype=torch.bfloat16)[0] for shape in shapes]
    for num_tokens in (1, 32, 128):
        routed = route(randn(num_tokens, 4), Routing(2, groups=2))
        mix_experts(x := randn(num_tokens, 256, dtype=torch.bfloat16), *routed, *matrices)
        if num_tokens == 32:
            mix_projections(x, *routed, matrices[0])
    assert max(kernel.metadata.shared for kernel in compiled) <= SHARED_KIB[gpu.architecture] << 10


def mix(gate_up=(3, 8, 32), down=(3, 32, 4), chosen=((0,), (1,)), format=None):
    first = randn(*gate_up) if format is None else Quantized.empty(format, gate_up, DEVICE)
    return mix_experts(randn(2, 32), ints(chosen), randn(2, 1), first, randn(*down))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("top_k", lambda: route(randn(2, 8), Routing(5, groups=2))),
        ("groups", lambda: route(randn(2, 8), Routing(2, groups=3))),
        ("scoring", lambda: route(randn(2, 8), Routing(2, "tanh"))),
        ("bias", lambda: route(randn(2, 8), Routing(2, bias=randn(7)))),
        ("gate_up", lambda: mix(gate_up=(8, 32))),
        ("gate_up.codes", lambda: mix(gate_up=(3, 8, 64), format=Format.MXFP4)),
        ("down", lambda: mix(down=(3, 32, 8))),
        ("chosen", lambda: mix(chosen=[[0]])),
    ],
)
def test_refusals(name, call):
    with pytest.raises(ValueError, match=f"^{name} "):
        call()
