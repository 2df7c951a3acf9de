"""From options to an engine that is ready: load, compile, measure, size the pool, capture."""

import atexit
import gc
import logging
import re
import time
from functools import partial

import torch

from octavo.errors import StartupError
from octavo.layers.kv_cache import KVCache, Pages
from octavo.loading.checkpoint import Checkpoint
from octavo.loading.quantization import read_quantization
from octavo.loading.weights import Weights
from octavo.messages import EngineInfo
from octavo.models import read_family
from octavo.options import EngineOptions
from octavo.running import memory
from octavo.running.defaults import choose_batch_limits, choose_device, choose_dtype
from octavo.running.graphs import graph_shapes
from octavo.running.rehearsal import Rehearsal
from octavo.running.runner import Runner
from octavo.scheduling.block_tables import BlockTables
from octavo.scheduling.layout import CacheLayout
from octavo.scheduling.scheduler import Scheduler
from octavo.scheduling.states import States
from octavo_kernels import compile_only

logger = logging.getLogger("octavo")


def start(options: EngineOptions) -> tuple[Runner, Scheduler, EngineInfo]:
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


def _start(options: EngineOptions) -> tuple[Runner, Scheduler, EngineInfo]:
    device = choose_device(options.device)
    checkpoint = Checkpoint.open(options.model, options.revision)
    family = read_family(checkpoint)
    dtype = choose_dtype(options.dtype, family.dtype, device)
    longest = family.context_limit(options.max_model_len)
    max_num_seqs, max_num_tokens = choose_batch_limits(options, device, longest)

    quantization = read_quantization(
        checkpoint.read_json("config.json"), options.quantization, device
    )
    sketch = family.sketch(dtype, quantization)
    if options.deterministic:
        _check_can_repeat(family.model_type, *sketch, device)
    memory.check_weights_fit(sketch[0], device, options)
    files = [] if options.load_format == "dummy" else checkpoint.weight_files()
    weights = family.weights(dtype, device, quantization, files)
    cache = KVCache(
        dtype, device, options.block_size, longest, max_num_seqs,
        kv_dtype=None if options.kv_cache_dtype == "auto" else torch.float8_e4m3fn,
        indexer_dtype=options.indexer_dtype, batch_invariant=options.deterministic,
    )  # fmt: skip
    model = family.build(weights, cache)
    cache.allocate(2, 2)  # a pool of one page would have other strides, and so other kernels
    runner = Runner(model, cache, max_num_tokens, options.seed)

    fill_weights = weights.load if files else partial(weights.fill_randomly, options.seed or 0)
    if device.type == "cuda":
        rehearsal = Rehearsal(runner, model, max_num_seqs, longest)
        with compile_only():
            rehearsal.call_each_kernel()
            fill_weights()
        room = memory.gpu_room(options, device, rehearsal.measure_worst_step())
    else:
        fill_weights()
        room = memory.cpu_room(options, weights)
    layout = CacheLayout(
        cache.block_size, cache.packing.windows, max_num_tokens, cache.turning_point
    )
    num_blocks, num_states = memory.size_pools(room, options, cache, layout)
    cache.allocate(num_blocks, num_states)
    if device.type == "cuda" and not options.enforce_eager:
        runner.capture_graphs(graph_shapes(max_num_seqs, max_num_tokens))

    info = EngineInfo(
        device=device.type,
        dtype=str(dtype).removeprefix("torch."),
        vocab_size=model.vocab_size,
        max_model_len=layout.longest(num_blocks, longest),
        max_num_seqs=max_num_seqs,
        block_size=cache.block_size,
        num_blocks=num_blocks // len(layout.windows),
    )
    _log_plan(info, weights, cache, options, num_blocks, num_states)
    tables = BlockTables(layout, num_blocks, options.enable_prefix_caching)
    states = States(num_states, cache.block_size, options.enable_prefix_caching)
    return runner, Scheduler(tables, states if num_states else None, max_num_seqs), info


def _check_can_repeat(name: str, weights: Weights, cache: KVCache, device: torch.device) -> None:
    if weights.active_bytes < weights.num_bytes:
        obstacle = f"{name} is a mixture of experts"
    elif cache.states or any(
        not isinstance(layer, Pages) or layer.attention.geometry.latent for layer in cache.paged
    ):
        obstacle = f"{name} keeps latent, compressed or recurrent state"
    elif weights.quantization:
        obstacle = "these weights are quantized"
    elif device.type != "cuda" or weights.dtype.itemsize != 2:
        obstacle = f"this is {str(weights.dtype).removeprefix('torch.')} on {device.type}"
    else:
        return
    raise StartupError(
        "--deterministic is for dense 16-bit models with ordinary attention on a GPU, "
        f"and {obstacle}."
    )


def _log_plan(
    info: EngineInfo,
    weights: Weights,
    cache: KVCache,
    options: EngineOptions,
    num_blocks: int,
    num_states: int,
) -> None:
    if options.max_model_len is not None:
        reason = "as asked"
    elif info.max_model_len == cache.max_length:
        reason = "the model's limit"
    else:
        reason = f"all that the pool holds; the model's limit is {cache.max_length:,}"
    weight_gib = weights.num_bytes / memory.GIB
    pool_gib = num_blocks * cache.block_bytes / memory.GIB
    logger.info(f"Weights: {weight_gib:.2f} GiB of {info.dtype} on {info.device}")
    logger.info(f"KV pool: {pool_gib:.2f} GiB, {info.num_blocks * info.block_size:,} tokens")
    if num_states:
        state_gib = num_states * cache.state_bytes / memory.GIB
        logger.info(f"States: {state_gib:.2f} GiB, for {num_states:,} sequences, running or saved")
    logger.info(f"Longest context: {info.max_model_len:,} tokens ({reason})")
