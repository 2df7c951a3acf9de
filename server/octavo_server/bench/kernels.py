"""`octavo bench kernels`: each kernel at Llama-3.1-8B's sizes, beside the hardware's limit."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import octavo_kernels as ops
from octavo_server.bench.errors import BenchError
from octavo_server.bench.hardware import gpu_seconds, measure_ceilings
from octavo_server.bench.results import Result, report

HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE, MAX_PAGES = 32, 8, 128, 64, 512
WIDTH, INNER, VOCAB = 4096, 14336, 128256
_INPUT_SETS = 8  # used in turn, so that none is found in the L2 cache


class Case(NamedTuple):
    name: str
    prepare: Callable[[], Callable[[], object]]  # makes fresh inputs and returns the call on them
    num_bytes: float
    flop: float = 0


def main(args: argparse.Namespace) -> None:
    if not torch.cuda.is_available():
        raise BenchError("the kernels need a CUDA GPU. On a CPU, try `octavo bench engine`.")
    results = []
    timed = [(case, time_case(case)) for case in cases()]
    ceilings = measure_ceilings("cuda", torch.bfloat16)  # last, as it leaves the card hot
    for case, seconds in timed:
        least = ceilings.least_seconds(case.num_bytes, case.flop)
        results.append(Result(case.name, seconds * 1e6, "µs", least * 1e6, least / seconds))
    report(results, ceilings, args.result_filename)


def time_case(case: Case) -> float:
    calls = [case.prepare() for _ in range(2 if case.flop > 1e11 else _INPUT_SETS)]
    torch.cuda.synchronize()
    with ops.overlapped_launches():
        return gpu_seconds(calls)


def cases() -> Iterator[Case]:
    kv_bytes = 4 * KV_HEADS * HEAD_DIM
    for name, lengths in (
        ("1 x 8192", [8192]),
        ("32 x 2048", [2048] * 32),
        ("256 x 1024", [1024] * 256),
        ("1 x 32768 + 63 x 200", [32768] + [200] * 63),
    ):
        yield Case(
            f"decode attention {name}", partial(_attention, lengths, 1), sum(lengths) * kv_bytes
        )
    for count, length in ((4, 4096), (1, 16384)):
        prepare = partial(_attention, [length] * count, length)
        flop = 2 * count * length**2 * HEADS * HEAD_DIM
        yield Case(
            f"prefill attention {count} x {length}", prepare, count * length * kv_bytes, flop
        )
    for rows in (1, 32):
        yield Case(
            f"norm + gate/up + SiLU, {rows} rows", partial(_gate_up, rows), 4 * INNER * WIDTH
        )
    tokens = 8192
    yield Case(
        f"RoPE + store, {tokens} tokens",
        partial(_store, tokens),
        4 * tokens * (HEADS + 2 * KV_HEADS) * HEAD_DIM,
    )
    yield Case(f"residual + norm, {tokens} tokens", partial(_normalize, tokens), 8 * tokens * WIDTH)
    yield Case(f"gated SiLU, {tokens} tokens", partial(_activate, tokens), 6 * tokens * INNER)
    for rows in (1, 256):
        for name, settings in (
            ("greedy", (0, 1, 0)),
            ("top-p", (0.8, 0.95, 0)),
            ("top-k + top-p", (0.8, 0.95, 20)),
        ):
            yield Case(
                f"{name} sampling, {rows} rows", partial(_sample, rows, *settings), 4 * rows * VOCAB
            )


def _randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _ints(values: object) -> Tensor:
    return torch.as_tensor(values, dtype=torch.int32, device="cuda")


def _attention_op() -> ops.PagedAttention:
    sizes = ops.PagedGeometry(
        num_heads=HEADS, num_kv_heads=KV_HEADS, head_dim=HEAD_DIM, value_dim=HEAD_DIM,
        page_size=PAGE_SIZE, max_pages=MAX_PAGES, max_batch=256, dtype=torch.bfloat16,
    )  # fmt: skip
    return ops.PagedAttention(sizes, "cuda")


def _attention(lengths: list[int], num_queries: int) -> Callable[[], object]:
    live = torch.arange(MAX_PAGES) * PAGE_SIZE < torch.tensor(lengths)[:, None]
    pages = torch.randperm(int(live.sum()))
    table = _ints(torch.zeros_like(live, dtype=pages.dtype).masked_scatter(live, pages))
    attention = _attention_op()
    k_pool, v_pool = (pool.normal_() for pool in attention.allocate_pools(len(pages)))
    q = _randn(len(lengths) * num_queries, HEADS, HEAD_DIM)
    batch = ops.PagedBatch(table, _ints(lengths))
    if num_queries > 1:
        chunks = [
            ops.Chunk(row * num_queries, num_queries, row, n) for row, n in enumerate(lengths)
        ]
        batch = ops.PagedBatch(table, plan=_ints(attention.plan(chunks, len(q))))
    return partial(attention, q, k_pool, v_pool, batch, torch.empty_like(q))


def _gate_up(rows: int) -> Callable[[], object]:
    x, weight, norm = _randn(rows, WIDTH), _randn(2 * INNER, WIDTH), ops.Norm(_randn(WIDTH), 1e-5)
    return partial(ops.linear, x, weight, norm=norm, activation="silu", gated=True)


def _store(tokens: int) -> Callable[[], object]:
    pools = _attention_op().allocate_pools(tokens // PAGE_SIZE)
    qkv, places = _randn(tokens, (HEADS + 2 * KV_HEADS) * HEAD_DIM), _ints(range(tokens))
    return partial(
        ops.rotate_and_store, qkv, *pools, places, places, _randn(tokens, HEAD_DIM).float()
    )


def _normalize(tokens: int) -> Callable[[], object]:
    return partial(
        ops.normalize, _randn(tokens, WIDTH), ops.Norm(_randn(WIDTH), 1e-5), _randn(tokens, WIDTH)
    )


def _activate(tokens: int) -> Callable[[], object]:
    return partial(ops.activate, _randn(tokens, 2 * INNER), "silu", gated=True)


def _sample(rows: int, temperature: float, top_p: float, top_k: int) -> Callable[[], object]:
    settings = np.zeros(rows, ops.SETTINGS)
    settings["temperature"], settings["top_p"], settings["top_k"] = temperature, top_p, top_k
    settings["repetition_penalty"], settings["mask_row"] = 1, -1
    settings["row"] = settings["seed"] = np.arange(rows)
    logits = 3 * torch.randn(rows, VOCAB, device="cuda")
    records = _ints(settings.view(np.int32).reshape(rows, -1))
    seen, masks = torch.zeros_like(logits, dtype=torch.int16), records.new_zeros(1, VOCAB // 32)
    return partial(ops.sample, logits, records, seen, masks, records.new_zeros(rows, 2))
