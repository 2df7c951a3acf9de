"""Each drafter's logits against an oracle, since a wrong drafter would still give right text."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny_drafters
from driving import nothing_compiled_or_awaited, run, start_engine
from guessing import num_accepted, pinned
from octavo.control.calls import LoadWeights
from octavo.errors import StartupError
from octavo.layers.lm_head import in_int8
from octavo.messages import EngineRequest, Sampling
from octavo.speculation.proposer import Proposer
from octavo.speculation.synthetic import SyntheticAcceptance
from ranks_in_threads import check_alike, start_ranks
from tiny_models import VOCAB_SIZE, save_tiny_model

HEADS = ["qwen3_5_text", "qwen3_5_moe_text", "deepseek_v3", "deepseek_v32", "deepseek_v4"]
HEADS += ["qwen3_next", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "glm_ocr"]
DRAFTERS = [
    *(f"mtp-{name}" for name in HEADS),
    *(f"eagle3-{name}" for name in tiny_drafters.EAGLES),
    *(f"dflash-{name}" for name in tiny_drafters.DFLASHES),
    *(f"assistant-{name}" for name in ("plain", "clustered", "experts")),
    *("draft_model-gpt2", "draft_model-gemma2"),
]


@torch.no_grad()
def save_pair(name, folder):
    """The target's folder, the speculative configuration, and the oracle."""
    method, kind = name.split("-")
    target, drafter = folder / "target", folder / "drafter"
    if name == "mtp-glm_ocr":  # Its layers are GLM-4's, for which transformers has a causal class.
        oracle = tiny_drafters.add_mtp_head("glm4", save_tiny_model("glm4", target))
        text = json.loads((file := target / "config.json").read_text()) | {"model_type": kind}
        file.write_text(json.dumps({"model_type": kind, "text_config": text}))
        return target, {}, oracle
    if method == "mtp":
        return target, {}, tiny_drafters.add_mtp_head(kind, save_tiny_model(kind, target))
    if method == "assistant":
        experts = {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32}
        save_tiny_model("gemma4_text", target, enable_moe_block=kind == "experts", **experts)
        oracle = tiny_drafters.save_assistant(target, drafter, kind == "clustered")
    elif method == "draft_model":
        save_tiny_model("qwen3_5_text", target)
        small = tiny_drafters.load(save_tiny_model(kind, drafter))

        def oracle(tokens, drafts):
            return small(torch.tensor([tokens + drafts])).logits[0, -1].double()
    else:
        save_tiny_model("llama", target, num_hidden_layers=8)
        oracle = getattr(tiny_drafters, f"save_{method}")(kind, target, drafter)
    return target, {"model": drafter}, oracle


def requests(lengths, num_tokens=14):
    prompts = [random.Random(n).choices(range(3, VOCAB_SIZE), k=n) for n in lengths]
    return [
        EngineRequest(index, prompt, num_tokens, Sampling(temperature=0), logprobs=2)
        for index, prompt in enumerate(prompts)
    ]


@pytest.mark.parametrize("name", DRAFTERS)
@torch.no_grad()
def test_logits_are_the_oracle_s(name, tmp_path, monkeypatch):
    target, config, oracle = save_pair(name, tmp_path)
    small = {"block_size": 16, "max_num_batched_tokens": 24, "enforce_eager": True}
    engine = start_engine(target, **pinned(**config), **small)
    # So that drafting resumes after every number of accepted drafts.
    engine._executor.sampler.override_draws = SyntheticAcceptance([0.75, 0.5, 0.3], VOCAB_SIZE)
    specs, seen, draw = requests([2, 41]), [], Proposer.draw

    def recording(self, logits, requests, positions):
        columns = requests.req_indexes.tolist(), requests.positions.tolist(), logits.cpu().clone()
        seen.extend(zip(*columns, strict=True))
        return draw(self, logits, requests, positions)

    monkeypatch.setattr(Proposer, "draw", recording)
    answers = run(engine, specs)
    assert min(num_accepted(engine)) > 0
    drafts = {}
    for index, position, logits in seen:
        tokens = specs[index].prompt + answers[index].tokens
        if position < len(tokens):
            earlier = drafts.setdefault((index, position), [])
            expected = oracle(tokens[: position + 1], earlier)
            torch.testing.assert_close(logits.double(), expected, atol=2e-3, rtol=0)
            earlier.append(int(logits.argmax()))
    assert len(drafts) >= 8 and {len(each) for each in drafts.values()} == {3}


@pytest.mark.gpu
@pytest.mark.parametrize("name", DRAFTERS)
def test_graphs_draft_as_plain_calls_do(name, tmp_path, monkeypatch):
    """Under synthetic acceptance, the drafts themselves become the answers."""
    target, config, _ = save_pair(name, tmp_path)
    empty = torch.empty

    def poisoned(*args, **options):
        """An index that is used before it is written is out of range."""
        tensor = empty(*args, **options)
        return tensor.fill_(1 << 30) if tensor.dtype in (torch.int32, torch.int64) else tensor

    monkeypatch.setattr(torch, "empty", poisoned)
    tokens = []
    for is_eager in (True, False):
        engine = start_engine(target, **pinned(**config), enforce_eager=is_eager)
        engine._executor.sampler.override_draws = SyntheticAcceptance([0.8, 0.6, 0.4], VOCAB_SIZE)
        with nothing_compiled_or_awaited():
            answers = run(engine, requests([2, 41, 9, 300, 17]))
        tokens.append([answer.tokens for answer in answers.values()])
    assert tokens[0] == tokens[1]


@pytest.mark.gpu
def test_deferred_graphs_are_captured_on_any_thread(tmp_path):
    target, config, _ = save_pair("mtp-qwen3_5_text", tmp_path)
    config["num_speculative_tokens_per_batch_size"] = [[1, 2, 3], [3, 4, 1], [5, 8, 0]]
    tokens = []
    for is_eager in (True, False):
        engine = start_engine(target, speculative_config=config, enforce_eager=is_eager)
        graphs = engine._executor.graphs._graphs
        at_start = set(graphs)
        with nothing_compiled_or_awaited(), ThreadPoolExecutor(1) as thread:
            answers = thread.submit(run, engine, requests([2, 41, 9, 300, 17, 400])).result()
        tokens.append([answer.tokens for answer in answers.values()])
    assert tokens[0] == tokens[1]
    assert {shape.num_drafts for _, shape in graphs.keys() - at_start} == {0, 1}


def test_rounding_a_head_moves_no_weight_by_over_half_a_step():
    matrix = torch.randn(9, 64).mul_(torch.arange(9)[:, None] ** 3).bfloat16()
    errors = (in_int8(matrix).dequantize(torch.float32).double() - matrix.double()).abs()
    assert (errors <= matrix.double().abs().amax(1, True) / 253).all()


@pytest.mark.gpu
def test_a_drafters_8_bit_head_follows_the_models(tmp_path):
    target, config, _ = save_pair("mtp-qwen3_5_text", tmp_path)
    engine = start_engine(target, **pinned(**config), dtype="bfloat16")
    rounded = engine._executor.speculator.proposer.drafter.lm_head
    for weight in torch.randn(2, *rounded.projection.weight.shape, device="cuda").bfloat16():
        assert engine.control.call(LoadWeights({"lm_head.weight": weight})).succeeded
        engine.control.prepare()
        for count in (1, 4, 40):
            hidden = weight[:count].flip(1)
            expected = hidden.double() @ weight.double().T
            assert (rounded(hidden, None) - expected).norm() < 0.015 * expected.norm()
    assert rounded.projection.weight.nbytes < 0.6 * weight.nbytes


@pytest.mark.parametrize("name", [each for each in DRAFTERS if not re.search("v32|lite|dsa", each)])
def test_two_ranks_draft_as_one_does(name, tmp_path):
    target, config, _ = save_pair(name, tmp_path)
    engines = [start_ranks(target, n, device="cpu", **pinned(**config)) for n in (1, 2)]
    specs = requests([5, 70], num_tokens=6)
    check_alike(*(run(engine, specs) for engine in engines))
    one, two = engines[0]._executor, engines[1]._executor.runner
    assert one.tables.progress[:2].tolist() == two.tables.progress[:2].tolist()


@pytest.mark.parametrize("model_type", ["deepseek_v3", "glm4_moe"])
def test_transformers_reads_the_same_head(model_type, tmp_path):
    """It checks the oracle's own reading of the names and of the order of the two inputs."""
    from transformers.modeling_layers import MtpModel

    target, _, oracle = save_pair(f"mtp-{model_type}", tmp_path)
    model, tokens = tiny_drafters.load(target), torch.tensor([[5, 9, 200, 31, 8]])
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]
    head = MtpModel.from_pretrained(model)
    with torch.no_grad():
        states = model.model(tokens[:, :-1]).last_hidden_state
        _, logits, _ = head(tokens[:, 1:], states, None, torch.arange(4)[None], None)
        torch.testing.assert_close(
            logits[0, 0].double(), oracle(tokens[0].tolist(), []), atol=1e-4, rtol=0
        )


def test_a_head_is_used_unless_it_is_turned_off_broken_or_random(tmp_path, caplog):
    target, _, _ = save_pair("mtp-qwen3_5_text", tmp_path)
    assert start_engine(target).info.max_drafts == 3
    assert not start_engine(
        target, speculative_config={"num_speculative_tokens": 0}
    ).info.max_drafts
    assert not start_engine(target, load_format="dummy").info.max_drafts
    assert start_engine(target, load_format="dummy", **pinned(2, method="mtp")).info.max_drafts == 2
    tensors = load_file(target / "model.safetensors")
    del tensors["mtp.fc.weight"]
    save_file(tensors, target / "model.safetensors")
    with caplog.at_level("INFO", "octavo"):
        assert not start_engine(target).info.max_drafts
    assert "mtp.fc.weight" in caplog.text
    with pytest.raises(StartupError, match=r"mtp\.fc\.weight"):
        start_engine(target, speculative_config={"method": "qwen3_5_mtp"})


def test_a_head_is_left_out_if_memory_is_short(tmp_path, monkeypatch):
    target, _, _ = save_pair("mtp-qwen3_5_text", tmp_path)
    monkeypatch.setattr("octavo.startup.build.check_feasible", lambda *_: 100_000)
    assert not start_engine(target).info.max_drafts
    assert start_engine(target, speculative_config={"method": "mtp"}).info.max_drafts == 3


@pytest.mark.parametrize(
    ("name", "config", "change", "words"),
    [
        ("eagle3-specforge", {"method": "mtp", "model": None}, {}, "llama has no such head"),
        ("eagle3-specforge", {"method": "dflash"}, {}, "is for the method eagle3"),
        ("eagle3-speculators", {}, {"eagle_aux_hidden_state_layer_ids": [0, 30]}, "model has 8"),
        ("dflash-original", {"num_speculative_tokens": 6}, {}, "at most 5"),
        ("dflash-original", {}, {"architectures": ["DSparkDraftModel"]}, "dspark drafter"),
        ("draft_model-gemma2", {}, {"vocab_size": 9000}, "same tokenizer"),
        ("draft_model-gpt2", {}, {"n_positions": 100}, "--max-model-len 100"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(tmp_path, name, config, change, words):
    target, own, _ = save_pair(name, tmp_path)
    path = own["model"] / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(StartupError, match=words):
        start_engine(target, speculative_config=own | config)
