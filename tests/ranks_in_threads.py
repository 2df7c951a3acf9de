"""WorkerPool as threads, which saves an import of torch for each. Channels and gloo are real."""

import os
import socket
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from unittest.mock import patch

import torch

from driving import start_engine
from octavo.workers.worker import run_worker

# In torch 2.11 the flight recorder crashes when threads begin their groups' collectives together.
os.environ["TORCH_FR_BUFFER_SIZE"] = "0"


class WorkerThread(threading.Thread):
    """What `WorkerPool` uses of a process."""

    def __init__(self, rank, options, channel):
        self._socket = socket.socket(fileno=os.dup(channel.fileno()))
        arguments = rank, options, Connection(os.dup(channel.fileno()))
        super().__init__(target=run_worker, args=arguments, daemon=True)
        self.start()

    def kill(self):
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def wait(self, timeout=None):
        self.join(timeout)
        self._socket.close()
        return 0


def start_ranks(model, num_ranks, **options):
    if num_ranks > 1:
        options.setdefault("device", "cpu")  # a machine has one GPU at most
    with patch("octavo.workers.pool._spawn", WorkerThread):
        return start_engine(model, tensor_parallel_size=num_ranks, **options)


def logprobs_in(answers):
    entries = (
        entry
        for answer in answers.values()
        for entry in (answer.start.prompt_logprobs or []) + answer.logprobs
    )
    return torch.tensor([[entry.logprob, *entry.top_logprobs] for entry in entries])


def check_alike(answers, expected):
    assert [each.tokens for each in answers.values()] == [each.tokens for each in expected.values()]
    torch.testing.assert_close(logprobs_in(answers), logprobs_in(expected), atol=3e-4, rtol=0)
