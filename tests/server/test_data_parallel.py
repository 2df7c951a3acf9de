"""A server with two engines, through real clients. The last test ends it."""

import json
import signal

import openai
import pytest
import torch

from server.serving import PATIENCE_S, SMALL, Server, has_ended, wait_for
from tiny_adapters import oracle_for, save_adapter
from tiny_models import logprobs_of

RANK = "X-data-parallel-rank"


@pytest.fixture(scope="module")
def adapter(model_folder, tmp_path_factory):
    return save_adapter(model_folder, tmp_path_factory.mktemp("lora"), 0)


@pytest.fixture(scope="module")
def server(model_folder, adapter, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "two.yaml"
    config.write_text("data-parallel-size: 2\nseed: 0\nserved-model-name: base\n")
    flags = ["--config", config, "--enable-lora", f"--lora-modules=sql={adapter.lora_path}"]
    with Server(model_folder, *SMALL, *flags) as running:
        yield running.ready()
        assert "Traceback" not in running.log


def complete(server, prompt, rank=None, model="base", **fields):
    return server.client.completions.create(
        model=model,
        prompt=prompt,
        extra_headers={} if rank is None else {RANK: str(rank)},
        extra_body={"return_token_ids": True, "ignore_eos": True, "max_tokens": 8} | fields,
        stream=fields.get("stream", False),
    )


def by_engine(server, name, **labels):
    return [server.metric(name, engine=rank, **labels) for rank in "01"]


def test_each_engine_draws_answers_of_its_own_and_counts_them(server):
    answers = [complete(server, [5, 6], rank, n=rank + 2, temperature=2) for rank in (0, 1)]
    assert len({tuple(c.token_ids) for answer in answers for c in answer.choices}) == 5
    assert by_engine(server, "generation_tokens_total") == [16, 24]
    assert by_engine(server, "time_to_first_token_seconds_count") == [2, 3]
    assert by_engine(server, "cache_config_info", num_gpu_blocks="512") == [1, 1]
    types = [line for line in server.call("/metrics")[1].splitlines() if line.startswith("# TYPE")]
    assert len(types) == len(set(types))
    assert "Engine 1: KV pool" in server.log


def test_new_prompts_take_turns_and_a_known_one_returns_to_its_cache(server, reference):
    prompts = [[first, *range(10, 110)] for first in range(20, 24)]
    before = by_engine(server, "prompt_tokens_total")
    for order, cached in (([0, 1, 2, 3], 0), ([3, 1, 0, 2], 64)):
        for prompt in (prompts[index] for index in order):
            answer = complete(server, prompt, temperature=0)
            assert answer.choices[0].token_ids == reference.greedy(prompt, 8)
            assert answer.usage.prompt_tokens_details.cached_tokens == cached
    assert by_engine(server, "prompt_tokens_total") == [each + 4 * 101 for each in before]


@pytest.mark.parametrize("rank", [1, 0])
def test_adapters_and_grammars_reach_every_engine(server, model_folder, adapter, rank):
    prompt = list(range(10, 30))
    [choice] = complete(server, prompt, rank, "sql", temperature=0, logprobs=0).choices
    expected = logprobs_of(oracle_for(model_folder, adapter), prompt, choice.token_ids)[-8:]
    found = torch.tensor(choice.logprobs.token_logprobs)
    torch.testing.assert_close(found, expected.amax(1), atol=1e-3, rtol=0)
    answer = complete(server, prompt, rank, guided_choice=["yes", "no"], ignore_eos=False)
    assert answer.choices[0].text in ("yes", "no")


def test_a_busy_engine_is_passed_over_and_hears_when_its_client_leaves(server):
    with complete(server, [5], 1, n=3, max_tokens=4000, stream=True) as stream:
        next(stream)
        before = by_engine(server, "prompt_tokens_total")[0]
        for _ in range(2):
            complete(server, [7])
        assert by_engine(server, "prompt_tokens_total")[0] == before + 2
    wait_for(lambda: by_engine(server, "num_requests_running") == [0, 0])
    assert by_engine(server, "request_success_total", finished_reason="abort") == [0, 3]


def test_a_rank_that_does_not_exist_is_refused(server):
    for rank in (2, -1):
        with pytest.raises(openai.BadRequestError, match="must be from 0 to 1"):
            complete(server, [5], rank)
    assert complete(server, [5], "any").usage.completion_tokens == 8


def test_the_death_of_one_engine_ends_the_server(server):
    engines = server._children("process.main")
    engines.sort(key=lambda each: json.loads(each.cmdline()[-1])["data_parallel_rank"])
    with complete(server, [5], 0, n=8, max_tokens=4000, stream=True) as stream:
        engines[1].send_signal(signal.SIGKILL)
        with pytest.raises(openai.APIError, match="Engine 1 was killed"):
            list(stream)
    assert server.process.wait(PATIENCE_S) == 1
    assert all(map(has_ended, engines))
