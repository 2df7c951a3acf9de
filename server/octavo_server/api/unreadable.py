"""Says why a body is no JSON object. A parser only knows where it stopped."""

import json
import re
from typing import NoReturn

from starlette.datastructures import Headers

from octavo_server.errors import ApiError

_PLAIN = "send it uncompressed"
_AS_UTF_8 = "send it in UTF-8"
_AS_JSON = "send one JSON object"
# By what a body begins with.
_SIGNS = [
    (rb"\x1f\x8b", f"The body is compressed with gzip: {_PLAIN}."),
    (rb"\x28\xb5\x2f\xfd", f"The body is compressed with zstd: {_PLAIN}."),
    (rb"\x78[\x01\x5e\x9c\xda]", f"The body is compressed with deflate: {_PLAIN}."),
    (rb"\xff\xfe\0\0|\0\0\xfe\xff|.\0\0\0|\0\0\0", f"The body is in UTF-32: {_AS_UTF_8}."),
    (rb"\xff\xfe|\xfe\xff|.\0|\0", f"The body is in UTF-16: {_AS_UTF_8}."),
    (rb"--[^\r\n]+\r\n(?i:content-)", f"The body is multipart form data: {_AS_JSON}."),
    (rb"[\w.%\[\]-]{1,200}=|%7[Bb]", f"The body is URL-encoded form data: {_AS_JSON}."),
    (rb"\s*'", "The body is inside single quotes, which cmd.exe passes on: leave them out."),
    (rb'\s*"\s*\{', "The body is a JSON string that holds JSON: it was encoded twice."),
    (rb"\s*\Z", f"The body is empty: {_AS_JSON}."),
]
# What the parser has yet to read, where a body ends in the middle of a value.
_UNFINISHED = re.compile(
    r"(t(ru?)?|f(a(ls?)?)?|n(ul?)?|-|\.|[eE][-+]?|\\?u[0-9a-fA-F]{0,4}\\?)?\s*\Z"
)
_LONE_SURROGATE = re.compile(
    rb"\\u(?i:d[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..\\u)d[c-f]..)"  # a first half, or a second
)


def check_is_plain(content: bytearray, headers: Headers) -> None:
    """Raises `ApiError` if the body is not even meant as JSON in UTF-8."""
    if re.match(rb'\s*\{\s*["}]', content):
        return
    coding = headers.get("content-encoding", "").lower()
    if content and coding not in ("", "identity"):
        raise ApiError(400, f"The body is compressed (Content-Encoding: {coding:.40}): {_PLAIN}.")
    if not content and "upgrade" in headers and headers.get("content-length") != "0":
        raise ApiError(400, "A proxy has dropped the body, as it may with an Upgrade header.")
    for sign, message in _SIGNS:
        if re.match(sign, content):
            raise ApiError(400, message)


def explain_syntax(content: bytearray, headers: Headers, error: Exception) -> str:
    """For a body that msgspec has refused with `error`. Python's parser is slower but says more."""
    try:
        json.loads(content.decode(), parse_constant=_refuse_constant, parse_int=float)
    except UnicodeDecodeError as cause:
        if cause.reason == "unexpected end of data":
            return _cut_short(content, headers)
        declared = re.search(r"charset=\W?([\w-]{1,40})", headers.get("content-type", ""), re.I)
        label = f" (its declared charset is {declared[1]})" if declared else ""
        byte = f"0x{content[cause.start]:02x}"
        return f"The body is not UTF-8{label}: byte {cause.start} is {byte}. Encode it as UTF-8."
    except json.JSONDecodeError as cause:
        if cause.msg.startswith("Unterminated") or (
            cause.msg != "Extra data" and _UNFINISHED.match(cause.doc, cause.pos)
        ):
            return _cut_short(content, headers)
        place = f"line {cause.lineno}, column {cause.colno}"
        near = cause.doc[max(cause.pos - 10, 0) : cause.pos + 10]
        return f"The body is not valid JSON: {_in_plain_words(cause)} at {place}, near {near!r}."
    except ValueError as cause:
        return f"The body is not valid JSON: {cause}."
    if lone := _LONE_SURROGATE.search(content.replace(b"\\\\", b"__")):
        return (
            f"The body has the lone surrogate {lone[0].decode()}: "
            "a text was cut in the middle of a character, such as an emoji."
        )
    return f"The body is not valid JSON: {error}."


def _cut_short(content: bytearray, headers: Headers) -> str:
    other_cause = ", or Content-Length is too small" if "content-length" in headers else ""
    return (
        f"The body is cut short: it ends inside its JSON, after {len(content)} bytes. "
        f"A bracket or a quote is missing{other_cause}."
    )


def _in_plain_words(error: json.JSONDecodeError) -> str:
    before, found = error.doc[max(error.pos - 200, 0) : error.pos].rstrip(), error.doc[error.pos]
    if error.msg == "Extra data":
        return "more follows its first value"
    if error.msg.startswith("Invalid control"):
        return "a string has an unescaped line break, tab or other control character"
    if found in "]}" and before.endswith(","):
        return "a trailing comma comes before the bracket"
    return error.msg[0].lower() + error.msg[1:]


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number that JSON allows")
