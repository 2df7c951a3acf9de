"""Keeps LoRA adapters in their slots on the device, and tells a step's tokens which to use."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

from octavo.distributed.shard import held
from octavo.kv_cache.storage import CacheConfig
from octavo.layers.images import StepImages
from octavo.layers.lora import Lora, LoraStep, Target
from octavo.loading.parameter import cut
from octavo.lora.adapter import Adapter, LoraModule
from octavo.runner.arrangement import Arrangement
from octavo.runner.inputs import BatchShape
from octavo.runner.transfer import upload_into
from octavo.scheduling.output import SchedulerOutput
from octavo_kernels import NO_ADAPTER, LoraPlan, LoraWeights

RunModel = Callable[[BatchShape, StepImages | None], None]


class Adapters:
    def __init__(
        self, config: CacheConfig, num_slots: int, max_num_tokens: int, run_model: RunModel
    ) -> None:
        self._config, self.num_slots, self._run_model = config, num_slots, run_model
        self._layers: list[tuple[LoraWeights, Sequence[Target]]] = []
        self._step = LoraStep()
        self._slots = np.full(config.max_num_seqs, NO_ADAPTER, np.int32)  # by request index
        size = max(prod(self._plan_shape(count + 1)) for count in range(max_num_tokens))
        self._plan = torch.zeros(size, dtype=torch.int32, device=config.device)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [each for weights, _ in self._layers for each in (weights.a, weights.b)]

    def allocate(self, targets: Sequence[Target], max_rank: int) -> Lora:
        """The slots of one `Linear`."""
        sizes = held(targets[0].in_width), [held(each.out_width) for each in targets]
        dtype, device = self._config.dtype, self._config.device
        weights = LoraWeights.empty(self.num_slots, max_rank, *sizes, dtype, device)
        self._layers.append((weights, targets))
        return Lora(weights, self._step)

    def write(self, scheduled: SchedulerOutput, arranged: Arrangement, shape: BatchShape) -> bool:
        """Returns whether the step needs `run_adapted`."""
        for slot, adapter in scheduled.adapter_loads:
            self._fill(slot, adapter)
        for new in scheduled.new_requests:
            self._slots[new.req_index] = NO_ADAPTER if new.lora_slot is None else new.lora_slot
        requests = arranged.decodes + arranged.prefills
        slots = self._slots[[each.req_index for each in requests]]
        # The adapted step rounds differently, even for tokens without an adapter.
        if slots.max() == NO_ADAPTER and not self._config.batch_invariant:
            return False
        by_token = np.full(shape.num_tokens, NO_ADAPTER, np.int32)
        by_token[: arranged.num_tokens] = slots.repeat([each.num_tokens for each in requests])
        tiles = LoraPlan.on_host(by_token, self.num_slots, self._config.batch_invariant)
        upload_into(self._plan[: tiles.size], tiles.ravel())
        return True

    def run_adapted(self, shape: BatchShape, images: StepImages | None = None) -> None:
        num_tiles, width = self._plan_shape(shape.num_tokens)
        self._step.plan = LoraPlan(self._plan[: num_tiles * width].view(num_tiles, width))
        try:
            self._run_model(shape, images)
        finally:
            self._step.plan = None

    def _plan_shape(self, num_tokens: int) -> tuple[int, int]:
        return LoraPlan.shape(num_tokens, self.num_slots, self._config.batch_invariant)

    def _fill(self, slot: int, adapter: Adapter) -> None:
        """The copies queue up behind the step in flight, which may still read the slot."""
        modules = {each.name: each for each in adapter.modules}
        for weights, targets in self._layers:
            parts = [self._part(modules[t.name], t) if t.name in modules else None for t in targets]
            weights.fill(slot, parts)

    def _part(self, module: LoraModule, target: Target) -> tuple[Tensor, Tensor]:
        """This rank's A and scaled B."""
        a, b = (
            torch.frombuffer(each, dtype=getattr(torch, module.dtype)).to(
                self._config.device, non_blocking=True
            )
            for each in (module.a, module.b)
        )
        own_a = cut(a.view(module.rank, -1), (module.rank, target.in_width))
        own_b = cut(b.view(-1, module.rank).float() * module.scale, (target.out_width,))
        assert isinstance(own_a, Tensor) and isinstance(own_b, Tensor)
        return own_a, target.reorder(own_b) if target.reorder else own_b
