"""Makes the KV cache manager, with a host tier and KV events if they were asked for."""

import weakref

from octavo.cgroups import available_memory
from octavo.distributed.rendezvous import Rendezvous
from octavo.errors import StartupError
from octavo.kv_cache.block_pool import BlockPool
from octavo.kv_cache.events import CacheEvents
from octavo.kv_cache.host_tier import HostTier
from octavo.kv_cache.layout import BLOCKS, CacheLayout
from octavo.kv_cache.manager import KVCacheManager
from octavo.kv_cache.tiered_manager import TieredManager
from octavo.kv_events_config import KVEventsConfig
from octavo.logs import logger
from octavo.options import EngineOptions
from octavo.runner.model_runner import ModelRunner
from octavo.runner.offload import Offloader
from octavo.startup.memory import GIB


def check_host_memory(options: EngineOptions) -> None:
    """Pinned memory cannot be swapped, so too much of it would have processes killed."""
    size = (options.kv_offloading_size or 0) * options.data_parallel_size
    if size and size > (available := available_memory() / GIB):
        raise StartupError(
            f"--kv-offloading-size takes {size:g} GiB in all, and {available:.1f} GiB of host "
            "memory is available: lower it."
        )


def start_cache_manager(
    options: EngineOptions,
    ranks: Rendezvous,
    runner: ModelRunner,
    layout: CacheLayout,
    counts: tuple[int, int],
) -> KVCacheManager:
    """`counts` are the device's blocks and states."""
    host = _start_host_tier(options, ranks, runner, counts) if options.kv_offloading_size else None
    if host:
        longest = runner.cache.config.max_length
        manager: KVCacheManager = TieredManager(layout, *counts, host, longest)
    else:
        blocks, states = map(BlockPool, counts)
        manager = KVCacheManager(layout, blocks, states, options.enable_prefix_caching)
    config = KVEventsConfig.read(options.kv_events_config or {})
    if config.is_enabled and ranks.rank == 0:
        from octavo.kv_cache.publisher import Publisher

        publisher = Publisher(config, options.data_parallel_rank)
        weakref.finalize(manager, publisher.close)
        pools = manager.tables.pool, host.pools[BLOCKS] if host else None
        manager.tables.events = CacheEvents(publisher.send, layout.block_size, *pools)
        logger.info(f"KV events: {'at' if config.binds else 'to'} {publisher.address}")
    return manager


def _start_host_tier(
    options: EngineOptions, ranks: Rendezvous, runner: ModelRunner, counts: tuple[int, int]
) -> HostTier:
    """It has blocks and states in the same proportion as the device."""
    cache, (num_blocks, num_states) = runner.cache, counts
    budget = int((options.kv_offloading_size or 0) * GIB) // ranks.num_ranks
    share = budget / (num_blocks * cache.block_bytes + num_states * cache.state_bytes)
    num_states = num_states and max(int(share * num_states), 1)
    num_blocks = (budget - num_states * cache.state_bytes) // cache.block_bytes
    sizes = ranks.minimum(num_blocks, num_states)
    if (num_tokens := sizes[0] // len(cache.windows) * cache.config.block_size) <= 0:
        raise StartupError("--kv-offloading-size holds no block of this model: raise it.")
    runner.offloader = offloader = Offloader(cache, sizes)
    states = f" and {sizes[1]:,} states" if num_states else ""
    logger.info(f"Host tier: {options.kv_offloading_size:g} GiB, {num_tokens:,} tokens{states}")
    return HostTier(sizes, offloader.unit_bytes, offloader.arrived)
