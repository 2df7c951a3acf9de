"""The short convolution and the gated delta rule against float64, one token at a time."""

from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from compiling import GPUS, SHARED_KIB, compile_for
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
    DeferredWrites,
    StateBatch,
    batch_invariant,
    draft_updates_shape,
    gated_delta_rule,
    overlapped_launches,
    short_convolution,
    sigmoid_gate,
)
from recurrent_inputs import PADDING, REAL, SMALL, delta_inputs, each_kernel, padded_tokens

AWKWARD = 2, 6, 24, 72
MIXED, DECODING = [1, 1, 70, 2, 0, 1, 33, 0], [1, 1, 1, 0]
if INTERPRETED:  # it is slow
    AWKWARD, MIXED = (1, 2, 24, 20), [1, 33, 2, 0]


def batch_and_pool(lengths, shape, dtype, gap=16):
    """In turn, sequences go on in place, start afresh, and fork from slot 0. The rest is NaN."""
    size, count = torch.Size(shape).numel(), len(lengths)
    pool = torch.empty_strided((count + 1, size), (size + gap, 1), dtype=dtype, device=DEVICE)
    pool = pool.unflatten(1, shape).fill_(torch.nan)
    targets = list(range(count, 0, -1))
    sources = [(target, -1, 0)[i % 3] for i, target in enumerate(targets)]
    for source in set(sources) - {-1}:
        pool[source] = randn(*shape, dtype=dtype)
    starts = ints([0, *accumulate(lengths)])
    return StateBatch(starts, ints(sources), ints(targets), max(lengths) <= 1), pool


def token_by_token(batch, pool, advance):
    """The outputs and the final pool. `advance(state, token)` returns a state and an output."""
    outputs, after, starts = [], pool.double(), batch.starts.tolist()
    for i, source in enumerate(batch.sources.tolist()):
        state = torch.zeros_like(after[0]) if source < 0 else pool[source].double()
        for token in range(starts[i], starts[i + 1]):
            state, output = advance(state, token)
            outputs.append(output)
        if starts[i] < starts[i + 1]:
            after[batch.targets[i]] = state
    return torch.stack(outputs), after


def check_convolution(lengths, width, taps, dtype, gap=16):
    batch, histories = batch_and_pool(lengths, (taps - 1, width), dtype, gap)
    x, weight = padded_tokens(lengths, width, dtype), randn(taps, width, dtype=dtype)

    def advance(history, token):
        window = torch.cat([history, x[token, None].double()])
        return window[1:], F.silu((window * weight).sum(0))

    expected, after = token_by_token(batch, histories, advance)
    with overlapped_launches():
        actual = short_convolution(x, weight, histories, batch)
    assert_near(actual[:-PADDING], expected, dtype)
    torch.testing.assert_close(histories.double(), after, rtol=0, atol=0, equal_nan=True)


def check_delta_rule(lengths, sizes, dtype, normed=True, change=None, gap=16):
    key_heads, value_heads, key_dim, value_dim = sizes
    batch, states = batch_and_pool(lengths, sizes[1:], torch.float32, gap)
    qkv, gates, (norm, gate) = delta_inputs(lengths, sizes, dtype)
    if change:
        change(qkv, gates)
    q, k, v = qkv.double().split([key_heads * key_dim] * 2 + [value_heads * value_dim], 1)
    q, k = (x.unflatten(1, (key_heads, 1, key_dim)) for x in (q, k))
    q, k = (x / (x.square().sum(3, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(value_heads // key_heads, 1) for x in (q, k))
    v = v.unflatten(1, (value_heads, 1, value_dim))
    rate = gates.a_log.double().exp() * F.softplus(gates.a.double() + gates.dt_bias)
    decay, strength = (x[..., None, None] for x in ((-rate).exp(), gates.b.double().sigmoid()))

    def advance(state, t):
        state = decay[t] * state
        state = state + strength[t] * k[t].mT * (v[t] - k[t] @ state)
        return state, (q[t] @ state)[:, 0] / key_dim**0.5

    expected, after = token_by_token(batch, states, advance)
    if normed:
        expected = reference_norm(expected, norm).flatten(1) * F.silu(gate[:-PADDING].double())
    with overlapped_launches():
        actual = gated_delta_rule(
            qkv, gates, states, batch, gated_norm=(norm, gate) if normed else None
        )
    sound = expected.flatten(1).isfinite().all(1)
    assert_near(actual[:-PADDING][sound], expected.flatten(1)[sound], dtype)
    unsound = after.isnan().flatten(1).any(1)
    assert torch.equal(states.isnan().flatten(1).any(1), unsound)
    assert_near(states[~unsound], after[~unsound], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("lengths", [MIXED, DECODING], ids=["mixed", "decoding"])
def test_convolution(lengths, dtype):
    check_convolution(lengths, *((600, 4) if dtype == torch.float32 else (7, 2)), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("lengths", [MIXED, DECODING], ids=["mixed", "decoding"])
def test_delta_rule(lengths, dtype):
    check_delta_rule(lengths, AWKWARD, dtype)


@pytest.mark.skipif(INTERPRETED, reason="too slow")
@settings(max_examples=25)
@given(st.lists(st.integers(0, 3) | st.integers(0, 70), max_size=6).filter(any))
def test_any_lengths_in_any_order(lengths):
    check_convolution(lengths, 600, 4, torch.float32)
    check_delta_rule(lengths, SMALL, torch.float32, normed=False)


@pytest.mark.skipif(INTERPRETED, reason="too slow")
def test_more_sequences_than_lanes():
    check_delta_rule([1, 2] + [0] * 1100 + [1, 2], SMALL, torch.float32, normed=False)


@each_kernel
def test_one_key_written_again_and_again(sizes):
    """The chunk's matrix is then as far from the identity as it can be."""

    def repeat(qkv, gates):
        width = 2 * sizes[0] * sizes[2]
        qkv[:-PADDING, :width] = qkv[0, :width].clone()
        gates.b.add_(4)
        gates.a_log.fill_(-8)

    check_delta_rule([61], sizes, HALF, change=repeat)


@each_kernel
def test_an_overflow_stays_in_its_sequence(sizes):
    def overflow(qkv, gates):
        qkv[5] = torch.inf
        gates.a[6] = gates.b[6] = torch.nan

    check_delta_rule([5, 4, 6], sizes, HALF, change=overflow)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "lengths",
    [[1500], [1] * 40 + [*range(2, 40), 300] + [0] * 50, [1] * 70 + [0] * 10],
    ids=["long", "many", "decoding"],
)
def test_at_real_sizes(lengths):
    check_convolution(lengths, 8192, 4, torch.bfloat16)
    check_delta_rule(lengths, REAL, torch.bfloat16)


def test_batch_invariant():
    with batch_invariant():
        check_delta_rule([1, 3, 0], SMALL, HALF)


@pytest.mark.gpu
def test_batch_invariant_bits_do_not_depend_on_the_cuts():
    qkv, gates, (norm, gate) = delta_inputs([100], REAL, torch.bfloat16)
    weight = randn(4, qkv.size(1), dtype=torch.bfloat16)

    def outputs(*ends):
        histories, states = qkv.new_empty(1, 3, qkv.size(1)), randn(1, *REAL[1:])
        for start, end in pairwise([0, *ends]):
            cut, source = slice(start, end), 0 if start else -1
            batch = StateBatch(ints([0, end - start]), ints([source]), ints([0]), end - start == 1)
            mixed = short_convolution(qkv[cut], weight, histories, batch)
            own_gates = gates._replace(a=gates.a[cut], b=gates.b[cut])
            yield gated_delta_rule(mixed, own_gates, states, batch, gated_norm=(norm, gate[cut]))

    with batch_invariant():
        assert torch.equal(*outputs(100), torch.cat([*outputs(7, 8, 9, 11, 80, 100)]))


@pytest.mark.gpu
def test_slots_past_int32():
    check_convolution([1, 9], 8192, 4, torch.bfloat16, gap=2**30)
    torch.cuda.empty_cache()
    for lengths in ([1, 9], [9, 1]):
        check_delta_rule(lengths, REAL, torch.bfloat16, gap=2**30)


@pytest.mark.parametrize(("gate_width", "gate_dtype"), [(1, torch.float32), (1100, HALF)])
def test_sigmoid_gate(gate_width, gate_dtype):
    x, gate = padded_tokens([3], 1100, HALF)[:3], padded_tokens([3], gate_width, gate_dtype)[:3]
    assert_near(sigmoid_gate(x, gate), x.double() * gate.double().sigmoid(), HALF)


def test_refusals_name_the_argument():
    batch, states = batch_and_pool([2], SMALL[1:], torch.float32)
    qkv, gates, (norm, gate) = delta_inputs([2], SMALL, torch.float32)
    for name, call in {
        "qkv": lambda: gated_delta_rule(qkv[:, 1:], gates, states, batch),
        "states": lambda: gated_delta_rule(qkv, gates, randn(1, 2, 256, 16), batch),
        "gates.b": lambda: gated_delta_rule(qkv, gates._replace(b=gates.b[1:]), states, batch),
        "gated_norm": lambda: gated_delta_rule(
            qkv, gates, states, batch, gated_norm=(norm._replace(centered=True), gate)
        ),
        "batch.starts": lambda: gated_delta_rule(
            qkv, gates, states, batch._replace(starts=ints([0]))
        ),
        "deferred": lambda: gated_delta_rule(
            qkv, gates, states, batch, deferred=DeferredWrites(ints([0]), ints([0]))
        ),
        "histories": lambda: short_convolution(qkv, randn(4, 64), randn(2, 4, 64), batch),
        "gate": lambda: sigmoid_gate(qkv, gate),
    }.items():
        with pytest.raises(ValueError, match=f"^{name} "):
            call()


@pytest.mark.compiles
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
def test_compiles_within_shared_memory(gpu, monkeypatch):
    compiled = compile_for(gpu, monkeypatch)
    batch, states = batch_and_pool([2], REAL[1:], torch.float32)
    qkv, gates, gated_norm = delta_inputs([2], REAL, torch.bfloat16)
    with overlapped_launches():
        for each in (batch, batch._replace(decode_only=True)):
            short_convolution(qkv, qkv.new_empty(4, 8192), qkv.new_empty(2, 3, 8192), each)
            gated_delta_rule(
                qkv, gates, states, each, gated_norm=gated_norm,
                draft_updates=states.new_empty(2, *draft_updates_shape(3, *REAL[1:])),
                deferred=DeferredWrites(ints([0]), ints([0])),
            )  # fmt: skip
        gated_delta_rule(qkv, gates, states, batch, gated_norm=gated_norm)
        sigmoid_gate(qkv, qkv)
    assert len(compiled) == 13
    assert max(kernel.metadata.shared for kernel in compiled) <= SHARED_KIB[gpu.architecture] << 10
