"""A model's weights: layers declare their parameters by name, and `load` fills them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from octavo.distributed.shard import ALONE, Shard, Split, Width, held, whole
from octavo.errors import StartupError
from octavo.loading.parameter import Convert, Parameter, check_scales_follow, split_channels
from octavo.loading.quantization import Quantization
from octavo.loading.schemes.base import Scheme, refuse
from octavo.loading.tensors import REMEDY, StoredTensors
from octavo.logs import logger
from octavo_kernels import Format, Matrix, Quantized, allocate_weight, dequantized, quickest_format

# Older checkpoints store masks and angles that are not learned. Activations get their scales
# as they come. Transformer Engine saves its training state beside each layer.
_NOT_WEIGHTS = re.compile(
    r"\.(rotary_emb\.\w+|(attention|attn)\.(masked_)?bias)$"
    r"|[._](input|output|activation|[qkv]|kv|prob)(_global)?_(scale|zero_point)$"
    r"|\._extra_state$"
)
# The part of a model that a tensor belongs to, such as `model.layers` or `lm_head`.
_PART = re.compile(r"((model|gpt_neox)\.)?[^.]*")
_ROUTER_BIAS = re.compile(r"\.(router|v_router|gate)\.\w*bias$")
_ADAPTER = re.compile(r"lora_|ia3_|modules_to_save|prompt_encoder|prompt_embeddings")
_SCATTERED_EXPERTS = "activation order (desc_act) in its experts"
_KV_SCALES = ("{}_scale", "attn.{}_scale", "{0}_proj.{0}_scale", "{}_proj.output_scale", "kv_scale")


class Packable(Protocol):
    def prepack(self) -> None: ...

    def unpack(self) -> None: ...


class Weights:
    """A model's parameters. Without `files`, they can only be sized or filled randomly.

    Shapes are the checkpoint's. Where one has a `Split`, the rank holds only its part.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        quantization: Quantization | None = None,
        files: Sequence[Path] = (),
        shard: Shard = ALONE,
    ) -> None:
        self.dtype, self.device, self.quantization = dtype, device, quantization
        self.shard = shard
        self.parameters: dict[str, Parameter] = {}  # by the checkpoint's names
        self.aliases: dict[str, str] = {}  # A trainer may give a tied matrix under either name.
        self.constants: set[str] = set()  # parameters that no trainer gives
        self.packable: list[Packable] = []
        # Copies of weights in another form, each with what fills it.
        self.derived: list[tuple[Matrix, Callable[[], None]]] = []
        self.prepacks = False  # whether `derive` does that
        # For adapters, which name projections as the checkpoint does.
        self.linears: list[Any] = []
        self.renames: list[tuple[str, str]] = []
        self._stored = StoredTensors(files, quantization)
        self._orders: dict[str, Tensor | None] = {}
        self._kv_scales: dict[str, Tensor] = {}
        self._unused: set[str] = set()
        self._skipped: tuple[str, ...] = ()

    @property
    def matrices(self) -> list[Matrix]:
        targets = [parameter.target for parameter in self.parameters.values()]
        return targets + [matrix for matrix, _ in self.derived]

    @property
    def num_bytes(self) -> int:
        return sum(each.nbytes for each in self.matrices)

    def rename(self, pattern: str, replacement: str) -> None:
        """Apply `re.sub` to the checkpoint's names. Call it before building any layer."""
        self.renames.append((pattern, replacement))
        before = self._stored.by_name
        self._stored.rename(pattern, replacement)
        if len(self._stored.by_name) < len(before):
            kept = {each.values for each in self._stored.by_name.values()}
            key = next(each.values.key for each in before.values() if each.values not in kept)
            raise StartupError(
                f"The checkpoint holds the tensor {key} under a second name too: remove one."
            )

    def renamed(self, name: str) -> str:
        for pattern, replacement in self.renames if name not in self.parameters else ():
            name = re.sub(pattern, replacement, name)
        return name

    def skip(self, *prefixes: str) -> None:
        self._skipped += prefixes

    def allow_unused(self, name: str) -> None:
        self._unused.add(name)

    def may_go_unused(self, name: str) -> bool:
        is_allowed = name in self._unused or name.startswith(self._skipped)
        return is_allowed or bool(_NOT_WEIGHTS.search(name))

    def has(self, name: str) -> bool:
        return name in self._stored.by_name

    def differ(self, first: str, second: str) -> bool:
        """Whether the checkpoint holds both tensors, and with different values."""
        if not (self.has(first) and self.has(second)):
            return False
        if self._stored.by_name[first].scheme or self._stored.by_name[second].scheme:
            return True  # One of them is quantized.
        one, other = self._stored.read(first), self._stored.read(second)
        self._stored.close()
        assert isinstance(one, Tensor) and isinstance(other, Tensor)
        return one.dtype != other.dtype or not torch.equal(one, other)

    def empty(self, *shape: Width, dtype: torch.dtype | None = None) -> Tensor:
        # The warm-up runs before the files are read, and indexes with what it finds here.
        allocate = torch.zeros if dtype in (torch.int32, torch.int64) else torch.empty
        return allocate([*map(held, shape)], dtype=dtype or self.dtype, device=self.device)

    def matrix(self, out_width: int, in_width: int) -> Tensor:
        return allocate_weight(out_width, in_width, self.dtype, self.device)

    def quantized_as(self, name: str) -> Format | None:
        """A projection's format in the checkpoint, or the one that it is given at load."""
        if self._is_stored(name):
            return self._stored.by_name[name].format
        return scheme.format if (scheme := self._scheme_of(name)) else None

    def format_of(self, names: Iterable[str], transposed: bool = False) -> Format | None:
        """The format of one matrix that holds these tensors. None, for floats, if they differ."""
        if self.quantization is None or not self.quantization.compressed:
            return None
        formats = {
            # The scales of a transposed tensor would be those of columns.
            self.quantized_as(name)
            if self.quantization.at_load or not self._is_transposed(name, transposed)
            else None
            for name in names
        }
        return formats.pop() if len(formats) == 1 else None

    def is_scattered(self, name: str) -> bool:
        """Whether the checkpoint declares that a group's inputs are no neighbours."""
        scheme = self._scheme_of(name)
        return scheme is not None and scheme.is_scattered

    def input_order(self, name: str, inputs: Width) -> Tensor | None:
        """For codes whose groups are scattered, the order of inputs in which each is a run."""
        if self._is_stored(name):
            # A tensor of the wrong width is reported when the weights are loaded.
            fits = self._stored.by_name[name].shape[-1] == whole(inputs)
            self._orders[name] = self._stored.input_order(name) if fits else None
            return self._orders[name]
        return torch.arange(whole(inputs)) if self.is_scattered(name) else None

    def projection(self, format: Format | None, *shape: Width) -> Matrix:
        """Allocate [out, in] or [experts, out, in], to be filled through `declare_matrix`."""
        sizes = tuple(map(held, shape))
        # The kernels take 4-bit rows only in whole runs of 16.
        if format is not None and (format.codes_per_byte == 1 or sizes[-1] % 16 == 0):
            format = quickest_format(format, sizes, self.dtype, self.device)
            return Quantized.empty(format, sizes, self.device)
        return self.matrix(*sizes) if len(sizes) == 2 else self.empty(*sizes)

    def split_inputs(self, name: str, count: int) -> Split:
        """This rank's channels of the projection `name`, cut where its scales allow."""
        return split_channels(self.shard, count, self.quantized_as(name))

    def declare(
        self,
        name: str,
        *shape: Width,
        into: Tensor | None = None,
        dtype: torch.dtype | None = None,
        convert: Convert | None = None,
    ) -> Tensor:
        """Return the tensor that `load` will copy the checkpoint's `name` into.

        `convert` changes the rank's part on the way, keeping the number of elements. It is given
        vectors in float32.
        """
        target = self.empty(*shape, dtype=dtype) if into is None else into
        self.parameters[name] = Parameter(shape, target, convert)
        return target

    def declare_matrix(
        self,
        name: str,
        *shape: Width,
        into: Matrix,
        convert: Convert | None = None,
        transposed: bool = False,
        sorts_inputs: bool = False,
    ) -> None:
        """`declare` for a `projection` or its rows. Codes and scales each pass through `convert`.

        `shape` ends in [out, in], even if the checkpoint has them `transposed`. A layer that
        `sorts_inputs` does so by `input_order`. Experts cannot, as each has an order of its own.
        """
        if self.shard.num_ranks > 1:
            check_scales_follow(name, shape[-1], self.quantized_as(name))
        at_load = self.quantization is not None and self.quantization.at_load
        rounded = at_load and self.quantized_as(name) is not None
        if ".experts." in name and isinstance(into, Quantized) and self.is_scattered(name):
            refuse(_SCATTERED_EXPERTS)
        transposed = self._is_transposed(name, transposed)
        self.parameters[name] = Parameter(shape, into, convert, rounded, transposed, sorts_inputs)

    def kv_scales(self, attention_name: str) -> Tensor:
        """float32 [2]: what an FP8 cache's keys and values are multiplied by. Ones by default."""
        ones = torch.ones(2, dtype=torch.float32, device=self.device)
        return self._kv_scales.setdefault(attention_name, ones)

    def fill_randomly(self, seed: int) -> None:
        generator = torch.Generator(self.device).manual_seed(seed % 2**64)
        for name, parameter in self.parameters.items():
            parameter.fill_randomly(generator)
            if _ROUTER_BIAS.search(name) and isinstance(parameter.target, Tensor):
                parameter.target.zero_()  # A bias would send every token to the same experts.

    def load(self, on_loaded: Callable[[int], object] = lambda num_bytes: None) -> None:
        """Fill every parameter from the files. `on_loaded` is told the size of each in turn."""
        self._check_unwanted()
        for name in self.checked_names():
            parameter = self.parameters[name]
            parameter.fill(self._read(name, parameter))
            on_loaded(parameter.target.nbytes)
        self._load_kv_scales()
        self._stored.close()

    def reopen(self, files: Sequence[Path]) -> None:
        """For another `load`, which then finds no misfit. The formats must be the first files'."""
        stored = StoredTensors(files, self.quantization)
        for rename in self.renames:
            stored.rename(*rename)
        for name in self.parameters:
            old, new = self._stored.by_name.get(name), stored.by_name.get(name)
            is_alike = old and new and (old.shape, old.format) == (new.shape, new.format)
            if not is_alike or (
                name in self._orders
                and _listed(self._orders[name]) != _listed(stored.input_order(name))
            ):
                raise StartupError(
                    f"The model's files do not hold {name} as the engine was built for it: "
                    "start a new engine, or give tensors to load_weights."
                )
        self._stored = stored
        self._check_unwanted()
        self.checked_names()

    def derive(self) -> None:
        """Make the other forms of the filled weights, such as those that a CPU is quickest with."""
        for _, fill in self.derived:
            fill()
        for layer in self.packable if self.prepacks else ():
            layer.prepack()

    def unpack(self) -> None:
        """Call this before a parameter is filled again."""
        for layer in self.packable:
            layer.unpack()

    def _is_stored(self, name: str) -> bool:
        """Whether the checkpoint's tensors say how `name` is quantized."""
        return self.has(name) and not (self.quantization and self.quantization.at_load)

    def _scheme_of(self, name: str) -> Scheme | None:
        if self._is_stored(name):
            return self._stored.by_name[name].scheme
        module = name.removesuffix(".weight")
        return self.quantization.scheme_of(module) if self.quantization else None

    def _is_transposed(self, name: str, in_floats: bool) -> bool:
        return in_floats and not ((scheme := self._scheme_of(name)) and scheme.is_oriented)

    def _read(self, name: str, parameter: Parameter) -> Matrix:
        value = self._stored.read(name, self.device)
        if parameter.sorts_inputs or (order := self._stored.input_order(name)) is None:
            return value
        if isinstance(parameter.target, Quantized):
            refuse(_SCATTERED_EXPERTS)
        return dequantized(value, torch.float32)[..., order.argsort()]

    def checked_names(self) -> list[str]:
        """Those of the parameters, in the files' order. Raises if one is missing or misfits."""
        stored = self._stored.by_name
        if missing := self.parameters.keys() - stored.keys():
            raise StartupError(
                f"The checkpoint lacks the tensor {min(missing)} ({len(missing)} missing in all): "
                "download it again, or check that config.json belongs to it."
            )
        names = [name for name in stored if name in self.parameters]
        for name in names:
            stored[name].check(
                self.parameters[name].stored_shape, self.parameters[name].takes_floats
            )
        return names

    def _check_unwanted(self) -> None:
        """What training leaves beside the model, such as a value head, changes no answer.

        A tensor within a part of the model was meant to, so it cannot be left out.
        """
        parts = {_part(name) for name in (*self.parameters, *self._unused)}
        leftovers = set()
        for name in self._stored.by_name:
            if name in self.parameters or self.may_go_unused(name) or self._is_blank_bias(name):
                continue
            entry = self._stored.by_name[name].values
            opening = f"{entry.path.name} holds the unexpected tensor {entry.key}"
            if _ADAPTER.search(name):
                raise StartupError(f"{opening}: merge the adapter into the weights.")
            if _part(name) in parts:
                raise StartupError(f"{opening}: {REMEDY}")
            leftovers.add(_part(name))
        if leftovers and self.shard.rank == 0:
            logger.info(f"Left out, as no part of the model: {', '.join(sorted(leftovers)):.200}")

    def _is_blank_bias(self, name: str) -> bool:
        """AutoGPTQ saved a bias of zeros for each projection that has none."""
        module, _, last = name.rpartition(".")
        if last != "bias" or not self.has(weight := f"{module}.weight"):
            return False
        is_quantized = self._stored.by_name[weight].scheme is not None
        return is_quantized and not dequantized(self._stored.read(name), torch.float32).any()

    def _load_kv_scales(self) -> None:
        for attention, scales in self._kv_scales.items():
            for index, part in enumerate("kv"):
                names = (f"{attention}.{form.format(part)}" for form in _KV_SCALES)
                if name := next(filter(self.has, names), None):
                    # If each head has a scale, the largest clips none of them.
                    scale = dequantized(self._stored.read(name), torch.float32).max().item()
                    if not 0 < scale < math.inf:
                        raise StartupError(f"{name} is {scale}, not a positive number: mend it.")
                    scales[index] = scale


def _listed(order: Tensor | None) -> list[int] | None:
    return None if order is None else order.tolist()


def _part(name: str) -> str:
    match = _PART.match(name)
    assert match
    return match[0]
