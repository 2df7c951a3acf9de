"""The line that the log has every few seconds under load, for all engines together."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from octavo.logs import logger
from octavo_server.metrics import Metrics

_INTERVAL_S = 5


class _Totals(NamedTuple):
    num_prompt_tokens: int
    num_output_tokens: int
    num_verified: int
    num_accepted: int

    @classmethod
    def of(cls, engines: Sequence[Metrics]) -> "_Totals":
        drafts = [each.engine.drafts for each in engines if each.engine.drafts]
        return cls(
            sum(each.num_prompt_tokens for each in engines),
            sum(each.num_output_tokens for each in engines),
            sum(each.num_verified for each in drafts),
            sum(sum(each.num_accepted) for each in drafts),
        )


async def log_status(engines: Sequence[Metrics]) -> NoReturn:
    while True:
        before = _Totals.of(engines)
        await asyncio.sleep(_INTERVAL_S)
        new = _Totals(*(now - then for now, then in zip(_Totals.of(engines), before, strict=True)))
        stats = [each.engine for each in engines]
        num_running = sum(each.num_running for each in stats)
        num_waiting = sum(each.num_waiting for each in stats)
        if new.num_prompt_tokens or new.num_output_tokens or num_running or num_waiting:
            num_queried = sum(each.prefix_query_tokens for each in stats)
            logger.info(
                "%.0f tokens/s out, %.0f in; %d running, %d waiting; "
                "KV cache %.1f%% full; prefix hits %.0f%%%s",
                new.num_output_tokens / _INTERVAL_S,
                new.num_prompt_tokens / _INTERVAL_S,
                num_running,
                num_waiting,
                100 * sum(each.kv_usage for each in stats) / len(stats),
                100 * sum(each.prefix_hit_tokens for each in stats) / max(1, num_queried),
                _accepted_length(new),
            )


def _accepted_length(new: _Totals) -> str:
    """The tokens that a sequence gained in a step with drafts, on average."""
    if not new.num_verified:
        return ""
    return f"; accepted length {1 + new.num_accepted / new.num_verified:.2f}"
