"""What a start does differently for a model that runs through transformers."""

import torch

from octavo.cgroups import usable_cpus
from octavo.loading.weights import Weights
from octavo.logs import logger
from octavo.models.base import Family
from octavo.models.transformers_backend.capture import obstacle_to_capture
from octavo.models.transformers_backend.family import TransformersFamily
from octavo.models.transformers_backend.model import TransformersModel
from octavo.models.transformers_backend.refusal import refusing
from octavo.options import EngineOptions
from octavo.runner.model_runner import ModelRunner
from octavo.startup import memory
from octavo.startup.comparison import Comparison
from octavo.startup.onednn import limit_onednn_caches
from octavo.startup.warmup import WarmUp
from octavo_kernels import compile_only


class TransformersStart:
    def __init__(self, family: Family, options: EngineOptions) -> None:
        assert isinstance(family, TransformersFamily)
        self._family, self._options, self._name = family, options, family.checkpoint.name
        self._comparison: Comparison
        self.can_capture = False
        logger.info(f"Model code: {family.model_class.__name__} of transformers, for text only")

    def check_weights_fit(self, dtype: torch.dtype, device: torch.device) -> int:
        return memory.check_weights_fit(self._family.weights_on_meta(dtype), device, self._options)

    def prepare(self, runner: ModelRunner, weights: Weights) -> memory.Room:
        """Compiles the kernels and checks the model. Returns what is left for the pool."""
        model, device, warm_up = runner.model, weights.device, WarmUp(runner, None)
        assert isinstance(model, TransformersModel)
        if device.type == "cuda":
            with model.only_kernels(), compile_only(usable_cpus()):
                warm_up.call_each_kernel()
        else:
            limit_onednn_caches()
        with refusing(self._name, "a packed step"):
            self._comparison = Comparison(runner, model)
            runner.cache.allocate(max(self._comparison.num_blocks, 2), 2)
            self._comparison.check()
        if device.type != "cuda":
            return memory.cpu_room(self._options, weights)
        runner.cache.allocate(2, 2)
        if not self._options.enforce_eager:
            obstacle = obstacle_to_capture(model.halves)
            self.can_capture = obstacle is None
            if obstacle:
                logger.info(f"No CUDA graphs: the model calls {obstacle}, which may not replay")
        return memory.gpu_room(self._options, device, warm_up.measure_worst_step())

    def read_tensors(self, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        with refusing(self._name, "loading it"):
            return dict(self._family.filled_module(dtype, torch.device("cpu")).state_dict())

    def check_graphs(self, num_blocks: int) -> None:
        """Repeats the comparison on the graphs, unless the pool was made too small for that."""
        if num_blocks >= self._comparison.num_blocks:
            with refusing(f"Without --enforce-eager, {self._name}", "replaying a graph"):
                self._comparison.check()
