"""A mixture of experts: each token goes through the gated MLPs that were chosen for it."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels.checks import check_activations, check_tensor
from octavo_kernels.dense.activation import activate_twin, activated_width
from octavo_kernels.dense.norm import Norm, normalize
from octavo_kernels.dense.quantized import Matrix, check_matrix, plain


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
    """
    check_activations("x", x)
    num_tokens, width = x.shape
    if len(gate_up.shape) != 3:
        raise ValueError(f"gate_up must be [experts, rows, {width}], not {list(gate_up.shape)}")
    num_experts, num_rows, _ = gate_up.shape
    inner = activated_width("gate_up", num_rows, activation, True, limit)
    check_matrix("gate_up", gate_up, (num_experts, num_rows, width), x)
    check_matrix("down", down, (num_experts, width, inner), x)
    check_tensor("chosen", chosen, (num_tokens, None), torch.int32, x.device)
    check_tensor("weights", weights, chosen.shape, torch.float32, x.device)
    for name, tensor, shape in (
        ("gate_up_bias", gate_up_bias, (num_experts, num_rows)),
        ("down_bias", down_bias, (num_experts, width)),
        ("residual", residual, (num_tokens, width)),
    ):
        if tensor is not None:
            check_tensor(name, tensor, shape, x.dtype, x.device)
    if norm is not None:
        x = normalize(x, norm)

    def project(rows: Tensor, matrices: Matrix, biases: Tensor | None, expert: int) -> Tensor:
        bias = None if biases is None else biases[expert]
        return F.linear(rows, plain(matrices[expert], x.dtype), bias)

    total = x.new_zeros(x.shape, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        tokens, places = torch.where(chosen == expert)
        inner = project(x[tokens], gate_up, gate_up_bias, expert)
        out = project(activate_twin(inner, activation, True, limit), down, down_bias, expert)
        total.index_add_(0, tokens, out * weights[tokens, places, None])
    return total.to(x.dtype) if residual is None else residual.add_(total)
