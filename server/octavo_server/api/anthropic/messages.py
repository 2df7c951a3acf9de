"""`/v1/messages` and its `count_tokens`."""

from functools import partial

from fastapi import APIRouter, Request, Response

from octavo_server.api.anthropic.answer import MessageWriter
from octavo_server.api.anthropic.request import MessagesRequest, to_conversation, to_job
from octavo_server.api.bodies import in_thread, lane_of, read_body, takes
from octavo_server.api.reply import Reply
from octavo_server.api.sending import answer_id, json_response, service_of
from octavo_server.api.tokens import encode

router = APIRouter(prefix="/v1/messages")


@router.post("", openapi_extra=takes(MessagesRequest))
async def create_message(request: Request) -> Response:
    """Answers a conversation in Anthropic's protocol."""
    body = await read_body(request, MessagesRequest)
    shows_thinking = not (body.thinking and body.thinking.display == "omitted")
    message_id = f"msg_{answer_id(request, body)}"
    writer = partial(MessageWriter, message_id=message_id, shows_thinking=shows_thinking)
    # A long history takes a while to go through, and other streams must go on meanwhile.
    job = await in_thread(request, to_job, body) if lane_of(request) == "large" else to_job(body)
    return Reply(job, writer, body.stream)


@router.post("/count_tokens", openapi_extra=takes(MessagesRequest))
async def count_tokens(request: Request) -> Response:
    """The length of the prompt that the same request would give the model."""
    body, model = await read_body(request, MessagesRequest), service_of(request).model
    model.resolve_name(body.model)

    def count() -> int:
        prompt = model.render(to_conversation(body))
        return len(encode(model, prompt, bool(body.add_special_tokens), "messages"))

    return json_response({"input_tokens": await in_thread(request, count)})
