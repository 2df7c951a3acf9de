"""Checkpoints as their formats' own libraries wrote them. See `published/write.py`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from driving import run, start_engine
from octavo.errors import StartupError
from octavo.messages import EngineRequest, Sampling
from octavo.startup.warmup import WarmUp
from quantized_files import hold_as_codes
from ranks_in_threads import start_ranks

PUBLISHED = Path(__file__).parents[1] / "published"
CASES = [
    "autoawq", "gptqmodel-4", "gptqmodel-8", "auto-round", "auto-round-zeros", "modelopt-fp8",
    "modelopt-nvfp4", "torchao-fp8", "torchao-mixed",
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
    limit = 0.08 if case.endswith("-fp8") else 0.02  # Those round their activations too.
    assert found.median() < limit and found.max() < 5 * limit


def in_torchao(kind, version=2, **settings):
    return {"_type": kind, "_version": version, "_data": settings}


def with_quant_type(folder, quant_type):
    config = json.loads((PUBLISHED / "torchao-mixed/config.json").read_text())
    config["quantization_config"]["quant_type"] = quant_type
    (folder / "config.json").write_text(json.dumps(config))
    return folder


INT4 = in_torchao("Int4WeightOnlyConfig", group_size=128)
E5M2 = {"_type": "torch.dtype", "_data": "float8_e5m2"}
OPAQUE = {"_type": "IntxPackingFormat", "_data": "OPAQUE_TORCHAO_AUTO"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (INT4, "torchao Int4WeightOnlyConfig"),
        (in_torchao("FqnToConfig", module_fqn_to_config={"a": INT4}), "Int4WeightOnlyConfig"),
        (in_torchao("Int8WeightOnlyConfig", 1), "of version 1"),
        (in_torchao("Int8WeightOnlyConfig", group_size=48), "groups of 48"),
        (in_torchao("Int8WeightOnlyConfig", granularity=in_torchao("PerRow", dim=1)), "PerRow"),
        (in_torchao("Float8WeightOnlyConfig", weight_dtype=E5M2), "float8_e5m2"),
        (in_torchao("IntxWeightOnlyConfig", intx_packing_format=OPAQUE), "OPAQUE"),
        ("int8_weight_only", "pickle"),
    ],
)
def test_torchao_s_other_configs_are_refused_before_weights_are_sought(config, message, tmp_path):
    quant_type = config if isinstance(config, str) else {"default": config}
    with pytest.raises(StartupError, match=message):
        start_engine(with_quant_type(tmp_path, quant_type))


def test_torchao_s_bytes_are_not_cut_to_the_four_bits_that_a_config_claims(tmp_path):
    folder = shutil.copytree(PUBLISHED / "torchao-mixed", tmp_path / "model")
    path = folder / "config.json"
    config = json.loads(path.read_text())
    schemes = config["quantization_config"]["quant_type"]["default"]["_data"]
    schemes["module_fqn_to_config"][r"re:.*\.k_proj"]["_data"]["weight_dtype"] = E5M2 | {
        "_data": "int4"
    }
    path.write_text(json.dumps(config))
    with pytest.raises(StartupError, match=r"k_proj\._weight_qdata has codes of more than 4 bits"):
        start_engine(folder)
