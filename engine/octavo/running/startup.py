"""From options to a runner that is ready: load, compile, measure, size the pool, capture."""

import atexit
import gc
import logging
import time
from contextlib import nullcontext

import torch

from octavo.errors import StartupError
from octavo.layers.kv_cache import KVCache
from octavo.loading.checkpoint import Checkpoint
from octavo.loading.config import context_limit, read_config
from octavo.loading.weights import Weights
from octavo.messages import EngineInfo
from octavo.models import FAMILIES
from octavo.options import EngineOptions
from octavo.running import memory
from octavo.running.defaults import choose_batch_limits, choose_device, choose_dtype
from octavo.running.graphs import graph_shapes
from octavo.running.rehearsal import piece_lengths, rehearse
from octavo.running.runner import Runner
from octavo_kernels import FUSED_ROW_COUNTS, compile_only

logger = logging.getLogger("octavo")

_GRAPH_OVERHEAD_BYTES = 256 << 20


def start_runner(options: EngineOptions) -> tuple[Runner, EngineInfo]:
    try:
        return _start(options)
    except torch.OutOfMemoryError:
        raise StartupError(
            "Too little GPU memory: free some, or lower --max-num-batched-tokens, "
            "--max-num-seqs or --gpu-memory-utilization."
        ) from None


def _start(options: EngineOptions) -> tuple[Runner, EngineInfo]:
    started_at = time.monotonic()
    device = choose_device(options.device)
    checkpoint = Checkpoint.open(options.model, options.revision)
    config = read_config(checkpoint, FAMILIES)
    dtype = choose_dtype(options.dtype, config.dtype, device)
    max_num_seqs, max_num_tokens = choose_batch_limits(options, device)
    longest = context_limit(config, options.max_model_len)

    def build(on: torch.device) -> tuple[Weights, KVCache]:
        return Weights(dtype, on), KVCache(dtype, on, options.block_size, longest, max_num_seqs)

    family = FAMILIES[config.model_type]
    weights, cache = build(torch.device("meta"))
    family(config, weights, cache)
    remedy = "Choose a smaller model" + (", or --dtype bfloat16." if dtype.itemsize > 2 else ".")
    memory.require(
        weights.num_bytes, memory.available_bytes(device, options), "the weights", remedy
    )
    weights, cache = build(device)
    model = family(config, weights, cache)
    cache.allocate(1)
    runner = Runner(model, cache, max_num_tokens, options.seed)

    on_gpu = device.type == "cuda"
    worst_step = piece_lengths(max_num_tokens, max_num_seqs, longest)
    with compile_only() if on_gpu else nullcontext():
        if on_gpu:
            _rehearse_each_kernel(runner, max_num_seqs, longest, model.vocab_size)
        if options.load_format == "dummy":
            weights.fill_randomly(options.seed or 0)
        else:
            weights.load(checkpoint.weight_files())

    shapes = (
        graph_shapes(max_num_seqs, max_num_tokens) if on_gpu and not options.enforce_eager else []
    )
    step_bytes = None
    if on_gpu:
        step_bytes = _measure_step(runner, worst_step, model.vocab_size)
        if shapes:
            largest = piece_lengths(shapes[-1].num_tokens, 1, longest)
            step_bytes += (
                2 * _measure_step(runner, largest, model.vocab_size, costliest=False)
                + _GRAPH_OVERHEAD_BYTES
            )
    num_blocks = memory.count_blocks(
        options, device, cache.block_bytes, weights.num_bytes, step_bytes
    )
    pool_tokens = num_blocks * options.block_size
    if options.max_model_len is not None and options.max_model_len > pool_tokens:
        raise StartupError(
            f"--max-model-len {options.max_model_len} is more than the {pool_tokens} tokens of "
            "the KV pool: lower it, or raise --num-gpu-blocks-override."
        )
    cache.allocate(num_blocks)
    if shapes:
        runner.capture_graphs(shapes)
    gc.freeze()  # or a full collection would walk all that was imported, in the middle of a step
    atexit.register(gc.unfreeze)  # Triton reports frozen objects as leaks

    info = EngineInfo(
        device=device.type,
        dtype=str(dtype).removeprefix("torch."),
        vocab_size=model.vocab_size,
        max_model_len=min(longest, pool_tokens),
        max_num_seqs=max_num_seqs,
        block_size=options.block_size,
        num_blocks=num_blocks,
    )
    if options.max_model_len is not None:
        reason = "as asked"
    else:
        reason = (
            "the model's limit"
            if longest <= pool_tokens
            else f"all that the pool holds; the model's limit is {longest:,}"
        )
    logger.info(
        f"Weights: {weights.num_bytes / memory.GIB:.2f} GiB of {info.dtype} on {info.device}"
    )
    logger.info(
        f"KV pool: {num_blocks * cache.block_bytes / memory.GIB:.2f} GiB, {pool_tokens:,} tokens"
    )
    logger.info(f"Longest context: {info.max_model_len:,} tokens ({reason})")
    logger.info(f"Engine started in {time.monotonic() - started_at:.1f} s")
    return runner, info


def _rehearse_each_kernel(runner: Runner, max_num_seqs: int, longest: int, vocab_size: int) -> None:
    """Slowest to compile first: prefill attention, then the projections for each count of rows."""
    for num_tokens in (runner.max_num_tokens, *FUSED_ROW_COUNTS):
        num_tokens = min(num_tokens, runner.max_num_tokens)
        lengths = piece_lengths(num_tokens, min(-(-num_tokens // longest), max_num_seqs), longest)
        rehearse(runner, lengths, vocab_size, costliest=True)


def _measure_step(
    runner: Runner, lengths: list[int], vocab_size: int, costliest: bool = True
) -> int:
    """The memory that a step takes for a while, beyond what it leaves allocated."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    rehearse(runner, lengths, vocab_size, costliest=costliest)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
