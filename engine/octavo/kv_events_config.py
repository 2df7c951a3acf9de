"""vLLM's `--kv-events-config`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from octavo.errors import StartupError

_LOOPBACK = "tcp://127.0.0.1:5557"  # vLLM's default is every address, but events spell out prompts

_Count = Annotated[int, Meta(ge=0, lt=2**31 - 1)]
_Endpoint = Annotated[str, Meta(pattern=r"^(tcp://.+:[0-9]{1,5}|ipc://.+)\Z")]


class KVEventsConfig(Struct, frozen=True, forbid_unknown_fields=True):
    enable_kv_cache_events: bool = False
    publisher: Literal["zmq", "null", None] = None
    endpoint: _Endpoint | None = None
    replay_endpoint: _Endpoint | None = None
    topic: str = ""
    buffer_steps: _Count = 10_000  # messages that can be replayed
    hwm: _Count = 100_000  # messages that wait for a slow subscriber
    max_queue_size: _Count = 0  # Sending never blocks, so no queue builds up here.

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> "KVEventsConfig":
        try:
            return msgspec.convert(fields, cls, strict=False)
        except msgspec.ValidationError as error:
            raise StartupError(f"--kv-events-config is invalid: {error}.") from None

    @property
    def is_enabled(self) -> bool:
        return self.enable_kv_cache_events and self.publisher != "null"

    @property
    def binds(self) -> bool:
        """As in vLLM, an endpoint that names a host is a subscriber's, to connect to."""
        return not self.endpoint or any(each in self.endpoint for each in ("*", "::", "ipc://"))

    def addresses(self, engine_index: int) -> tuple[str, str | None]:
        """Of the events and of their replay. Each further engine takes the next port."""
        replay = self.replay_endpoint and _shifted(self.replay_endpoint, engine_index)
        return _shifted(self.endpoint or _LOOPBACK, engine_index), replay


def _shifted(address: str, index: int) -> str:
    if address.startswith("ipc://"):
        return f"{address}_dp{index}" if index else address
    host, _, port = address.rpartition(":")
    return f"{host}:{int(port) + index}"
