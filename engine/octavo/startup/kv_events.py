"""Has the prefix cache's changes published, for as long as its manager lives."""

import weakref

from octavo.kv_cache.events import CacheEvents
from octavo.kv_cache.layout import BLOCKS
from octavo.kv_cache.manager import KVCacheManager
from octavo.kv_cache.tiered_manager import TieredManager
from octavo.kv_events_config import KVEventsConfig
from octavo.logs import logger
from octavo.options import EngineOptions


def publish_kv_events(options: EngineOptions, manager: KVCacheManager) -> None:
    config = KVEventsConfig.read(options.kv_events_config or {})
    if not config.is_enabled:
        return
    from octavo.kv_cache.publisher import Publisher

    publisher, tables = Publisher(config, options.data_parallel_rank), manager.tables
    weakref.finalize(manager, publisher.close)
    host = manager.host.pools[BLOCKS] if isinstance(manager, TieredManager) else None
    tables.events = CacheEvents(publisher.send, manager.layout.block_size, tables.pool, host)
    logger.info(f"KV events: {'at' if config.binds else 'to'} {publisher.address}")
