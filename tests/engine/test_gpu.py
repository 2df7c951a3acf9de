"""Every family in bfloat16 at its real head sizes, and the rules that keep a step fast."""

import itertools
import random
import shutil

import pytest
import torch
import torch.nn.functional as F

from driving import nothing_compiled_or_awaited, run, start_engine
from guessing import guessing, num_accepted
from octavo.messages import EngineRequest, Sampling, TokenRules
from octavo.runner import arrangement
from tiny_models import logprobs_of
from wide_models import CASES, VOCAB, load_oracle, save_wide_model

pytestmark = pytest.mark.gpu

NEW_TOKENS = 24
# Lengths of prompts after a common prefix. Each reaches other kernels or graphs.
BATCHES = {
    "one row": (0, [300, 20, 45, 90, 130, 200]),  # each alone
    "few rows": (0, [1, 17, 700, 64, 65]),
    "more rows": (0, range(1, 25)),
    "many rows": (0, [*range(1, 50), *range(1, 41)]),
    "chunks past the graphs": (0, [4500, 3]),
    "shared prefix": (1100, range(1, 40, 2)),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def model(case, tmp_path_factory):
    folder = save_wide_model(case, tmp_path_factory.mktemp("wide"))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def engine(case, model):
    return start_poisoned(case, model)


def start_poisoned(case, model, **options):
    limits = {"max_num_seqs": 128, "max_num_batched_tokens": 4096, "num_gpu_blocks_override": 400}
    engine = start_engine(model, dtype="bfloat16", **limits, **dict(case.options), **options)
    cache = engine._executor.cache
    for kept in (*cache.paged, *cache.states):
        for name in vars(kept).keys() & {"k_pool", "v_pool", "pool"}:
            getattr(kept, name).view(torch.uint8).fill_(255)  # NaN in every format
    return engine


def in_fp8(x, scale=1.0):
    return ((x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale).to(
        x.dtype
    )


def by_row_in_fp8(x):
    return in_fp8(x, x.float().abs().amax(-1, True) / 448)


@pytest.fixture(scope="module")
def oracles(case, model):
    """transformers in float32 and in bfloat16, rounding to FP8 whatever the engine is asked to."""
    capped = {"attn_implementation": "eager"} if case.model_type == "gemma2" else {}
    oracles = [load_oracle(model, dtype, **capped) for dtype in (torch.float32, torch.bfloat16)]
    options, attend = dict(case.options), F.scaled_dot_product_attention
    if "quantization" in options:
        for name, weight in (pair for oracle in oracles for pair in oracle.named_parameters()):
            if name.endswith("_proj.weight"):
                weight.data = by_row_in_fp8(weight.data)
        # Rounding tokens is an error like bfloat16's own, so the float32 oracle goes without.
        for name, module in oracles[1].named_modules():
            if name.endswith("_proj"):
                module.register_forward_pre_hook(lambda _, inputs: by_row_in_fp8(inputs[0]))
    with pytest.MonkeyPatch.context() as patch:
        if "kv_cache_dtype" in options:
            patch.setattr(
                F,
                "scaled_dot_product_attention",
                lambda q, k, v, *rest, **named: attend(q, in_fp8(k), in_fp8(v), *rest, **named),
            )
        yield oracles


def prompts(name):
    rng = random.Random(name)
    prefix_length, lengths = BATCHES[name]
    prefix = rng.choices(range(VOCAB), k=prefix_length)
    return [prefix + rng.choices(range(VOCAB), k=length) for length in lengths]


@pytest.mark.parametrize("name", BATCHES)
def test_as_close_to_float32_as_transformers_is(case, engine, oracles, name, monkeypatch):
    groups = []
    find_groups = arrangement.find_groups
    monkeypatch.setattr(
        arrangement, "find_groups", lambda *args: groups.append(find_groups(*args)) or groups[-1]
    )
    specs = [
        EngineRequest(i, prompt, NEW_TOKENS, Sampling(seed=i), logprobs=5)
        for i, prompt in enumerate(prompts(name))
    ]
    batches = [[spec] for spec in specs] if name == "one row" else [specs]
    answers = {key: answer for batch in batches for key, answer in run(engine, batch).items()}
    if case.model_type in ("llama", "qwen3"):
        assert any(groups) == (name == "shared prefix")
    check_closeness(case, oracles, specs, answers)


def test_as_close_with_drafts(case, model, engine, oracles):
    batches = map(prompts, ["one row", "few rows", "many rows", "shared prefix"])
    ids = itertools.count()
    batches = [
        [
            EngineRequest(i, each, NEW_TOKENS, Sampling(seed=i), logprobs=5)
            for each, i in zip(batch, ids, strict=False)
        ]
        for batch in batches
    ]
    plain = {key: answer for specs in batches for key, answer in run(engine, specs).items()}
    with guessing([spec for specs in batches for spec in specs], plain) as options:
        speculating = start_poisoned(case, model, **options)
    for specs in batches:
        parts = [[spec] for spec in specs] if specs is batches[0] else [specs]
        with nothing_compiled_or_awaited():
            answers = {key: each for part in parts for key, each in run(speculating, part).items()}
        check_closeness(case, oracles, specs, answers)
    assert min(num_accepted(speculating)) > 50


def check_closeness(case, oracles, specs, answers):
    our_errors, their_errors = [], []
    for spec in specs:
        answer = answers[spec.id]
        top_ids = torch.tensor([entry.top_ids for entry in answer.logprobs], device="cuda")
        exact, rounded = (
            logprobs_of(oracle, spec.prompt, answer.tokens)[-NEW_TOKENS:].gather(1, top_ids).cpu()
            for oracle in oracles
        )
        our_errors.append(torch.tensor([entry.top_logprobs for entry in answer.logprobs]) - exact)
        their_errors.append(rounded - exact)
    ours, theirs = torch.cat(our_errors).abs(), torch.cat(their_errors).abs()
    print(
        f"mean {ours.mean():.4f} / {theirs.mean():.4f}, max {ours.max():.3f} / {theirs.max():.3f}"
    )
    if case.routes:
        # Any rounding sends a few tokens to other experts, and luck decides whose they are.
        assert ours.median() < 1.25 * theirs.median()
        large = 2 * theirs.quantile(0.9)
        # In six requests of LFM2, 6 to 11% of transformers' errors are as large beside ours.
        most = 0.15 if case.model_type == "lfm2_moe" and len(specs) < 10 else 0.1
        assert (ours > large).float().mean() < most and ours.isfinite().all()
    else:
        assert ours.mean() < 1.25 * theirs.mean()
        assert ours.max() < 2 * theirs.max()


@pytest.mark.parametrize("count", [1, 3, 20])
def test_graphs_sample_as_plain_calls_do(engine, count):
    """Asking for logprobs keeps a step out of the sampler's graphs."""
    answers = []
    for logprobs in (None, 0):
        specs = [
            EngineRequest(
                i, [5 + i] * 9, 12, Sampling(seed=i, top_k=50, temperature=500, presence_penalty=2),
                logprobs=logprobs, cache_salt=f"{count} {logprobs}",
            )
            for i in range(count)
        ]  # fmt: skip
        answers.append([answer.tokens for answer in run(engine, specs).values()])
    assert answers[0] == answers[1] and len(set(answers[0][0])) > 1


def test_nothing_compiles_or_waits_once_ready(engine):
    sampling = Sampling(top_k=9, top_p=0.9, min_p=0.01, presence_penalty=0.5, logit_bias={7: 2.0})
    options = [{}, {"logprobs": 0, "sampling": sampling}, {"prompt_logprobs": 3}]
    options.append({"rules": TokenRules(min_tokens=4), "stop_token_ids": frozenset([5])})
    with nothing_compiled_or_awaited():
        for name in BATCHES:
            specs = [
                EngineRequest(i, prompt, 5 + i, cache_salt="anew", **options[i % 4])
                for i, prompt in enumerate(prompts(name))
            ]
            assert all(answer.finish_reason != "error" for answer in run(engine, specs).values())
