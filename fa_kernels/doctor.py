"""`python -m fa_kernels doctor`: checks each thing that kernels need, then runs one."""

import shutil
import subprocess
import tempfile
import textwrap
from collections.abc import Callable

import torch

from fa_kernels import attention, cache, jit
from fa_kernels.jit import toolchain


def examine() -> bool:
    """Print a line for each check, with the cure for what is wrong. Returns whether all is well."""
    checks: dict[str, Callable[[], str]] = {
        "cache": _cache,
        "g++": _host_compiler,
        "nvcc": _compiler,
        "CuTe": lambda: str(toolchain.cute_include()),
        "back end": _back_end,
        "attention": _attention,
    }
    for name, check in checks.items():
        print(f"{name:10}", end="", flush=True)
        try:
            print(check())
        except (AssertionError, OSError, RuntimeError, ValueError) as error:
            print(f"FAILED\n{textwrap.indent(str(error), '    ')}")
            return False  # Each check needs the ones before it.
    return True


def _cache() -> str:
    try:
        cache.root().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache.root(), buffering=0) as file:
            file.write(bytes(4096))
    except OSError as error:
        raise OSError(
            f"cannot write to {cache.root()}: {error.strerror}. "
            "Set FA_KERNELS_CACHE to a folder that you can write to."
        ) from error
    return f"{cache.root()} ({cache.size() / 2**20:.0f} MiB)"


def _host_compiler() -> str:
    command = [str(toolchain.host_compiler()), "-dumpfullversion"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def _compiler() -> str:
    compiler = toolchain.compiler()
    jit.compile("__global__ void probe() {}")  # Fails with a g++ that is too new for it.
    return f"{compiler.version} ({compiler.path})"


def _back_end() -> str:
    device = jit.device()
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} (sm_{jit.capability(device)})"
    if torch.cuda.is_available():
        return "the emulator (the GPU is older than sm_75, or FA_KERNELS_DEVICE is 'cpu')"
    if not shutil.which("nvidia-smi"):
        return "the emulator (no NVIDIA GPU was found)"
    if torch.version.cuda is None:
        return (
            "the emulator. This machine has an NVIDIA driver, but torch is a CPU-only build: to "
            "use the GPU, install a CUDA build (https://pytorch.org/get-started/locally/)."
        )
    return (
        f"the emulator. This machine has an NVIDIA driver, but torch (CUDA {torch.version.cuda}) "
        "sees no GPU: check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or update the driver."
    )


def _attention() -> str:
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 1, 256, 2, 64, generator=generator).to(jit.device(), torch.float16)
    out = attention.flash_attn_func(q, k, v, causal=True)
    accuracy = attention.check_accuracy(out, q, k, v, causal=True)["out"]
    return f"largest error against float64 {accuracy.error:.1e} (allowed {accuracy.limit:.1e})"
