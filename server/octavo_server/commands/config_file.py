"""Reads `--config`: a YAML mapping from the names of flags to their values."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from octavo.errors import StartupError


def read_flags(path: Path) -> list[str]:
    """The file's settings as the words of a command line."""
    import yaml

    try:
        content = path.read_bytes()
        typed = yaml.safe_load(content)
        # YAML would read the name 1.10 as 1.1, and the key 0123 as 83.
        spelled = yaml.load(content, yaml.BaseLoader)
    except OSError as error:
        raise StartupError(f"--config {path} cannot be read: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise StartupError(f"{path}, line {line}, is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise StartupError(f"{path} is not YAML in UTF-8: {reason}.") from None
    if typed is None:
        return []
    if not isinstance(typed, dict) or not all(isinstance(name, str) for name in typed):
        raise StartupError(f"{path} must hold lines of the form `flag-name: value`.")
    return as_flags(typed, spelled)


def as_flags(typed: Mapping[str, Any], spelled: Mapping[str, Any]) -> list[str]:
    """`spelled` has the values as their author wrote them, where that is known."""
    words = []
    for name, value in typed.items():
        flag = re.sub("^no_", "no-", name.lstrip("-"))
        match value:
            case None:
                continue
            case bool():
                is_on = value != flag.startswith("no-")
                words.append(("--" if is_on else "--no-") + flag.removeprefix("no-"))
            case dict():
                words.append(f"--{flag}={json.dumps(value, default=str)}")
            case list():
                words += [f"--{flag}", *map(str, spelled.get(name, value))]
            case _:
                words.append(f"--{flag}={spelled.get(name, value)}")
    return words
