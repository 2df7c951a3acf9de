"""RoPE on its own, against complex float64 maths."""

from itertools import accumulate

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kernel_checks import DEVICE, DTYPES, HALF, INTERPRETED, assert_near, ints, randn
from octavo_kernels import Frequencies, RaggedPositions, apply_rope
from rope_reference import reference_rope

KERNELS_RUN = INTERPRETED or DEVICE == "cuda"
OPTIONS = ["adjacent", "last", "inverse", "in_place", "ragged", "computed", "head_major"]


@settings(max_examples=12 if KERNELS_RUN else 100)
@example(HALF, (32, 8), (128, 0), [(2, 131000), (1, 0)], {"computed"})
@example(HALF, (32, 8), (128, 0), [(3, 7)], {"in_place"})
@example(HALF, (20, 0), (64, 448), [(0, 1), (2, 5), (0, 0), (1, 9)], set(OPTIONS) - {"in_place"})
@given(
    dtype=st.sampled_from(DTYPES),
    heads=st.tuples(st.integers(1, 5), st.integers(0, 3)),
    widths=st.tuples(st.sampled_from([2, 6, 64]), st.sampled_from([0, 5, 32])),
    sequences=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 90)), min_size=1, max_size=5),
    chosen=st.sets(st.sampled_from(OPTIONS)),
)
def test_matches_reference(dtype, heads, widths, sequences, chosen):
    adjacent, last, inverse, in_place, ragged, computed, head_major = (o in chosen for o in OPTIONS)
    lengths, starts = zip(*sequences, strict=True)
    ids = ints([start + index for length, start in sequences for index in range(length)])
    room = randn(len(ids), sum(heads) + 1, sum(widths) + 16, dtype=dtype)
    if head_major:
        room = room.transpose(0, 1).contiguous().transpose(0, 1)
    before = room.clone()
    inputs = [x for x in room[:, 1:, 16:].split(heads, 1) if x.size(1)]
    frequencies = Frequencies.yarn(widths[0], 1e4, 8.0, 64).to(DEVICE)
    turns = ids[:, None] * frequencies.values * (-1 if inverse else 1)
    expected = [reference_rope(x, turns, adjacent, last, frequencies.magnitude) for x in inputs]

    outs = apply_rope(
        *inputs,
        positions=RaggedPositions(ints([0, *accumulate(lengths)]), ints(starts)) if ragged else ids,
        angles=frequencies if computed else frequencies.table(100, DEVICE),
        adjacent=adjacent, last=last, inverse=inverse, in_place=in_place,
    )  # fmt: skip

    for x, out, wanted in zip(inputs, outs, expected, strict=True):
        assert (out is x) == in_place and (out.dtype, out.shape) == (dtype, x.shape)
        if len(ids):
            assert_near(out, wanted, dtype)
    if in_place:
        before[:, 1:, 16:] = torch.cat(outs, 1)
    assert torch.equal(room, before)


@pytest.mark.parametrize("position", [-1, 10])
def test_position_outside_the_table_is_noticed(position):
    q, positions = randn(2, 2, 8), ints([9, position])
    table = Frequencies.plain(8).table(10, DEVICE)
    if KERNELS_RUN:
        (out,) = apply_rope(q, positions=positions, angles=table)
        assert out[0].isfinite().all() and out[1].isnan().all()
    else:
        with pytest.raises(ValueError, match=r"^positions must be from 0 to 9"):
            apply_rope(q, positions=positions, angles=table)


@pytest.mark.gpu
def test_reads_past_int32():
    room = torch.empty(3, 2**30 + 128, dtype=HALF, device=DEVICE)
    q = room[:, None, :128].copy_(randn(3, 1, 128))
    frequencies, ids = Frequencies.plain(128).to(DEVICE), ints([5, 6, 7])
    expected = reference_rope(q, ids[:, None] * frequencies.values)
    assert_near(apply_rope(q, positions=ids, angles=frequencies, in_place=True)[0], expected, HALF)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("q", {"q": randn(2, 16)}),
        ("q", {"q": randn(2, 2, 32)[..., ::2]}),
        ("k", {"k": randn(2, 1, 8)}),
        ("k", {"k": randn(2, 1, 16).expand(2, 3, 16), "in_place": True}),
        ("positions", {"positions": ints([0])}),
        ("positions.offsets", {"positions": RaggedPositions(ints([0, 2]), ints([0, 0]))}),
        ("angles", {"angles": randn(4, 7)}),
        ("angles", {"angles": Frequencies.plain(18).to(DEVICE)}),
    ],
)
def test_refuses(name, change):
    arguments = {"q": randn(2, 2, 16), "positions": ints([0, 1]), "angles": randn(4, 16)}
    with pytest.raises(ValueError, match=f"^{name} "):
        apply_rope(**arguments | change)
