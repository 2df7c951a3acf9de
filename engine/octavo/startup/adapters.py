"""Gives a model's projections their slots for LoRA adapters."""

from collections.abc import Sequence

from octavo.distributed.shard import whole
from octavo.errors import StartupError
from octavo.layers.linear import Linear
from octavo.loading.checkpoint import Checkpoint
from octavo.logs import logger
from octavo.lora.adapter import LoraTargets
from octavo.lora.config import LoraConfig
from octavo.options import EngineOptions
from octavo.runner.adapters import Adapters
from octavo.runner.model_runner import ModelRunner
from octavo.startup.memory import GIB


def declare_adapters(
    checkpoint: Checkpoint,
    options: EngineOptions,
    linears: Sequence[Linear],
    renames: list[tuple[str, str]],
    runner: ModelRunner,
) -> LoraTargets:
    """`linears` are the model's own, without any drafter's."""
    max_rank = options.max_lora_rank
    if checkpoint.adapter:
        max_rank = max(max_rank, LoraConfig.read(checkpoint.adapter).max_rank)
    config, num_slots = runner.cache.config, options.max_loras
    runner.adapters = Adapters(config, num_slots, runner.max_num_tokens, runner.run_model)
    wanted, head = options.lora_target_modules, runner.model.head.projection
    widths: dict[str, tuple[int, int]] = {}
    for layer in linears:
        targets = [
            each for each in layer.targets if not wanted or each.name.split(".")[-1] in wanted
        ]
        if targets and layer is not head:
            layer.lora = runner.adapters.allocate(layer.targets, max_rank)
            widths |= {each.name: (whole(each.in_width), whole(each.out_width)) for each in targets}
    known = {
        each.name.split(".")[-1] for layer in linears if layer is not head for each in layer.targets
    }
    if unknown := set(wanted or ()) - known:
        raise StartupError(
            f"--lora-target-modules cannot hold {min(unknown)!r}: this model has "
            f"{', '.join(sorted(known))}."
        )
    gib = sum(each.nbytes for each in runner.adapters.tensors) / GIB
    logger.info(f"Adapters: {gib:.2f} GiB, for {num_slots} at a time, up to the rank {max_rank}")
    return LoraTargets(widths, renames, max_rank, wanted)
