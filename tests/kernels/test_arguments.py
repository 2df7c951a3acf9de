"""Every public op refuses an argument of the wrong class, by name."""

import inspect
import re

import numpy as np
import pytest
import torch

import octavo_kernels as ops
from kernel_checks import DEVICE, INTERPRETED, ints, randn

SIZES = {
    "num_heads": 2, "num_kv_heads": 1, "head_dim": 16, "value_dim": 16,
    "page_size": 16, "max_pages": 2, "max_batch": 2, "dtype": torch.float32,
}  # fmt: skip
ATTENTION = ops.PagedAttention(ops.PagedGeometry(**SIZES), DEVICE)
FREQUENCIES = ops.Frequencies.plain(16)
OPS = [
    *(
        op
        for op in (getattr(ops, name) for name in ops.__all__)
        if inspect.isfunction(op)
        and op.__module__.split(".")[1] not in ("launching", "compiling", "dense", "experts")
    ),
    *(
        getattr(owner, name)
        for owner in (ATTENTION, FREQUENCIES, ops.Offsets([0]))
        for name in vars(type(owner))
        if name in ("__init__", "__call__") or not name.startswith("_")
        if inspect.ismethod(getattr(owner, name))
    ),
]


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.__qualname__)
def test_each_argument_of_each_op(op):
    for name in inspect.signature(op).parameters:
        with pytest.raises(ValueError, match=f"^{name} must be .*, not object$"):
            op(**{name: object()})


def test_usual_mistakes():
    x, at, rows, sinks = randn(2, 2, 16), ints([0, 1]), randn(4, 16), randn(2)
    pools, table = ATTENTION.allocate_pools(2), ints([[0, 1]])
    for message, call in {
        "q must be Tensor, not ndarray": lambda: ops.varlen_attention(x.cpu().numpy()),
        "q_offsets must be Offsets, not Tensor": lambda: ops.varlen_attention(x, x, x, at),
        "positions must be Tensor, not list": lambda: ops.compressed_attention(
            x, [0, 1], rows, 2, sinks
        ),
        "window must be int, not float": lambda: ops.compressed_attention(x, at, rows, 2.5, sinks),
        "batch.lengths must be Tensor or None, not list": lambda: ATTENTION(
            x, *pools, ops.PagedBatch(table, [1, 1]), x
        ),
        "batch.plan must be Tensor or None, not ndarray": lambda: ATTENTION(
            x, *pools, ops.PagedBatch(table, plan=ATTENTION.plan([], 2)), x
        ),
        "spans[0] must be Chunk or SharedPrefix, not tuple": lambda: ATTENTION.plan([(0, 2)], 2),
        "gated_norm must have 2 items, not 1": lambda: ops.gated_delta_rule(gated_norm=(x,)),
        "dtype must be dtype, not str": lambda: ops.PagedGeometry(**SIZES | {"dtype": "float16"}),
    }.items():
        with pytest.raises(ValueError, match=f"^{re.escape(message)}$"):
            call()


def test_numpys_numbers_and_whole_numbers_are_numbers():
    assert torch.equal(ops.Frequencies.plain(np.int64(16), 10000).values, FREQUENCIES.values)


@pytest.mark.skipif(DEVICE != "cpu" or INTERPRETED, reason="a GPU's indexes are trusted")
@pytest.mark.parametrize(
    ("starts", "decode_only"),
    [([1, 2, 4], False), ([0, 3, 2], False), ([0, 2, 5], False), ([0, 1, 3], True)],
)
def test_sequences_that_would_lose_tokens_are_refused(starts, decode_only):
    batch = ops.StateBatch(ints(starts), ints([0, 1]), ints([0, 1]), decode_only)
    with pytest.raises(ValueError, match=r"^batch\.(starts|decode_only) "):
        ops.short_convolution(randn(4, 8), randn(2, 8), randn(2, 1, 8), batch)
