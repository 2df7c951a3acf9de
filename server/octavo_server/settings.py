"""What the user may choose about the server. Each field is a flag of `octavo serve`."""

import argparse
import dataclasses
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from octavo.errors import StartupError
from octavo.options import FrontendOptions
from octavo.process.watchdog import DEFAULT_TIMEOUT_S

_KEY_VARIABLES = ("OCTAVO_API_KEY", "VLLM_API_KEY")
_BLANK_KEYS = ("", '""', "''")  # Docker's env files keep a value's quotes
# What a shell, Compose or Kubernetes was meant to replace.
_UNEXPANDED = re.compile(r"\$\{.+\}|\$\(\w+\)|\$[A-Z_]*KEY[A-Z_]*")
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[\w.:\[\]-]*|\*|null")
_ROOT_PATH = re.compile(r"(/[\w.~@:+=,-]+)*", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class Settings(FrontendOptions):
    api_key: Sequence[str] = field(default=(), repr=False)
    allowed_origins: Sequence[str] = ()
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0
    ssl_ciphers: str | None = None
    max_logprobs: int = -1  # -1 leaves only the engine's limit
    disable_fastapi_docs: bool = False
    enable_tokenizer_info_endpoint: bool = True
    trust_request_mm_kwargs: bool = True

    root_path: str = ""
    max_num_queued_reqs: int = 4096
    shutdown_timeout: float = 25.0  # inside the 30 seconds that Kubernetes allows by default
    engine_timeout: float = DEFAULT_TIMEOUT_S
    disable_log_stats: bool = False
    enable_log_requests: bool = False
    max_log_len: int = 2000
    enable_request_id_headers: bool = False
    enable_force_include_usage: bool = False
    otlp_traces_endpoint: str | None = field(default=None, repr=False)  # it may hold a password

    served_model_name: Sequence[str] = ()
    lora_modules: Sequence[tuple[str, str]] = ()  # names and paths
    allow_runtime_lora_updating: bool = False
    enable_training_routes: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_num_queued_reqs < 1:
            raise StartupError("--max-num-queued-reqs must be at least 1.")
        if not self.shutdown_timeout >= 0:
            raise StartupError("--shutdown-timeout must be 0 or more.")
        if not 1 <= self.engine_timeout < math.inf:
            raise StartupError("--engine-timeout must be a number of seconds, 1 or more.")
        if self.max_log_len < 0:
            raise StartupError("--max-log-len must be 0 or more.")
        if self.max_logprobs < -1:
            raise StartupError("--max-logprobs must be 0 or more, or -1 for the most there are.")
        if not all(name.strip() for name in self.served_model_name):
            raise StartupError("--served-model-name is empty: give a name, or leave the flag out.")
        if not _ROOT_PATH.fullmatch(self.root_path):
            raise StartupError(f"--root-path must be a path such as /llm, not {self.root_path!r}.")
        for origin in self.allowed_origins:
            if not _ORIGIN.fullmatch(origin):
                raise StartupError(
                    f"--allowed-origins cannot hold {origin!r}: give a scheme and a host, such as "
                    "https://app.example or http://localhost:3000, or * for all."
                )
        for key in self.api_key:
            _check_key(key)
        for name, _ in self.lora_modules:
            check_adapter_name(name)

    @property
    def asks_for_tls(self) -> bool:
        """An empty file name counts: an unset variable must not leave the server in plain text."""
        files = self.ssl_certfile, self.ssl_keyfile, self.ssl_ca_certs
        return any(name is not None for name in files) or bool(
            self.ssl_cert_reqs or self.ssl_ciphers
        )

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> "Settings":
        return cls(**given_settings(args))


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The fields that the flags and the environment set, each in its one spelling."""
    values = {each.name: getattr(args, each.name) for each in dataclasses.fields(Settings)}
    values["api_key"] = _given_keys(args.api_key)
    values["allowed_origins"] = [_as_browsers_spell(each) for each in args.allowed_origins or ()]
    values["allowed_media_domains"] = args.allowed_media_domains or None
    if args.disable_log_requests:
        values["enable_log_requests"] = False
    values["root_path"] = f"/{(args.root_path or '').strip('/')}".rstrip("/")
    values["lora_modules"] = tuple(chain(*args.lora_modules or ()))
    if args.allow_runtime_lora_updating is None and args.enable_lora:
        values["allow_runtime_lora_updating"] = _is_set("VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    if args.enable_training_routes is None:
        values["enable_training_routes"] = _is_set("VLLM_SERVER_DEV_MODE")
    parser = (args.structured_outputs_config or {}).get("reasoning_parser")
    if parser and isinstance(parser, str) and not args.reasoning_parser:
        values["reasoning_parser"] = parser
    return {name: value for name, value in values.items() if value is not None}


def check_adapter_name(name: str) -> None:
    """A metric's label lists the names with commas between them."""
    if not 0 < len(name.strip()) <= len(name) <= 256 or "," in name or not name.isprintable():
        raise StartupError(
            f"An adapter cannot be named {name!r:.100}: use up to 256 characters, and no comma."
        )


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true")


def _given_keys(from_flag: list[str] | None) -> list[str] | None:
    """If a key was asked for and none was given, the result is one empty key.

    A key is stripped, as a secret's file often ends in a line break that no header could hold.
    """
    if from_flag:
        return [key.strip() for key in from_flag]
    variables = [os.environ[name].strip() for name in _KEY_VARIABLES if name in os.environ]
    if from_flag is None and not variables:
        return None
    return [next((key for key in variables if key not in _BLANK_KEYS), "")]


def _check_key(key: str) -> None:
    source = "The API key (--api-key, OCTAVO_API_KEY or VLLM_API_KEY)"
    if key in _BLANK_KEYS:
        raise StartupError(
            f"{source} is empty: give one, or remove the setting to serve without a key. "
            "In YAML, put quotes around a key that begins with #."
        )
    if _UNEXPANDED.fullmatch(key):
        raise StartupError(f"{source} is a variable's name that nothing replaced: give the key.")
    if "\n" in key:
        raise StartupError(f"{source} has several lines: give several keys as a list.")


def _as_browsers_spell(origin: str) -> str:
    """In lower case, and with neither a final slash nor the scheme's default port."""
    origin = re.sub(r"(?<=[^/])/$", "", origin.strip().lower())
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)
