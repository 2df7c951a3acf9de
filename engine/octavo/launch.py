"""Starts an engine, on one device or several. This module imports torch as late as it can."""

from __future__ import annotations

from typing import TYPE_CHECKING

from octavo.errors import StartupError
from octavo.options import EngineOptions

if TYPE_CHECKING:
    from octavo.engine import Engine


def launch_engine(options: EngineOptions) -> Engine:
    if options.tensor_parallel_size == 1:
        from octavo.engine import Engine

        return Engine(options)

    from octavo.workers.pool import Followers

    followers = Followers(options)  # they import torch while this process does
    with followers.watched(StartupError):
        from octavo.workers.leading_engine import LeadingEngine

        return LeadingEngine(options, followers)
