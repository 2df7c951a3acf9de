"""A custom tool's input, read out of the `{"input": ...}` in which the model writes it."""

from pydantic_core import from_json

# The arguments are parsed anew whenever they have grown by this share, so the work stays linear.
_GROWTH = 1 / 64


class CustomInput:
    def __init__(self) -> None:
        self.text = ""  # all that has been given out
        self._arguments = bytearray()
        self._num_parsed = 0

    def feed(self, piece: str) -> str:
        """Takes a piece of the arguments, and returns the input's new text."""
        self._arguments += piece.encode()
        if len(self._arguments) < self._num_parsed * (1 + _GROWTH):
            return ""
        self._num_parsed = len(self._arguments)
        match self._parsed():
            case {"input": str(text)} if text.startswith(self.text):
                return self._grow_to(text)
        return ""

    def finish(self) -> str:
        """Returns the rest. Malformed arguments go to the tool as they are, for it to refuse."""
        match self._parsed():
            case {"input": str(text)}:
                return self._grow_to(text)
            case dict(fields) if [type(value) for value in fields.values()] == [str]:
                return self._grow_to(*fields.values())  # the model chose a key of its own
        return self._grow_to(self._arguments.decode())

    def _parsed(self) -> object:
        try:
            return from_json(self._arguments, allow_partial="trailing-strings")
        except ValueError:
            return None

    def _grow_to(self, text: str) -> str:
        new = text[len(self.text) :] if text.startswith(self.text) else ""
        self.text = text
        return new
