"""Sends conversations at their planned times, and watches whether this process keeps up."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from octavo_server.load.client import Client
from octavo_server.load.conversation import ChatMessage, Conversation, Message
from octavo_server.load.results import Load
from octavo_server.load.stream import Outcome

_LAG_PROBE_INTERVAL_S = 0.01
# The gamma distribution's shape. Below the least, gaps round to zero. At the most, they are even.
_LEAST_SHAPE, _MOST_SHAPE = 0.02, 1e12


@dataclass
class Recording:
    """Everything observed at one load."""

    outcomes: list[Outcome] = field(default_factory=list)
    duration_s: float = 0.0
    client_cpu_s: float = 0.0
    client_lags_s: list[float] = field(default_factory=list)  # how late the event loop's timers ran


def poisson_offsets(count: int, rate: float, seed: int, burstiness: float = 1.0) -> list[float]:
    """Seconds from the start to each arrival. The first is at the start.

    A `burstiness` other than 1 draws the gaps from the gamma distribution of that shape.
    """
    rng = random.Random(f"arrivals/{seed}")
    shape = min(max(burstiness, _LEAST_SHAPE), _MOST_SHAPE)
    gaps = [rng.gammavariate(shape, 1.0) for _ in range(count - 1)]
    # Scaled to their expected sum, or a short run would miss the stated rate by chance.
    scale = len(gaps) / rate / sum(gaps) if gaps else 0.0
    return [offset * scale for offset in itertools.accumulate(gaps, initial=0.0)]


async def send_traffic(
    client: Client,
    conversations: list[Conversation],
    load: Load,
    seed: int,
    on_outcome: Callable[[Outcome], None],
    burstiness: float = 1.0,
) -> Recording:
    recording = Recording()
    free_slots = asyncio.Semaphore(load.max_concurrency or len(conversations))

    def record(outcome: Outcome) -> None:
        recording.outcomes.append(outcome)
        on_outcome(outcome)

    async def visit(conversation: Conversation, planned_at: float) -> None:
        await _converse(client, conversation, planned_at, record)
        free_slots.release()

    rate = load.request_rate
    offsets = rate and poisson_offsets(len(conversations), rate, seed, burstiness)
    lag_probe = asyncio.create_task(_probe_lag(recording.client_lags_s))
    started_at, cpu_at_start = time.perf_counter(), time.thread_time()
    async with asyncio.TaskGroup() as visits:
        for index, conversation in enumerate(conversations):
            if offsets:
                # Fixed beforehand, so that a wait for a slot, or for this process, is latency.
                planned_at = await _sleep_until(started_at + offsets[index])
                await free_slots.acquire()
            else:
                await free_slots.acquire()
                planned_at = time.perf_counter()
            visits.create_task(visit(conversation, planned_at))
    recording.duration_s = time.perf_counter() - started_at
    recording.client_cpu_s = time.thread_time() - cpu_at_start
    lag_probe.cancel()
    return recording


async def _converse(
    client: Client,
    conversation: Conversation,
    planned_at: float,
    record: Callable[[Outcome], None],
) -> None:
    history: list[ChatMessage] = []
    turns = iter(conversation)
    for turn in turns:
        planned_at = await _sleep_until(planned_at + turn.pause_s)
        outcome, reply = await client.send(history, turn, planned_at)
        record(outcome)
        planned_at = outcome.ended_at
        if outcome.failure is not None:
            break
        history += [*turn.chat_messages, Message(role="assistant", content=reply)]
    for _ in turns:
        record(Outcome(planned_at, planned_at, failure="not sent: an earlier turn failed"))


async def _sleep_until(deadline: float) -> float:
    """Returns the deadline, or the time of waking if the loop's rounding made that earlier."""
    if (remaining_s := deadline - time.perf_counter()) > 0:
        await asyncio.sleep(remaining_s)
    return min(deadline, time.perf_counter())


async def _probe_lag(lags_s: list[float]) -> None:
    while True:
        due_at = time.perf_counter() + _LAG_PROBE_INTERVAL_S
        await asyncio.sleep(_LAG_PROBE_INTERVAL_S)
        lags_s.append(max(0.0, time.perf_counter() - due_at))
