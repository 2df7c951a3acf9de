"""LoRA's two products against float64, with NaN wherever an adapter has no weights."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from compiling import ADA, HOPPER, SHARED_KIB, compile_for
from kernel_checks import (
    DEVICE,
    DTYPES,
    HALF,
    INTERPRETED,
    assert_near,
    ints,
    randn,
    reference_norm,
)
from octavo_kernels import (
    NO_ADAPTER,
    LoraPlan,
    LoraWeights,
    Norm,
    Quantized,
    lora_expand,
    lora_gemv,
    lora_shrink,
    overlapped_launches,
    suits_lora_gemv,
)


def filled(ranks_by_slot, in_width, widths, dtype):
    """The weights, and each slot's whole change to the projection, in float64."""
    most = max(map(max, ranks_by_slot))
    weights = LoraWeights.empty(len(ranks_by_slot), most, in_width, widths, dtype, DEVICE)
    weights.a.fill_(torch.nan), weights.b.fill_(torch.nan)
    changes = []
    for slot, ranks in enumerate(ranks_by_slot):
        parts = [
            (
                randn(rank, in_width, dtype=dtype, scale=in_width**-0.5),
                randn(width, rank, dtype=dtype, scale=max(rank, 1) ** -0.5),
            )
            for rank, width in zip(ranks, widths, strict=True)
        ]
        weights.fill(slot, [part if len(part[0]) else None for part in parts])
        changes.append(torch.cat([b.double() @ a.double() for a, b in parts]))
    return weights, changes


def adapted(x, base, weights, slots, invariant=False, **options):
    plan = LoraPlan(ints(LoraPlan.on_host(slots, len(weights.ranks), invariant)))
    with overlapped_launches():
        return lora_expand(lora_shrink(x, weights, plan), weights, plan, base.clone(), **options)


def expected_of(x, base, changes, slots):
    expected = base.double()
    for slot, change in enumerate(changes):
        tokens = torch.from_numpy(slots == slot).to(DEVICE)
        expected[tokens] += x[tokens].double() @ change.T
    return expected


def random_slots(num_tokens, num_slots):
    slots = np.random.default_rng(num_tokens).integers(NO_ADAPTER, num_slots, num_tokens)
    slots[0] = 0
    return slots


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("num_tokens", "in_width"), [(1, 1300), (37, 84), (260, 2200)])
def test_each_token_gets_its_own_adapter(num_tokens, in_width, dtype):
    widths = (136, 40, 7)
    weights, changes = filled([(8, 0, 33), (16, 16, 16), (0, 0, 0)], in_width, widths, dtype)
    x = randn(num_tokens, in_width + 8, dtype=dtype)[:, :in_width]
    base, slots = randn(num_tokens, sum(widths), dtype=dtype), random_slots(num_tokens, 3)
    actual = adapted(x, base, weights, slots)
    assert_near(actual, expected_of(x, base, changes, slots), dtype)
    plain = torch.from_numpy(np.isin(slots, (NO_ADAPTER, 2))).to(DEVICE)
    assert torch.equal(actual[plain], base[plain])


@pytest.mark.parametrize("num_tokens", [5, 270])
@pytest.mark.parametrize(
    ("widths", "gated"), [((136, 136), True), ((272,), True), ((150,), False)], ids=str
)
def test_the_activation_follows_the_sum(widths, gated, num_tokens):
    weights, changes = filled([[4] * len(widths), [32] * len(widths)], 64, widths, HALF)
    x, base = randn(num_tokens, 64, dtype=HALF), randn(num_tokens, sum(widths), dtype=HALF)
    slots = random_slots(num_tokens, 2)
    expected = expected_of(x, base, changes, slots)
    gate, up = expected.chunk(2, 1) if gated else (expected, 1)
    actual = adapted(x, base, weights, slots, activation="silu", gated=gated)
    assert_near(actual, F.silu(gate) * up, HALF)


@pytest.mark.skipif(DEVICE == "cpu" and not INTERPRETED, reason="it has no twin")
@pytest.mark.parametrize("slot", [NO_ADAPTER, 0, 1])
@pytest.mark.parametrize(
    ("in_width", "widths", "form"),
    [(84, (20, 6, 7), "layer norm"), (1024, (24, 24), "gated"), (9000, (10,), "residual")],
)
def test_one_token_in_the_gemv(in_width, widths, form, slot):
    weights, changes = filled(
        [(8, 0, 40)[: len(widths)], [16] * len(widths)], in_width, widths, HALF
    )
    x, bias = randn(1, in_width, dtype=HALF), randn(sum(widths), dtype=HALF)
    weight = randn(sum(widths), in_width, dtype=HALF, scale=in_width**-0.5)
    gain, shift = randn(2, in_width, dtype=HALF)
    options = {
        "layer norm": {"norm": Norm(gain, 1e-5, shift.clone(), centered=True)},
        "gated": {"norm": Norm(gain, 1e-5), "activation": "silu", "gated": True},
        "residual": {"residual": randn(1, sum(widths), dtype=HALF)},
    }[form]
    if form == "gated":
        weight = Quantized.nearest(weight)
    exact = weight.dequantize(torch.float32).double() if form == "gated" else weight.double()
    inputs, slots = reference_norm(x, options["norm"]) if "norm" in options else x, np.array([slot])
    expected = expected_of(inputs, inputs.double() @ exact.T + bias, changes, slots)
    expected += options.get("residual", 0)
    if form == "gated":
        expected = F.silu(expected[:, :24]) * expected[:, 24:]
    plan = LoraPlan(ints(LoraPlan.on_host(slots, 2)))
    assert suits_lora_gemv(x, weight, weights)
    with overlapped_launches():
        assert_near(lora_gemv(x, weight, bias, weights, plan, **options), expected, HALF)


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [1, 32, 3000])
@pytest.mark.parametrize(("in_width", "widths"), [(4096, (4096, 1024, 1024)), (14336, (4096,))])
def test_real_widths(in_width, widths, num_tokens):
    ranks = [[rank] * len(widths) for rank in (16, 8, 64, 128)]
    weights, changes = filled(ranks, in_width, widths, HALF)
    x, base = randn(num_tokens, in_width, dtype=HALF), randn(num_tokens, sum(widths), dtype=HALF)
    slots = random_slots(num_tokens, 4)
    assert_near(adapted(x, base, weights, slots), expected_of(x, base, changes, slots), HALF)


@pytest.mark.gpu
def test_a_tokens_bits_do_not_depend_on_the_batch():
    weights, _ = filled([[16, 16], [32, 32]], 4096, (512, 512), HALF)
    x, base, slots = (
        randn(300, 4096, dtype=HALF),
        randn(300, 1024, dtype=HALF),
        random_slots(300, 2),
    )
    options = {"invariant": True, "activation": "silu", "gated": True}
    few, many = (adapted(x[-n:], base[-n:], weights, slots[-n:], **options) for n in (7, 300))
    assert torch.equal(few, many[-7:])


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(-1, 5), st.integers(1, 90)), min_size=1, max_size=12))
def test_a_plan_holds_each_token_once_under_its_slot(runs):
    slots = np.repeat(*np.array(runs).T)
    tiles = LoraPlan.on_host(slots, 6)
    assert tiles.shape == LoraPlan.shape(len(slots), 6)
    found = sorted(
        (token, slot) for slot, *tokens in tiles.tolist() for token in tokens if token >= 0
    )
    assert found == list(enumerate(slots.tolist()))


def test_refusals_name_the_argument():
    weights, _ = filled([[8, 8]], 32, (16, 48), torch.float32)
    plan = LoraPlan(ints(LoraPlan.on_host(np.zeros(2, int), 1)))
    with pytest.raises(ValueError, match="token_slots"):
        LoraPlan.on_host(np.array([1]), 1)
    with pytest.raises(ValueError, match=r"weights\.a"):
        lora_shrink(randn(2, 33), weights, plan)
    shrunk = lora_shrink(randn(2, 32), weights, plan)
    with pytest.raises(ValueError, match="shrunk"):
        lora_expand(shrunk, weights, plan, randn(3, 64))
    with pytest.raises(ValueError, match="halves"):
        lora_expand(shrunk, weights, plan, randn(2, 64), activation="silu", gated=True)


@pytest.mark.parametrize(
    "shapes",
    [[((17, 32), (8, 17))], [((4, 1), (8, 4))], [((4, 32), (8, 1))], [((4, 32), (8, 4))] * 2],
    ids=["rank", "a", "b", "parts"],
)
def test_an_adapter_that_does_not_fit_leaves_its_slot_as_it_was(shapes):
    weights, _ = filled([[0], [16]], 32, (8,), torch.float32)
    with pytest.raises(ValueError, match=r"^parts"):
        weights.fill(0, [(randn(*a), randn(*b)) for a, b in shapes])
    assert weights.ranks.tolist() == [0, 16]


@pytest.mark.compiles
@pytest.mark.parametrize(("gpu", "dtype"), [(HOPPER, torch.bfloat16), (ADA, torch.float32)])
def test_compiles_within_shared_memory(gpu, dtype, monkeypatch):
    compiled, meta = compile_for(gpu, monkeypatch), torch.device("meta")
    weights = LoraWeights.empty(8, 64, 4096, (1024, 1024), dtype, meta)
    for count in (1, 1000):
        x, base = (torch.empty(count, width, dtype=dtype, device=meta) for width in (4096, 2048))
        plan = LoraPlan(torch.empty(LoraPlan.shape(count, 8), dtype=torch.int32, device=meta))
        shrunk = lora_shrink(x, weights, plan)
        lora_expand(shrunk, weights, plan, base, activation="silu", gated=True)
    assert len(compiled) == 4
    assert max(kernel.metadata.shared for kernel in compiled) <= SHARED_KIB[gpu.architecture] << 10
