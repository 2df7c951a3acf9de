"""`/v1/messages` and its `count_tokens`."""

from functools import partial

from fastapi import APIRouter, Request, Response

from octavo_server.api.anthropic.answers import Message, MessageEvent, MessagesError, TokenCount
from octavo_server.api.anthropic.request import MessagesRequest, to_conversation, to_job
from octavo_server.api.anthropic.writer import MessageWriter
from octavo_server.api.bodies import BodyRoute, in_thread, lane_of
from octavo_server.api.description import failing, streaming
from octavo_server.api.reply import Reply
from octavo_server.api.sending import answer_id, json_response, service_of
from octavo_server.api.tokens import chat_tokens

router = APIRouter(prefix="/v1/messages", route_class=BodyRoute, responses=failing(MessagesError))


@router.post("", response_model=Message, responses=streaming(MessageEvent))
async def create_message(request: Request, body: MessagesRequest) -> Response:
    """Answers a conversation in Anthropic's protocol."""
    shows_thinking = not (body.thinking and body.thinking.display == "omitted")
    message_id = f"msg_{answer_id(request, body)}"
    writer = partial(MessageWriter, message_id=message_id, shows_thinking=shows_thinking)
    # A long history takes a while to go through, and other streams must go on meanwhile.
    job = await in_thread(request, to_job, body) if lane_of(request) == "large" else to_job(body)
    return Reply(job, writer, body.stream)


@router.post("/count_tokens", response_model=TokenCount)
async def count_tokens(request: Request, body: MessagesRequest) -> Response:
    """The length of the prompt that the same request would give the model."""
    service_of(request).models.resolve(body.model)
    conversation = await in_thread(request, to_conversation, body)
    add_special = bool(body.add_special_tokens)
    tokens = await chat_tokens(request, conversation, add_special, "messages", body.cache_salt)
    return json_response(TokenCount(input_tokens=len(tokens)))
