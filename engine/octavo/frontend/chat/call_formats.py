"""Which format a model calls tools in, and how to write calls in it where its template does not.

Formats go by vLLM's names for their parsers. The server has the parsers.
"""

# ruff: noqa: RUF001  (DeepSeek's tokens have wide bars)

import json
from collections.abc import Callable
from functools import partial
from typing import Any

Calls = list[tuple[str, dict[str, Any]]]  # each call's name and arguments
CallWriter = Callable[[Calls], str]

# The first format with all its signs in the template is the model's.
_SIGNS = {
    "openai": ["<|channel|>", "<|message|>"],
    "gemma4": ["<|tool_call>"],
    "deepseek_v32": ["｜DSML｜", "function_calls"],
    "deepseek_v4": ["｜DSML｜"],
    "deepseek_v3": ["<｜tool▁sep｜>", "```json"],
    "deepseek_v31": ["<｜tool▁sep｜>"],
    "k2_horizon": ["<ifm|tool_call"],
    "kimi_k2": ["<|im_middle|>", "tool_declare"],
    "minimax_m2": ["<minimax:tool_call>"],
    "seed_oss": ["<seed:tool_call>"],
    "glm47": ["<tool_call>", "</arg_key><arg_value>"],
    "glm45": ["<tool_call>", "<arg_key>"],
    "qwen3_xml": ["<tool_call>", "<function=", "<parameter="],
    "hermes": ["<tool_call>"],
    "mistral": ["[TOOL_CALLS]"],
    "lfm2": ["<|tool_call_start|>"],
    "olmo3": ["<function_calls>", "</functions>"],
    "pythonic": ["[func_name1("],
    "phi4_mini_json": ["<|/tool|>"],
    "llama3_json": ["<|start_header_id|>", "ipython"],
    "glm4": ["[gMASK]", "metadata"],
}
_FUNCTOOLS = "functools["  # how vLLM's template has Phi-4-mini open its calls


def recognize_format(template: str) -> str:
    """A template that knows no tools gets Hermes, which any model can be asked to write."""
    return _find_format(template) or "hermes"


def has_known_format(template: str) -> bool:
    return _find_format(template) is not None


def _find_format(template: str) -> str | None:
    if _FUNCTOOLS in template:
        return "phi4_mini_json"
    found = (name for name, signs in _SIGNS.items() if all(sign in template for sign in signs))
    return next(found, None)


def call_writer(template: str, call_format: str | None = None) -> CallWriter:
    """With no `call_format`, writes the one that the template suggests."""
    name = recognize_format(template) if not call_format or call_format == "hf" else call_format
    if name == "phi4_mini_json" and _FUNCTOOLS in template:
        return partial(_json_list, "functools{}")
    if name == "hermes" and "<tool_call>" not in template:
        return _hermes_list
    return _WRITERS[name]


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _objects(calls: Calls, arguments_key: str = "arguments") -> list[str]:
    return [to_json({"name": name, arguments_key: arguments}) for name, arguments in calls]


def _bare(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)


def _hermes(calls: Calls) -> str:
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in _objects(calls))


def _hermes_list(calls: Calls) -> str:
    """SmolLM2 was trained on this form, though its template does not say so."""
    return f"<tool_call>[{', '.join(_objects(calls))}]</tool_call>"


def _llama(calls: Calls) -> str:
    return "; ".join(_objects(calls, "parameters"))


def _json_list(layout: str, calls: Calls) -> str:
    return layout.format(f"[{', '.join(_objects(calls))}]")


def _python(layout: str, separator: str, calls: Calls) -> str:
    def call(name: str, arguments: dict[str, Any]) -> str:
        if not all(map(str.isidentifier, arguments)):
            return f"{name}(**{arguments!r})"
        return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"

    return layout.format(separator.join(call(*each) for each in calls))


def _glm_xml(gap: str, calls: Calls, prefix: str = "") -> str:
    blocks = []
    for name, arguments in calls:
        body = "".join(
            f"<{prefix}arg_key>{key}</{prefix}arg_key>{gap}"
            f"<{prefix}arg_value>{_bare(value)}</{prefix}arg_value>{gap}"
            for key, value in arguments.items()
        )
        blocks.append(f"<{prefix}tool_call>{name}{gap}{body}</{prefix}tool_call>")
    return gap.join(blocks)


def _k2_horizon(calls: Calls) -> str:
    return "\n".join(["<ifm|tool_calls>", _glm_xml("\n", calls, "ifm|"), "</ifm|tool_calls>"])


def _minimax(calls: Calls) -> str:
    lines = ["<minimax:tool_call>"]
    for name, arguments in calls:
        lines.append(f'<invoke name="{name}">')
        lines += [f'<parameter name="{k}">{_bare(v)}</parameter>' for k, v in arguments.items()]
        lines.append("</invoke>")
    return "\n".join([*lines, "</minimax:tool_call>"])


def _kimi(calls: Calls) -> str:
    body = "".join(
        f"<|tool_call_begin|>functions.{name}:{index}"
        f"<|tool_call_argument_begin|>{to_json(arguments)}<|tool_call_end|>"
        for index, (name, arguments) in enumerate(calls)
    )
    return f"<|tool_calls_section_begin|>{body}<|tool_calls_section_end|>"


def _glm4(calls: Calls) -> str:
    return "<|assistant|>".join(f"{name}\n{to_json(arguments)}" for name, arguments in calls)


def _harmony(calls: Calls) -> str:
    return "<|start|>assistant".join(
        f"<|channel|>commentary to=functions.{name}<|message|>{to_json(arguments)}<|call|>"
        for name, arguments in calls
    )


def _qwen_xml(calls: Calls, tag: str = "tool_call") -> str:
    blocks = []
    for name, arguments in calls:
        body = "".join(f"<parameter={k}>\n{_bare(v)}\n</parameter>\n" for k, v in arguments.items())
        blocks.append(f"<{tag}>\n<function={name}>\n{body}</function>\n</{tag}>")
    return "\n".join(blocks)


def _gemma4(calls: Calls) -> str:
    return "".join(
        f"<|tool_call>call:{name}{_gemma4_value(arguments)}<tool_call|>"
        for name, arguments in calls
    )


def _gemma4_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma4_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma4_value, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else to_json(value)


def _deepseek(layout: str, calls: Calls) -> str:
    body = "".join(
        f"<｜tool▁call▁begin｜>{layout.format(name, to_json(arguments))}<｜tool▁call▁end｜>"
        for name, arguments in calls
    )
    return f"<｜tool▁calls▁begin｜>{body}<｜tool▁calls▁end｜>"


def _dsml(block: str, calls: Calls) -> str:
    lines = [f"<｜DSML｜{block}>"]
    for name, arguments in calls:
        lines.append(f'<｜DSML｜invoke name="{name}">')
        lines += [
            f'<｜DSML｜parameter name="{key}" string="{to_json(isinstance(value, str))}">'
            f"{_bare(value)}</｜DSML｜parameter>"
            for key, value in arguments.items()
        ]
        lines.append("</｜DSML｜invoke>")
    return "\n".join([*lines, f"</｜DSML｜{block}>"])


_WRITERS: dict[str, CallWriter] = {
    "deepseek_v3": partial(_deepseek, "function<｜tool▁sep｜>{}\n```json\n{}\n```"),
    "deepseek_v31": partial(_deepseek, "{}<｜tool▁sep｜>{}"),
    "deepseek_v32": partial(_dsml, "function_calls"),
    "deepseek_v4": partial(_dsml, "tool_calls"),
    "gemma4": _gemma4,
    "glm4": _glm4,
    "glm47": partial(_glm_xml, ""),
    "k2_horizon": _k2_horizon,
    "kimi_k2": _kimi,
    "lfm2": partial(_python, "<|tool_call_start|>[{}]<|tool_call_end|>", ", "),
    "minimax_m2": _minimax,
    "mistral": partial(_json_list, "[TOOL_CALLS]{}"),
    "olmo3": partial(_python, "<function_calls>{}</function_calls>", "\n"),
    "openai": _harmony,
    "phi4_mini_json": partial(_json_list, "<|tool_call|>{}<|/tool_call|>"),
    "seed_oss": partial(_qwen_xml, tag="seed:tool_call"),
    **dict.fromkeys(["glm45", "ling3", "poolside_v1"], partial(_glm_xml, "\n")),
    **dict.fromkeys(["hermes", "qwen3_json"], _hermes),
    **dict.fromkeys(["llama3_json", "llama4_json"], _llama),
    **dict.fromkeys(["pythonic", "llama4_pythonic"], partial(_python, "[{}]", ", ")),
    **dict.fromkeys(["qwen3_coder", "qwen3_xml", "qwen4", "step3p5", "step5"], _qwen_xml),
}
