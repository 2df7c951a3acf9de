"""One client's connection.

uvicorn bounds neither its headers nor how long it may stall, and loses the body of a request that
offers to upgrade the protocol.
"""

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 64 * 2**10
MAX_SILENCE_S = 75  # above the usual 60 of proxies, so that they are the ones to close


class Connection(HttpToolsProtocol):
    """Is dropped if its client stops in the middle of a request, or stops reading its answer."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._num_events = self._num_header_bytes = 0
        self._look_again_later(0)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._num_events += 1
        self._num_header_bytes += len(data)  # unless the parser finds otherwise
        self._unset_keepalive_if_required()
        try:
            self._parse(data)
        except httptools.HttpParserError as error:
            self.send_400_response(self._explain(data, error))
        if self._num_header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {MAX_HEADER_BYTES} bytes.")

    def eof_received(self) -> None:
        if self._owes_an_answer and self.cycle.more_body:
            self.send_400_response("The body is cut short: the connection ended before it did.")

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._num_header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._num_header_bytes = 0
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._num_events += 1
        super().on_response_complete()

    @property
    def _owes_an_answer(self) -> bool:
        return self.cycle is not None and not self.cycle.response_started

    def _parse(self, data: bytes) -> None:
        """Declines any upgrade, such as the one to HTTP/2 that Java's client offers by default.

        The parser stops at the end of such a request's headers. A new one is given the request
        again, without the offer.
        """
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)

    def _head_without_upgrade(self) -> bytes:
        headers = [b"%b: %b" % each for each in self.headers if each[0] != b"upgrade"]
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if len(headers) == len(self.headers):  # CONNECT and PRI leave HTTP/1 without that header
            raise httptools.HttpParserError(f"{method.decode()} is not supported")
        return b"\r\n".join([b"%b %b HTTP/%b" % (method, self.url, version), *headers, b"", b""])

    def _explain(self, data: bytes, error: Exception) -> str:
        if self._owes_an_answer and not self.cycle.more_body:
            return "The body is longer than its Content-Length, which must count bytes."
        if data.startswith(b"PRI * HTTP/2"):
            return "This server speaks HTTP/1.1, not HTTP/2."
        return f"The request is not valid HTTP: {error}."

    def _look_again_later(self, num_unsent: int) -> None:
        self._timer: asyncio.TimerHandle = self.loop.call_later(
            MAX_SILENCE_S, self._drop_if_stalled, self._num_events, num_unsent
        )

    def _drop_if_stalled(self, num_events_before: int, num_unsent_before: int) -> None:
        num_unsent = self.transport.get_write_buffer_size()
        is_answering = self.cycle and not (self.cycle.more_body or self.cycle.response_complete)
        if num_unsent:
            is_stalled = num_unsent == num_unsent_before
        else:
            is_stalled = self._num_events == num_events_before and not is_answering
        if is_stalled:
            self.transport.abort()
        else:
            self._look_again_later(num_unsent)
