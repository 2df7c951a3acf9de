"""vLLM's routes for using the server's tokenizer."""

from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from octavo.errors import InvalidRequest
from octavo.frontend.inputs.validation import checked_tokens
from octavo_server.api.bodies import in_thread, read_body, takes
from octavo_server.api.openai.conversation import AnyToolChoice, to_conversation
from octavo_server.api.sending import json_response, service_of
from octavo_server.generation.model import ServedModel

# Clients tokenize a text to learn that it is too long, so the context is not the limit here.
MAX_TOKENS = 2**20
MAX_CHARS = 4 * MAX_TOKENS

router = APIRouter()


class TokenizeRequest(Struct):
    model: str | None = None
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: AnyToolChoice | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    chat_template: None = None  # a client may not bring its own
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(Struct):
    tokens: list[int]
    model: str | None = None


@router.post("/tokenize", openapi_extra=takes(TokenizeRequest))
async def tokenize(request: Request) -> Response:
    """The token ids of a prompt, or of messages as the chat route would send them to the model."""
    body, model = await read_body(request, TokenizeRequest), service_of(request).model
    model.resolve_name(body.model)
    return await in_thread(request, _tokenize, body, model)


@router.post("/detokenize", openapi_extra=takes(DetokenizeRequest))
async def detokenize(request: Request) -> Response:
    body, model = await read_body(request, DetokenizeRequest), service_of(request).model
    model.resolve_name(body.model)
    tokenizer = model.builder.need_tokenizer("tokens")
    _check_length(body.tokens, "tokens")

    def decode() -> str:
        checked_tokens("tokens", body.tokens, model.info.vocab_size)
        return tokenizer.decode(body.tokens)

    return json_response({"prompt": await in_thread(request, decode)})


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
    model = service_of(request).model
    pretrained = model.builder.need_tokenizer("tokenizer_info").pretrained
    names = ("bos_token", "eos_token", "pad_token", "unk_token")
    return json_response(
        {
            "tokenizer_class": type(pretrained).__name__,
            **{name: getattr(pretrained, name) for name in names},
            "chat_template": model.chat_template,
        }
    )


def encode(model: ServedModel, text: str, add_special: bool, param: str) -> list[int]:
    tokenizer = model.builder.need_tokenizer(param)
    if len(text) > MAX_CHARS:
        raise InvalidRequest(f"{param} is over the limit of {MAX_CHARS} characters.", param)
    tokens = tokenizer.encode(text, add_special_tokens=add_special)
    _check_length(tokens, param)
    return tokens


def _tokenize(body: TokenizeRequest, model: ServedModel) -> Response:
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequest("Send either prompt or messages.", "prompt")
    tokenizer = model.builder.need_tokenizer("prompt")
    text = body.prompt
    if text is None:
        text = model.render(to_conversation(body.messages or [], body))
    add_special = body.add_special_tokens
    if add_special is None:
        add_special = body.prompt is not None
    tokens = encode(model, text, add_special, "prompt")
    pieces = list(map(tokenizer.core.id_to_token, tokens)) if body.return_token_strs else None
    return json_response(
        {
            "count": len(tokens),
            "max_model_len": model.info.max_model_len,
            "tokens": tokens,
            "token_strs": pieces,
        }
    )


def _check_length(tokens: list[int], param: str) -> None:
    if len(tokens) > MAX_TOKENS:
        raise InvalidRequest(f"{param} is over the limit of {MAX_TOKENS} tokens.", param)
