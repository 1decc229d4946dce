"""Flash attention in CuTe, with a compiler layer and an emulator that run it on any machine."""

from fa_kernels.attention import check_accuracy, reference_attention
from fa_kernels.errors import CompileError, KernelFault
from fa_kernels.jit import compile, device, occupancy, profile

__all__ = [
    "CompileError",
    "KernelFault",
    "check_accuracy",
    "compile",
    "device",
    "occupancy",
    "profile",
    "reference_attention",
]
