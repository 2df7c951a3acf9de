"""The calls, which reach every rank of every engine, and the state that they leave."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from octavo.errors import InvalidRequest

if TYPE_CHECKING:
    from torch import Tensor

NamedTensors = Mapping[str, "Tensor"] | Iterable[tuple[str, "Tensor"]]

WEIGHTS, KV_CACHE = TAGS = "weights", "kv_cache"
_BATCH_BYTES = 256 << 20


class Sleep(Struct, array_like=True, tag=True):
    level: int  # 1 keeps the weights on the host, and 2 drops them


class WakeUp(Struct, array_like=True, tag=True):
    tags: frozenset[str]


class LoadWeights(Struct, array_like=True, tag=True):
    tensors: Any  # by name; between processes, the bytes of a safetensors file

    def packed(self) -> "LoadWeights":
        from safetensors.torch import save

        if isinstance(self.tensors, bytes):
            return self
        # safetensors takes no two tensors that share memory, as a tied head does.
        copies = {name: x.to("cpu", copy=True).contiguous() for name, x in self.tensors.items()}
        return LoadWeights(save(copies))

    def unpacked(self) -> "dict[str, Tensor]":
        from safetensors.torch import load

        return load(self.tensors) if isinstance(self.tensors, bytes) else self.tensors


class ReloadWeights(Struct, array_like=True, tag=True):
    """From the model's files."""


class Derive(Struct, array_like=True, tag=True):
    """Makes what is computed from the weights. It comes once, after any number of updates."""


class ResetPrefixCache(Struct, array_like=True, tag=True):
    preempts: bool  # or else it fails while requests run


class Freeze(Struct, array_like=True, tag=True):
    """Whether the engine's requests stand still."""

    is_frozen: bool


RankCall = Sleep | WakeUp | LoadWeights | ReloadWeights | Derive
Call = RankCall | ResetPrefixCache | Freeze


class Outcome(Struct, frozen=True):
    succeeded: bool = True
    error: str | None = None  # why the call was refused
    level: int = 0  # of its sleep; 0 once all of it is awake
    obstacle: str | None = None  # why the engine cannot generate now


def sleep_call(level: int) -> Sleep:
    if level not in (1, 2):
        raise InvalidRequest(f"level must be 1 or 2, not {level!r:.20}.", "level")
    return Sleep(int(level))


def wake_up_call(tags: Iterable[str] | None) -> WakeUp:
    chosen = frozenset([tags] if isinstance(tags, str) else tags or TAGS)
    if unknown := chosen.difference(TAGS):
        raise InvalidRequest(
            f"tags can hold weights and kv_cache, not {min(unknown)!r:.50}.", "tags"
        )
    return WakeUp(chosen)


def rpc_call(method: object, args: object, kwargs: object) -> ReloadWeights:
    """Of vLLM's `collective_rpc`, which calls any method of its workers."""
    if method != "reload_weights" or args or kwargs:
        raise InvalidRequest(
            "The only method is reload_weights, without arguments: give tensors to load_weights.",
            "method",
        )
    return ReloadWeights()


def load_calls(named_tensors: NamedTensors) -> Iterator[LoadWeights]:
    """A few at a time, so that a trainer that gathers its shards never holds them all."""
    from torch import Tensor

    batch: dict[str, Tensor] = {}
    num_bytes = 0
    for pair in named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors:
        match pair:
            case (str(name), Tensor() as tensor) if not tensor.is_meta:
                # A copy, since the caller may fill one buffer with each tensor in turn.
                is_last = num_bytes + tensor.nbytes >= _BATCH_BYTES
                batch[name] = tensor.detach() if is_last else tensor.detach().clone()
                num_bytes += tensor.nbytes
            case _:
                raise InvalidRequest(
                    "Give pairs of a name and a tensor with values, as named_parameters() does.",
                    "named_tensors",
                )
        if is_last:
            yield LoadWeights(batch)
            batch, num_bytes = {}, 0
    if batch:
        yield LoadWeights(batch)
