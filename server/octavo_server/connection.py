"""One client's connection. uvicorn bounds neither its headers nor how long it may stall."""

import asyncio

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
        super().data_received(data)
        if self._num_header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {MAX_HEADER_BYTES} bytes.")

    def on_body(self, body: bytes) -> None:
        self._num_header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._num_header_bytes = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._num_events += 1
        super().on_response_complete()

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
