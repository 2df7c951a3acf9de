"""`octavo bench engine`, and the limits that it reports against."""

import json
from pathlib import Path

import pytest
import torch

from octavo.loading.checkpoint import Checkpoint
from octavo.models import read_family
from octavo_server.bench.hardware import Ceilings
from octavo_server.bench.limits import ModelCost, least_seconds
from octavo_server.bench.workloads import WORKLOADS
from octavo_server.cli import main
from tiny_models import save_tiny_model

LLAMA = Path(__file__).parents[2] / "configs/shapes/llama-3.1-8b"


def test_limits_agree_with_arithmetic_by_hand():
    family = read_family(Checkpoint.open(str(LLAMA)))
    model = ModelCost.of(*family.sketch(torch.bfloat16), family)
    ceilings = Ceilings("", bytes_per_s=3e12, flop_per_s=7e14)
    layers, head, token_bytes = 6.98e9, 0.525e9, 32 * 8 * 128 * 2 * 2
    single = 256 * (2 * (layers + head) + 256 * token_bytes) / 3e12
    prefill = (2 * layers * 8192 + 2 * 32 * 32 * 128 * 8192**2) / 7e14
    assert least_seconds(WORKLOADS["single"], model, ceilings) == pytest.approx(single, rel=2e-3)
    assert least_seconds(WORKLOADS["prefill"], model, ceilings) == pytest.approx(prefill, rel=2e-3)


def test_saves_a_result_and_refuses_a_workload_that_does_not_fit(tmp_path):
    command = ["bench", "engine", str(save_tiny_model("llama", tmp_path)), "--repeats=1"]
    command += ["--num-gpu-blocks-override=16", "--workload"]
    main([*command, "single", "--result-filename", str(tmp_path / "result.json")])
    [result] = json.loads((tmp_path / "result.json").read_text())["results"]
    assert (result["name"], result["unit"]) == ("single", "tok/s")
    assert result["share_of_limit"] == pytest.approx(result["value"] / result["limit"])
    with pytest.raises(SystemExit, match=r"prefill was refused: .* context length is 512"):
        main([*command, "prefill"])
