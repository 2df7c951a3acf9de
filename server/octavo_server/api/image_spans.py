"""Finds the images in a JSON body as it arrives, so that they can be counted apart from text."""

import re

_SHORTEST = 1024  # shorter images count as text, which keeps the list of spans short
# A key under which a protocol holds an image, and then a data: URL or an image file in base64.
_OPENING = re.compile(
    rb'"(?:url|image_url|data|result)"\s{0,8}:\s{0,64}"'
    rb'(?=(?i:data:)|\\?/9j|iVBOR|UklGR|R0lGO)(?=[^"]{%d})' % _SHORTEST
)
_OVERLAP = _SHORTEST + 128  # an opening may lie across two chunks


class ImageSpans:
    """A span lies inside one string, so the body has the same structure without it."""

    def __init__(self) -> None:
        self.num_bytes = 0  # in the spans, and in the one that has not ended yet
        self._spans: list[tuple[int, int]] = []
        self._start: int | None = None  # of the span that has not ended yet
        self._tail = b""
        self._num_seen = 0

    def feed(self, chunk: bytes) -> None:
        window, offset, place = self._tail + chunk, self._num_seen - len(self._tail), 0
        self._num_seen += len(chunk)
        while True:
            if self._start is None:
                if not (opening := _OPENING.search(window, place)):
                    self._tail = window[max(place, len(window) - _OVERLAP) :]
                    return
                place = opening.end()
                self._start = offset + place
            if (end := window.find(b'"', place)) < 0:
                self.num_bytes += len(window) - place
                self._tail = b""
                return
            self.num_bytes += end - place
            self._spans.append((self._start, offset + end))
            self._start, place = None, end

    def cut_from(self, content: bytearray) -> bytearray:
        """The body that was fed, with empty strings for its images."""
        if not self._spans:
            return content
        rest, place = bytearray(), 0
        for start, end in self._spans:
            if content[end - 1] != ord("\\"):  # or that quote may not be the string's last
                rest += content[place:start]
                place = end
        return rest + content[place:]
