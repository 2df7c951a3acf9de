"""From options to an engine that is ready: load, compile, measure, size the pool, capture."""

import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.cgroups import usable_cpus
from octavo.control.residence import Parts, Residence
from octavo.distributed.rendezvous import Rendezvous
from octavo.errors import StartupError
from octavo.guest import few_collections
from octavo.kv_cache.layout import CacheLayout
from octavo.kv_cache.storage import CacheConfig, CacheRegistry, KVCache
from octavo.loading.checkpoint import Checkpoint
from octavo.loading.config import is_pooling
from octavo.loading.quantization import read_quantization
from octavo.loading.weights import Weights
from octavo.logs import logger
from octavo.models.choice import choose_family, is_native
from octavo.options import EngineOptions
from octavo.reports import EngineInfo
from octavo.runner.graphs import most_padded
from octavo.runner.model_runner import ModelRunner
from octavo.scheduling.drafts import DraftPolicy
from octavo.scheduling.scheduler import Scheduler
from octavo.startup import memory
from octavo.startup.adapters import declare_adapters
from octavo.startup.cache_manager import check_host_memory, start_cache_manager
from octavo.startup.defaults import (
    choose_batch_limits,
    choose_device,
    choose_dtype,
    choose_num_threads,
)
from octavo.startup.feasibility import check_feasible
from octavo.startup.loading import fill_weights
from octavo.startup.onednn import limit_onednn_caches
from octavo.startup.speculation import Target, plan_speculation
from octavo.startup.vision import declare_vision
from octavo.startup.warmup import WarmUp
from octavo_kernels import Helpers, compile_helpers, compile_only


class Started(NamedTuple):
    scheduler: Scheduler
    runner: ModelRunner
    info: EngineInfo
    residence: Residence


def start(
    options: EngineOptions, ranks: Rendezvous, checkpoint: Checkpoint | None = None
) -> Started:
    assert ranks.num_ranks == options.tensor_parallel_size
    with starting(), few_collections(), ExitStack() as stack:
        return _start(checkpoint or Checkpoint.of(options), options, ranks, stack)


@contextmanager
def starting() -> Iterator[None]:
    """Times a start, and explains a lack of memory."""
    started_at = time.monotonic()
    try:
        yield
    except RuntimeError as error:  # the allocators, the driver and cuBLAS each have their words
        if not re.search("out of memory|can't allocate memory|ALLOC_FAILED", str(error)):
            raise
        raise StartupError(
            "Too little memory: free some, or lower --max-num-batched-tokens, "
            "--max-num-seqs or --gpu-memory-utilization."
        ) from None
    logger.info(f"Engine started in {time.monotonic() - started_at:.1f} s")


def _start(
    checkpoint: Checkpoint, options: EngineOptions, ranks: Rendezvous, stack: ExitStack
) -> Started:
    device = choose_device(options, ranks.rank)
    pooling = backend = helpers = None
    if is_pooling(checkpoint, options):
        if options.model_impl == "transformers":
            raise StartupError("--model-impl transformers only generates text: leave it out.")
        from octavo.startup.pooling import PooledDecoder

        pooling = PooledDecoder(checkpoint, options)
        options, family, longest = pooling.options, pooling.family, pooling.longest
    else:
        family = choose_family(checkpoint, options)
        longest = family.context_limit(options.max_model_len)
    dtype = choose_dtype(options.dtype, family.dtype, device)
    quantization = read_quantization(checkpoint, options.quantization, device)
    if is_native(family):
        if ranks.rank == 0:
            logger.info(f"Model code: Octavo's own, for {family.model_type}")
        if device.type == "cuda":
            helpers = stack.enter_context(compile_helpers(usable_cpus()))
        spare_bytes = check_feasible(family, dtype, quantization, device, options)
    else:
        from octavo.startup.transformers_backend import TransformersStart

        backend = TransformersStart(family, options)
        spare_bytes = backend.check_weights_fit(dtype, device)
    find_files = list if options.load_format == "dummy" else checkpoint.weight_files
    if ranks.rank == 0:
        check_host_memory(options)
        find_files()  # any download is done once, while the others wait

    shard, files = ranks.join(device), find_files()
    # The number of threads affects rounding, and all ranks must choose the same experts.
    torch.set_num_threads(*ranks.minimum(choose_num_threads(options.num_devices)))
    max_num_seqs, max_num_tokens = ranks.minimum(*choose_batch_limits(options, device, longest))
    weights = family.weights(dtype, device, quantization, files, shard)
    target = Target(options, family, weights, files, spare_bytes)
    speculation = None if backend else plan_speculation(target, ranks, stack)
    max_drafts = speculation.max_drafts if speculation else 0
    block_size = math.lcm(options.block_size, family.block_size_multiple)
    cache_config = CacheConfig(
        dtype, device, block_size, longest, max_num_seqs,
        kv_dtype=torch.float8_e4m3fn if options.has_fp8_cache else None,
        indexer_dtype=options.indexer_dtype, batch_invariant=options.deterministic,
        max_drafts=max_drafts, whole_blocks=bool(options.kv_offloading_size),
    )  # fmt: skip
    model = family.build(weights, registry := CacheRegistry(cache_config))
    # An MTP head and a vision tower add to these.
    own_linears, own_names = weights.linears.copy(), weights.parameters.keys() - weights.constants
    make_proposer = speculation.declare(model, registry) if speculation else None
    cache = registry.place()
    # The warm-up's pool has two blocks. With one it would have other strides, and other kernels.
    cache.allocate(2, 2)
    runner = ModelRunner(model, cache, shard, max_num_tokens, options.sampling_seed)
    ranks.before_disconnect(runner.close)
    runner.pooler = pooling.declare(model, weights, max_num_seqs) if pooling else None
    lora = None
    if (options.enable_lora or checkpoint.adapter) and not pooling:
        lora = declare_adapters(checkpoint, options, own_linears, weights.renames, runner)
    drafts, lookahead, all_weights = None, 0, [weights]
    if speculation and make_proposer:
        drafts = speculation.attach(runner, proposer := make_proposer(runner))
        lookahead, all_weights = proposer.lookahead, [weights, *speculation.weights]

    if backend:
        room = backend.prepare(runner, weights)
    else:
        room = _load(checkpoint, runner, all_weights, drafts, options, ranks, helpers)
    vision = runner.vision
    threshold = family.longrope_threshold(longest)
    layout = CacheLayout(
        block_size, cache.windows, max_num_tokens, threshold,
        max_drafts, lookahead, cache_config.max_deferred,
    )  # fmt: skip
    num_blocks, num_states = ranks.minimum(*memory.size_pools(room, options, cache, layout))
    cache.allocate(num_blocks, num_states)
    parts = _parts_of(runner, partial(backend.read_tensors, dtype) if backend else None)
    if device.type == "cuda" and not options.enforce_eager and (not backend or backend.can_capture):
        # The graphs hold collectives, so all ranks must pad a step alike.
        [max_padded] = ranks.minimum(most_padded(weights.num_bytes / len(model.layers)))
        capture = partial(runner.capture_graphs, max_padded, drafts.choices if drafts else [0])
        parts = parts._replace(capture_graphs=capture)
        capture()
        if backend:
            backend.check_graphs(num_blocks)

    info = EngineInfo(
        device=device.type,
        dtype=str(dtype).removeprefix("torch."),
        vocab_size=model.vocab_size,
        max_model_len=layout.longest(num_blocks, longest),
        max_num_seqs=max_num_seqs,
        block_size=block_size,
        num_blocks=num_blocks // len(layout.windows),
        max_drafts=max_drafts,
        max_image_tokens=vision.encoder.max_tokens if vision else 0,
        pooled_width=pooling.width if pooling else 0,
        lora=lora,
    )
    _log_plan(info, all_weights, cache, options, num_blocks, num_states)
    if speculation:
        logger.info(f"Speculation: up to {max_drafts} drafts a step, by {speculation.method}")
    manager = start_cache_manager(options, ranks, runner, layout, (num_blocks, num_states))
    whole = bool(vision and vision.encoder.tower.bidirectional)
    limits = max_num_seqs, info.max_model_len
    scheduler = Scheduler(manager, *limits, drafts, whole, options.max_loras)
    residence = Residence(all_weights, own_names, find_files, parts, ranks)
    return Started(scheduler, runner, info, residence)


def _load(
    checkpoint: Checkpoint,
    runner: ModelRunner,
    all_weights: list[Weights],
    drafts: DraftPolicy | None,
    options: EngineOptions,
    ranks: Rendezvous,
    helpers: Helpers | None,
) -> memory.Room:
    """Fills the weights while the kernels compile, and returns what is left for the pool."""

    def fill_all() -> None:
        runner.vision = declare_vision(checkpoint, all_weights[0], runner, options)
        for weights in all_weights:
            fill_weights(weights, options)

    if (device := runner.cache.config.device).type == "cuda":
        warm_up = WarmUp(runner, drafts)
        with compile_only(usable_cpus(), helpers):
            warm_up.call_each_kernel()
            fill_all()
            for weights in all_weights:
                weights.derive()
        room = memory.gpu_room(options, device, warm_up.measure_worst_step())
        if runner.vision:
            room = room._replace(get_more=f"{room.get_more}, or pass --language-model-only")
        return room
    limit_onednn_caches()
    fill_all()
    for weights in all_weights:
        # Prepacked weights round differently, so either all ranks prepack or none does.
        weights.prepacks = all(ranks.minimum(int(memory.can_spare_a_copy(options, weights))))
        weights.derive()
    return memory.cpu_room(options, all_weights[0])


def _parts_of(runner: ModelRunner, read_tensors: Callable[[], dict[str, Tensor]] | None) -> Parts:
    blocks, states = runner.cache.memory
    parts = Parts([*blocks, *states], drop_graphs=runner.graphs.clear, read_tensors=read_tensors)
    if runner.adapters:
        parts = parts._replace(kept=runner.adapters.tensors)
    return parts._replace(forget=runner.vision.encoder.forget) if runner.vision else parts


def _log_plan(
    info: EngineInfo,
    all_weights: list[Weights],
    cache: KVCache,
    options: EngineOptions,
    num_blocks: int,
    num_states: int,
) -> None:
    if options.max_model_len is not None:
        reason = "as asked"
    elif info.max_model_len == cache.config.max_length:
        reason = "the model's limit"
    else:
        reason = f"all that the pool holds; the model's limit is {cache.config.max_length:,}"
    weight_gib = sum(each.num_bytes for each in all_weights) / memory.GIB
    pool_gib = num_blocks * cache.block_bytes / memory.GIB
    ranks = options.tensor_parallel_size
    place = info.device if ranks == 1 else f"{info.device}, for rank 0 of {ranks}"
    logger.info(f"Weights: {weight_gib:.2f} GiB of {info.dtype} on {place}")
    logger.info(f"KV pool: {pool_gib:.2f} GiB, {info.num_blocks * info.block_size:,} tokens")
    if num_states:
        state_gib = num_states * cache.state_bytes / memory.GIB
        logger.info(f"States: {state_gib:.2f} GiB, for {num_states:,} sequences, running or saved")
    logger.info(f"Longest context: {info.max_model_len:,} tokens ({reason})")
