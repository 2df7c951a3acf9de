"""The bodies of the pooling routes, and the job that each asks for. Null always means absent."""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt

from octavo.errors import InvalidRequest
from octavo.pooling_params import PoolingJob, PoolingParams, Task, pair_up
from octavo_server.api.openai.conversation import ChatMessage, ConversationFields, to_conversation
from octavo_server.api.schema import AsSent, Items, Refused, RequestModel

Texts = str | Items[str]

_PARAMS = [field.name for field in dataclasses.fields(PoolingParams)]


class PoolingFields(RequestModel):
    model: str | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None
    use_activation: bool | None = None
    prompt_name: str | None = None
    priority: int | None = None
    cache_salt: str | None = None
    request_id: str | None = None
    stream: Refused = None

    def _job(self, task: Task, inputs: list[Any], param: str, **changes: Any) -> PoolingJob:
        given = {name: getattr(self, name, None) for name in _PARAMS} | changes
        return PoolingJob(
            task=task,
            inputs=inputs,
            params=PoolingParams(**given),
            model=self.model,
            priority=self.priority or 0,
            cache_salt=self.cache_salt,
            param=param,
        )


class InputFields(PoolingFields, ConversationFields):
    input: str | Items[StrictInt | str | Items[StrictInt]] | None = None
    messages: AsSent[Items[ChatMessage]] | None = None

    def _inputs(self) -> tuple[list[Any], str]:
        if (self.input is None) == (self.messages is None):
            raise InvalidRequest("Send either input or messages.", "input")
        if self.input is None:
            conversation = to_conversation(self.messages, self)  # type: ignore[arg-type]
            opens_turn = bool(self.add_generation_prompt)
            return [dataclasses.replace(conversation, add_generation_prompt=opens_turn)], "messages"
        if isinstance(self.input, str) or (self.input and isinstance(self.input[0], int)):
            return [self.input], "input"
        return self.input, "input"


class EmbeddingRequest(InputFields):
    dimensions: Annotated[int, Field(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] | None = None
    embed_dtype: Literal["float32", "float16"] | None = None
    endianness: Literal["native", "little", "big"] | None = None
    normalize: bool | None = None  # the older name of use_activation

    def job(self) -> PoolingJob:
        activates = self.normalize if self.use_activation is None else self.use_activation
        return self._job("embed", *self._inputs(), use_activation=activates)


class ClassifyRequest(InputFields):
    def job(self) -> PoolingJob:
        return self._job("classify", *self._inputs())


class PairFields(PoolingFields):
    instruction: str | None = None
    max_tokens_per_query: Annotated[int, Field(ge=0)] | None = None
    max_tokens_per_doc: Annotated[int, Field(ge=0)] | None = None
    chat_template: Refused = None
    chat_template_kwargs: Refused = None


class ScoreRequest(PairFields):
    """vLLM has three names for the queries and four for the documents. Send one of each."""

    queries: Texts | None = None
    text_1: Texts | None = None
    data_1: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    text_2: Texts | None = None
    data_2: Texts | None = None

    def job(self) -> PoolingJob:
        _, queries = self._one_of("queries", "text_1", "data_1")
        param, documents = self._one_of("documents", "items", "text_2", "data_2")
        return self._job("score", pair_up(queries, documents), param)

    def _one_of(self, *names: str) -> tuple[str, list[str]]:
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            raise InvalidRequest(f"Send exactly one of {', '.join(names)}.", names[0])
        texts = getattr(self, given[0])
        return given[0], [texts] if isinstance(texts, str) else texts


class Document(RequestModel):
    text: str


class RerankRequest(PairFields):
    query: str
    documents: Items[str | Document]
    top_n: Annotated[int, Field(ge=0)] | None = None
    return_documents: bool | None = None
    rank_fields: Refused = None

    @property
    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    def job(self) -> PoolingJob:
        return self._job("score", pair_up([self.query], self.texts), "documents")
