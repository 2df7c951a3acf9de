"""What the Hopper kernels need of Gluon, which is experimental and renames things.

With a Triton that lacks any of these names, the plain kernels run instead.
"""

from functools import cache
from pkgutil import resolve_name

_GLUON = "triton.experimental.gluon"
_HOPPER = f"{_GLUON}.language.nvidia.hopper"

# By module. Of the names that "|" joins, one is enough.
NEEDED = {
    _GLUON: "constexpr_function jit",
    f"{_GLUON}.language": """
        BlockedLayout DistributedLinearLayout DotOperandLayout NVMMADistributedLayout
        NVMMASharedLayout SliceLayout SwizzledSharedLayout abs allocate_shared_memory arange
        associative_scan barrier|thread_barrier bfloat16 cdiv constexpr convert_layout dtype exp
        exp2 float16 float32 float8e4nv full gather inline_asm_elementwise int16 int32 int64
        join load log2 max maximum minimum num_programs num_warps pointer_type program_id rsqrt
        static_range store sum tensor to_tensor tuple uint16 uint32 warp_specialize where zeros
        zeros_like
    """,
    f"{_GLUON}.nvidia.hopper": "TensorDescriptor",
    f"{_GLUON}.language.nvidia.ampere": "mma_v2",
    _HOPPER: "fence_async_shared warpgroup_mma warpgroup_mma_init warpgroup_mma_wait",
    f"{_HOPPER}:async_copy": "async_load|async_copy_global_to_shared mbarrier_arrive",
    f"{_HOPPER}:mbarrier": "MBarrierLayout arrive expect init wait",
    f"{_HOPPER}:tma": "async_load|async_copy_global_to_shared",
}


@cache
def has_gluon() -> bool:
    try:
        return all(
            any(hasattr(resolve_name(module), name) for name in spellings.split("|"))
            for module, names in NEEDED.items()
            for spellings in names.split()
        )
    except (ImportError, AttributeError):
        return False
