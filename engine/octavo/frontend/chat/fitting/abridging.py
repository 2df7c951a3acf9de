"""Shortens a long history to one that a template treats alike, so that trying it costs little."""

from collections import Counter
from collections.abc import Hashable, Iterator

from octavo.frontend.chat.fitting.template_inputs import Message, rounds


def abridge(messages: list[Message]) -> list[Message]:
    """Cuts out stretches that lead back to a shape of turn by steps that were already seen.

    So turns that alternated still do. Each step from one shape to another is kept twice, since
    some templates show only one turn of a kind.
    """
    kept: list[tuple[Hashable, list[Message]]] = []
    steps: Counter[tuple[Hashable, Hashable]] = Counter()
    places: dict[Hashable, int] = {}  # in `kept`, from the last step that had to stay
    previous: Hashable = None
    for shape, turn in _turns(messages):
        steps[previous, shape] += 1
        if steps[previous, shape] <= 2:
            places.clear()
        previous = shape
        if shape in places:
            while len(kept) > places[shape] + 1:
                del places[kept.pop()[0]]
        else:
            places[shape] = len(kept)
            kept.append((shape, turn))
    return [message for _, turn in kept for message in turn]


def _turns(messages: list[Message]) -> Iterator[tuple[Hashable, list[Message]]]:
    """Each message with the results of its calls, and the shape of the whole."""
    start = 0
    for message, answers, others in rounds(messages):
        end = start + 1 + sum(answer is not None for answer in answers) + len(others)
        turn = messages[start:end]
        ids = tuple(len(call.get("id", "")) for call in message.get("tool_calls", []))
        texts = tuple(bool(each["content"].strip()) for each in turn)
        yield (message["role"], ids, texts, len(others)), turn
        start = end
