"""The lines of OpenAI's batch files: a request in, and a result out."""

import hashlib
import re
import uuid
from typing import Any, NamedTuple

import msgspec
from starlette.datastructures import Headers

from octavo_server.api.body_limits import check_structure
from octavo_server.api.openai.answers import ErrorResponse
from octavo_server.api.sending import encode_json
from octavo_server.api.unreadable import check_is_plain, explain_syntax
from octavo_server.batch.source import MAX_LINE_BYTES
from octavo_server.errors import ApiError

URLS = (
    "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages",
    "/v1/messages/count_tokens", "/v1/embeddings", "/score", "/v1/score", "/rerank", "/v1/rerank",
    "/v2/rerank", "/classify", "/tokenize", "/detokenize",
)  # fmt: skip
RESULT_OPENING = b'{"id":"batch_req_'
_RESULT_ID = re.compile(r"batch_req_([0-9a-f]{12})([0-9a-f]{20})")
_EXAMPLE = '{"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'
_MAX_ID_BYTES = 4096
_NULL = b"null"


class Request(NamedTuple):
    number: int  # of its line
    custom_id: bytes = _NULL  # as JSON
    url: str = ""
    body: bytes = b""
    problem: str | None = None  # why it cannot be sent

    @property
    def digest(self) -> str:
        """Of what is asked, wherever in the file that is. A bad line has only its number."""
        asked = b"\n".join([self.custom_id, self.url.encode(), self.body])
        content = b"%d" % self.number if self.problem else asked
        return hashlib.sha256(content).hexdigest()[:20]


class Answer(NamedTuple):
    status: int
    body: bytes  # JSON

    @classmethod
    def of(cls, status: int, problem: str) -> "Answer":
        return cls(status, encode_json(ErrorResponse.of(ApiError(status, problem))))


class Result(NamedTuple):
    """What a resumed job needs to know of a line in its output."""

    fingerprint: str
    digest: str
    custom_id: Any
    has_failed: bool


class _RequestLine(msgspec.Struct):
    custom_id: Any = None
    method: Any = "POST"
    url: Any = None
    body: msgspec.Raw = msgspec.Raw(_NULL)


class _Body(msgspec.Struct):
    stream: Any = None


class _ResultLine(msgspec.Struct):
    id: str
    custom_id: Any
    error: dict[str, Any] | None


def read_request(number: int, text: bytes | None) -> Request:
    if text is None:
        return Request(number, problem=f"The line is over {MAX_LINE_BYTES // 2**20} MiB long.")
    try:
        line = msgspec.json.decode(text, type=_RequestLine)
        body = bytes(line.body)
        stream = msgspec.json.decode(body, type=_Body).stream if body.startswith(b"{") else None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        return Request(number, problem=_explain_unreadable(text, error))
    if line.custom_id is None:
        return Request(number, problem=f"custom_id is required: a line looks like {_EXAMPLE}.")
    custom_id = msgspec.json.encode(line.custom_id)
    if type(line.custom_id) not in (str, int) or len(custom_id) > _MAX_ID_BYTES:
        problem = f"custom_id must be a string of up to {_MAX_ID_BYTES} bytes, or an integer."
        return Request(number, problem=problem)
    if line.url not in URLS:
        found = "required" if line.url is None else f"{line.url!r:.100}, which is not supported"
        problem = f"url is {found}: choose from {', '.join(URLS)}."
    elif str(line.method).upper() != "POST":
        problem = f"method must be POST, not {line.method!r:.40}."
    elif not body.startswith(b"{"):
        problem = "body is required." if body == _NULL else "body must be an object."
    elif stream:
        problem = "stream is not supported in a batch: leave it out."
    else:
        return Request(number, custom_id, line.url, body)
    return Request(number, custom_id, problem=problem)


def _explain_unreadable(text: bytes, error: Exception) -> str:
    """In the words that the server has for a body."""
    content, headers = bytearray(text), Headers()
    try:
        check_is_plain(content, headers)
        check_structure(content)
    except ApiError as cause:
        message = str(cause)
    else:
        if not text.startswith(b"{"):
            return f"The line is not a JSON object: each must be one request, such as {_EXAMPLE}."
        message = explain_syntax(content, headers, error)
    return message.replace("The body", "The line", 1).replace("at line 1, ", "at ", 1)


def error_of(request: Request, answer: Answer) -> dict[str, Any] | None:
    if answer.status == 200:
        return None
    error = msgspec.json.decode(answer.body)["error"]  # in OpenAI's shape or in Anthropic's
    code = error["code"] if isinstance(error.get("code"), str) else error["type"]
    return {"code": code, "message": error["message"], "line": request.number}


def write_result(fingerprint: str, request: Request, answer: Answer) -> bytes:
    """Its id says which model answered which request, so a job needs no other file to resume."""
    result = {
        "id": f"batch_req_{fingerprint}{request.digest}",
        "custom_id": msgspec.Raw(request.custom_id),
        "response": {
            "status_code": answer.status,
            "request_id": uuid.uuid4().hex,
            "body": msgspec.Raw(answer.body),
        },
        "error": error_of(request, answer),
    }
    return msgspec.json.encode(result) + b"\n"


def read_result(text: bytes) -> Result | None:
    """None, unless `write_result` made it."""
    try:
        line = msgspec.json.decode(text, type=_ResultLine)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    parts = _RESULT_ID.fullmatch(line.id)
    return Result(parts[1], parts[2], line.custom_id, line.error is not None) if parts else None


def is_torn(text: bytes) -> bool:
    """Whether the writing of a result stopped before the end of its JSON."""
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return not text.endswith(b"\n")
    return False
