"""What enters and leaves the prefix cache, as vLLM's KV events, for cache-aware routers.

Only the first block table is reported. It is the one without a window, if there is such a one.
"""

from collections.abc import Callable, Hashable, Iterator
from itertools import groupby
from typing import cast

from msgspec import Struct

from octavo.kv_cache.block_pool import BlockPool
from octavo.request import Request

_DEVICE, _HOST = "GPU", "CPU"


class BlockStored(Struct, tag=True):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None
    medium: str
    lora_name: str | None


class BlockRemoved(Struct, tag=True):
    block_hashes: list[int]
    medium: str


class AllBlocksCleared(Struct, tag=True):
    pass


Event = BlockStored | BlockRemoved | AllBlocksCleared


class CacheEvents:
    def __init__(
        self,
        send: Callable[[list[Event]], None],
        block_size: int,
        device: BlockPool,
        host: BlockPool | None,
    ) -> None:
        self._send, self._block_size = send, block_size
        self._journals: dict[str, list[tuple[Hashable, bool]]] = {}
        for medium, pool in ((_HOST, host), (_DEVICE, device)):
            if pool:
                pool.journal = self._journals[medium] = []

    def report(self, request: Request | None = None) -> None:
        """Sends the changes since the last call. The device's new blocks must be `request`'s."""
        events: list[Event] = []
        for medium, journal in self._journals.items():
            keys = cast("list[tuple[tuple[bytes, int], bool]]", journal)
            changes = [(digest, is_added) for (digest, table), is_added in keys if table == 0]
            journal.clear()
            # A request's loads alternate with evictions. No block that it adds is among them.
            if medium == _DEVICE:
                changes.sort(key=lambda change: change[1])
            for is_added, run in groupby(changes, lambda change: change[1]):
                hashes = [digest for digest, _ in run]
                if not is_added:
                    events.append(BlockRemoved([*map(_short, hashes)], medium))
                elif medium == _HOST:  # A router knows these from when the device had them.
                    events.append(self._stored(hashes, None, [], _HOST, None))
                else:
                    assert request
                    events += self._chains(hashes, request)
        if events:
            self._send(events)

    def report_cleared(self) -> None:
        for journal in self._journals.values():
            journal.clear()
        self._send([AllBlocksCleared()])

    def _chains(self, hashes: list[bytes], request: Request) -> Iterator[BlockStored]:
        """An event for each run of neighbouring blocks. `hashes` are in the request's order."""
        known, size, indexes = request.block_hashes, self._block_size, [-1]
        for block_hash in hashes:
            indexes.append(known.index(block_hash, indexes[-1] + 1))
        for _, run in groupby(enumerate(indexes[1:]), lambda pair: pair[1] - pair[0]):
            first, *others = (index for _, index in run)
            end = first + 1 + len(others)
            parent = _short(known[first - 1]) if first else None
            tokens = request.tokens_between(first * size, end * size).tolist()
            yield self._stored(known[first:end], parent, tokens, _DEVICE, request)

    def _stored(
        self,
        hashes: list[bytes],
        parent: int | None,
        tokens: list[int],
        medium: str,
        request: Request | None,
    ) -> BlockStored:
        adapter = request.spec.adapter if request else None
        lora_id, name = (adapter.id, adapter.name) if adapter else (None, None)
        short = [*map(_short, hashes)]
        return BlockStored(short, parent, tokens, self._block_size, lora_id, medium, name)


def _short(block_hash: bytes) -> int:
    return int.from_bytes(block_hash[-8:])
