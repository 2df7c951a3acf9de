"""`octavo bench serve`: warm up, measure each load, and report."""

import argparse
import contextlib
import gc
import os
import resource
import secrets
import sys
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

import uvloop
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from octavo.bench import BenchError
from octavo.bench.workloads import WARMUP_OUTPUT_LEN
from octavo_server.load.client import (
    Client,
    choose_model,
    draft_counts,
    open_session,
    server_root,
    word_level_vocabulary,
)
from octavo_server.load.plan import Plan
from octavo_server.load.prompts import COMMON_WORDS, PromptSource
from octavo_server.load.results import Load, Run, save_run
from octavo_server.load.stream import Outcome
from octavo_server.load.summary import accepted_length, summarize
from octavo_server.load.tables import print_run
from octavo_server.load.traffic import Recording, send_traffic
from octavo_server.load.vllm_line import translate


def main(args: argparse.Namespace) -> None:
    for notice in translate(args):
        print(f"octavo bench serve: {notice}", file=sys.stderr)
    plan = Plan(args)
    if args.result_filename:
        _check_writable(args.result_filename)
    _allow_many_connections()
    uvloop.run(_sweep(args, plan))


async def _sweep(args: argparse.Namespace, plan: Plan) -> None:
    root = server_root(args.base_url)
    async with open_session(args.request_timeout, args.header or ()) as session:
        model = await choose_model(session, root, args.model)
        words = await word_level_vocabulary(session, root, model) if plan.sends_text else None
        source = plan.prompt_source(words or COMMON_WORDS)
        client = Client(session, root, plan.endpoint, {"model": model} | plan.sampling)
        run = Run(
            label=args.label,
            started_at=datetime.now(UTC).isoformat(timespec="seconds"),
            base_url=root,
            endpoint=plan.endpoint,
            model=model,
            prompts=plan.prompt_flags,
            sampling=plan.sampling,
            goodput_limits_ms=dict(args.goodput or ()),
            points=[],
        )
        if plan.num_warmups:
            await _warm_up(client, source, plan.num_warmups)
        # An interrupted sweep still saves and prints the loads that it finished.
        try:
            for load in plan.loads:
                before = await draft_counts(session, root)
                recording = await _measure(client, source, plan.num_prompts(load), load, args)
                run.points.append(point := summarize(load, recording, run.goodput_limits_ms))
                point.accepted_length = accepted_length(before, await draft_counts(session, root))
                if args.result_filename:
                    save_run(run, args.result_filename)
                if not point.num_served:
                    raise BenchError(f"no request was served ({load})")
        finally:
            if run.points:
                print_run(run)


async def _warm_up(client: Client, source: PromptSource, count: int) -> None:
    conversations = [
        [turn._replace(output_len=min(turn.output_len, WARMUP_OUTPUT_LEN))]
        for turn, *_ in source.conversations(count, _fresh_seed())
    ]
    with _progress_bar("warm-up", len(conversations)) as advance:
        recording = await send_traffic(client, conversations, Load(), 0, advance)
    if all(outcome.failure is not None for outcome in recording.outcomes):
        raise BenchError(f"the warm-up failed: {recording.outcomes[0].failure}")


async def _measure(
    client: Client, source: PromptSource, count: int, load: Load, args: argparse.Namespace
) -> Recording:
    conversations = source.conversations(count, _fresh_seed())
    # A collection that walked all the prompts would stall every stream at once.
    gc.freeze()
    try:
        with _progress_bar(str(load), sum(map(len, conversations))) as advance:
            return await send_traffic(
                client, conversations, load, args.seed, advance, args.burstiness or 1.0
            )
    finally:
        gc.unfreeze()


def _fresh_seed() -> int:
    # Not derived from --seed: a second run would find the first one in the server's cache.
    return secrets.randbits(64)


@contextlib.contextmanager
def _progress_bar(title: str, num_requests: int) -> Iterator[Callable[[Outcome], None]]:
    console = Console(stderr=True)
    columns = (title, BarColumn(), MofNCompleteColumn(), "{task.fields[note]}", TimeElapsedColumn())
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,  # drawing takes the interpreter from the streams
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task(title, total=num_requests, note="")
        num_failed = 0

        def advance(outcome: Outcome) -> None:
            nonlocal num_failed
            num_failed += outcome.failure is not None
            progress.update(task, advance=1, note=f"[red]{num_failed} failed" if num_failed else "")

        yield advance


def _check_writable(path: Path) -> None:
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise BenchError(f"cannot write {path}: name a file in a writable folder that exists")


def _allow_many_connections() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS refuses its own unlimited hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
