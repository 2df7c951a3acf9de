"""Mixture of experts (MoE): a router chooses a few of many MLPs for each token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.errors import StartupError
from octavo.layers.experts import Experts, ExpertSizes, can_join
from octavo.layers.linear import Linear
from octavo.layers.mlp import MLP, SquaredReluMLP, activation_named
from octavo.loading.weights import Weights
from octavo_kernels import Matrix, Norm, Routing, mix_projections, normalize, route, sigmoid_gate


@dataclass
class MoE:
    router: Linear
    routing: Routing
    experts: Experts

    def __post_init__(self) -> None:
        _check(self.routing, self.experts.down)

    def __call__(self, x: Tensor, *, norm: Norm | None, residual: Tensor | None = None) -> Tensor:
        return self.experts(x, *self.choose(x, norm), residual, norm=norm)

    def choose(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights."""
        return route(self.router(x, norm=norm, out_dtype=torch.float32), self.routing)


@dataclass
class SharedExpertMoE:
    """An MoE with one more expert, which every token uses, of another size or format."""

    router: Linear
    routing: Routing
    experts: Experts
    shared: MLP
    gates_shared: bool = False  # The router's last output then gates the shared expert.

    def __post_init__(self) -> None:
        _check(self.routing, self.experts.down)

    def __call__(
        self,
        x: Tensor,
        *,
        norm: Norm | None,
        residual: Tensor | None = None,
        topk_ids: Tensor | None = None,
    ) -> Tensor:
        """If `topk_ids` are given, the router only weighs those experts."""
        x, shared = x if norm is None else normalize(x, norm), self.shared
        logits, gate = self.router(x, out_dtype=torch.float32), None
        if self.gates_shared:
            logits, gate = logits.tensor_split([-1], 1)
        topk_ids, topk_weights = route(logits, self.routing, topk_ids)
        inner = shared.up(x, activation=shared.activation, gated=True, limit=self.experts.limit)
        if gate is not None:
            inner = sigmoid_gate(inner, gate)
        return self.experts(x, topk_ids, topk_weights, residual, shared=(shared.down, inner))


@dataclass
class LatentMoE:
    """Nemotron's. Its routed experts may work in a narrower space than its shared one."""

    router: Linear
    routing: Routing
    experts: Experts
    shared: SquaredReluMLP
    projections: tuple[Linear, Linear] | None  # into that space and out of it

    def __post_init__(self) -> None:
        _check(self.routing, self.experts.down)

    def __call__(self, x: Tensor, *, norm: Norm, residual: Tensor | None = None) -> Tensor:
        x = normalize(x, norm)
        choice = route(self.router(x, out_dtype=torch.float32), self.routing)
        inner, down = self.shared.inner(x), self.shared.down
        if self.projections is None:
            return self.experts(x, *choice, residual, shared=(down, inner))
        narrow, widen = self.projections
        return widen(self.experts(narrow(x), *choice), residual=down(inner, residual=residual))


@dataclass
class RoutedProjection:
    """A projection that is a mixture of experts, each one matrix followed by a SiLU."""

    router: Linear
    routing: Routing
    stack: Matrix

    def __post_init__(self) -> None:
        _check(self.routing, self.stack)

    def __call__(self, x: Tensor) -> Tensor:
        choice = route(self.router(x, out_dtype=torch.float32), self.routing)
        return mix_projections(x, *choice, self.stack)


def biased_router(
    weights: Weights, name: str, sizes: ExpertSizes, routing: Routing
) -> tuple[Linear, Routing]:
    """A router whose choice, but not its weights, has a bias that evens out the experts' load."""
    count, _, width, _ = sizes
    bias = weights.declare(f"{name}.e_score_correction_bias", count, dtype=torch.float32)
    return Linear.named(weights, name, width, count, False), routing._replace(bias=bias)


def with_shared_expert(
    weights: Weights,
    router: Linear,
    routing: Routing,
    name: str,
    sizes: ExpertSizes,
    shared: str,
    shared_inner: int,
    hidden_act: str,
    gated: bool = False,
) -> MoE | SharedExpertMoE:
    """Where it can, the shared expert joins the others, and so needs no kernels of its own."""
    activation = activation_named(hidden_act)
    if shared_inner == sizes.inner and can_join(weights, name, shared):
        experts = Experts.named(weights, name, sizes, activation, shared=shared)
        return MoE(router, routing._replace(shared="gated" if gated else "plain"), experts)
    experts = Experts.named(weights, name, sizes, activation)
    mlp = MLP.gated(weights, shared, sizes.width, shared_inner, hidden_act)
    return SharedExpertMoE(router, routing, experts, mlp, gated)


def _check(routing: Routing, stack: Matrix) -> None:
    try:
        routing.check(stack.shape[0] - bool(routing.shared))
    except ValueError as error:
        raise StartupError(f"The experts cannot be routed ({error}): mend config.json.") from None
