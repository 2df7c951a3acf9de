"""The warm-up calls each form of each kernel that Triton would compile for a later step."""

import random
from types import SimpleNamespace

import pytest

from compiling import HOPPER, pretend
from driving import start_engine
from octavo.kv_cache.layout import NO_STATE, StateMove
from octavo.kv_cache.storage import CacheConfig
from octavo.messages import EngineRequest
from octavo.scheduling.output import NewRequest, ScheduledRequest, SchedulerOutput
from octavo.startup.warmup import WarmUp
from octavo_kernels import launching
from tiny_models import save_tiny_model

pytestmark = pytest.mark.compiles

DRAFTS = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}


@pytest.fixture
def forms(monkeypatch):
    """The forms that are called from here on. None is compiled."""
    pretend(HOPPER, monkeypatch)
    as_on_a_gpu = property(lambda config: 0 if config.max_drafts else 3)
    monkeypatch.setattr(CacheConfig, "max_deferred", as_on_a_gpu)
    found = set()

    def note(kernel, args, constants):
        *_, bind = kernel.device_caches[HOPPER.architecture]
        _, specialization, options = bind(*args, **constants)
        found.add(f"{kernel.fn.__name__} {specialization} {options}")

    monkeypatch.setattr(launching, "_diversion", SimpleNamespace(get=lambda: note))
    return found


def random_step(luck, max_num_seqs, max_num_tokens, draft_counts, has_adapters):
    num_drafts, step = luck.choice(draft_counts), SchedulerOutput([], [], [], {})
    count, room = min(round(max_num_seqs ** luck.random()), max_num_tokens // 5), max_num_tokens
    num_prompts = luck.choice([0, 0, 1, min(2, count)])
    slot = luck.choice([None, 0]) if has_adapters else None
    for index in range(count):
        tokens, length = None, 1 + num_drafts
        if index >= count - num_prompts:
            tokens = [0] * (length := round(min(room // 2, 500) ** luck.random()))
        spec, room = EngineRequest(index, tokens or [0], 1), room - length
        step.new_requests.append(NewRequest(spec, index, [], lora_slot=slot))
        step.requests.append(ScheduledRequest(spec, index, 0, length, tokens, True, num_slots=512))
        step.state_moves[index] = StateMove(NO_STATE, 0)
    num_drafts *= num_prompts < count
    return step._replace(num_drafts=num_drafts, num_proposed=luck.choice(draft_counts))


@pytest.mark.parametrize("max_num_seqs", [1, 2, 3, 8, 20, 100])
@pytest.mark.parametrize(
    "options", [{}, DRAFTS, {"enable_lora": True}, DRAFTS | {"enable_lora": True}]
)
@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen3_5_text"])
def test_random_steps_need_no_other_form(model_type, options, max_num_seqs, forms, tmp_path):
    sizes = {"head_dim": 128, "num_hidden_layers": 2}
    if model_type == "qwen3_5_text":
        sizes |= {"layer_types": ["linear_attention", "full_attention"]}
        sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    limits = {"max_num_seqs": max_num_seqs, "max_num_batched_tokens": 1024, "dtype": "bfloat16"}
    engine = start_engine(save_tiny_model(model_type, tmp_path, **sizes), **limits, **options)
    runner, drafts = engine._executor, engine._scheduler.drafts
    WarmUp(runner, drafts).call_each_kernel()
    warmed, luck = set(forms), random.Random(0)
    for _ in range(60):
        counts = drafts.choices if drafts else [0]
        runner.forward(random_step(luck, max_num_seqs, 1024, counts, bool(runner.adapters)))
        runner.sample(None)
    assert len(warmed) > 20
    assert sorted(forms - warmed) == []
