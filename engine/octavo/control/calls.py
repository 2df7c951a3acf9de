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
_PIECE_BYTES = 1 << 30  # MessagePack holds less than 4 GiB in one value, and a tensor may be larger
# safetensors can both write and read these.
_DTYPES = {
    *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
    *("int64", "int32", "int16", "int8", "uint8", "bool"),
}


class Sleep(Struct, array_like=True, tag=True):
    level: int  # 1 keeps the weights on the host, and 2 drops them


class WakeUp(Struct, array_like=True, tag=True):
    tags: frozenset[str]


class LoadWeights(Struct, array_like=True, tag=True):
    tensors: Any  # by name; between processes, a safetensors file in a list of pieces

    def packed(self) -> "LoadWeights":
        from safetensors.torch import save

        if isinstance(self.tensors, list):
            return self
        # safetensors takes no two tensors that share memory, as a tied head does.
        copies = {name: x.to("cpu", copy=True).contiguous() for name, x in self.tensors.items()}
        file = memoryview(save(copies))
        starts = range(0, len(file), _PIECE_BYTES)
        return LoadWeights([file[start : start + _PIECE_BYTES] for start in starts])

    def unpacked(self) -> "dict[str, Tensor]":
        from safetensors.torch import load

        return load(b"".join(self.tensors)) if isinstance(self.tensors, list) else self.tensors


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
    return WakeUp(frozenset(tag for tag in TAGS if tag in chosen))  # of plain strings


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
                _check_plain(name, tensor := tensor.detach())
                # A copy, since the caller may fill one buffer with each tensor in turn.
                is_last = num_bytes + tensor.nbytes >= _BATCH_BYTES
                batch[name] = tensor if is_last else tensor.clone()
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


def _check_plain(name: str, tensor: "Tensor") -> None:
    """Any other would fail on its way to the ranks or inside them, which ends the engine."""
    import torch

    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
        problem = "is not a plain, dense tensor: give a DTensor's full_tensor()"
    elif str(tensor.dtype).removeprefix("torch.") not in _DTYPES:
        problem = f"has the type {tensor.dtype}: give 16-bit or 32-bit numbers"
    elif tensor.numel() and not tensor.untyped_storage().nbytes():
        problem = "has given up its memory: gather it first"
    else:
        return
    raise InvalidRequest(f"{name!r:.200} {problem}.", "named_tensors")
