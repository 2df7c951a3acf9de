"""Calls as several families of models write them. Each writer takes (name, arguments) pairs."""

# ruff: noqa: RUF001  (DeepSeek's tokens have wide bars)

import json
from functools import partial

TOKENS = [
    *["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|call|>", "<|return|>"],
    *["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|assistant|>"],
    *[f"<｜tool▁{kind}▁{edge}｜>" for kind in ("calls", "call") for edge in ("begin", "end")],
    *["<｜tool▁sep｜>", "｜DSML｜"],
    *["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|tool_call|>", "<|/tool_call|>"],
    *["<minimax:tool_call>", "</minimax:tool_call>", "<|tool_call_start|>", "<|tool_call_end|>"],
    *["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<|tool_call_begin|>"],
    "<|tool_call_argument_begin|>",
    *[f"<{edge}ifm|tool_{kind}>" for kind in ("calls", "call") for edge in ("", "/")],
    *[f"<{edge}ifm|arg_{kind}>" for kind in ("key", "type", "value") for edge in ("", "/")],
    *[f"<{edge}ifm|think{pace}>" for pace in ("", "_fast", "_faster") for edge in ("", "/")],
]
ASSISTANT = "<|start|>assistant"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|>" + ASSISTANT

dump = partial(json.dumps, ensure_ascii=False)


def harmony(calls):
    ((name, values),) = calls
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{dump(values)}"


def gemma(calls):
    def write(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{write(each)}" for key, each in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(write, value)) + "]"
        return f'<|"|>{value}<|"|>' if isinstance(value, str) else dump(value)

    return "".join(f"<|tool_call>call:{name}{write(values)}<tool_call|>" for name, values in calls)


def deepseek(pattern, separator, calls):
    bodies = [pattern.format(name, dump(values)) for name, values in calls]
    text = separator.join(f"<｜tool▁call▁begin｜>{body}<｜tool▁call▁end｜>" for body in bodies)
    return f"<｜tool▁calls▁begin｜>{text}<｜tool▁calls▁end｜>"


def dsml(block, calls):
    def parameter(key, value):
        is_string = isinstance(value, str)
        opening = f'<｜DSML｜parameter name="{key}" string="{dump(is_string)}">'
        return f"{opening}{value if is_string else dump(value)}</｜DSML｜parameter>"

    lines = [f"<｜DSML｜{block}>"]
    for name, values in calls:
        body = "\n".join(parameter(*each) for each in values.items())
        lines += [f'<｜DSML｜invoke name="{name}">', body, "</｜DSML｜invoke>"]
    return "\n".join([*lines, f"</｜DSML｜{block}>"])


def glm(calls):
    return "<|assistant|>".join(f"{name}\n{dump(values)}" for name, values in calls)


def bare(value):
    return value if isinstance(value, str) else dump(value)


def glm_xml(gap, calls):
    text = ""
    for name, values in calls:
        parts = [name]
        for key, value in values.items():
            parts += [f"<arg_key>{key}</arg_key>", f"<arg_value>{bare(value)}</arg_value>"]
        text += f"<tool_call>{gap.join(parts)}{gap}</tool_call>"
    return text


def k2_horizon(calls):
    lines = ["<ifm|tool_calls>"]
    for name, values in calls:
        lines.append(f"<ifm|tool_call>{name}")
        for key, value in values.items():
            lines.append(f"<ifm|arg_key>{key}</ifm|arg_key>")
            lines.append(f"<ifm|arg_value>{bare(value)}</ifm|arg_value>")
        lines.append("</ifm|tool_call>")
    return "\n".join([*lines, "</ifm|tool_calls>"])


def minimax(calls):
    text = ""
    for name, values in calls:
        body = "".join(f'<parameter name="{k}">{bare(v)}</parameter>\n' for k, v in values.items())
        text += f'<invoke name="{name}">\n{body}</invoke>\n'
    return f"<minimax:tool_call>\n{text}</minimax:tool_call>"


def kimi(calls):
    text = "".join(
        f"<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>{dump(values)}"
        "<|tool_call_end|>"
        for index, (name, values) in enumerate(calls, 9)
    )
    return f"<|tool_calls_section_begin|>{text}<|tool_calls_section_end|>"


def python(pattern, separator, calls):
    def arguments(values):
        return ", ".join(f"{key}={dump(value)}" for key, value in values.items())

    return pattern.format(separator.join(f"{name}({arguments(values)})" for name, values in calls))


def phi(calls):
    objects = [{"name": name, "arguments": values} for name, values in calls]
    return f"<|tool_call|>{dump(objects)}<|/tool_call|>"


WRITERS = {
    "openai": harmony,
    "gemma4": gemma,
    "deepseek_v3": partial(deepseek, "function<｜tool▁sep｜>{}\n```json\n{}\n```", "\n"),
    "deepseek_v31": partial(deepseek, "{}<｜tool▁sep｜>{}", ""),
    "deepseek_v32": partial(dsml, "function_calls"),
    "deepseek_v4": partial(dsml, "tool_calls"),
    "glm4": glm,
    "glm45": partial(glm_xml, "\n"),
    "glm47": partial(glm_xml, ""),
    "k2_horizon": k2_horizon,
    "kimi_k2": kimi,
    "lfm2": partial(python, "<|tool_call_start|>[{}]<|tool_call_end|>", ", "),
    "minimax_m2": minimax,
    "olmo3": partial(python, "<function_calls>{}</function_calls>", "\n"),
    "phi4_mini_json": phi,
    "pythonic": partial(python, "[{}]", ", "),
}
