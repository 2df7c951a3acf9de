"""Which formats a model writes: by its chat template's source, unless a parser is named."""

from typing import Any

from octavo.errors import StartupError
from octavo.frontend.chat.call_formats import has_known_format, recognize_format
from octavo.frontend.parsing.formats import gemma, harmony, k2_horizon
from octavo.frontend.parsing.formats.base import ToolFormat
from octavo.frontend.parsing.formats.deepseek import DeepSeekV3, DeepSeekV31
from octavo.frontend.parsing.formats.dsml import DeepSeekV4, DeepSeekV32
from octavo.frontend.parsing.formats.glm import Glm4
from octavo.frontend.parsing.formats.glm_xml import GlmXml
from octavo.frontend.parsing.formats.hermes import Hermes
from octavo.frontend.parsing.formats.kimi import KimiK2
from octavo.frontend.parsing.formats.llama import LlamaJson
from octavo.frontend.parsing.formats.minimax import MiniMaxM2
from octavo.frontend.parsing.formats.mistral import Mistral
from octavo.frontend.parsing.formats.phi import Phi4Mini
from octavo.frontend.parsing.formats.pythonic import Lfm2, Olmo3, Pythonic
from octavo.frontend.parsing.formats.qwen_xml import QwenXml, SeedOss
from octavo.frontend.parsing.response_template import ResponseTemplate
from octavo.frontend.parsing.think_tags import ThinkTags
from octavo.logs import logger

_THINK = ThinkTags("<think>", "</think>")
_MISTRAL_THINK = ThinkTags("[THINK]", "[/THINK]")
_SEED_THINK = ThinkTags("<seed:think>", "</seed:think>")
_OWN = "hf"  # the name that asks for the tokenizer's response template

# By vLLM's names for them.
TOOL_PARSERS: dict[str, type[ToolFormat]] = {
    "deepseek_v3": DeepSeekV3,
    "deepseek_v31": DeepSeekV31,
    "deepseek_v32": DeepSeekV32,
    "deepseek_v4": DeepSeekV4,
    "gemma4": gemma.Gemma4,
    "glm4": Glm4,
    "glm45": GlmXml,
    "glm47": GlmXml,
    "hermes": Hermes,
    "k2_horizon": k2_horizon.K2Horizon,
    "kimi_k2": KimiK2,
    "lfm2": Lfm2,
    "ling3": GlmXml,
    "llama3_json": LlamaJson,
    "llama4_json": LlamaJson,
    "llama4_pythonic": Pythonic,
    "minimax_m2": MiniMaxM2,
    "mistral": Mistral,
    "olmo3": Olmo3,
    "openai": harmony.Harmony,
    "phi4_mini_json": Phi4Mini,
    "poolside_v1": GlmXml,
    "pythonic": Pythonic,
    "qwen3_coder": QwenXml,
    "qwen3_json": Hermes,
    "qwen3_xml": QwenXml,
    "qwen4": QwenXml,
    "seed_oss": SeedOss,
    "step3p5": QwenXml,
    "step5": QwenXml,
}
# vLLM's parsers for `<think>` differ in whether the block is open, which is read from the prompt.
_THINK_NAMES = (
    "deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41", "glm45", "glm47",
    "granite_thinking_parser", "holo2", "kimi_k2", "ling3", "mimo", "minimax_m2",
    "minimax_m2_append_think", "nemotron_v3", "olmo3", "poolside_v1", "qwen3", "qwen4", "step3",
    "step3p5", "step5",
)  # fmt: skip
REASONING_PARSERS = dict.fromkeys(_THINK_NAMES, _THINK) | {
    "gemma4": gemma.THOUGHT,
    "k2_horizon": k2_horizon.THINK,
    "mistral": _MISTRAL_THINK,
    "openai_gptoss": harmony.ANALYSIS,
    "seed_oss": _SEED_THINK,
}


def choose_formats(
    template: str | None, tool_parser: str | None, reasoning_parser: str | None
) -> tuple[type[ToolFormat], ThinkTags | None]:
    for flag, name, known in (
        ("--tool-call-parser", tool_parser, sorted([*TOOL_PARSERS, _OWN])),
        ("--reasoning-parser", reasoning_parser, sorted([*REASONING_PARSERS, _OWN])),
    ):
        if name and name not in known:
            raise StartupError(
                f"{flag} cannot be {name!r}: choose from {', '.join(known)}, or leave it out."
            )
    # A response template has no grammar, so forced calls take the chat template's format.
    tool_parser, reasoning_parser = (
        None if name == _OWN else name for name in (tool_parser, reasoning_parser)
    )
    source = template or ""
    tool_format = TOOL_PARSERS[tool_parser or recognize_format(source)]
    known_tags = (gemma.THOUGHT, k2_horizon.THINK, _SEED_THINK, _THINK, _MISTRAL_THINK)
    tags = next((t for t in known_tags if t.start in source or t.end in source), None)
    tags = REASONING_PARSERS[reasoning_parser] if reasoning_parser else tags
    if tool_format is harmony.Harmony or tags is harmony.ANALYSIS:
        if {tool_parser, reasoning_parser} - {"openai", "openai_gptoss", None, ""}:
            raise StartupError(
                "Harmony's channels carry both calls and reasoning: use --tool-call-parser "
                "openai with --reasoning-parser openai_gptoss, or leave both out."
            )
        return harmony.Harmony, harmony.ANALYSIS
    if tags and tool_format.ends_thinking:
        tags = tags._replace(interruptions=tool_format.ends_thinking)
    return tool_format, tags


def choose_response_template(
    template: str | None, tokenizer: Any, tool_parser: str | None, reasoning_parser: str | None
) -> ResponseTemplate | None:
    """The tokenizer's, if it is asked for, or if it knows calls that no format here does."""
    if _OWN in (tool_parser, reasoning_parser):
        own = ResponseTemplate(tokenizer)
        if tool_parser == _OWN and not own.has_calls:
            raise StartupError(
                "The tokenizer's response_template describes no tool_calls: "
                "name another --tool-call-parser, or leave the flag out."
            )
        return own
    is_settled = tool_parser or reasoning_parser or has_known_format(template or "")
    if is_settled or not getattr(tokenizer, "response_template", None):
        return None
    try:
        own = ResponseTemplate(tokenizer)
    except StartupError as error:
        logger.warning(f"The tokenizer's response_template is not used: {error.__cause__}")
        return None
    return own if own.has_calls else None
