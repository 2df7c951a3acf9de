"""Drives an engine at the level of token ids."""

from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from octavo.launch import launch_engine
from octavo.options import EngineOptions

SMALL = {
    "dtype": "float32",
    "num_gpu_blocks_override": 64,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 256,
}


@dataclass
class Answer:
    updates: list = field(default_factory=list)

    @property
    def tokens(self):
        return [update.token for update in self.updates if update.token is not None]

    @property
    def logprobs(self):
        return [update.logprobs for update in self.updates]

    @property
    def start(self):
        return self.updates[0].start

    @property
    def finish_reason(self):
        return self.updates[-1].finish_reason


def start_engine(model, **options):
    return launch_engine(EngineOptions(model=str(model), **SMALL | options))


@contextmanager
def nothing_compiled_or_awaited():
    from triton.knobs import runtime

    compiled = []
    runtime.jit_cache_hook = lambda *, repr, **_: compiled.append(repr)
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
        runtime.jit_cache_hook = None
    assert compiled == []


def run(engine, specs):
    answers = {spec.id: Answer() for spec in specs}
    for spec in specs:
        engine.add(spec)
    while engine.has_work:
        for update in engine.step():
            answers[update.request_id].updates.append(update)
    return answers
