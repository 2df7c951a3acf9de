"""Downloads an image from a listed host, within a time and a size.

A URL is parsed once, and the object whose host was checked is the one that is requested.
"""

import asyncio
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from octavo.errors import InvalidRequest
from octavo.frontend.images.refusal import image_refusal

MAX_REDIRECTS = 5

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_URL_CHARS = 2**14
_ESCAPED_URL = re.compile(r"[\w.~:/?#\[\]@!$&'()*+,;=%-]*", re.ASCII)
_HEADERS = {
    "user-agent": "Octavo",  # Wikimedia refuses the default names of libraries
    "accept": "image/jpeg, image/png, image/webp, image/gif, */*;q=0.1",
    "accept-encoding": "identity",
}


class Fetch:
    """One download. Its errors are `InvalidRequest`s that name `param`."""

    def __init__(self, hosts: Sequence[str], param: str, max_bytes: int, timeout_s: float) -> None:
        self._hosts = set(map(_plain_host, hosts))
        self._param = param
        self._max_bytes = max_bytes
        self._timeout_s = timeout_s

    def run(self, text: str) -> bytes:
        url = self._checked(text)
        # The caller's thread may have a running loop, as in a notebook.
        with ThreadPoolExecutor(1, "fetch") as thread:
            return thread.submit(self._run_loop, url).result()

    def _run_loop(self, url: URL) -> bytes:
        loop = asyncio.new_event_loop()  # `asyncio.run` would wait for a name server that hangs
        try:
            return loop.run_until_complete(asyncio.wait_for(self._follow(url), self._timeout_s))
        except InvalidRequest:
            raise
        except TimeoutError:
            raise self._refusal(f"fetching it took more than {self._timeout_s:g} s") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            # The error's own text may have the address of the operator's proxy.
            raise self._refusal(f"fetching it failed ({type(error).__name__})") from None
        finally:
            loop.close()

    async def _follow(self, url: URL) -> bytes:
        async with aiohttp.ClientSession(headers=_HEADERS, auto_decompress=False) as session:
            for _ in range(MAX_REDIRECTS + 1):
                async with session.get(url, allow_redirects=False, proxy=_proxy(url)) as response:
                    if response.status not in _REDIRECTS or "location" not in response.headers:
                        return await self._read(response)
                    url = self._checked(response.headers["location"], redirected_from=url)
        raise self._refusal(f"its URL redirects more than {MAX_REDIRECTS} times")

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        if response.status != 200:
            raise self._refusal(f"{response.url.host} answered with the status {response.status}")
        self._check_size(response.content_length or 0)
        content = bytearray()
        async for chunk in response.content.iter_any():
            content += chunk
            self._check_size(len(content))
        return bytes(content)

    def _checked(self, text: str, redirected_from: URL | None = None) -> URL:
        which = "the URL that it redirects to" if redirected_from else "its URL"
        try:
            # A signed URL stops working if its escapes are respelled.
            url = URL(text, encoded=bool(_ESCAPED_URL.fullmatch(text)))
            url = redirected_from.join(url) if redirected_from else url
            host = url.raw_host if url.scheme in ("http", "https") and url.port else None
        except ValueError:
            host = None
        if not host or len(text) > _MAX_URL_CHARS:
            raise self._refusal(f"{which} is not a valid http: or https: URL")
        if _plain_host(host) not in self._hosts:
            raise self._refusal(
                f"{which} has the host {host!r:.100}, which --allowed-media-domains does not "
                "list. A data: URL needs no flag"
            )
        return url

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > self._max_bytes:
            raise self._refusal(f"it is over the limit of {self._max_bytes // 2**20} MiB")

    def _refusal(self, reason: str) -> InvalidRequest:
        return image_refusal(self._param, reason)


def _plain_host(host: str) -> str:
    """In the one spelling in which hosts are compared."""
    host = host.lower().strip("[]").removesuffix(".")
    return host if host.isascii() else URL.build(host=host).raw_host or host


def _proxy(url: URL) -> str | None:
    """aiohttp's `trust_env` would also lend the operator's .netrc to every client."""
    return None if proxy_bypass(url.raw_host or "") else getproxies().get(url.scheme)
