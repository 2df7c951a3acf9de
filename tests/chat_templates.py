"""Chat templates with the habits of published ones, and the histories that clients may hold."""

# ruff: noqa: RUF001  (DeepSeek's tokens have wide bars)

import json
from itertools import count

from hypothesis import strategies as st

# As SmolLM2's: any role is printed, and tools and calls are not.
PLAIN = """\
{%- for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
"""
# As Phi-3's: a role that it does not know is skipped.
THREE_ROLES = """\
{%- for m in messages if m.role in ("system", "user", "assistant") %}<{{ m.role }}>{{ m.content }}
{%- endfor %}<assistant>"""
# As Gemma 2's.
TWO_ROLES = """\
{%- for m in messages %}
{%- if m.role != ["user", "assistant"][loop.index0 % 2] %}{{ raise_exception("take turns") }}
{%- endif %}<{{ m.role }}>{{ m.content | trim }}
{%- endfor %}<assistant>"""
# As R1-Distill's: only the last system message is shown.
LAST_SYSTEM = """\
{{- messages | selectattr("role", "eq", "system") | map(attribute="content") | list | last }}
{%- for m in messages if m.role != "system" %}
{{- {"user": "<｜User｜>", "assistant": "<｜Assistant｜>", "tool": "<out>"}[m.role] + m.content }}
{%- endfor %}<｜Assistant｜>"""
# As DeepSeek-V3.1's: calls are shown, and tools are not.
NO_TOOLS = """\
{%- for m in messages %}<{{ m.role }}>{{ m.content }}
{%- for c in m.tool_calls %}{{ c.function.name }}<｜tool▁sep｜>{{ c.function.arguments | tojson }}
{%- endfor %}{% endfor %}<assistant>"""
# As SmolLM3's: tools are shown, and calls are not.
NO_CALLS = """\
{%- if tools %}Use <tool_call> for {{ tools | tojson }}{% endif %}
{%- for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"""
# As Qwen3.5's.
SYSTEM_FIRST = """\
{%- set asked = namespace(yet=false) %}
{%- if tools %}<tools>{{ tools | tojson }}{% endif %}
{%- for m in messages %}
{%- if m.role == "system" and not loop.first %}{{ raise_exception("system goes first") }}{% endif %}
{%- if m.role == "user" and not m.content.startswith("<tool_response>") %}
{%- set asked.yet = true %}{% endif %}<{{ m.role }}>{{ m.content }}
{%- for c in m.tool_calls %}<tool_call><function={{ c.function.name }}>
{%- for key, value in c.function.arguments | items %}<parameter={{ key }}>{{ value }}{% endfor %}
{%- endfor %}{% endfor %}
{%- if not asked.yet %}{{ raise_exception("No user query found") }}{% endif %}<assistant>"""
# As Llama 3.1's: one call a turn, without the turn's text.
ONE_CALL = """\
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}<|start_header_id|>{{ "ipython" if m.role == "tool" else m.role }}:
{%- if m.tool_calls | length > 1 %}{{ raise_exception("one call at a time") }}{% endif %}
{{- m.tool_calls[0].function | tojson if m.tool_calls else m.content }}
{%- endfor %}<|start_header_id|>assistant:"""
# As Mistral's: short ids, turns that alternate apart from calls, and no empty answer. The system
# message is shown only beside a final user turn.
STRICT = """\
{%- set system = messages[0].content if messages[0].role == "system" %}
{%- set turn = namespace(due="user") %}
{%- if tools %}[TOOLS]{{ tools | tojson }}{% endif %}
{%- for m in messages[(messages[0].role == "system") | int:] %}
{%- for id in ([m.tool_call_id] if m.role == "tool" else m.tool_calls | map(attribute="id")) %}
{%- if id | length != 9 %}{{ raise_exception("an id has nine characters") }}{% endif %}
{%- endfor %}
{%- if m.role == "tool" %}[RESULT]{{ m.tool_call_id }} {{ m.content }}
{%- elif m.tool_calls %}
{%- for c in m.tool_calls %}[TOOL_CALLS]{{ c.id }} {{ c.function | tojson }}{% endfor %}
{%- elif m.role != turn.due %}{{ raise_exception("take turns") }}
{%- elif m.role == "user" %}[INST]{{ system if loop.last }}{{ m.content }}[/INST]
{%- set turn.due = "assistant" %}
{%- else %}{{ m.content or raise_exception("an empty answer") }}{% set turn.due = "user" %}
{%- endif %}{% endfor %}"""
# As Hermes 3's: schemas are translated, by code that expects every part of them.
TYPED_TOOLS = """\
{%- for t in tools or [] %}{{ t.function.name + ": " + t.function.description }}
{%- for key, schema in t.function.parameters.properties | items %}{{ key + ": " + schema.type }}
{%- endfor %}{% endfor %}
{%- for m in messages %}<{{ m.role }}>{{ m.content }}
{%- for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}{% endfor %}
{%- endfor %}<assistant>"""
# As gpt-oss's: a result is named after the last call, and text before a call counts as analysis.
HARMONY = """\
{%- set last = namespace(call=none) %}
{{- "<|start|>developer<|message|>" + messages[0].content + (tools | tojson if tools else "") }}
{%- for m in messages[1:] %}
{%- if m.role == "user" %}<|start|>user<|message|>{{ m.content }}
{%- elif m.role == "tool" %}<|start|>{{ "functions." + last.call }}<|message|>{{ m.content }}
{%- elif "<|channel|>final<|message|>" in m.content %}{{ raise_exception("a header in the text") }}
{%- elif m.tool_calls %}{% set last.call = m.tool_calls[0].function.name %}
{%- set later = messages[loop.index + 1:] | selectattr("role", "eq", "assistant") %}
{%- if m.thinking and not later | rejectattr("tool_calls") | list %}
{{- "<|start|>assistant<|channel|>analysis<|message|>" + m.thinking }}
{%- endif %}<|start|>assistant to={{ last.call }}<|message|>{{ m.tool_calls[0].function.arguments }}
{%- elif m.role == "assistant" %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}
{%- set last.call = none %}
{%- endif %}{% endfor %}<|start|>assistant"""

TEMPLATES = {name: text for name, text in dict(vars()).items() if name.isupper()}

_SCHEMAS = [
    {"type": "string", "description": "A city"},
    {"type": ["string", "null"]},
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"type": "array"},
    {"type": "array", "items": {"anyOf": [{"type": "string"}, {"type": "object"}]}},
    {"oneOf": [{"type": "string"}, {"type": "null"}], "default": None},
    {"type": "object", "additionalProperties": {"type": "string"}},
    {"$ref": "#"},
    {},
    True,
]


@st.composite
def histories(draw):
    """Messages, tools, and the words in them that a model must get to see."""
    words, numbers = [], count()

    def word():
        words.append(f"w{next(numbers)}w")
        return words[-1]

    def one_of(*makers):
        return draw(st.sampled_from(makers))()

    def content():
        parts = lambda: [{"type": "text", "text": word()}, {"type": "text", "text": word()}]  # noqa: E731
        return one_of(word, word, word, parts, str, list, lambda: None, lambda: " \n")

    def arguments():
        return one_of(
            lambda: json.dumps({"city": word(), "days": [1, None], "more": {"a": 0.5}}),
            lambda: f'{{"city": "{word()}',
            lambda: json.dumps([word()]),
            lambda: json.dumps(word()),
            lambda: draw(st.sampled_from(["null", "[]", "{}", "", "7", None])),
        )

    def call_id():
        return draw(st.sampled_from(["abcdefgh", "call_0123456789abcdef", "c"])) + str(
            next(numbers)
        )

    def calls_and_results():
        calls = [
            {
                "id": call_id(),
                "type": "function",
                "function": {"name": word(), "arguments": arguments()},
            }
            for _ in range(draw(st.integers(1, 3)))
        ]
        answered = draw(st.permutations(calls))[draw(st.sampled_from([0, 0, 0, 1])) :]
        return [turn("assistant") | {"tool_calls": calls}, *(result(c["id"]) for c in answered)]

    def result(call_id):
        return turn("tool") | {"tool_call_id": call_id}

    def turn(role):
        thinks = role == "assistant" and draw(st.booleans())
        return {"role": role, "content": content()} | ({"reasoning": "Hm."} if thinks else {})

    def tool():
        schema = {"type": "object", "properties": {"city": draw(st.sampled_from(_SCHEMAS))}}
        description = one_of(lambda: {"description": word()}, dict, lambda: {"description": None})
        parameters = draw(st.sampled_from([schema, schema, {"type": "object"}, {}, None, "absent"]))
        rest = {} if parameters == "absent" else {"parameters": parameters}
        return {"type": "function", "function": {"name": word(), **description, **rest}}

    kinds = ["user", "assistant", "calls", "user", "calls", "system", "developer", "orphan"]
    messages = []
    for kind in draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=7)):
        if kind == "calls":
            messages += calls_and_results()
        else:
            messages.append(result(call_id()) if kind == "orphan" else turn(kind))
    return messages, [tool() for _ in range(draw(st.integers(0, 2)))], words
