"""`octavo bench kernels`."""

import json

import pytest
import torch

from octavo_kernels import launching
from octavo_kernels.bench import timing
from octavo_kernels.bench.cases import case as inputs
from octavo_server.cli import main


def test_every_case_is_accepted_by_its_op(monkeypatch):
    pytest.importorskip("triton")
    launched = []
    monkeypatch.setattr(inputs, "DEVICE", "meta")
    monkeypatch.setattr(launching, "gpu_of", lambda _: launching.Gpu(90, 132))
    names = []
    for case in timing.cases():
        with launching.diverted(lambda kernel, *_: launched.append(kernel)):
            call = case.prepare()
            launched.clear()
            call()
        assert bool(launched) != ("FA2" in case.name or "PyTorch" in case.name), case.name
        names.append(case.name)
    assert len(set(names)) == len(names) > 50


@pytest.mark.gpu
def test_saves_the_cases_that_match(tmp_path):
    words = ["--match", "backward, D 64, causal, 64 x", "Split"]
    main(["bench", "kernels", *words, "--result-filename", str(tmp_path / "result.json")])
    results = json.loads((tmp_path / "result.json").read_text())["results"]
    assert len(results) == 4 and all(result["value"] > 0 for result in results)
    with pytest.raises(SystemExit, match="no case has 'nothing' in its name"):
        main(["bench", "kernels", "--match", "nothing"])


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_asks_for_a_gpu():
    with pytest.raises(SystemExit, match="need a CUDA GPU"):
        main(["bench", "kernels"])
