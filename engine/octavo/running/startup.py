"""From options to a runner that is ready: load, compile, measure, size the pool, capture."""

import atexit
import gc
import logging
import re
import time
from functools import partial

from octavo.errors import StartupError
from octavo.layers.kv_cache import KVCache
from octavo.loading.checkpoint import Checkpoint
from octavo.loading.weights import Weights
from octavo.messages import EngineInfo
from octavo.models import read_family
from octavo.options import EngineOptions
from octavo.running import memory
from octavo.running.defaults import choose_batch_limits, choose_device, choose_dtype
from octavo.running.graphs import graph_shapes
from octavo.running.rehearsal import Rehearsal
from octavo.running.runner import Runner
from octavo_kernels import compile_only

logger = logging.getLogger("octavo")


def start_runner(options: EngineOptions) -> tuple[Runner, EngineInfo]:
    started_at = time.monotonic()
    try:
        started = _start(options)
    except RuntimeError as error:  # the allocators, the driver and cuBLAS each have their words
        if not re.search("out of memory|can't allocate memory|ALLOC_FAILED", str(error)):
            raise
        raise StartupError(
            "Too little memory: free some, or lower --max-num-batched-tokens, "
            "--max-num-seqs or --gpu-memory-utilization."
        ) from None
    gc.freeze()  # or a full collection would walk all that was imported, in the middle of a step
    atexit.register(gc.unfreeze)  # Triton reports frozen objects as leaks
    logger.info(f"Engine started in {time.monotonic() - started_at:.1f} s")
    return started


def _start(options: EngineOptions) -> tuple[Runner, EngineInfo]:
    device = choose_device(options.device)
    checkpoint = Checkpoint.open(options.model, options.revision)
    family = read_family(checkpoint)
    dtype = choose_dtype(options.dtype, family.dtype, device)
    longest = family.context_limit(options.max_model_len)
    max_num_seqs, max_num_tokens = choose_batch_limits(options, device, longest)

    memory.check_weights_fit(family.sketch(dtype)[0], device, options)
    weights = Weights(dtype, device)
    cache = KVCache(dtype, device, options.block_size, longest, max_num_seqs)
    model = family.build(weights, cache)
    cache.allocate(1)
    runner = Runner(model, cache, max_num_tokens, options.seed)

    if options.load_format == "dummy":
        fill_weights = partial(weights.fill_randomly, options.seed or 0)
    else:
        fill_weights = partial(weights.load, checkpoint.weight_files())
    if device.type == "cuda":
        rehearsal = Rehearsal(runner, model, max_num_seqs, longest)
        with compile_only():
            rehearsal.call_each_kernel()
            fill_weights()
        pool_bytes = memory.gpu_pool_bytes(options, device, cache, rehearsal.measure_worst_step())
    else:
        fill_weights()
        pool_bytes = memory.cpu_pool_bytes(options, cache, weights)
    num_blocks = pool_bytes // cache.block_bytes
    cache.allocate(num_blocks)
    if device.type == "cuda" and not options.enforce_eager:
        runner.capture_graphs(graph_shapes(max_num_seqs, max_num_tokens))

    info = EngineInfo(
        device=device.type,
        dtype=str(dtype).removeprefix("torch."),
        vocab_size=model.vocab_size,
        max_model_len=min(longest, num_blocks * options.block_size),
        max_num_seqs=max_num_seqs,
        block_size=options.block_size,
        num_blocks=num_blocks,
    )
    _log_plan(info, weights, cache, options)
    return runner, info


def _log_plan(info: EngineInfo, weights: Weights, cache: KVCache, options: EngineOptions) -> None:
    if options.max_model_len is not None:
        reason = "as asked"
    elif info.max_model_len == cache.max_length:
        reason = "the model's limit"
    else:
        reason = f"all that the pool holds; the model's limit is {cache.max_length:,}"
    weight_gib = weights.num_bytes / memory.GIB
    pool_gib = info.num_blocks * cache.block_bytes / memory.GIB
    logger.info(f"Weights: {weight_gib:.2f} GiB of {info.dtype} on {info.device}")
    logger.info(f"KV pool: {pool_gib:.2f} GiB, {info.num_blocks * info.block_size:,} tokens")
    logger.info(f"Longest context: {info.max_model_len:,} tokens ({reason})")
