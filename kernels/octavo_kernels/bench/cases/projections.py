"""Products with weights, dense and by experts, in bfloat16 and FP8."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import torch

import octavo_kernels as ops
from octavo_kernels.bench.cases.case import INNER, WIDTH, Call, Case, randn
from octavo_kernels.dense.quantized import Matrix

_EXPERTS, _TOP_K, _MOE_WIDTH, _MOE_INNER = 128, 8, 2048, 768  # Qwen3-30B-A3B's


def cases() -> Iterator[Case]:
    for kind, fp8 in (("", False), ("FP8 ", True)):
        weight_bytes = 1 if fp8 else 2
        for rows in (1, 32):
            for name, build, size in (
                ("norm + gate/up + SiLU", _gate_up, 2 * INNER * WIDTH),
                ("down + residual", _down, INNER * WIDTH),
            ):
                prepare = partial(build, rows, fp8)
                yield Case(f"{kind}{name}, {rows} rows", prepare, size * weight_bytes)
        for rows in (1, 32, 8192):
            size = 3 * _MOE_INNER * _MOE_WIDTH
            chosen_on_average = _EXPERTS * (1 - (1 - _TOP_K / _EXPERTS) ** rows)
            matrices = cache(partial(_expert_matrices, fp8))  # each call chooses other experts
            yield Case(
                f"{kind}route + experts, {rows} rows",
                partial(_experts, rows, matrices),
                chosen_on_average * size * weight_bytes,
                2 * rows * _TOP_K * size,
            )


def _matrix(*shape: int, fp8: bool) -> Matrix:
    matrix = randn(*shape).mul_(shape[-1] ** -0.5)
    return ops.Quantized.nearest(matrix) if fp8 else matrix


def _gate_up(rows: int, fp8: bool) -> Call:
    x, weight = randn(rows, WIDTH), _matrix(2 * INNER, WIDTH, fp8=fp8)
    norm = ops.Norm(randn(WIDTH), 1e-5)
    return partial(ops.linear, x, weight, norm=norm, activation="silu", gated=True)


def _down(rows: int, fp8: bool) -> Call:
    weight = _matrix(WIDTH, INNER, fp8=fp8)
    return partial(ops.linear, randn(rows, INNER), weight, residual=randn(rows, WIDTH))


def _expert_matrices(fp8: bool) -> tuple[Matrix, Matrix]:
    gate_up = _matrix(_EXPERTS, 2 * _MOE_INNER, _MOE_WIDTH, fp8=fp8)
    return gate_up, _matrix(_EXPERTS, _MOE_WIDTH, _MOE_INNER, fp8=fp8)


def _experts(rows: int, matrices: Callable[[], tuple[Matrix, Matrix]]) -> Call:
    x, logits = randn(rows, _MOE_WIDTH), randn(rows, _EXPERTS, dtype=torch.float32)
    gate_up, down = matrices()
    return lambda: ops.mix_experts(x, *ops.route(logits, ops.Routing(_TOP_K)), gate_up, down)
