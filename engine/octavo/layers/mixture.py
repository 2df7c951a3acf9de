"""Feed-forward parts in which a router chooses a few experts for each token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.errors import StartupError
from octavo.layers.experts import Experts
from octavo.layers.linear import Linear
from octavo.layers.mlp import Mlp
from octavo_kernels import Norm, Routing, normalize, route, sigmoid_gate


@dataclass
class Mixture:
    router: Linear
    routing: Routing
    experts: Experts
    router_norm: Norm | None = None  # if it is not the experts' norm

    def __post_init__(self) -> None:
        _check(self.routing, self.experts)

    def __call__(self, x: Tensor, *, norm: Norm, residual: Tensor | None = None) -> Tensor:
        logits = self.router(x, norm=self.router_norm or norm, out_dtype=torch.float32)
        chosen, shares = route(logits, self.routing)
        return self.experts(x, chosen, shares, residual, norm=norm)


@dataclass
class SharedAndRouted:
    """Beside the chosen experts, one that every token uses."""

    router: Linear
    routing: Routing
    experts: Experts
    shared: Mlp
    gates_shared: bool = False  # by the router's last output

    def __post_init__(self) -> None:
        _check(self.routing, self.experts)

    def __call__(
        self, x: Tensor, *, norm: Norm, residual: Tensor | None = None, chosen: Tensor | None = None
    ) -> Tensor:
        """With `chosen` experts, the router only weighs them."""
        x, shared = normalize(x, norm), self.shared
        logits, gate = self.router(x, out_dtype=torch.float32), None
        if self.gates_shared:
            logits, gate = logits.tensor_split([-1], 1)
        chosen, shares = route(logits, self.routing, chosen)
        inner = shared.up(x, activation=shared.activation, gated=True, limit=self.experts.limit)
        if gate is not None:
            inner = sigmoid_gate(inner, gate)
        return self.experts(x, chosen, shares, residual, shared=(shared.down, inner))


def _check(routing: Routing, experts: Experts) -> None:
    try:
        routing.check(experts.down.shape[0])
    except ValueError as error:
        raise StartupError(f"The experts cannot be routed ({error}): mend config.json.") from None
