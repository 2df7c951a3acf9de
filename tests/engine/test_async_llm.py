"""`AsyncLLM` with a real engine process, against transformers."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from octavo import (
    AsyncEngineArgs,
    AsyncLLM,
    EngineDeadError,
    InvalidRequest,
    RequestOutputKind,
    SamplingParams,
    StartupError,
    StructuredOutputsParams,
)
from tiny_chat import Reference, save_tiny_chat_model

SMALL = {"dtype": "float32", "num_gpu_blocks_override": 256, "enforce_eager": True}
PROMPT = "The quick brown fox"


def greedy(max_tokens, **options):
    return SamplingParams(temperature=0, ignore_eos=True, max_tokens=max_tokens, **options)


async def collect(outputs):
    return [output async for output in outputs]


def engines():
    children = psutil.Process().children()
    return {child for child in children if "octavo.process.main" in child.cmdline()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


@pytest.fixture(scope="module")
def llm(folder):
    """It outlives the thread that made it, and each test has an event loop of its own."""
    arguments = AsyncEngineArgs(model=folder, trust_remote_code=True, **SMALL)
    with ThreadPoolExecutor() as pool:
        llm = pool.submit(AsyncLLM.from_engine_args, arguments).result()
    yield llm
    llm.shutdown()


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_each_kind_of_output_adds_up_to_the_answer(llm, reference, kind):
    params = greedy(40, n=2, logprobs=1, prompt_logprobs=0, output_kind=kind)
    outputs = asyncio.run(collect(llm.generate(PROMPT, params, "a")))
    prompt = reference.tokenizer.encode(PROMPT)
    expected = reference.greedy(prompt, 40)
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    assert (len(outputs) == 1) == (kind == RequestOutputKind.FINAL_ONLY)
    assert len(outputs[0].prompt_logprobs) == len(prompt)
    for index in range(2):
        parts = [each for output in outputs for each in output.outputs if each.index == index]
        if kind != RequestOutputKind.DELTA:
            assert len(parts[0].token_ids) < 40 or len(parts) == 1
            parts = parts[-1:]
        assert [token for each in parts for token in each.token_ids] == expected
        assert [next(iter(step)) for each in parts for step in each.logprobs] == expected
        assert "".join(each.text for each in parts) == reference.text(expected)
        assert parts[-1].finish_reason == "length"
        scores = reference.logprobs(prompt + expected)[len(prompt) - 1 : -1].max(1).values
        assert parts[-1].cumulative_logprob == pytest.approx(scores.sum().item(), abs=1e-2)


def test_requests_run_together_and_an_abort_ends_only_its_own(llm, reference):
    async def main():
        other = asyncio.create_task(
            collect(llm.generate({"prompt_token_ids": [5, 6]}, greedy(30), "other"))
        )
        async for output in llm.generate(PROMPT, greedy(2000), "long"):
            if not output.finished:
                with pytest.raises(InvalidRequest, match="still running"):
                    await collect(llm.generate(PROMPT, greedy(1), "long"))
            await llm.abort(["long", "unknown"])
        early = asyncio.create_task(collect(llm.generate(PROMPT, greedy(2000), "long")))
        await asyncio.sleep(0)
        await llm.abort("long")
        return output, (await other)[-1], (await early)[-1]

    aborted, other, early = asyncio.run(main())
    assert aborted.finished and aborted.outputs[0].finish_reason == "abort"
    assert other.outputs[0].token_ids == reference.greedy([5, 6], 30)
    assert (early.outputs[0].finish_reason, early.outputs[0].token_ids) == ("abort", [])


def test_grammars_and_refusals(llm):
    wanted = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
    outputs = asyncio.run(collect(llm.generate(PROMPT, wanted, "a")))
    assert outputs[-1].outputs[0].text in ("yes", "no")
    with pytest.raises(InvalidRequest, match="temperature"):
        asyncio.run(collect(llm.generate(PROMPT, SamplingParams(temperature=9), "a")))


@pytest.mark.parametrize("ending", ["shutdown", "kill", "drop"])
def test_the_engine_s_end_reaches_every_request(folder, ending):
    before = engines()

    async def main():
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model=folder, **SMALL))
        (process,) = engines() - before
        await llm.check_health()
        if ending == "drop":
            del llm
            gc.collect()
            assert engines() == before
            return
        words = "shut down" if ending == "shutdown" else "was killed"
        with pytest.raises(EngineDeadError, match=words):
            async for _ in llm.generate(PROMPT, greedy(2000), "a"):
                llm.shutdown() if ending == "shutdown" else process.kill()
        with pytest.raises(EngineDeadError, match=words):
            await collect(llm.generate(PROMPT, greedy(1), "b"))
        llm.shutdown()

    asyncio.run(main())
    assert engines() == before


def test_a_failed_start_leaves_no_process(folder):
    before = engines()
    with pytest.raises(StartupError, match="max-model-len"):
        AsyncLLM.from_engine_args(AsyncEngineArgs(model=folder, max_model_len=10**7))
    assert engines() == before
