"""Checkpoints as their formats' own libraries wrote them. See `published/write.py`."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from driving import run, start_engine
from octavo.messages import EngineRequest, Sampling
from octavo.startup.warmup import WarmUp
from quantized_files import hold_as_codes
from ranks_in_threads import start_ranks

PUBLISHED = Path(__file__).parents[1] / "published"
CASES = [
    "autoawq", "gptqmodel-4", "gptqmodel-8", "auto-round", "auto-round-zeros", "modelopt-fp8",
    "modelopt-nvfp4",
]  # fmt: skip


def errors(engine, case):
    expected = load_file(PUBLISHED / f"{case}.safetensors")
    spec = EngineRequest(0, expected["tokens"].tolist(), 1, Sampling(), prompt_logprobs=0)
    ours = [entry.logprob for entry in run(engine, [spec])[0].start.prompt_logprobs]
    return (torch.tensor(ours) - expected["logprobs"]).abs()


@pytest.mark.parametrize("case", CASES)
def test_as_floats_as_codes_and_on_two_ranks(case, monkeypatch):
    options = {"device": "cpu", "dtype": "float32"}
    assert errors(start_engine(PUBLISHED / case, **options), case).max() < 1e-3
    hold_as_codes(monkeypatch)
    for num_ranks in (1, 2):
        assert errors(start_ranks(PUBLISHED / case, num_ranks, **options), case).max() < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_on_a_gpu_in_the_checkpoints_own_type(case, monkeypatch):
    monkeypatch.setattr(WarmUp, "call_each_kernel", lambda self: None)  # compile only what runs
    options = {"dtype": "auto", "enforce_eager": True, "max_num_batched_tokens": 40}
    found = errors(start_engine(PUBLISHED / case, **options), case)
    limit = 0.08 if case == "modelopt-fp8" else 0.02  # That one rounds its activations too.
    assert found.median() < limit and found.max() < 5 * limit
