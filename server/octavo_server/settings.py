"""What the user may choose about the front end. Each field is a flag of `octavo serve`."""

import argparse
import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from octavo.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class Settings:
    api_key: Sequence[str] = field(default=(), repr=False)
    allowed_origins: Sequence[str] = ()
    root_path: str = ""
    max_num_queued_reqs: int = 4096
    shutdown_timeout: float = 25.0  # inside the 30 seconds that Kubernetes allows by default
    engine_timeout: float = 30.0
    disable_log_stats: bool = False
    enable_log_requests: bool = False

    served_model_name: Sequence[str] = ()
    chat_template: str | None = None
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    generation_config: str = "auto"
    override_generation_config: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.max_num_queued_reqs < 1:
            raise StartupError("--max-num-queued-reqs must be at least 1.")
        if not self.shutdown_timeout >= 0:
            raise StartupError("--shutdown-timeout must be 0 or more.")
        if not 1 <= self.engine_timeout < math.inf:
            raise StartupError("--engine-timeout must be a number of seconds, 1 or more.")
        if not all(self.api_key):
            raise StartupError("--api-key is empty: give a key, or leave the flag out.")

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> "Settings":
        values = {each.name: getattr(args, each.name) for each in dataclasses.fields(cls)}
        values["allowed_origins"] = list(chain.from_iterable(args.allowed_origins or ()))
        key = os.environ.get("OCTAVO_API_KEY") or os.environ.get("VLLM_API_KEY")
        if key and not values["api_key"]:
            values["api_key"] = [key]
        return cls(**{name: value for name, value in values.items() if value is not None})
