"""The playground at `/`: one static page, which may run only its own script and style."""

import base64
import hashlib
import re
from importlib.resources import files

from fastapi import APIRouter, Response

router = APIRouter()

_PAGE = files(__package__).joinpath("playground.html").read_text(encoding="utf-8")


def _hash_of(tag: str) -> str:
    (source,) = re.findall(f"<{tag}[^>]*>(.*?)</{tag}>", _PAGE, re.DOTALL)
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


_POLICY = (
    "default-src 'none'",
    f"script-src {_hash_of('script')}",
    f"style-src {_hash_of('style')}",
    "connect-src 'self'",
    "img-src data:",  # the icon
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # so that no string can become markup
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


@router.get("/", include_in_schema=False)
async def playground() -> Response:
    return Response(_PAGE, headers=_HEADERS, media_type="text/html")
