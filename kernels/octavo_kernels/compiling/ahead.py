"""Turns the launches in a block of code into compilations."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from octavo_kernels import launching
from octavo_kernels.compiling.calls import encode_call
from octavo_kernels.compiling.helpers import Helpers
from octavo_kernels.language import triton

_MOST_HELPERS = 16
_COMPILED = "octavo.compiled"  # a file in Triton's cache, under the key of a kernel that is there


@contextmanager
def compile_helpers(num_threads: int) -> Iterator[Helpers]:
    """For a later `compile_only`. They take seconds to start, which an empty cache begins now."""
    is_cold = not any(Path(triton.knobs.cache.dir).glob(f"*/{_COMPILED}"))
    target = triton.runtime.driver.active.get_current_target()
    with closing(Helpers(min(num_threads, _MOST_HELPERS), target)) as helpers:
        if is_cold:
            helpers.start()
        yield helpers


@contextmanager
def compile_only(num_threads: int | None = None, helpers: Helpers | None = None) -> Iterator[None]:
    """Ops called inside compile their kernels in the background, and compute nothing.

    On leaving, every kernel is loaded and ready to launch. By default all CPUs are used.
    """
    count, device = num_threads or os.cpu_count() or 1, torch.cuda.current_device()
    with (
        closing(helpers) if helpers else compile_helpers(count) as helpers,
        ThreadPoolExecutor(count, "compile", torch.cuda.set_device, (device,)) as pool,
        Compilation(pool, helpers) as compilation,
        compilation.parsing,
        launching.diverted(compilation.add),
    ):
        yield
    for kernel in compilation.kernels():
        _ = kernel.run


class Compilation(triton.AsyncCompileMode):
    """A helper compiles each new kernel, and a thread then finds it in the cache."""

    def __init__(self, pool: ThreadPoolExecutor, helpers: Helpers) -> None:
        super().__init__(pool)
        self._helpers, self._call = helpers, b""
        self._by_call: dict[bytes, Any] = {}
        # Early releases of Python 3.11 and 3.12 fail if two threads parse source at once.
        self.parsing = threading.Lock()

    def add(self, kernel: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
        # Every layer repeats these calls, and Triton is slow to recognize an unfinished one.
        self._call = encode_call(kernel, args, constants)
        if self._call not in self._by_call:
            self._by_call[self._call] = kernel.warmup(*args, grid=(1,), **constants)

    def submit(self, key: str, compile_here: Callable[[], Any], *callbacks: Any) -> Any:
        """Triton calls this from `warmup`, for a kernel that this process has not yet seen."""
        call = self._call

        def compile_and_build() -> Any:
            cache = triton.runtime.cache.get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
            is_new = cache.get_file(_COMPILED) is None
            is_cached = not is_new or self._helpers.compile(call)
            with nullcontext() if is_cached else self.parsing:
                kernel = compile_here()
            if is_new:
                cache.put(b"", _COMPILED)
            # Triton builds each launcher with the C compiler, which is worth the threads. But it
            # loads them all under one module name, so this one is dropped and loaded again later.
            # The class is private. Without it, launchers are built one by one.
            if build := getattr(triton.runtime.driver.active, "launcher_cls", None):
                build(kernel.src, kernel.metadata)
            return kernel

        return super().submit(key, compile_and_build, *callbacks)

    def kernels(self) -> set[Any]:
        done = triton.compiler.CompiledKernel
        return {k if isinstance(k, done) else k.result() for k in self._by_call.values()}
