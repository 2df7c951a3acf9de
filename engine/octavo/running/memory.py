"""Whether the weights fit, and how much memory the KV pool may take."""

from pathlib import Path

import psutil
import torch

from octavo.errors import StartupError
from octavo.layers.kv_cache import KVCache
from octavo.loading.weights import Weights
from octavo.options import EngineOptions

GIB = 1 << 30
_CPU_POOL_BYTES = 768 << 20
_CPU_STEP_BYTES = 512 << 20
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_weights_fit(weights: Weights, device: torch.device, options: EngineOptions) -> None:
    remedy = "Choose a smaller model"
    if weights.dtype == torch.float32:
        remedy += ", or pass --dtype bfloat16"
    if device.type == "cuda":
        remedy += ", or raise --gpu-memory-utilization"
    _require(weights.num_bytes, _available_bytes(device, options), "the weights", remedy)


def gpu_pool_bytes(
    options: EngineOptions, device: torch.device, cache: KVCache, step_bytes: int
) -> int:
    """All that the worst step leaves."""
    available = _available_bytes(device, options) - step_bytes
    return _settle(options, cache, available, available, "Raise --gpu-memory-utilization")


def cpu_pool_bytes(options: EngineOptions, cache: KVCache, weights: Weights) -> int:
    """A modest pool, since the machine is not ours alone."""
    available = _available_bytes(torch.device("cpu"), options) - _CPU_STEP_BYTES
    default = min(max(_CPU_POOL_BYTES, weights.num_bytes // 2), available // 2)
    return _settle(options, cache, default, available, "Free some memory")


def _settle(
    options: EngineOptions, cache: KVCache, default: int, available: int, get_more: str
) -> int:
    context = options.max_model_len or options.block_size
    fewest = -(-context // options.block_size)
    if (asked := options.num_gpu_blocks_override) is None:
        remedy = f"{get_more}, or lower --max-model-len, --max-num-seqs or --max-num-batched-tokens"
        _require(fewest * cache.block_bytes, available, f"a KV cache of {context:,} tokens", remedy)
        return max(default, fewest * cache.block_bytes)
    if asked < fewest:
        raise StartupError(
            f"--max-model-len {context} needs {fewest} blocks, and the KV pool has {asked}: "
            "lower it, or raise --num-gpu-blocks-override."
        )
    remedy = f"{get_more}, or lower --num-gpu-blocks-override"
    _require(asked * cache.block_bytes, available, f"{asked} KV blocks", remedy)
    return asked * cache.block_bytes


def _available_bytes(device: torch.device, options: EngineOptions) -> int:
    if device.type == "cpu":
        available = psutil.virtual_memory().available
        if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
            available = min(available, int(limit) - psutil.Process().memory_info().rss)
        return available
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    # The share counts tensors. The context, kernels and graphs live in what it leaves over.
    share = int(total * options.gpu_memory_utilization)
    return min(share - torch.cuda.memory_reserved(device), free - GIB)


def _require(needed: int, available: int, what: str, remedy: str) -> None:
    if needed > available:
        raise StartupError(
            f"Too little memory: {what} would take {needed / GIB:.2f} GiB, "
            f"and {max(available, 0) / GIB:.2f} GiB is available. {remedy}."
        )
