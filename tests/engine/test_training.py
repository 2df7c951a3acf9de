"""Sleep and weight updates, against transformers and against a fresh engine."""

import asyncio
import shutil
import threading
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from driving import SMALL, nothing_compiled_or_awaited, run, start_engine
from guessing import pinned
from octavo import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    EngineAsleepError,
    EngineDeadError,
    InvalidRequest,
    RequestOutputKind,
    SamplingParams,
)
from octavo.control import calls
from octavo.loading.parameter import Parameter
from octavo.messages import EngineRequest, Sampling
from octavo.models import FAMILIES
from ranks_in_threads import logprobs_in, start_ranks
from tiny_drafters import add_mtp_head
from tiny_models import TINY_CONFIGS, logprobs_of, save_tiny_model
from wide_models import CASES, save_wide_model

PROMPT = [(7 * index) % 200 + 3 for index in range(150)]
SPEC = EngineRequest(0, PROMPT, 4, Sampling(seed=0), logprobs=3)
GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=0, ignore_eos=True, detokenize=False)
OPTIONS = SMALL | {"skip_tokenizer_init": True}


def trained(folder, **options):
    """The model, with every weight changed."""
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **options)
    for parameter in model.parameters():
        parameter.data.mul_(torch.empty_like(parameter).uniform_(0.7, 1.3))
    return model


def ask(engine, *each_call):
    for call in each_call:
        outcome = engine.control.call(call)
        assert outcome.error is None
    if not outcome.obstacle:
        engine.control.prepare()
    return outcome


def replace_weights(engine, named_tensors):
    assert ask(engine, calls.Sleep(2), calls.wake_up_call(["weights"])).level == 2
    assert ask(engine, *calls.load_calls(named_tensors), calls.wake_up_call(None)).obstacle is None


def check_follows(model, tokens, logprobs, prompt=PROMPT):
    expected = logprobs_of(model, prompt, tokens)[-len(tokens) :]
    assert logprobs == pytest.approx(expected[range(len(tokens)), tokens].tolist(), abs=1e-3)


def check_output(model, output):
    [choice] = output.outputs
    logprobs = [
        x[token].logprob for x, token in zip(choice.logprobs, choice.token_ids, strict=True)
    ]
    check_follows(model, list(choice.token_ids), logprobs)


@pytest.mark.parametrize("model_type", sorted(FAMILIES.keys() & TINY_CONFIGS.keys()))
def test_every_family_takes_the_tensors_of_transformers(model_type, tmp_path):
    engine = start_engine(folder := save_tiny_model(model_type, tmp_path))
    run(engine, [SPEC])
    tensors = (model := trained(folder, dtype=torch.float32)).state_dict()
    if model_type == "deepseek_v4":  # Only its checkpoint's names are known.
        model.save_pretrained(tmp_path / "new")
        tensors = load_file(tmp_path / "new" / "model.safetensors")
    replace_weights(engine, tensors)
    answer = run(engine, [SPEC])[0]
    assert answer.start.num_cached_tokens == 0
    check_follows(model, answer.tokens, [each.logprob for each in answer.logprobs])


@pytest.mark.parametrize(
    ("model_type", "num_ranks", "options"),
    [
        ("qwen3_moe", 2, {"quantization": "fp8", "kv_offloading_size": 0.1}),
        ("llama", 1, {"model_impl": "transformers"}),
        ("qwen3_5_text", 1, pinned(method="mtp")),
    ],
)
def test_an_updated_engine_equals_a_fresh_one(model_type, num_ranks, options, tmp_path):
    old, new = save_tiny_model(model_type, tmp_path / "old"), tmp_path / "new"
    (model := trained(old, dtype=torch.float32)).save_pretrained(new)
    for folder in (old, new) if "speculative_config" in options else ():
        torch.manual_seed(0)
        add_mtp_head(model_type, folder)
    engine, fresh = (start_ranks(each, num_ranks, **options) for each in (old, new))
    before = run(engine, [SPEC])
    refused = engine.control.call(calls.LoadWeights({"model.norm.weight": torch.ones(3)}))
    assert "of shape" in refused.error
    replace_weights(engine, model.named_parameters())
    assert torch.equal(logprobs_in(run(engine, [SPEC])), logprobs_in(run(fresh, [SPEC])))
    ask(engine, calls.ReloadWeights())
    assert torch.equal(logprobs_in(run(engine, [SPEC])), logprobs_in(before))
    engine.close(), fresh.close()


def test_new_sinks_reach_a_16_bit_model_of_transformers(tmp_path):
    old, new = save_tiny_model("gpt_oss", tmp_path / "old"), tmp_path / "new"
    (model := trained(old, dtype=torch.bfloat16)).save_pretrained(new)
    options = {"model_impl": "transformers", "dtype": "bfloat16"}
    engine, fresh = (start_engine(each, **options) for each in (old, new))
    replace_weights(engine, model.named_parameters())
    assert torch.equal(logprobs_in(run(engine, [SPEC])), logprobs_in(run(fresh, [SPEC])))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its weights are 16-bit numbers, which a CPU holds only in a packed form."""
    folder = save_tiny_model("qwen3", tmp_path_factory.mktemp("model"), tie_word_embeddings=True)
    trained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def generate(llm):
    return llm.generate({"prompt_token_ids": PROMPT}, GREEDY, use_tqdm=False)[0]


def test_a_trainers_round(folder):
    llm, model = LLM(folder, **OPTIONS), trained(folder, dtype=torch.float32)
    first = generate(llm)
    assert generate(llm).num_cached_tokens and llm.reset_prefix_cache()
    assert generate(llm).num_cached_tokens == 0

    llm.sleep()
    with pytest.raises(EngineAsleepError, match="asleep"):
        generate(llm)
    with pytest.raises(InvalidRequest, match="wake_up"):
        llm.load_weights(model.named_parameters())
    llm.wake_up(["kv_cache"])
    assert llm.is_sleeping()
    llm.wake_up()
    again = generate(llm)
    assert again.num_cached_tokens == 0 and again.outputs == first.outputs

    llm.sleep(1), llm.sleep(2), llm.sleep(1), llm.wake_up(), llm.wake_up()
    *most, last = model.named_parameters()
    for pair in most:
        llm.load_weights([pair])
    assert not llm.is_sleeping()
    with pytest.raises(EngineAsleepError, match=rf"lacks the tensor {last[0]} \(1 missing"):
        generate(llm)
    llm.load_weights([last])
    check_output(model, generate(llm))


def test_a_tensor_is_missing_until_every_rank_has_it(folder, monkeypatch):
    engine, fill = start_ranks(folder, 2), Parameter.fill
    before, tensors = run(engine, [SPEC]), load_file(folder / "model.safetensors")

    def failing_on_the_worker(*arguments):
        if threading.current_thread() is not threading.main_thread():
            raise torch.OutOfMemoryError
        fill(*arguments)

    ask(engine, calls.Sleep(2), calls.wake_up_call(None))
    with patch.object(Parameter, "fill", failing_on_the_worker):
        outcome = engine.control.call(calls.LoadWeights(tensors))
    assert "Another rank" in outcome.error and "lacks the tensor" in str(outcome.obstacle)
    monkeypatch.setattr(calls, "_PIECE_BYTES", 10_001, raising=False)
    assert len(calls.LoadWeights(tensors).packed().tensors[0]) == 10_001
    ask(engine, calls.LoadWeights(tensors))
    assert torch.equal(logprobs_in(run(engine, [SPEC])), logprobs_in(before))
    engine.close()


class Shard(torch.Tensor):
    """Stands for a DTensor, which needs a process group."""


def test_a_partial_update_keeps_the_other_weights(folder, tmp_path):
    llm = LLM(folder := shutil.copytree(folder, tmp_path / "model"), **OPTIONS)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    names = [f"model.layers.{index}.self_attn.k_proj.weight" for index in range(2)]

    def through_one_buffer():
        buffer = torch.empty_like(model.get_parameter(names[0]))
        for name in names:
            yield name, buffer.copy_(model.get_parameter(name).data.normal_(std=0.1))
        yield "lm_head.weight", model.lm_head.weight.data.mul_(1.5)  # which is the embedding

    generate(llm)
    llm.load_weights(through_one_buffer())
    check_output(model, generate(llm))

    norm = "model.norm.weight", torch.zeros(model.config.hidden_size)
    (freed := norm[1].clone()).untyped_storage().resize_(0)  # as FSDP leaves a parameter
    for pair, words in [
        (("model.layers.9.mlp.up_proj.weight", norm[1]), "has no tensor"),
        (("base_model.model.model.norm.weight", norm[1]), "merge the adapter"),
        ((names[0], norm[1]), "of shape"),
        ((norm[0], norm[1].long()), "has floats"),
        ((names[0], [1.0]), "pairs of a name and a tensor"),
        ((norm[0], norm[1].as_subclass(Shard)), "full_tensor"),
        ((norm[0], norm[1].to_sparse()), "dense"),
        ((norm[0], freed), "gather it"),
    ]:
        with pytest.raises(InvalidRequest, match=words):
            llm.load_weights([norm, pair])
    tensors = load_file(path := folder / "model.safetensors")
    for misfit in ({"model.layers.0.lora_A.weight": norm[1]}, {norm[0]: norm[1].long()}):
        save_file(tensors | misfit, tmp_path / "new")
        (tmp_path / "new").replace(path)
        with pytest.raises(InvalidRequest, match=r"merge the adapter|floats"):
            llm.collective_rpc("reload_weights")
    for mistake in (
        lambda: llm.sleep(3),
        lambda: llm.wake_up("kv"),
        lambda: llm.collective_rpc(id),
    ):
        with pytest.raises(InvalidRequest):
            mistake()
    check_output(model, generate(llm))


async def cancel_at_its_first_wait(coroutine):
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


def test_open_requests_of_two_engines_through_pauses_sleep_and_an_update(folder):
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(folder, data_parallel_size=2, **OPTIONS))
    model = trained(folder, dtype=torch.float32)

    async def started(name, rank, max_tokens=300):
        params = SamplingParams(
            temperature=0, max_tokens=max_tokens, logprobs=0, ignore_eos=True, detokenize=False
        )
        params.output_kind = RequestOutputKind.CUMULATIVE
        outputs = llm.generate({"prompt_token_ids": PROMPT}, params, name, data_parallel_rank=rank)
        first = await anext(outputs)

        async def rest():
            return [first, *[each async for each in outputs]][-1].outputs[0]

        return asyncio.create_task(rest())

    async def scenario():
        kept = await started("kept", 1)
        assert not await llm.reset_prefix_cache()
        await llm.pause_generation(mode="keep", clear_cache=False)
        held, dropped = (asyncio.create_task(started(name, 0, 6)) for name in ("held", "dropped"))
        await llm.sleep(2, mode="keep")
        await llm.abort("dropped")
        assert (await (await dropped)).finish_reason == "abort"
        await llm.wake_up()
        await llm.load_weights(model.named_parameters())
        assert await llm.is_paused() and not (kept.done() or held.done())
        await llm.resume_generation()
        for choice, count in ((await kept, 5), (await (await held), 6)):
            tokens = list(choice.token_ids)
            logprobs = [x[token].logprob for x, token in zip(choice.logprobs, tokens, strict=True)]
            check_follows(model, tokens[-count:], logprobs[-count:], PROMPT + tokens[:-count])

        awaited = await started("awaited", 0, 40)
        await llm.pause_generation(mode="wait")
        assert len((await awaited).token_ids) == 40
        await llm.resume_generation()

        aborted = await started("aborted", 1)
        await llm.sleep()
        assert (await aborted).finish_reason == "abort" and await llm.is_sleeping()
        with pytest.raises(EngineAsleepError):
            await started("refused", 0)
        await llm.check_health()

        await llm.wake_up(np.array(["weights", "kv_cache"]).flat)
        assert await llm.reset_prefix_cache(1)
        with pytest.raises(InvalidRequest, match="e8m0"):
            await llm.load_weights({"scale": torch.ones(2).to(torch.float8_e8m0fnu)})

        # A call that has been sent is carried out, and what follows must reckon with that.
        kept = await started("kept again", 0, 40)
        await cancel_at_its_first_wait(llm.sleep(mode="keep"))
        with pytest.raises(EngineAsleepError):
            await started("refused", 1)
        await llm.wake_up()
        await cancel_at_its_first_wait(llm.sleep(mode="keep"))
        await llm.sleep(mode="wait")
        await llm.wake_up()
        assert len((await kept).token_ids) == 40

        await llm.pause_generation()
        waiting = asyncio.create_task(started("waiting", 0))
        await llm.wake_up()
        llm.shutdown()
        with pytest.raises(EngineDeadError):
            await waiting

    asyncio.run(asyncio.wait_for(scenario(), 150))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "fp8_weights", "qwen3_5_moe"])
def test_a_gpu_is_freed_and_its_graphs_come_back(name, tmp_path):
    case, new = CASES[name], tmp_path / "new"
    old = save_wide_model(case, tmp_path / "old")
    (model := trained(old, dtype=torch.bfloat16)).save_pretrained(new)
    options = dict(case.options) | {"dtype": "bfloat16", "num_gpu_blocks_override": 400}
    expected = logprobs_in(run(start_engine(new, **options), [SPEC]))
    engine = start_engine(old, **options)
    before, awake_bytes = logprobs_in(run(engine, [SPEC])), []
    for _ in range(3):
        ask(engine, calls.Sleep(1))
        asleep_bytes = torch.cuda.memory_allocated()
        ask(engine, calls.wake_up_call(None))
        awake_bytes.append(torch.cuda.memory_allocated())
        with nothing_compiled_or_awaited():
            answers = run(engine, [SPEC])
        assert torch.equal(logprobs_in(answers), before)
    weights, cache = engine.control._residence._weights, engine._executor.cache
    assert awake_bytes[0] - asleep_bytes >= weights.num_bytes + 400 * cache.block_bytes
    assert len(set(awake_bytes)) == 1 and engine._executor.graphs._graphs
    ask(engine, calls.Sleep(1))
    with patch.object(type(engine._executor.model), "forward", side_effect=torch.OutOfMemoryError):
        assert "too little memory" in engine.control.call(calls.wake_up_call(None)).error
    replace_weights(engine, model.cuda().named_parameters())
    assert torch.equal(logprobs_in(run(engine, [SPEC])), expected)
