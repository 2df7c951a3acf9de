"""Whatever the limits, each graph's shape can be run, and each step finds one that holds it."""

import pytest

from driving import start_engine
from octavo.running.graphs import graph_shapes
from octavo.scheduling.request import Step
from tiny_models import save_tiny_model


@pytest.mark.parametrize("limits", [(1, 1), (3, 5), (10, 300), (100, 100), (200, 2100)])
def test_every_shape_runs(limits, tmp_path):
    num_seqs, num_tokens = limits
    model = save_tiny_model("llama", tmp_path)
    runner = start_engine(model, max_num_seqs=num_seqs, max_num_batched_tokens=num_tokens)._runner
    shapes = graph_shapes(*limits)
    assert max(shape.num_tokens for shape in shapes if not shape.planned) == num_seqs
    assert max(shape.num_tokens for shape in shapes if shape.planned) == num_tokens
    for shape in shapes:
        runner._inputs.write_step(Step(), runner._arranger.arrange(Step()), shape)
        runner._run_model(shape)
