"""Whether the weights fit, and how many blocks and states the rest of the memory holds."""

from typing import NamedTuple

import torch

from octavo.cgroups import available_memory
from octavo.errors import StartupError
from octavo.kv_cache.layout import CacheLayout
from octavo.kv_cache.storage import KVCache
from octavo.loading.weights import Weights
from octavo.options import EngineOptions

GIB = 1 << 30
_CPU_POOL_BYTES = 768 << 20
_CPU_STEP_BYTES = 512 << 20
_FEWEST_STATES = 2  # a request that resumes reads one and writes another


class Room(NamedTuple):
    """The bytes that the pool takes by default and at most, and how to get more."""

    default: int
    available: int
    get_more: str


class StepBytes(NamedTuple):
    tensors: int = 0
    reserved: int = 0  # with the allocator's gaps between them


_NO_STEP = StepBytes()


def check_weights_fit(weights: Weights, device: torch.device, options: EngineOptions) -> int:
    """Returns the bytes that they leave."""
    remedy = "Choose a smaller model"
    if weights.dtype == torch.float32:
        remedy += ", or pass --dtype bfloat16"
    if device.type == "cuda":
        remedy += ", or raise --gpu-memory-utilization or --tensor-parallel-size"
    if options.data_parallel_size > 1:
        remedy += ". Each engine of --data-parallel-size holds the whole model, with all experts"
    what = "the weights" if options.tensor_parallel_size == 1 else "a rank's weights"
    _require(weights.num_bytes, available := _available_bytes(device, options), what, remedy)
    return available - weights.num_bytes


def gpu_room(options: EngineOptions, device: torch.device, step: StepBytes) -> Room:
    """All that the worst step leaves."""
    available = _available_bytes(device, options, step)
    return Room(available, available, "Raise --gpu-memory-utilization")


def can_spare_a_copy(options: EngineOptions, weights: Weights) -> bool:
    return weights.num_bytes < _available_bytes(weights.device, options) // 4


def cpu_room(options: EngineOptions, weights: Weights) -> Room:
    """A modest pool, since the machine is not ours alone."""
    available = _available_bytes(torch.device("cpu"), options) - _CPU_STEP_BYTES
    default = min(max(_CPU_POOL_BYTES, weights.num_bytes // 2), available // 2)
    return Room(default, available, "Free some memory")


def size_pools(
    room: Room, options: EngineOptions, cache: KVCache, layout: CacheLayout
) -> tuple[int, int]:
    """The numbers of blocks and of states."""
    if (size := options.kv_cache_memory_bytes) and not options.num_gpu_blocks_override:
        _require(size, room.available, "the KV cache", "Lower --kv-cache-memory-bytes")
        room = Room(size, size, "Raise --kv-cache-memory-bytes")
    context = options.max_model_len or layout.block_size
    fewest = layout.most_blocks(context)
    if (asked := options.num_gpu_blocks_override) is None:
        what, lower = f"a KV cache of {context:,} tokens", "--max-model-len, --max-num-seqs or "
        lower += "--max-num-batched-tokens"
    else:
        num_tables = len(layout.windows)  # the flag counts blocks that span every layer
        if asked * num_tables < fewest:
            raise StartupError(
                f"--max-model-len {context} needs {-(-fewest // num_tables)} blocks, and the KV "
                f"pool has {asked}: lower it, or raise --num-gpu-blocks-override."
            )
        fewest, what, lower = asked * num_tables, f"{asked} KV blocks", "--num-gpu-blocks-override"
    needed = fewest * cache.block_bytes + _FEWEST_STATES * cache.state_bytes
    _require(needed, room.available, what, f"{room.get_more}, or lower {lower}")

    num_states = 0
    if cache.states:  # one for each sequence and as many saved, in at most half of the pool
        spare = min(room.default // 2, room.available - fewest * cache.block_bytes)
        num_states = max(
            min(2 * cache.config.max_num_seqs, spare // cache.state_bytes), _FEWEST_STATES
        )
    rest = (room.default - num_states * cache.state_bytes) // cache.block_bytes
    return (fewest if asked else max(rest, fewest)), num_states


def _available_bytes(
    device: torch.device, options: EngineOptions, step: StepBytes = _NO_STEP
) -> int:
    if device.type == "cpu":
        return available_memory() // options.num_devices
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    # The share counts tensors. The context, kernels, graphs and gaps live in what it leaves over.
    # As in vLLM, a size for the cache replaces the share.
    share = total if options.kv_cache_memory_bytes else int(total * options.gpu_memory_utilization)
    return min(
        share - torch.cuda.memory_allocated(device) - step.tensors, free - GIB - step.reserved
    )


def _require(needed: int, available: int, what: str, remedy: str) -> None:
    if needed > available:
        raise StartupError(
            f"Too little memory: {what} would take {needed / GIB:.2f} GiB, "
            f"and {max(available, 0) / GIB:.2f} GiB is available. {remedy}."
        )
