"""Steps that keep records beside a state, for drafts or deferred writes, against plain steps."""

from itertools import accumulate, compress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_checks import DEVICE, HALF, INTERPRETED, assert_near, ints, randn
from octavo_kernels import (
    DeferredWrites,
    Drafts,
    StateBatch,
    batch_invariant,
    draft_updates_shape,
    gated_delta_rule,
    overlapped_launches,
    short_convolution,
)
from recurrent_inputs import PADDING, REAL, SMALL, delta_inputs, each_kernel
from state_steps import DRAFTING


def compare(actual, expected, dtype, exact):
    assert_near(actual, expected.double(), dtype)
    assert not exact or torch.equal(actual, expected)


def check_drafts(sizes, dtype, steps, exact=False):
    """Each step is the most drafts, and each sequence's tokens, drafts and those later accepted.

    The result must be that of steps without drafts, whose rejected tokens run on a spare state.
    """
    room, count, width = max(most for most, _ in steps), len(steps[0][1]), 2 * sizes[0] * sizes[2]
    width += sizes[1] * sizes[3]
    weight = randn(4, width, dtype=dtype)
    plain = randn(count + 1, 3, width, dtype=dtype), randn(count + 1, *sizes[1:]), None
    speculating = [
        torch.full((2 * count, *shape), torch.nan, dtype=kind, device=DEVICE)
        for shape, kind in (
            ((3 + room, width), dtype),
            (sizes[1:], torch.float32),
            (draft_updates_shape(room, *sizes[1:]), torch.float32),
        )
    ]
    speculating[0][:count, :3], speculating[1][:count] = plain[0][:count], plain[1][:count]
    lengths = [length for _, sequences in steps for length, _, _ in sequences]
    qkv, gates, (norm, gate) = delta_inputs(lengths, sizes, dtype)

    def run(pools, start, lengths, sources, targets, drafts=None):
        cut = slice(start, start + sum(lengths))
        short = max(lengths) <= 1 + (drafts.most if drafts else 0)
        batch = StateBatch(
            ints([0, *accumulate(lengths)]), ints(sources), ints(targets), short, drafts
        )
        own_gates = gates._replace(a=gates.a[cut], b=gates.b[cut])
        with overlapped_launches():
            mixed = short_convolution(qkv[cut], weight, pools[0], batch)
            return gated_delta_rule(
                mixed,
                own_gates,
                pools[1],
                batch,
                gated_norm=(norm, gate[cut]),
                draft_updates=pools[2],
            )

    start, sources, accepted = 0, list(range(count)), [0] * count
    for most, sequences in steps:
        lengths, counts, kept = zip(*sequences, strict=True)
        # Every other sequence moves to a new index, as it does when its state is saved.
        targets = [
            (i + count) % (2 * count) if lengths[i % count] and i % 2 else i for i in sources
        ]
        drafts = Drafts(ints(counts), ints(accepted), most)
        outputs = run(speculating, start, lengths, sources, targets, drafts).split(lengths)
        for i, (length, num_drafts, num_accepted) in enumerate(sequences):
            if length:
                compare(outputs[i], run(plain, start, [length], [i], [count]), dtype, exact)
                run(plain, start, [length - num_drafts + num_accepted], [i], [i])
            start += length
        sources, accepted = targets, kept
    assert not any(accepted)
    assert torch.equal(speculating[0][sources, :3], plain[0][:count])
    compare(speculating[1][sources], plain[1][:count], dtype, exact)


@each_kernel
def test_drafts(sizes):
    check_drafts(sizes, torch.float32 if sizes == SMALL else HALF, DRAFTING)


@pytest.mark.gpu
def test_batch_invariant_bits_do_not_depend_on_drafts():
    with batch_invariant():
        check_drafts(REAL, HALF, [(15, [(16, 15, 9)] * 4), *DRAFTING], exact=True)


@st.composite
def draft_steps(draw):
    def sequence(most):
        if draw(st.booleans()):
            return most + 1, most, draw(st.integers(0, most))
        return draw(st.integers(0, 20)), 0, 0

    mosts = draw(st.lists(st.integers(0, 5), min_size=1, max_size=4))
    steps = [(most, [sequence(most), sequence(most), (1, 0, 0)]) for most in mosts]
    return [*steps, (0, [(1, 0, 0)] * 3)]


@pytest.mark.skipif(INTERPRETED, reason="too slow")
@settings(max_examples=20)
@given(draft_steps())
def test_any_drafts(steps):
    check_drafts(SMALL, torch.float32, steps)


def check_deferred_writes(sizes, dtype, steps, room=3, exact=False):
    """Each step has each sequence's tokens, or DEFER. It must give what plain steps give."""
    count, shape = len(steps[0]), draft_updates_shape(room, *sizes[1:])
    states, records = randn(2 * count, *sizes[1:]), randn(2 * count, *shape).fill_(torch.nan)
    plain, sources, pending = states[:count].clone(), list(range(count)), [0] * count

    for step in [*steps, [1] * count]:
        defers = [each == DEFER and n < room for each, n in zip(step, pending, strict=True)]
        lengths = [abs(each) for each in step]
        # Every other sequence moves to a new index when it is written, as if to be saved.
        targets = [
            (i + count) % (2 * count) if step[i % count] > 0 and i % 2 else i for i in sources
        ]
        qkv, gates, gated_norm = delta_inputs(lengths, sizes, dtype)
        starts, before = ints([0, *accumulate(lengths)]), states.clone()
        batch = StateBatch(starts, ints(sources), ints(targets), max(lengths) <= 1)
        deferred = DeferredWrites(ints(defers), ints(pending))
        with overlapped_launches():
            actual = gated_delta_rule(
                qkv, gates, states, batch,
                gated_norm=gated_norm, draft_updates=records, deferred=deferred,
            )  # fmt: skip
        in_place = ints(range(count))
        batch = batch._replace(sources=in_place, targets=in_place)
        expected = gated_delta_rule(qkv, gates, plain, batch, gated_norm=gated_norm)
        compare(actual[:-PADDING], expected[:-PADDING], dtype, exact)
        unwritten = list(compress(sources, defers))
        assert torch.equal(states[unwritten], before[unwritten])
        sources, pending = targets, [(n + 1) * d for n, d in zip(pending, defers, strict=True)]
    compare(states[sources], plain, dtype, exact)


DEFER = -1
# Records fill their room, and are followed by a written token, by a prompt and by no token.
DEFERRING_STEPS = [
    [DEFER, DEFER, DEFER, DEFER],
    [DEFER, DEFER, 0, 1],
    [DEFER, 19, DEFER, DEFER],
    [DEFER, DEFER, 2, DEFER],
]


@each_kernel
def test_deferred_writes(sizes):
    check_deferred_writes(sizes, torch.float32 if sizes == SMALL else HALF, DEFERRING_STEPS)


@pytest.mark.gpu
def test_batch_invariant_bits_do_not_depend_on_deferred_writes():
    with batch_invariant():
        check_deferred_writes(REAL, HALF, DEFERRING_STEPS, exact=True)


@pytest.mark.skipif(INTERPRETED, reason="too slow")
@settings(max_examples=20)
@given(
    st.lists(st.tuples(*[st.just(DEFER) | st.integers(0, 5)] * 3).filter(any), min_size=1),
    st.integers(1, 4),
)
def test_any_deferred_writes(steps, room):
    check_deferred_writes(SMALL, torch.float32, steps, room)
