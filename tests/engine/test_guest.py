"""`LLM` leaves its caller's process as it found it. Only a fresh process can show that."""

import json
import subprocess
import sys

import pytest

from tiny_chat import save_tiny_chat_model

SCRIPT = """
import gc, json, logging, os, random, signal, sys, threading, weakref
import numpy, torch, transformers
from octavo import LLM, SamplingParams, StructuredOutputsParams
from octavo.engine import Engine

folder, num_ranks = sys.argv[1], int(sys.argv[2])
transformers.AutoTokenizer.from_pretrained(folder)  # what it changes is not Octavo's doing
torch.set_num_threads(os.cpu_count() + 1)  # more than each rank is given
os.environ["FORCE_COLOR"] = "1"  # progress bars behave as they do on a terminal


def state():
    loggers = [logging.getLogger(name) for name in ("", "octavo", "transformers")]
    return {
        "environment": dict(os.environ),
        "frozen": (gc.get_freeze_count(), gc.isenabled(), gc.get_threshold()),
        "logging": [(each.level, each.propagate, list(each.handlers)) for each in loggers],
        "signals": [signal.getsignal(number) for number in range(1, signal.NSIG)],
        "streams": (sys.stdout, sys.stderr),
        "random": (random.getstate(), numpy.random.get_state()[1].tolist()),
        "torch random": torch.get_rng_state().tolist(),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "onednn": torch.backends.mkldnn.enabled,
    }


def printing_step(engine, step=Engine.step):
    print("step")
    steps.append(None)
    return step(engine)


before, steps, Engine.step = state(), [], printing_step
llm = LLM(folder, device="cpu", num_gpu_blocks_override=256, tensor_parallel_size=num_ranks)
shape = StructuredOutputsParams(regex="[a-z]{30}")
llm.generate(["a", "b"], SamplingParams(max_tokens=8, structured_outputs=shape))
changed = [name for name, value in state().items() if value != before[name]]

gc.disable()
runner = getattr(llm._engine._executor, "runner", llm._engine._executor)
model = runner.model
parts = [weakref.ref(each) for each in (llm._engine, runner, model, model.embedding)]
del llm, runner, model
for thread in set(threading.enumerate()) - {threading.current_thread()}:
    thread.join(20)
print(json.dumps([len(steps), changed, [p() is None for p in parts], threading.active_count()]))
"""


@pytest.mark.parametrize("num_ranks", [1, 2])
def test_nothing_is_changed_or_left_behind(tmp_path, num_ranks):
    command = [sys.executable, "-P", "-c", SCRIPT, save_tiny_chat_model(tmp_path), str(num_ranks)]
    *lines, last = subprocess.check_output(command, text=True).splitlines()
    num_steps, changed, are_freed, num_threads = json.loads(last)
    assert lines == ["step"] * num_steps
    assert (changed, are_freed, num_threads) == ([], [True] * 4, 1)
