"""How much memory the KV pool may take."""

import psutil
import torch

from octavo.errors import StartupError
from octavo.options import EngineOptions

GIB = 1 << 30
_CPU_POOL_BYTES = 768 << 20
_CPU_STEP_BYTES = 512 << 20


def available_bytes(device: torch.device, options: EngineOptions) -> int:
    """What may still be allocated, within the share of a GPU that the user grants."""
    if device.type == "cpu":
        return psutil.virtual_memory().available
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    # The share counts tensors. The context and the kernels' code live in what it leaves over.
    share = int(total * options.gpu_memory_utilization)
    return min(share - torch.cuda.memory_reserved(device), free - GIB // 2)


def require(needed: int, available: int, what: str, remedy: str) -> None:
    if needed > available:
        raise StartupError(
            f"Too little memory: {what} would take {needed / GIB:.2f} GiB, "
            f"and {max(available, 0) / GIB:.2f} GiB is available. {remedy}"
        )


def count_blocks(
    options: EngineOptions,
    device: torch.device,
    block_bytes: int,
    weight_bytes: int,
    step_bytes: int | None,
) -> int:
    """The pool's size. `step_bytes` is what the worst step was measured to need, on a GPU."""
    available = available_bytes(device, options) - (
        _CPU_STEP_BYTES if step_bytes is None else step_bytes
    )
    more_memory = "Free some memory" if device.type == "cpu" else "Raise --gpu-memory-utilization"
    if (num_blocks := options.num_gpu_blocks_override) is not None:
        remedy = f"{more_memory}, or lower --num-gpu-blocks-override."
        require(num_blocks * block_bytes, available, f"{num_blocks} KV blocks", remedy)
        return num_blocks
    context = options.max_model_len or options.block_size
    needed = -(-context // options.block_size) * block_bytes
    remedy = f"{more_memory}, or lower --max-model-len, --max-num-seqs or --max-num-batched-tokens."
    require(needed, available, f"the KV cache for {context:,} tokens", remedy)
    if device.type == "cpu":  # the machine is not ours alone
        available = max(min(max(_CPU_POOL_BYTES, weight_bytes // 2), available // 2), needed)
    return available // block_bytes
