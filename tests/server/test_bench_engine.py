"""`octavo bench engine`."""

import json

import pytest

from octavo_server.cli import main
from tiny_models import save_tiny_model


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_saves_a_result_and_refuses_a_workload_that_does_not_fit(model_type, tmp_path):
    command = ["bench", "engine", str(save_tiny_model(model_type, tmp_path)), "--repeats=1"]
    command += ["--num-gpu-blocks-override=16", "--workload"]
    main([*command, "single", "--result-filename", str(tmp_path / "result.json")])
    [result] = json.loads((tmp_path / "result.json").read_text())["results"]
    assert (result["name"], result["unit"]) == ("single", "tok/s")
    assert result["share_of_limit"] == pytest.approx(result["value"] / result["limit"])
    with pytest.raises(SystemExit, match=r"prefill was refused: .* context length is 512"):
        main([*command, "prefill"])
