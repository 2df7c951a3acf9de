"""Which formats a model writes: by its chat template's source, unless a parser is named."""

from octavo.errors import StartupError
from octavo.frontend.chat.call_formats import recognize_format
from octavo.frontend.parsing.formats import gemma, harmony
from octavo.frontend.parsing.formats.base import ToolFormat
from octavo.frontend.parsing.formats.deepseek import DeepSeekV3, DeepSeekV31
from octavo.frontend.parsing.formats.dsml import DeepSeekV4, DeepSeekV32
from octavo.frontend.parsing.formats.glm import Glm4
from octavo.frontend.parsing.formats.hermes import Hermes
from octavo.frontend.parsing.formats.llama import LlamaJson
from octavo.frontend.parsing.formats.mistral import Mistral
from octavo.frontend.parsing.formats.qwen_xml import QwenXml
from octavo.frontend.parsing.think_tags import ThinkTags

_THINK = ThinkTags("<think>", "</think>")
_MISTRAL_THINK = ThinkTags("[THINK]", "[/THINK]")

# By vLLM's names for them.
TOOL_PARSERS: dict[str, type[ToolFormat]] = {
    "deepseek_v3": DeepSeekV3,
    "deepseek_v31": DeepSeekV31,
    "deepseek_v32": DeepSeekV32,
    "deepseek_v4": DeepSeekV4,
    "gemma4": gemma.Gemma4,
    "glm4": Glm4,
    "hermes": Hermes,
    "llama3_json": LlamaJson,
    "llama4_json": LlamaJson,
    "mistral": Mistral,
    "openai": harmony.Harmony,
    "qwen3_coder": QwenXml,
    "qwen3_xml": QwenXml,
}
REASONING_PARSERS = {
    "deepseek_r1": _THINK,
    "deepseek_v3": _THINK,
    "deepseek_v4": _THINK,
    "gemma4": gemma.THOUGHT,
    "mistral": _MISTRAL_THINK,
    "openai_gptoss": harmony.ANALYSIS,
    "qwen3": _THINK,
}


def choose_formats(
    template: str | None, tool_parser: str | None, reasoning_parser: str | None
) -> tuple[type[ToolFormat], ThinkTags | None]:
    for flag, name, known in (
        ("--tool-call-parser", tool_parser, TOOL_PARSERS.keys()),
        ("--reasoning-parser", reasoning_parser, REASONING_PARSERS.keys()),
    ):
        if name and name not in known:
            raise StartupError(
                f"{flag} cannot be {name!r}: choose from {', '.join(known)}, or leave it out."
            )
    source = template or ""
    tool_format = TOOL_PARSERS[tool_parser or recognize_format(source)]
    known_tags = (gemma.THOUGHT, _THINK, _MISTRAL_THINK)
    tags = next((t for t in known_tags if t.start in source or t.end in source), None)
    tags = REASONING_PARSERS[reasoning_parser] if reasoning_parser else tags
    if tool_format is harmony.Harmony or tags is harmony.ANALYSIS:
        if {tool_parser, reasoning_parser} - {"openai", "openai_gptoss", None, ""}:
            raise StartupError(
                "Harmony's channels carry both calls and reasoning: use --tool-call-parser "
                "openai with --reasoning-parser openai_gptoss, or leave both out."
            )
        return harmony.Harmony, harmony.ANALYSIS
    return tool_format, tags
