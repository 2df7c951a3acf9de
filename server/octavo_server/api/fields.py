"""The request fields that every route for generation takes. Null always means absent."""

import dataclasses
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict

from octavo.errors import InvalidRequest
from octavo.frontend.job import Job
from octavo.sampling_params import SamplingParams, StructuredOutputsParams

# Arguments for `StructuredOutputsParams`, by the name of the field that asks for them.
Constraints = dict[str, dict[str, Any]]

# These mean in a request just what they mean in `SamplingParams`.
_SAMPLING_FIELDS = [
    field.name
    for field in dataclasses.fields(SamplingParams)
    if field.name not in ("logprobs", "structured_outputs")
]
_UNSUPPORTED = ("use_beam_search", "logits_processors", "logprob_token_ids", "repetition_detection")


class StructuredOutputs(Struct):
    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    # Known only so that it can be refused.
    whitespace_pattern: None = None

    def arguments(self) -> dict[str, Any]:
        """For `StructuredOutputsParams`. They are empty if no shape is asked for."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return given if any(not name.startswith("disable_") for name in given) else {}


class GenerationFields(Struct, kw_only=True):
    model: str | None = None
    stream: bool | None = None

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    thinking_token_budget: int | None = None

    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    truncate_prompt_tokens: int | None = None
    add_special_tokens: bool | None = None
    priority: int | None = None
    cache_salt: str | None = None
    request_id: str | None = None

    # Known only so that they can be refused.
    truncation_side: Literal["left"] | None = None
    use_beam_search: bool | None = None
    logits_processors: list[Any] | None = None
    logprob_token_ids: list[int] | None = None
    repetition_detection: dict[str, Any] | None = None

    def job(self, sampling: dict[str, Any], field_names: dict[str, str], **fields: Any) -> Job:
        """The shared fields, under those that the route adds."""
        self.refuse(*_UNSUPPORTED)
        shared = {name: getattr(self, name, None) for name in _SAMPLING_FIELDS}
        # Clients send an empty string to mean no stop string.
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        shared["stop"] = None if self.stop is None else [stop for stop in stops if stop]
        if asked := self.constraints():
            name, *others = asked
            if others:
                raise InvalidRequest(f"{name} and {others[0]} cannot be used together.", name)
            shared["structured_outputs"] = StructuredOutputsParams(**asked[name])
            field_names = {**field_names, "structured_outputs": name}
        return Job(
            model=self.model,
            sampling=shared | sampling,
            add_special_tokens=self.add_special_tokens,
            priority=self.priority or 0,
            cache_salt=self.cache_salt,
            field_names=field_names,
            **{"thinking_token_budget": self.thinking_token_budget, **fields},
        )

    def refuse(self, *names: str) -> None:
        for name in names:
            if getattr(self, name):
                raise InvalidRequest(f"{name} is not supported.", name)

    def constraints(self) -> Constraints:
        """A protocol adds its own field for structured output to these."""
        asked: Constraints = {
            f"guided_{kind}": {kind: value}
            for kind in ("json", "regex", "choice", "grammar")
            if (value := getattr(self, f"guided_{kind}")) is not None
        }
        if self.structured_outputs and (arguments := self.structured_outputs.arguments()):
            asked["structured_outputs"] = arguments
        return asked
