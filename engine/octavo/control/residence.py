"""Moves one rank's weights and cache off its device and back, and writes new weights in place.

Layers hold views of the weights, so a tensor stays and only its storage is given up. It comes back
at another address, and the CUDA graphs are captured again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from octavo.cgroups import available_memory
from octavo.control.calls import (
    KV_CACHE,
    WEIGHTS,
    Derive,
    LoadWeights,
    RankCall,
    ReloadWeights,
    Sleep,
    WakeUp,
)
from octavo.distributed.rendezvous import Rendezvous
from octavo.errors import InvalidRequest, StartupError
from octavo.guest import release_memory
from octavo.loading.updates import match_parameters
from octavo.loading.weights import Weights
from octavo.runner.pinned import PinnedMemory
from octavo_kernels import Matrix, Quantized

_GIB = 1 << 30


class Parts(NamedTuple):
    """What an engine has beside its weights. An encoder has none of it."""

    pools: Sequence[Tensor] = ()
    kept: Sequence[Tensor] = ()  # These sleep with the weights, and are never dropped.
    capture_graphs: Callable[[], None] = lambda: None
    drop_graphs: Callable[[], None] = lambda: None
    forget: Callable[[], None] = lambda: None  # what else has been computed from the weights
    read_tensors: Callable[[], dict[str, Tensor]] | None = None  # if the weights cannot load alone


class Residence:
    def __init__(
        self,
        all_weights: Sequence[Weights],
        trained: Iterable[str],
        find_files: Callable[[], list[Path]],
        parts: Parts,
        ranks: Rendezvous,
    ) -> None:
        """The model's weights come first. `trained` names those of them that a trainer sends.

        The others, such as a drafter's, stay on the host at any level of sleep.
        """
        self._all, self._weights, self._trained = all_weights, all_weights[0], frozenset(trained)
        self._find_files, self._parts, self._ranks = find_files, parts, ranks
        self._device = self._weights.device
        # For each tag that is asleep, the storages that were given up and their sizes.
        self._absent: dict[str, dict[UntypedStorage, int]] = {}
        self._saved: dict[UntypedStorage, Tensor] = {}
        self._pinned: PinnedMemory | None = None  # kept between sleeps, as pinning takes seconds
        self._missing: set[str] = set()
        self.has_changed = False

    @property
    def level(self) -> int:
        return (2 if self._missing else 1) if self._absent else 0

    @property
    def obstacle(self) -> str | None:
        if self._absent:
            return f"The engine is asleep: wake up its {' and '.join(sorted(self._absent))}."
        if missing := self._missing:
            return (
                f"The engine lacks the tensor {min(missing)} ({len(missing)} missing in all): "
                "give load_weights a whole state_dict(), or call reload_weights."
            )
        return None

    def apply(self, call: RankCall) -> None:
        """Raises `InvalidRequest` on all ranks or on none."""
        with torch.inference_mode():
            match call:
                case Sleep(level):
                    self._sleep(level)
                case WakeUp(tags):
                    self._wake_up(tags.intersection(self._absent))
                case LoadWeights():
                    self._load(call.unpacked())
                case ReloadWeights():
                    self._reload()
                case Derive():
                    for weights in self._all:
                        weights.derive()
                    self.has_changed = False
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # The caller may now change what it gave.
        self._ranks.minimum()

    def _sleep(self, level: int) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._put_weights_away(level)
        self._parts.drop_graphs()
        self._parts.forget()
        if KV_CACHE not in self._absent:
            self._absent[KV_CACHE] = _give_up(_sizes(self._parts.pools))
        release_memory()

    def _put_weights_away(self, level: int) -> None:
        """They may be asleep already, at either level."""
        if level == 2:
            self._weights.unpack()
        matrices = [each for weights in self._all for each in weights.matrices]
        absent, present = self._absent.get(WEIGHTS, {}), _sizes([*matrices, *self._parts.kept])
        dropped = self._replaceable(absent | present) if level == 2 else set()
        if self._device.type != "cuda":  # The others are on the host already.
            present = {each: size for each, size in present.items() if each in dropped}
        elif not absent:
            self._save({each: size for each, size in present.items() if each not in dropped})
        self._saved = {each: copy for each, copy in self._saved.items() if each not in dropped}
        self._missing |= self._trained if level == 2 else set()
        self._absent[WEIGHTS] = absent | _give_up(present)

    def _replaceable(self, sizes: dict[UntypedStorage, int]) -> set[UntypedStorage]:
        """The storages of which the trainer's tensors fill every byte."""
        filled: Counter[UntypedStorage] = Counter()
        for name in self._trained:
            for part in _parts_of(self._weights.parameters[name].target):
                filled[part.untyped_storage()] += part.nbytes
        return {each for each, size in sizes.items() if filled[each] >= size}

    def _save(self, sizes: dict[UntypedStorage, int]) -> None:
        total = sum(sizes.values())
        with self._together():
            if self._pinned is None or len(self._pinned.tensor) != total:
                self._pinned = None
                if total > (available := available_memory() // self._ranks.num_ranks):
                    raise InvalidRequest(
                        f"The weights take {total / _GIB:.1f} GiB, and the host has "
                        f"{available / _GIB:.1f} GiB for them: free some, or sleep at level 2."
                    )
                self._pinned = PinnedMemory(total, self._device) if total else None
        copies = self._pinned.tensor.split([*sizes.values()]) if self._pinned else ()
        self._saved = dict(zip(sizes, copies, strict=True))
        for storage, copy in self._saved.items():
            copy.copy_(_bytes_of(storage), non_blocking=True)
        torch.cuda.synchronize(self._device)

    def _wake_up(self, tags: frozenset[str]) -> None:
        if not tags:
            return
        sizes = {each: size for tag in tags for each, size in self._absent[tag].items()}
        try:
            with self._together():
                for storage, size in sizes.items():
                    storage.resize_(size)
                    if storage in self._saved:
                        _bytes_of(storage).copy_(self._saved[storage], non_blocking=True)
            if tags == self._absent.keys():
                with self._together():
                    self._parts.capture_graphs()
        except InvalidRequest:
            self._parts.drop_graphs()
            _give_up(sizes)
            release_memory()
            raise
        self._absent = {tag: sizes for tag, sizes in self._absent.items() if tag not in tags}
        if WEIGHTS in tags:
            self._saved = {}

    def _load(self, tensors: dict[str, Tensor]) -> None:
        with self._together():
            self._check_awake()
            pairs = match_parameters(self._weights, tensors)
        self._begin_change()
        names = {name for name, _ in pairs}
        self._missing |= names  # until every rank has them
        with self._together():
            for name, value in pairs:
                self._weights.parameters[name].fill(value)
        self._missing -= names

    def _reload(self) -> None:
        if self._parts.read_tensors:
            with self._together():
                tensors = self._parts.read_tensors()
            self._load(tensors)
            return
        with self._together():
            self._check_awake()
            self._weights.reopen(self._find_files())
        self._begin_change()
        self._missing = set(self._weights.parameters)  # in case a file fails halfway
        with self._together():
            self._weights.load()
        self._missing.clear()

    def _begin_change(self) -> None:
        self._weights.unpack()
        self._parts.forget()
        self.has_changed = True

    def _check_awake(self) -> None:
        if WEIGHTS in self._absent:
            raise InvalidRequest("The weights are asleep: call wake_up(['weights']) first.")

    @contextmanager
    def _together(self) -> Iterator[None]:
        """A failure that the caller can mend, on any rank, is raised on all."""
        failure = None
        try:
            yield
        except (InvalidRequest, StartupError) as error:
            failure = str(error)
        except torch.OutOfMemoryError:
            failure = "The GPU has too little memory left: free some, and call this again."
        if not all(self._ranks.minimum(int(failure is None))):
            raise InvalidRequest(failure or "Another rank lacks memory, or refused the tensors.")


def _parts_of(matrix: Matrix) -> list[Tensor]:
    return [*matrix.parts.values()] if isinstance(matrix, Quantized) else [matrix]


def _sizes(matrices: Sequence[Matrix]) -> dict[UntypedStorage, int]:
    """A mapped file's storage cannot be given up, but the system reclaims that by itself."""
    storages = (part.untyped_storage() for each in matrices for part in _parts_of(each))
    return {each: each.nbytes() for each in storages if each.resizable() and each.nbytes()}


def _give_up(sizes: dict[UntypedStorage, int]) -> dict[UntypedStorage, int]:
    for storage in sizes:
        storage.resize_(0)
    return sizes


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
