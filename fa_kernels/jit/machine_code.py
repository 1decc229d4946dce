"""The machine code that a GPU would run for a kernel, and what it would take of an SM."""

import functools
import re
from pathlib import Path

from fa_kernels import cache
from fa_kernels.emulator.timing import sass
from fa_kernels.jit import resources, toolchain
from fa_kernels.jit.kernel import Kernel
from fa_kernels.jit.module import Module

_OPTIONS = re.compile(rb"\0([ -~]*)-arch sm_(\d+)[af]? -m 64([ -~]*)\0")  # ptxas notes its own.
_REPEATABLE = re.compile(r"(\s|-v|-lineinfo|-maxrregcount \d+|-fmad \w+)*")


@functools.lru_cache(maxsize=64)
def for_gpu(kernel: Kernel, capability: int) -> tuple[sass.Listing, resources.Resources]:
    """PTX for an older GPU is assembled again, as the driver of this one would do."""
    text, log = _disassembled(kernel.module, capability)
    entry = kernel._signature.entry
    return sass.parse(text, entry), resources.parse(log, entry)


@functools.lru_cache(maxsize=4)
def _disassembled(module: Module, capability: int) -> tuple[str, str]:
    cubin = module._artifacts.cubin

    def make(folder: Path) -> None:
        code, log = folder / "kernel.cubin", module.log
        code.write_bytes(cubin)
        noted = _OPTIONS.search(cubin)
        options = (noted[1] + noted[3]).decode() if noted else ""
        if noted and int(noted[2]) != capability and _REPEATABLE.fullmatch(options):
            (ptx := folder / "kernel.ptx").write_text(module.ptx, encoding="utf-8")
            log = toolchain.run_tool(
                "ptxas", *options.split(), f"-arch=sm_{capability}", ptx, "-o", code
            )
            ptx.unlink()
        listing = toolchain.run_tool("nvdisasm", "-c", "-hex", "-gp", code)
        code.unlink()
        (folder / "kernel.sass").write_text(re.sub("  +", " ", listing), encoding="utf-8")
        (folder / "log").write_text(log, encoding="utf-8")

    folder = cache.entry(cache.digest("machine code", str(capability), cubin), make)
    text, log = ((folder / name).read_text(encoding="utf-8") for name in ("kernel.sass", "log"))
    return text, log
