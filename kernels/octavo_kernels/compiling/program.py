"""The program behind `Helpers`. It imports torch once, and then forks for each connection."""

import gc
import os
import pickle
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from types import SimpleNamespace

from octavo_kernels.compiling.calls import compile_call
from octavo_kernels.language import triton


def serve(connection: Connection) -> None:
    """Compiles into Triton's cache on disk. It is told the target, and so never opens the GPU."""
    target = pickle.loads(connection.recv_bytes())
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    while True:
        call = connection.recv_bytes()
        with suppress(Exception):  # The caller then compiles it, and sees the error itself.
            compile_call(call)
        connection.send_bytes(b"")


def main() -> None:
    gc.freeze()
    gc.enable()
    os.nice(5)  # The caller's own thread finds the kernels, and must not wait for a core.
    connections = [Connection(int(descriptor)) for descriptor in sys.argv[1:]]
    for _ in range(len(connections)):
        with connections.pop() as connection:
            if os.fork() == 0:
                try:
                    connections.clear()  # so that each connection ends with its own process
                    serve(connection)
                finally:
                    os._exit(0)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)  # Python would take a second to unload torch.
