"""The chat template at start-up: `--chat-template` is read, and whichever holds is tried."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from octavo.errors import InvalidRequest, StartupError
from octavo.frontend.chat.rendering import Conversation, render_chat
from octavo.frontend.tokenizer import Tokenizer


def read_template(flag: str | None) -> str | None:
    if flag is None or "{{" in flag or "{%" in flag:
        return flag
    try:
        template = Path(flag).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"--chat-template {flag} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise StartupError(f"--chat-template {flag} is not UTF-8: save it as that.") from None
    if not template:
        raise StartupError(f"--chat-template {flag} is empty: give a Jinja template.")
    return template


def try_template(tokenizer: Tokenizer, template: str | None, kwargs: Mapping[str, Any]) -> None:
    """Finds a broken template now, and spares the first request its compilation."""
    probe = Conversation(messages=[{"role": "user", "content": "probe"}], template_kwargs=kwargs)
    try:
        prompt = render_chat(tokenizer, probe, template)
    except InvalidRequest as error:
        if error.param == "chat_template_kwargs":
            raise StartupError(f"In --default-chat-template-kwargs: {error}") from None
        if template and isinstance(cause := error.__cause__, TemplateSyntaxError):
            raise StartupError(
                f"--chat-template is not valid Jinja at line {cause.lineno}: {cause.message}"
            ) from None
        return  # there is no template, or it wants another kind of conversation
    if template and "probe" not in prompt:
        raise StartupError("--chat-template leaves out the messages: give a Jinja template.")
