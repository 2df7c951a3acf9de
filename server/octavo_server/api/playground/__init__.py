"""The playground at `/`: one static page, which may run only its own script and style.

Its files are joined into one response. The policy can then name the script by its hash, and
needs to trust no URL.
"""

import base64
import hashlib
import re
from importlib.resources import files

from fastapi import APIRouter, Response

router = APIRouter()

_IMPORT = re.compile(r'^import \{.*\} from "\./(.+)";\n', re.MULTILINE)
_EXPORT = re.compile(r"^export ", re.MULTILINE)


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _bundle(name: str, included: set[str]) -> str:
    """A module with each import replaced by its source. All modules then share one scope."""
    if name in included:
        return ""
    included.add(name)
    return _IMPORT.sub(lambda match: _bundle(match[1], included), _EXPORT.sub("", _read(name)))


def _hash_of(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


_SCRIPT = _bundle("main.js", set())
_STYLE = _read("page.css") + _read("markdown.css")
_PAGE = _read("page.html").format(script=_SCRIPT, style=_STYLE)

_POLICY = (
    "default-src 'none'",
    f"script-src {_hash_of(_SCRIPT)}",
    f"style-src {_hash_of(_STYLE)}",
    "connect-src 'self'",
    "img-src data:",  # the icon and the user's images
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # so that no string can become markup
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",  # or a link in an answer would be looked up without a click
    "cache-control": "no-cache",
}


@router.get("/", include_in_schema=False)
async def playground() -> Response:
    return Response(_PAGE, headers=_HEADERS, media_type="text/html")
