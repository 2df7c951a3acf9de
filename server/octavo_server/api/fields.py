"""The request fields that every route for generation takes. Null always means absent."""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt

from octavo.errors import InvalidRequest
from octavo.frontend.inputs.validation import MAX_LISTED_TOKENS
from octavo.frontend.job import Job
from octavo.sampling_params import SamplingParams, StructuredOutputsParams
from octavo_server.api.schema import (
    Items,
    Refused,
    RefusedUnlessNull,
    RequestModel,
    within,
)

# Arguments for `StructuredOutputsParams`, by the name of the field that asks for them.
Constraints = dict[str, dict[str, Any]]

# These mean in a request just what they mean in `SamplingParams`.
_SAMPLING_FIELDS = [
    field.name
    for field in dataclasses.fields(SamplingParams)
    if field.name not in ("logprobs", "structured_outputs", "output_kind")
]


class StructuredOutputs(RequestModel):
    json_: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: RefusedUnlessNull = None

    def arguments(self) -> dict[str, Any]:
        """For `StructuredOutputsParams`. They are empty if no shape is asked for."""
        given = self.members()
        return given if any(not name.startswith("disable_") for name in given) else {}


class GenerationFields(RequestModel):
    model: str | None = None
    stream: bool | None = None

    max_tokens: Annotated[int, within("max_tokens")] | None = None
    min_tokens: Annotated[int, within("min_tokens")] | None = None
    temperature: Annotated[float, within("temperature")] | None = None
    top_p: Annotated[float, within("top_p")] | None = None
    top_k: Annotated[int, within("top_k")] | None = None
    min_p: Annotated[float, within("min_p")] | None = None
    presence_penalty: Annotated[float, within("presence_penalty")] | None = None
    frequency_penalty: Annotated[float, within("frequency_penalty")] | None = None
    repetition_penalty: Annotated[float, within("repetition_penalty")] | None = None
    seed: Annotated[int, within("seed")] | None = None
    logit_bias: Annotated[dict[int, float], Field(max_length=MAX_LISTED_TOKENS)] | None = None
    allowed_token_ids: Items[StrictInt] | None = None
    bad_words: Items[str] | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[StrictInt] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    thinking_token_budget: int | None = None

    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None

    truncate_prompt_tokens: Annotated[int, within("truncate_prompt_tokens")] | None = None
    add_special_tokens: bool | None = None
    priority: int | None = None
    cache_salt: str | None = None
    request_id: str | None = None

    truncation_side: Literal["left"] | None = None
    use_beam_search: Refused = None
    logits_processors: Refused = None
    logprob_token_ids: Refused = None
    repetition_detection: Refused = None

    def job(self, sampling: dict[str, Any], field_names: dict[str, str], **fields: Any) -> Job:
        """The shared fields, under those that the route adds."""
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
