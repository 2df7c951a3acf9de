"""Triton, and the subroutines that every kernel uses.

Triton exists on Linux only. Elsewhere the kernels are defined but never called.
"""

from __future__ import annotations

from types import SimpleNamespace

try:
    import triton
    import triton.language as tl
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
except ModuleNotFoundError:
    triton = SimpleNamespace(
        jit=lambda function=None, **_: function or (lambda decorated: decorated),
        AsyncCompileMode=object,
        knobs=SimpleNamespace(runtime=SimpleNamespace(interpret=False)),
    )
    tl = SimpleNamespace(constexpr=lambda value: value)

__all__ = [
    "let_next_kernel_start",
    "prefetch",
    "prefetch_lines",
    "tl",
    "triton",
    "wait_for_previous_kernel",
]


@triton.jit
def let_next_kernel_start(PDL: tl.constexpr) -> None:
    """The next kernel's programs take whichever SMs have room once all programs have called this.

    So a long kernel calls it late, or they would pile up on the few SMs that it leaves idle.
    If a kernel calls it after its own wait, later kernels may read its inputs before theirs.
    """
    if PDL:
        gdc_launch_dependents()


@triton.jit
def wait_for_previous_kernel(PDL: tl.constexpr) -> None:
    """Call on every path. Before it, write nothing and read nothing that a running kernel writes.

    Only a kernel that is independent of the one before it may work first and wait last.
    """
    if PDL:
        gdc_wait()


@triton.jit
def prefetch(starts: tl.tensor, sizes: tl.tensor) -> None:
    """Have Hopper's L2 fetch `sizes` elements, where positive, from `starts`, in runs of 16 bytes.

    L2 never holds stale bytes, so this may come before the wait, whoever still writes them.
    """
    num_bytes = sizes * (starts.dtype.element_ty.primitive_bitwidth // 8)
    tl.inline_asm_elementwise(
        """{ .reg .pred live; setp.gt.s32 live, $2, 0;
        @live cp.async.bulk.prefetch.L2.global [$1], $2; }""",
        "=r,l,r", [starts, num_bytes], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def prefetch_lines(addresses: tl.tensor) -> None:
    """The same for the cache line of each address, which need not be aligned."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1];", "=r,l", [addresses], tl.int32, is_pure=False, pack=1
    )
