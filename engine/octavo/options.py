"""What the user may choose about an engine. The names are vLLM's."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any

import msgspec

from octavo.errors import StartupError
from octavo.kv_events_config import KVEventsConfig
from octavo.pooler_config import PoolerConfig
from octavo.speculative_config import SpeculativeConfig

DEVICES = ("auto", "cpu", "cuda")
LOAD_FORMATS = ("auto", "safetensors", "dummy")
BLOCK_SIZES = (16, 32, 64, 128, 256)
QUANTIZATIONS = (
    "fp8", "fp8_per_channel", "mxfp4", "gpt_oss_mxfp4", "compressed-tensors", "auto-round", "inc",
    "awq", "awq_marlin", "auto_awq", "gptq", "gptq_marlin", "auto_gptq", "moe_wna16",
    "modelopt", "modelopt_fp4", "modelopt_mixed", "modelopt_mxfp8",
)  # fmt: skip
KV_CACHE_DTYPES = ("auto", "fp8", "fp8_e4m3", "bfloat16", "float16")
LOGPROBS_MODES = ("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits")
INDEXER_DTYPES = ("auto", "fp4")
MODEL_IMPLS = ("auto", "vllm", "transformers")
RUNNERS = ("auto", "generate", "pooling")
CONVERSIONS = ("auto", "none", "embed", "classify")
DTYPES = {
    "auto": "auto",
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "float32": "float32",
    "float": "float32",
}
MAX_RANKS = 16  # their processes start before the devices can be counted
MAX_DEVICES = 64  # likewise, for all engines together
DEFAULT_MAX_IMAGES = 999
_MOST_FOR_LORA = 1024
_HOST = re.compile(r"[\w-]+(\.[\w-]+)*\.?|\[?[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:.]*\]?")


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """None means that the engine chooses from the model and the device."""

    model: str
    revision: str | None = None
    download_dir: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    hf_token: str | bool | None = field(default=None, repr=False)  # True is the saved login's
    skip_tokenizer_init: bool = False
    hf_overrides: dict[str, Any] | None = None
    model_impl: str = "auto"
    runner: str = "auto"
    convert: str = "auto"
    pooler_config: dict[str, Any] | None = None
    load_format: str = "auto"
    device: str = "auto"
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
    data_parallel_rank: int = 0  # the front end gives each engine its own
    dtype: str = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    indexer_dtype: str = "auto"
    deterministic: bool = False
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float = 0.92
    block_size: int = 64
    num_gpu_blocks_override: int | None = None
    kv_cache_memory_bytes: int | None = None
    kv_offloading_size: float | None = None  # GiB, over all ranks
    kv_events_config: dict[str, Any] | None = None
    logprobs_mode: str = "raw_logprobs"
    enable_prefix_caching: bool = True
    enforce_eager: bool = False
    seed: int | None = None
    speculative_config: dict[str, Any] | None = None
    language_model_only: bool = False
    limit_mm_per_prompt: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    enable_lora: bool = False
    max_loras: int = 1
    max_lora_rank: int = 16
    max_cpu_loras: int | None = None
    lora_target_modules: list[str] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "hf_token", _checked_token(self.hf_token))
        for each in fields(self):
            object.__setattr__(self, each.name, _plain(each, getattr(self, each.name)))
        for name, choices in (
            ("device", DEVICES),
            ("model_impl", MODEL_IMPLS),
            ("runner", RUNNERS),
            ("convert", CONVERSIONS),
            ("load_format", LOAD_FORMATS),
            ("dtype", DTYPES),
            ("quantization", (*QUANTIZATIONS, None)),
            ("kv_cache_dtype", KV_CACHE_DTYPES),
            ("indexer_dtype", INDEXER_DTYPES),
            ("block_size", BLOCK_SIZES),
            ("logprobs_mode", LOGPROBS_MODES),
        ):
            if (value := getattr(self, name)) not in choices:
                listed = ", ".join(map(str, filter(None, choices)))
                raise StartupError(f"{flag_of(name)} cannot be {value!r}: choose from {listed}.")
        for name in (
            "tensor_parallel_size",
            "data_parallel_size",
            "max_model_len",
            "max_num_seqs",
            "max_num_batched_tokens",
            "num_gpu_blocks_override",
            "kv_cache_memory_bytes",
            "max_loras",
            "max_lora_rank",
            "max_cpu_loras",
        ):
            if (value := getattr(self, name)) is not None and value < 1:
                raise StartupError(f"{flag_of(name)} must be at least 1, not {value}.")
        if self.tensor_parallel_size > MAX_RANKS:
            raise StartupError(
                f"--tensor-parallel-size must be at most {MAX_RANKS}, not "
                f"{self.tensor_parallel_size}: the ranks are the devices of one machine."
            )
        if self.num_devices > MAX_DEVICES:
            raise StartupError(
                f"--data-parallel-size {self.data_parallel_size} needs {self.num_devices} devices, "
                f"and one server takes at most {MAX_DEVICES}: for more, use octavo cluster."
            )
        for name in ("max_loras", "max_lora_rank"):
            if (value := getattr(self, name)) > _MOST_FOR_LORA:
                raise StartupError(
                    f"{flag_of(name)} must be at most {_MOST_FOR_LORA}, not {value}."
                )
        if self.deterministic and self.tensor_parallel_size > 1:
            raise StartupError(
                "--deterministic needs --tensor-parallel-size 1: the order in which several "
                "ranks are summed depends on the batch."
            )
        if not 0 <= (size := self.kv_offloading_size or 0) < math.inf:
            raise StartupError(f"--kv-offloading-size must be a number of GiB, not {size}.")
        if size and not self.enable_prefix_caching:
            raise StartupError(
                "--kv-offloading-size extends the prefix cache: drop it, or turn that cache on."
            )
        KVEventsConfig.read(self.kv_events_config or {})
        PoolerConfig.read(self.pooler_config or {})
        if self.runner == "generate" and (self.pooler_config or self.convert in CONVERSIONS[2:]):
            raise StartupError("--convert and --pooler-config need --runner pooling.")
        speculation = SpeculativeConfig.read(self.speculative_config or {})
        if speculation.is_synthetic and self.load_format != "dummy":
            raise StartupError(
                "Synthetic acceptance gives wrong text, so it needs --load-format dummy."
            )
        if not 0 < self.gpu_memory_utilization <= 1:
            raise StartupError(
                "--gpu-memory-utilization must be above 0 and at most 1, "
                f"not {self.gpu_memory_utilization}."
            )
        for modality, limit in (self.limit_mm_per_prompt or {}).items():
            _count(modality, limit)

    @property
    def num_devices(self) -> int:
        """Of all engines together. On a CPU, the processes that share it."""
        return self.data_parallel_size * self.tensor_parallel_size

    @property
    def sampling_seed(self) -> int | None:
        """Each engine has its own, or all would draw the same answers to a repeated prompt."""
        return None if self.seed is None else self.seed + (self.data_parallel_rank << 64)

    @property
    def asks_for_speculation(self) -> bool:
        """Without being asked, an engine may still use its checkpoint's MTP head."""
        asked = self.speculative_config
        return bool(asked and SpeculativeConfig.read(asked).num_speculative_tokens != 0)

    @property
    def has_fp8_cache(self) -> bool:
        return self.kv_cache_dtype.startswith("fp8")

    @property
    def max_images(self) -> int:
        """The most images in one prompt."""
        if self.language_model_only:
            return 0
        return _count("image", (self.limit_mm_per_prompt or {}).get("image", DEFAULT_MAX_IMAGES))


@dataclass(frozen=True, kw_only=True)
class FrontendOptions:
    """How requests are written for the model, and how its answers are read."""

    chat_template: str | None = None
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    generation_config: str = "auto"
    override_generation_config: Mapping[str, Any] | None = None
    structured_outputs_config: Mapping[str, Any] | None = None
    allowed_media_domains: list[str] | None = None
    allowed_local_media_path: str | None = None

    def __post_init__(self) -> None:
        for each in fields(FrontendOptions):
            if each.name in ("allowed_media_domains", "allowed_local_media_path"):
                object.__setattr__(self, each.name, _plain(each, getattr(self, each.name)))
        for domain in self.allowed_media_domains or ():
            if not _HOST.fullmatch(domain):
                raise StartupError(
                    f"--allowed-media-domains cannot hold {domain!r}: give each host by its whole "
                    "name, such as upload.wikimedia.org, with no scheme, port or wildcard."
                )
        folder = self.allowed_local_media_path
        if folder and not os.path.isdir(os.path.expanduser(folder)):
            raise StartupError(f"--allowed-local-media-path {folder} is not a folder.")


def _checked_token(token: Any) -> str | bool | None:
    """The message leaves the token out. An HTTP client's complaint about a header would not."""
    if token is None or isinstance(token, bool):
        return token
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]*", token := token.strip()):
        raise StartupError("--hf-token must be one word of ASCII text: copy the token again.")
    return token or None


def _count(modality: str, limit: Any) -> int:
    """A limit is a count, or an object with a count beside the sizes that vLLM profiles with."""
    count = limit.get("count", DEFAULT_MAX_IMAGES) if isinstance(limit, dict) else limit
    if type(count) is not int or count < 0:
        raise StartupError(
            f"--limit-mm-per-prompt cannot give {modality} the limit {count!r}: "
            'give a count of 0 or more, as in {"image": 4}.'
        )
    return count


def _plain(field: Field[Any], value: Any) -> Any:
    """In the field's own type, which other processes can be sent. None is the default."""
    if value is None:
        value = field.default
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, Mapping):
        value = msgspec.to_builtins(dict(value), enc_hook=_plain_value)
    elif isinstance(value, PoolerConfig | KVEventsConfig):
        value = msgspec.to_builtins(value)
    elif hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers
        value = value.tolist()
    try:
        return msgspec.convert(value, field.type, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{flag_of(field.name)} cannot be {value!r}: {error}.") from None


def _plain_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
