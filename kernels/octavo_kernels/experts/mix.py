"""A mixture of experts: each token goes through the gated MLPs that were chosen for it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_activations, check_tensor
from octavo_kernels.dense import gemv as dense_gemv
from octavo_kernels.dense.activation import activated_width
from octavo_kernels.dense.epilogue import Epilogue
from octavo_kernels.dense.linear import linear
from octavo_kernels.dense.norm import Norm, normalize
from octavo_kernels.dense.quantized import Matrix, check_matrix
from octavo_kernels.experts import gemv, grouped


def mix_experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    activation: str = "silu",
    limit: float | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """For each row of `norm(x)` [tokens, width], the weighted sum of its experts' outputs.

    `chosen` (int32) and `weights` (float32) are [tokens, k], as from `route`. `gate_up` is
    [experts, 2 * inner, width] with rows [gate | up], `down` is [experts, width, inner], and a
    bias has one value for each row. `activation` and `limit` are those of `activate`. With
    `residual`, which may be `x`, the result is added into it in place and it is returned.

    The `activation` may also be "relu2", the square of a ReLU. Such experts have no gate, so
    `gate_up` is [experts, inner, width].
    """
    check_activations("x", x)
    num_tokens, width = x.shape
    if len(gate_up.shape) != 3:
        raise ValueError(f"gate_up must be [experts, rows, {width}], not {list(gate_up.shape)}")
    num_experts, num_rows, _ = gate_up.shape
    squares = activation == "relu2"
    activation, gated = "relu" if squares else activation, not squares
    inner = activated_width("gate_up", num_rows, activation, gated, limit)
    check_matrix("gate_up", gate_up, (num_experts, num_rows, width), x)
    check_matrix("down", down, (num_experts, width, inner), x)
    _check_choice(x, chosen, weights)
    for name, tensor, shape in (
        ("gate_up_bias", gate_up_bias, (num_experts, num_rows)),
        ("down_bias", down_bias, (num_experts, width)),
        ("residual", residual, (num_tokens, width)),
    ):
        if tensor is not None:
            check_tensor(name, tensor, shape, x.dtype, x.device)
    if norm is not None:
        norm.check("norm", width, x)
    first = gate_up, Epilogue(gate_up_bias, activation, gated, limit)
    second = down, Epilogue(down_bias, accumulate=residual is not None)
    gpu = launching.gpu_of(x.device)
    out = x.new_empty(x.shape) if residual is None else residual
    if gpu and num_tokens:
        path = gemv if gemv.suits(x, chosen.size(1), gate_up, down) else grouped
        path.mix(x, chosen, weights, norm, (first, second), out, gpu, squares)
        return out
    if norm is not None:
        x = normalize(x, norm)
    total = _mix_twin(x, chosen, weights, (first, second), squares)
    return out.copy_(total) if residual is None else out.add_(total)


def mix_projections(
    x: Tensor, chosen: Tensor, weights: Tensor, stack: Matrix, activation: str = "silu"
) -> Tensor:
    """`mix_experts` for experts that are one projection each, in a `stack` [experts, out, width].

    The result is [tokens, out]: the weighted sum of the projections' activated outputs.
    """
    check_activations("x", x)
    if len(stack.shape) != 3:
        raise ValueError(f"stack must be [experts, out, {x.size(1)}], not {list(stack.shape)}")
    out_width = activated_width("stack", stack.shape[1], activation, False, None)
    check_matrix("stack", stack, (*stack.shape[:2], x.size(1)), x)
    _check_choice(x, chosen, weights)
    epilogue, out = Epilogue(activation=activation), x.new_empty(len(x), out_width)
    gpu = launching.gpu_of(x.device)
    if gpu is None or not len(x):
        return out.copy_(_mix_twin(x, chosen, weights, [(stack, epilogue)]))
    if dense_gemv.suits(x, stack):
        places = torch.arange(chosen.size(1), dtype=torch.int32, device=x.device)
        outputs = x.new_empty(len(places), out_width)
        dense_gemv.project(x, stack, None, epilogue, outputs, gpu, chosen)
        grouped.sum_pairs(outputs, places, weights, out, False, gpu)
    else:
        grouped.mix(x, chosen, weights, None, [(stack, epilogue)], out, gpu)
    return out


def _check_choice(x: Tensor, chosen: Tensor, weights: Tensor) -> None:
    check_tensor("chosen", chosen, (len(x), None), torch.int32, x.device)
    check_tensor("weights", weights, chosen.shape, torch.float32, x.device)


def _mix_twin(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    projections: Sequence[grouped.Projection],
    squares: bool = False,
) -> Tensor:
    total = x.new_zeros(len(x), projections[-1][0].shape[1], dtype=torch.float32)
    for expert in chosen.unique().tolist():
        tokens, places = torch.where(chosen == expert)
        rows = x[tokens]
        for matrices, (biases, activation, gated, limit, _) in projections:
            bias = None if biases is None else biases[expert]
            rows = linear(
                rows, matrices[expert], bias, activation=activation, gated=gated, limit=limit
            )
            if squares and activation:
                rows.square_()
        total.index_add_(0, tokens, rows * weights[tokens, places, None])
    return total
