"""vLLM's routes for using the server's tokenizer."""

from fastapi import APIRouter, Request, Response
from pydantic import StrictInt

from octavo.errors import InvalidRequest
from octavo.frontend.chat import Conversation
from octavo.frontend.frontend import Frontend
from octavo.frontend.inputs.validation import checked_tokens
from octavo_server.api.auth import private_salt
from octavo_server.api.bodies import BodyRoute, in_thread, planning_lane
from octavo_server.api.description import failing
from octavo_server.api.openai.answers import ErrorResponse
from octavo_server.api.openai.conversation import ChatMessage, ConversationFields, to_conversation
from octavo_server.api.schema import AsSent, Items, PerToken, RequestModel, ResponseModel
from octavo_server.api.sending import frontend_for, json_response, service_of
from octavo_server.errors import ApiError

# Clients tokenize a text to learn that it is too long, so the context is not the limit here.
MAX_TOKENS = 2**20
MAX_CHARS = 4 * MAX_TOKENS

router = APIRouter(route_class=BodyRoute, responses=failing(ErrorResponse))


class TokenizeRequest(ConversationFields):
    model: str | None = None
    prompt: str | None = None
    messages: AsSent[Items[ChatMessage]] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class TokenizeResponse(ResponseModel):
    count: int
    max_model_len: int
    tokens: PerToken[int]
    token_strs: PerToken[str | None] | None


class DetokenizeRequest(RequestModel):
    tokens: Items[StrictInt]
    model: str | None = None


class DetokenizeResponse(ResponseModel):
    prompt: str


class TokenizerInfo(ResponseModel):
    tokenizer_class: str
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    chat_template: str | None


@router.post("/tokenize", response_model=TokenizeResponse)
async def tokenize(request: Request, body: TokenizeRequest) -> Response:
    """The token ids of a prompt, or of messages as the chat route would send them to the model."""
    frontend = frontend_for(request, body.model)
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequest("Send either prompt or messages.", "prompt")
    frontend.builder.need_tokenizer("prompt")
    if body.prompt is None:
        conversation = await in_thread(request, to_conversation, body.messages, body)
        tokens = await chat_tokens(request, conversation, bool(body.add_special_tokens), "prompt")
    else:
        add_special = body.add_special_tokens is not False
        _check_chars(body.prompt, "prompt")
        tokens = await in_thread(request, _encode, frontend, body.prompt, add_special, "prompt")
    return await in_thread(request, _answer, frontend, tokens, bool(body.return_token_strs))


@router.post("/detokenize", response_model=DetokenizeResponse)
async def detokenize(request: Request, body: DetokenizeRequest) -> Response:
    frontend = frontend_for(request, body.model)
    tokenizer = frontend.builder.need_tokenizer("tokens")
    _check_length(body.tokens, "tokens")

    def decode() -> str:
        checked_tokens("tokens", body.tokens, frontend.info.vocab_size)
        return tokenizer.decode(body.tokens)

    return json_response(DetokenizeResponse(prompt=await in_thread(request, decode)))


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> TokenizerInfo:
    if not (service := service_of(request)).settings.enable_tokenizer_info_endpoint:
        raise ApiError(404, "/tokenizer_info is turned off on this server.")
    frontend = service.frontend
    pretrained = frontend.builder.need_tokenizer("tokenizer_info").pretrained
    names = ("bos_token", "eos_token", "pad_token", "unk_token")
    return TokenizerInfo(
        tokenizer_class=type(pretrained).__name__,
        chat_template=frontend.chat_template,
        **{name: getattr(pretrained, name) for name in names},
    )


async def chat_tokens(
    request: Request,
    conversation: Conversation,
    add_special: bool,
    param: str,
    cache_salt: str | None = None,
) -> list[int]:
    """The prompt that the model would be given, with the tokens of any images."""
    service = service_of(request)
    service.check_trusted(conversation)
    salt = private_salt(cache_salt, request.scope)  # Decoded images are cached too.
    arguments = service.frontend, conversation, add_special, param, salt
    lane = planning_lane(request, conversation)
    return await service.llm.threads.run(lane, _encode_chat, *arguments)


def _encode_chat(
    frontend: Frontend, conversation: Conversation, add_special: bool, param: str, salt: str | None
) -> list[int]:
    text, sources = frontend.render(conversation)
    _check_chars(text, param)
    text, _ = frontend.expand_images(text, sources, conversation.mm_processor_kwargs, salt)
    return _encode(frontend, text, add_special, param)


def _encode(frontend: Frontend, text: str, add_special: bool, param: str) -> list[int]:
    tokens = frontend.builder.need_tokenizer(param).encode(text, add_special_tokens=add_special)
    _check_length(tokens, param)
    return tokens


def _answer(frontend: Frontend, tokens: list[int], has_strings: bool) -> Response:
    tokenizer = frontend.builder.need_tokenizer("prompt")
    pieces = list(map(tokenizer.core.id_to_token, tokens)) if has_strings else None
    longest = frontend.info.max_model_len
    return json_response(
        TokenizeResponse(count=len(tokens), max_model_len=longest, tokens=tokens, token_strs=pieces)
    )


def _check_chars(text: str, param: str) -> None:
    if len(text) > MAX_CHARS:
        raise InvalidRequest(f"{param} is over the limit of {MAX_CHARS} characters.", param)


def _check_length(tokens: list[int], param: str) -> None:
    if len(tokens) > MAX_TOKENS:
        raise InvalidRequest(f"{param} is over the limit of {MAX_TOKENS} tokens.", param)
