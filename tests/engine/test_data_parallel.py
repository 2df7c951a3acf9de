"""What several engines need of options, devices and the dispatcher. No engine is started."""

import asyncio
import gc
from types import SimpleNamespace

import pytest
import torch

from octavo import LLM, SamplingParams, StartupError
from octavo.dispatch.dispatcher import Dispatcher
from octavo.dispatch.generation import MAX_BACKLOG
from octavo.dispatch.prefixes import request_keys
from octavo.engine_args import read_options
from octavo.frontend.frontend import Plan
from octavo.lora.adapter import Adapter, LoraModule
from octavo.messages import EngineRequest, Image, Update
from octavo.options import EngineOptions
from octavo.process import replicas
from octavo.process.wire import Abort, Add, DropAdapter, Pause, Resume, Step
from octavo.reports import EngineInfo, EngineStats
from octavo.startup import memory
from octavo.startup.defaults import choose_device

TWO_BY_TWO = EngineOptions(model="m", data_parallel_size=2, tensor_parallel_size=2)


class FakeProcess:
    def __init__(self, options, variables):
        self.rank, self.variables = options.data_parallel_rank, variables

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def wait_until_started(self):
        return EngineInfo("cuda", "bfloat16", 8, 900 - self.rank, 4 + self.rank, 64, 20 - self.rank)

    def describe_stall(self):
        return "stuck" if self.rank == 1 else None


@pytest.mark.parametrize(
    ("visible", "second"), [(None, "2,3"), ("7,5,GPU-ab,1,0", "GPU-ab,1"), ("3,4", ""), ("", "")]
)
def test_each_engine_gets_the_next_of_the_visible_gpus(monkeypatch, visible, second):
    monkeypatch.setattr(replicas, "EngineProcess", FakeProcess)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = [each.variables for each in replicas.Replicas(TWO_BY_TWO).processes]
    assert found == [{}, {"CUDA_VISIBLE_DEVICES": second}]


def test_limits_and_health_are_those_of_the_worst_engine(monkeypatch):
    monkeypatch.setattr(replicas, "EngineProcess", FakeProcess)
    engines = replicas.Replicas(TWO_BY_TWO)
    assert engines.wait_until_started() == EngineInfo("cuda", "bfloat16", 8, 899, 4, 64, 19)
    assert engines.describe_stall() == "stuck"


def test_too_few_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    words = "--data-parallel-size 2 with --tensor-parallel-size 2 needs 4 GPUs, and PyTorch sees 3"
    with pytest.raises(StartupError, match=words):
        choose_device(TWO_BY_TWO)


def test_engines_on_a_cpu_leave_each_other_room(monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 4 * memory.GIB)
    weights = SimpleNamespace(num_bytes=0, dtype=torch.float32)
    assert memory.check_weights_fit(weights, torch.device("cpu"), TWO_BY_TWO) == memory.GIB


@pytest.mark.parametrize(
    ("given", "refusal"),
    [
        ({"size": 4, "size_local": 4, "start_rank": 0, "backend": "mp"}, None),
        ({"size": 1, "size_local": 1, "rank": 0}, None),
        ({"size": 4, "size_local": 1}, "size_local=1 is not supported"),
        ({"size": 4, "rank": 0}, "rank=0 is not supported"),
        ({"size": 4, "start_rank": 2}, "start_rank=2 is not supported"),
        ({"size": 4, "hybrid_lb": True}, "hybrid_lb=True is not supported"),
        ({"size": 0}, "at least 1"),
        ({"size": 65}, "at most 64"),
    ],
)
def test_a_server_takes_all_of_the_engines_or_none(given, refusal):
    given = {f"data_parallel_{name}": value for name, value in given.items()}
    if refusal:
        with pytest.raises(StartupError, match=refusal):
            read_options("m", **given)
    else:
        size = given["data_parallel_size"]
        assert read_options("m", **given)[0] == EngineOptions(model="m", data_parallel_size=size)


def test_llm_says_what_to_use_instead():
    with pytest.raises(StartupError, match="use AsyncLLM"):
        LLM("m", data_parallel_size=2)


def test_keys_are_shared_only_as_far_as_a_cache_would_be():
    def shared(prompt=range(200), digest=b"a" * 32, **fields):
        def keys(prompt, digest, **fields):
            image = Image(digest, b"", (), (1, 1), [], [], [(130, 140)])
            return set(request_keys(EngineRequest(0, list(prompt), 1, images=[image], **fields)))

        return len(keys(range(200), b"a" * 32) & keys(prompt, digest, **fields))

    assert shared(range(300)) == 3
    assert shared(digest=b"b" * 32) == 2
    assert shared([*range(70), *range(130)]) == 1
    assert shared(cache_salt="s") == shared(adapter=Adapter(0, "a", b"digest", [])) == 0


def test_commands_go_to_a_job_s_own_engine_and_adapters_to_all():
    async def main():
        first, second = [], []
        dispatcher = Dispatcher([lambda each: first.append(type(each)), second.append], None)
        module = LoraModule("q", 1, 1.0, "float32", bytearray(), bytearray())
        request = EngineRequest(7, [5], 10**6, adapter=Adapter(3, "a", b"", [module]))
        generation = dispatcher.start(Plan([request], SamplingParams(max_tokens=10**6)), 0, rank=1)
        dispatcher.on_step(1, Step([Update(7, 5)] * (MAX_BACKLOG + 1), EngineStats()))
        await generation.take()
        dispatcher.abort(generation)
        assert list(map(type, second)) == [Adapter, Add, Pause, Resume, Abort]
        del request, generation, second[:]
        gc.collect()
        dispatcher.on_step(0, Step([], EngineStats()))
        assert (first, second) == ([Adapter, DropAdapter], [DropAdapter(3)])

    asyncio.run(main())
