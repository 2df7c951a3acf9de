"""`EngineArgs`: the arguments of `LLM` as an object, and as the flags of a script."""

import argparse
from dataclasses import field, fields, make_dataclass
from typing import Any, Self

from octavo.engine_args import LACKING
from octavo.flags.engine import add_engine_flags
from octavo.flags.frontend import add_frontend_flags
from octavo.flags.vllm import add_vllm_flags
from octavo.options import EngineOptions, FrontendOptions
from octavo.vllm_options import ENGINE_OPTIONS, SERVER_ONLY

_OWN = [each.name for options in (EngineOptions, FrontendOptions) for each in fields(options)]
_NAMES = dict.fromkeys([*_OWN, "spec_method", "spec_model", "spec_tokens", *LACKING])
# Scripts pass it to `dataclasses.asdict`, so each name is a field.
_Fields: Any = make_dataclass(
    "_Fields",
    [(name, Any, field(default=None, kw_only=name != "model")) for name in _NAMES],
    repr=False,
)


class EngineArgs(_Fields):
    """A field that is None has its default. Values are checked when an engine is made."""

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """The flags of the server alone are left out, as a script may have its own by the name."""
        parser.add_argument("--model", help="a folder or a name on the hub")
        add_engine_flags(parser)
        add_frontend_flags(parser.add_argument_group("requests"))
        add_vllm_flags(parser, ENGINE_OPTIONS | SERVER_ONLY)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Takes what `add_cli_args` added, and leaves the script's own flags."""
        names = vars(cls.add_cli_args(argparse.ArgumentParser()).parse_args([]))
        return cls(**{name: getattr(args, name, None) for name in names})

    def __repr__(self) -> str:
        shown = (
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if value is not None and name != "hf_token"
        )
        return f"{type(self).__name__}({', '.join(shown)})"


class AsyncEngineArgs(EngineArgs):
    """For `AsyncLLM.from_engine_args`."""
