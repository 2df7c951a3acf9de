"""Chat templates for DeepSeek-V3.2 and V4, which are published with a Python encoder instead.

The encoder is never run. The fixed instructions that the model was trained on are read from its
string constants, since they differ from one release to the next.
"""

# ruff: noqa: RUF001  (DeepSeek's tokens have wide bars)

import ast
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from octavo.errors import StartupError
from octavo.loading.checkpoint import Checkpoint

_CALL_BLOCKS = {"deepseek_v32": "function_calls", "deepseek_v4": "tool_calls"}  # by model type
_PLACEHOLDERS = {
    "{dsml_token}": "｜DSML｜",
    "{thinking_start_token}": "<think>",
    "{thinking_end_token}": "</think>",
}
# For a checkpoint that comes without the encoder.
_PLAIN_INSTRUCTIONS = """\
## Tools

To call tools, end your reply with a block of this form, with one invoke for each call:

<｜DSML｜BLOCK>
<｜DSML｜invoke name="$TOOL_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
</｜DSML｜invoke>
</｜DSML｜BLOCK>

Write a string as it is, with string="true", and any other value as JSON, with string="false".

These are the tools:

{tool_schemas}
"""


def deepseek_template(checkpoint: Checkpoint) -> str | None:
    """None if the model is of another type."""
    model_type = str(checkpoint.read_json("config.json").get("model_type"))
    if (block := _CALL_BLOCKS.get(model_type)) is None:
        return None
    constants = _read_constants(checkpoint.folder / "encoding")
    instructions = str(
        constants.get("TOOLS_TEMPLATE")
        or constants.get("TOOLS_SYSTEM_TEMPLATE")
        or _PLAIN_INSTRUCTIONS.replace("BLOCK", block)
    )
    instructions = re.sub(r"\{\w+\}", lambda m: _PLACEHOLDERS.get(m[0], m[0]), instructions)
    efforts = constants.get("REASONING_EFFORT_PROMPTS") or {
        "max": constants.get("REASONING_EFFORT_MAX", "")
    }
    settings = {"call_block": block, "instructions": instructions, "efforts": efforts}
    parts = [
        f"{{%- set {k} = {json.dumps(v, ensure_ascii=False)} %}}\n" for k, v in settings.items()
    ]
    for name in ("common", model_type):
        parts.append(Path(__file__).with_name(f"{name}.jinja").read_text(encoding="utf-8"))
    return "".join(parts)


def _read_constants(folder: Path) -> dict[str, Any]:
    """The strings, and tables of them, that the encoder in `folder` assigns to names."""
    constants = {}
    for path in sorted(folder.glob("encoding_*.py")):
        try:
            statements = ast.parse(path.read_bytes()).body
        except (OSError, SyntaxError, ValueError) as error:
            raise StartupError(f"{path} cannot be read ({error}): mend or remove it.") from None
        for statement in statements:
            match statement:
                case ast.Assign([ast.Name(name)], ast.expr() as value) | ast.AnnAssign(
                    ast.Name(name), _, ast.expr() as value
                ):
                    with suppress(ValueError, TypeError):
                        constants[name] = ast.literal_eval(value)
    return constants
