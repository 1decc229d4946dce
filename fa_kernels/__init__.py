"""Flash attention in CuTe, with a compiler layer and an emulator that run it on any machine."""

from typing import Any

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


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext fa_kernels` adds the %%cuda magic."""
    from fa_kernels.teach import magic  # Only notebooks need IPython.

    magic.install(shell)
