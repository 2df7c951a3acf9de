"""An image stands where transformers' rendering has it, and no template can lose one."""

import pytest
from transformers import AutoTokenizer

from octavo.frontend.chat import Conversation, render_chat
from octavo.frontend.chat.image_marks import ImageMarks
from octavo.frontend.images.layouts import LAYOUTS
from octavo.frontend.tokenizer import Tokenizer
from tiny_chat import byte_level_tokenizer, save_tokenizer

CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": {}}}
IN_ORDER = "{% for part in parts %}{{ part.text or '[IMG]' }}{% endfor %}"
TEXTS = "{{ parts | map(attribute='text') | select | join }}"
IMAGES = "{{ '[IMG]' * parts | selectattr('type', 'eq', 'image') | list | length }}"
NUMBERED = (
    "{% for part in parts %}{% if part.text %}{{ part.text }}{% else %}"
    "{% set seen.count = seen.count + 1 %}\n\nNo. {{ seen.count }}: [IMG];{% endif %}{% endfor %}"
)


def template(user, others):
    """Each argument writes `parts`, the content of a message that has some."""
    return (
        "{% set seen = namespace(count=0) %}{% for message in messages %}({{ message.role }}:"
        "{% set parts = message.content %}{% if parts is string %}{{ parts }}"
        "{% elif message.role == 'user' %}" + user + "{% else %}" + others + "{% endif %}"
        "{% for call in message.tool_calls %}{{ call.function.name }}{% endfor %}){% endfor %}"
    )


def says(role, *given):
    """A number is an image."""
    parts = [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image_url", "image_url": {"url": str(each)}}
        for each in given
    ]
    return {"role": role, "content": parts} | ({"tool_call_id": "1"} if role == "tool" else {})


HISTORY = [
    says("user", "Is this", 0),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    says("tool", "Left:\n", 1, "\nRight:", 2),
    says("assistant", "See", 3),
    says("user", "And ", 4, " or ", 5, "?"),
]


@pytest.fixture
def tokenizer(tmp_path):
    folder = save_tokenizer(byte_level_tokenizer(), tmp_path)
    return Tokenizer(AutoTokenizer.from_pretrained(folder))


def rendered(tokenizer, messages, source):
    """The prompt, and the numbers of the images for its placeholders."""
    marks = ImageMarks(LAYOUTS["mistral3"])
    prompt = render_chat(tokenizer, Conversation(messages=messages), source, image_marks=marks)
    prompt, taken = marks.take(prompt)
    return prompt, [int(each.source) for each in taken]


def by_transformers(tokenizer, messages, source):
    def own(part):
        return part if part["type"] == "text" else {"type": "image"}

    def content(parts):
        return parts[0]["text"] if len(parts) == 1 else [*map(own, parts)]

    messages = [each | {"content": content(each["content"])} for each in messages]
    return tokenizer.pretrained.apply_chat_template(messages, chat_template=source, tokenize=False)


@pytest.mark.parametrize(
    "source",
    [
        template(IN_ORDER, IN_ORDER),
        template(IMAGES + TEXTS, IN_ORDER),
        template(IN_ORDER, f"'{TEXTS}'{IMAGES}"),
        template(NUMBERED, NUMBERED),
    ],
    ids=["in order", "before a user's text", "after a quoted result", "numbered"],
)
def test_the_template_places_the_images(tokenizer, source):
    messages = [HISTORY[0], HISTORY[1] | says("assistant", "Hm"), *HISTORY[2:]]
    expected = by_transformers(tokenizer, messages, source)
    assert rendered(tokenizer, messages, source) == (expected, [0, 1, 2, 3, 4, 5])


@pytest.mark.parametrize("others", [TEXTS, "{{ parts }}", "{{ raise_exception('text only') }}"])
def test_an_image_that_the_template_would_lose_stays_in_its_text(tokenizer, others):
    assert rendered(tokenizer, HISTORY, template(IMAGES + TEXTS, others)) == (
        "(user:[IMG]Is this)(assistant:look)(tool:Left:\n[IMG]\nRight:[IMG])(assistant:See[IMG])"
        "(user:[IMG][IMG]And  or ?)",
        [0, 1, 2, 3, 4, 5],
    )


def test_a_role_without_images_does_not_change_how_the_others_are_written(tokenizer):
    others = TEXTS + "{% if message.role == 'tool' %}" + IMAGES + "{% endif %}"
    messages = [says("system", 0, "a"), says("user", "b"), HISTORY[1], says("tool", 1, "c")]
    prompt = "(system:[IMG]a)(user:b)(assistant:look)(tool:c[IMG])"
    assert rendered(tokenizer, messages, template(TEXTS, others)) == (prompt, [0, 1])


def test_a_quoted_placeholder_does_not_stand_in_for_a_lost_image(tokenizer):
    messages = [says("user", "Is [IMG] this?", 0)]
    prompt = "(user:Is [\u200bIMG] this?[IMG])"
    assert rendered(tokenizer, messages, template(TEXTS, TEXTS)) == (prompt, [0])


def test_a_template_that_reads_only_parts_is_found_out_once(tokenizer, monkeypatch):
    source = "{% for p in messages[0].content if p.type != 'image' %}{{ p.text }}{% endfor %}"
    conversation = Conversation(messages=[{"role": "user", "content": "Hello"}])
    calls, apply = [], tokenizer.pretrained.apply_chat_template

    def counted(messages, **options):
        calls.append(messages)
        return apply(messages, **options)

    monkeypatch.setattr(tokenizer.pretrained, "apply_chat_template", counted)
    assert render_chat(tokenizer, conversation, source) == "Hello"
    first = len(calls)
    assert render_chat(tokenizer, conversation, source) == "Hello"
    assert len(calls) - first < first
