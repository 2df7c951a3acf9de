"""Whatever the limits, each graph's shape can be run, and each step finds one that holds it."""

from itertools import pairwise
from unittest.mock import MagicMock

import pytest
import torch

from driving import run, start_engine
from guessing import guessing
from octavo.messages import EngineRequest, Sampling
from octavo.runner.graphs import Graphs, Padding, graph_shapes, most_padded
from octavo.scheduling.output import SchedulerOutput
from tiny_models import save_tiny_model


@pytest.mark.parametrize("limits", [(1, 1), (3, 5), (10, 300), (100, 100), (200, 2100)])
@pytest.mark.parametrize("num_drafts", [0, 2])
def test_every_shape_runs(limits, num_drafts, tmp_path):
    num_seqs, num_tokens = limits
    model = save_tiny_model("llama", tmp_path)
    options = {"max_num_seqs": num_seqs, "max_num_batched_tokens": num_tokens}
    options["speculative_config"] = {"method": "ngram", "num_speculative_tokens": num_drafts}
    runner = start_engine(model, **options)._executor
    shapes, width = graph_shapes(*limits, 2048, num_drafts), 1 + num_drafts
    most = max((shape.num_tokens for shape in shapes if not shape.planned), default=0)
    assert most == min(num_seqs, num_tokens // width) * width
    assert max(shape.num_tokens for shape in shapes if shape.planned) == num_tokens
    for shape in shapes:
        empty = SchedulerOutput([], [], [], {})
        runner.inputs.write(empty, runner._arranger.arrange(empty), shape)
        runner.run_model(shape)


@pytest.mark.parametrize(("layer_bytes", "covered"), [(40e6, 8192), (500e6, 2048)])
def test_only_small_layers_are_padded_up_to_the_full_step(layer_bytes, covered):
    shapes = graph_shapes(512, 8192, most_padded(layer_bytes))
    sizes = sorted(shape.num_tokens for shape in shapes if shape.planned)
    close = [larger for size, larger in pairwise(sizes) if larger <= max(size * 1.25, size + 32)]
    assert close == [size for size in sizes[1:] if size <= covered] and close[-1] == covered


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_prompts_alone_take_the_shapes_for_the_most_drafts(model_type, tmp_path):
    model = save_tiny_model(model_type, tmp_path)
    specs = [
        EngineRequest(i, [*range(5, 5 + length)], 6, Sampling(seed=i))
        for i, length in enumerate([2, 3, 4, 5, 70])
    ]
    plain = run(start_engine(model), specs)
    with guessing(specs, plain) as options:
        engine = start_engine(model, **options)
    runner = engine._executor
    runner._padding = Padding([graph_shapes(8, 256, 256, count) for count in (0, 3)], 256)
    runner.inputs.write = write = MagicMock(wraps=runner.inputs.write)
    for spec in specs:
        write.reset_mock()
        assert run(engine, [spec])[spec.id].tokens == plain[spec.id].tokens
        assert write.call_args_list[0].args[2].num_drafts == 3


def test_a_deferred_graph_is_captured_once_and_not_after_a_clear(monkeypatch):
    monkeypatch.setattr(torch, "cuda", cuda := MagicMock())
    graphs, graph, calls = Graphs(), cuda.CUDAGraph(), []
    graphs.deferred = {1, 2}
    graphs.capture(calls.append, [1, 2])
    assert calls == []
    for argument in (1, 1, 3):
        graphs.run(calls.append, argument)
    graphs.clear()
    graphs.run(calls.append, 2)
    assert calls == [1, 3, 2]
    assert (graph.capture_end.call_count, graph.replay.call_count) == (1, 2)


def test_a_capture_that_fails_is_ended_and_its_graph_is_not_kept(monkeypatch):
    monkeypatch.setattr(torch, "cuda", cuda := MagicMock())
    graphs, graph, calls = Graphs(), cuda.CUDAGraph(), []

    def work(argument):
        calls.append(argument)
        if len(calls) == 1:
            raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        graphs.capture(work, [7])
    graphs.run(work, 7)
    assert [name for name, *_ in graph.method_calls] == ["capture_begin", "capture_end"]
    assert calls == [7, 7]


@pytest.mark.gpu
def test_capturing_works_again_after_it_ran_out_of_memory():
    graphs, total = Graphs(), torch.zeros(1, device="cuda")

    def work(size):
        total.add_(1)
        torch.empty(size, dtype=torch.uint8, device="cuda")

    with pytest.raises(torch.OutOfMemoryError):
        graphs.capture(work, [1 << 42])
    graphs.clear()
    torch.cuda.empty_cache()
    graphs.capture(work, [1])
    graphs.run(work, 1)
    assert total.item() == 1
