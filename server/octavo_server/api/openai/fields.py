"""The request fields that completions and chat share. Null always means absent."""

import dataclasses
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict

from octavo.errors import InvalidRequest
from octavo.sampling_params import SamplingParams, StructuredOutputsParams
from octavo_server.generation.job import Job

# These mean in a request just what they mean in `SamplingParams`.
_SAMPLING_FIELDS = [
    field.name
    for field in dataclasses.fields(SamplingParams)
    if field.name
    not in ("logprobs", "structured_outputs", "detokenize", "spaces_between_special_tokens")
]
_UNSUPPORTED = ("use_beam_search", "logits_processors", "logprob_token_ids", "repetition_detection")


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchemaFormat(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchemaFormat | None = None
    # A structural tag has either `format`, or the other two.
    format: dict[str, Any] | None = None
    structures: list[Any] | None = None
    triggers: list[Any] | None = None


class StructuredOutputs(Struct):
    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None


class GenerationFields(Struct, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None

    n: int | None = None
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
    prompt_logprobs: int | None = None
    thinking_token_budget: int | None = None

    response_format: ResponseFormat | None = None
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
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    # Known only so that they can be refused.
    best_of: int | None = None
    truncation_side: Literal["left"] | None = None
    use_beam_search: bool | None = None
    logits_processors: list[Any] | None = None
    logprob_token_ids: list[int] | None = None
    repetition_detection: dict[str, Any] | None = None

    def job(self, sampling: dict[str, Any], field_names: dict[str, str], **fields: Any) -> Job:
        """The shared fields, under those that the route adds."""
        self.refuse(*_UNSUPPORTED)
        if self.best_of not in (None, 1, self.n):
            raise InvalidRequest("best_of is not supported: use n and logprobs.", "best_of")
        shared = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        # Clients send an empty string to mean no stop string.
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        shared["stop"] = [stop for stop in stops if stop]
        if constraint := self._constraint():
            name, shared["structured_outputs"] = constraint
            field_names = {**field_names, "structured_outputs": name}
        return Job(
            model=self.model,
            sampling=shared | sampling,
            add_special_tokens=self.add_special_tokens,
            priority=self.priority or 0,
            cache_salt=self.cache_salt,
            thinking_token_budget=self.thinking_token_budget,
            field_names=field_names,
            **fields,
        )

    def refuse(self, *names: str) -> None:
        for name in names:
            if getattr(self, name):
                raise InvalidRequest(f"{name} is not supported.", name)

    def _constraint(self) -> tuple[str, StructuredOutputsParams] | None:
        """The field that constrains the output, and what it asks for."""
        asked: dict[str, dict[str, Any]] = {
            f"guided_{kind}": {kind: value}
            for kind in ("json", "regex", "choice", "grammar")
            if (value := getattr(self, f"guided_{kind}")) is not None
        }
        if self.structured_outputs:
            asked["structured_outputs"] = asdict(self.structured_outputs)
        if self.response_format and self.response_format.type != "text":
            asked["response_format"] = _format_constraint(self.response_format)
        if not asked:
            return None
        name, *others = asked
        if others:
            raise InvalidRequest(f"{name} and {others[0]} cannot be used together.", name)
        return name, StructuredOutputsParams(**asked[name])


def _format_constraint(wanted: ResponseFormat) -> dict[str, Any]:
    if wanted.type == "json_object":
        return {"json_object": True}
    if wanted.type == "structural_tag":
        return {"structural_tag": {k: v for k, v in asdict(wanted).items() if v is not None}}
    if wanted.json_schema is None or wanted.json_schema.schema is None:
        param = "response_format.json_schema.schema"
        raise InvalidRequest(f"{param} is required.", param)
    return {"json": wanted.json_schema.schema}
