"""`--speculative-config`, under vLLM's names. This checks all that can be without a model."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from octavo.errors import StartupError

METHODS = ("mtp", "eagle3", "ngram", "draft_model", "dflash")
MAX_DRAFTS = 31

_Count = Annotated[int, Meta(ge=0, le=MAX_DRAFTS)]
_NgramSize = Annotated[int, Meta(ge=1, le=64)]
# None of these can change an answer, since drafts never do.
_WITHOUT_EFFECT = (
    "attention_backend", "disable_by_batch_size", "disable_padded_drafter_batch",
    "draft_sample_method", "draft_tensor_parallel_size", "enable_adaptive_verification",
    "enforce_eager", "kv_cache_dtype", "max_model_len", "moe_backend",
    "use_local_argmax_reduction",
)  # fmt: skip


class SpeculativeConfig(Struct, frozen=True, forbid_unknown_fields=True):
    method: str | None = None  # None leaves it to `model`, or to the checkpoint's MTP head
    model: str | None = None
    revision: str | None = None
    quantization: Literal["fp8"] | None = None
    num_speculative_tokens: _Count | None = None  # the most; 0 turns speculation off
    num_speculative_tokens_per_batch_size: list[tuple[int, int, _Count]] = []
    prompt_lookup_min: _NgramSize = 1
    prompt_lookup_max: _NgramSize | None = None
    parallel_drafting: bool = False
    rejection_sample_method: Literal["standard", "block", "synthetic"] = "standard"
    synthetic_acceptance_rates: list[Annotated[float, Meta(ge=0, le=1)]] | None = None
    synthetic_acceptance_length: Annotated[float, Meta(ge=1)] | None = None

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "SpeculativeConfig":
        fields = {k: v for k, v in given.items() if v is not None and k not in _WITHOUT_EFFECT}
        if fields.get("model") == "ngram":
            fields.setdefault("method", fields.pop("model"))
        if str(fields.get("method")).endswith("_mtp"):
            fields["method"] = "mtp"
        elif fields.get("method") == "ngram_gpu":
            fields["method"] = "ngram"
        if (method := fields.get("method")) not in (*METHODS, None):
            raise StartupError(
                f"The speculative method {method!r} is not supported: choose from "
                f"{', '.join(METHODS)}, or leave --speculative-config out."
            )
        try:
            return msgspec.convert(fields, cls, strict=False)
        except msgspec.ValidationError as error:
            raise StartupError(f"--speculative-config is invalid: {error}.") from None

    def __post_init__(self) -> None:
        if self.method in ("eagle3", "draft_model", "dflash") and not self.model:
            raise ValueError(f"{self.method} needs a model")
        if self.parallel_drafting and self.method != "dflash":
            raise ValueError("parallel_drafting is not supported")
        if not self.ngram_sizes:
            raise ValueError("prompt_lookup_min is above prompt_lookup_max")
        ranges = sorted(self.num_speculative_tokens_per_batch_size)
        if any(not 1 <= first <= last for first, last, _ in ranges) or any(
            before[1] >= after[0] for before, after in pairwise(ranges)
        ):
            raise ValueError("num_speculative_tokens_per_batch_size needs ranges that lie apart")
        rates, length = self.synthetic_acceptance_rates, self.synthetic_acceptance_length
        if (rates is not None) + (length is not None) != self.is_synthetic:
            raise ValueError(
                "rejection_sample_method synthetic goes with either synthetic_acceptance_rates "
                "or synthetic_acceptance_length"
            )
        if rates and rates != sorted(rates, reverse=True):
            raise ValueError("synthetic_acceptance_rates must not rise")

    @property
    def is_synthetic(self) -> bool:
        return self.rejection_sample_method == "synthetic"

    @property
    def ngram_sizes(self) -> range:
        longest = self.prompt_lookup_max or max(self.prompt_lookup_min, 8)
        return range(self.prompt_lookup_min, longest + 1)

    def synthetic_rates(self, num_drafts: int) -> list[float]:
        """For each draft, the chance that it and all before it are accepted."""
        if (length := self.synthetic_acceptance_length) is not None:
            return [min(max(length - 1 - position, 0), 1) for position in range(num_drafts)]
        return [*(self.synthetic_acceptance_rates or ()), *[0] * num_drafts][:num_drafts]
