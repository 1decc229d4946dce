"""Finds nvcc, its helpers and CuTe's headers."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from cuda.bindings import driver as cuda

from fa_kernels import cache
from fa_kernels.errors import CompileError


@dataclass(frozen=True)
class Compiler:
    """One installation of nvcc."""

    path: Path
    version: str  # Such as "13.0.88".

    @property
    def major(self) -> int:
        """The CUDA major version; the driver must support at least this."""
        return int(self.version.split(".")[0])


def _package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []


def _candidates(program: str) -> list[Path]:
    """Every installation of `program`: NVIDIA's wheels, this environment, then the system's."""
    folders = [folder / "cu13" / "bin" for folder in _package_folders("nvidia")]
    folders.append(Path(sys.executable).parent)
    folders += [Path(folder) for folder in os.get_exec_path() if folder]
    if home := os.environ.get("CUDA_HOME"):
        folders.append(Path(home) / "bin")
    found = (shutil.which(program, path=folder) for folder in folders)
    return list(dict.fromkeys(Path(path).absolute() for path in found if path))


def program(name: str, cure: str) -> Path:
    """The path of a helper program, or a CompileError that says how to install it."""
    found = _candidates(name)
    if not found:
        raise CompileError(f"{name} was not found. {cure}")
    return found[0]


def host_compiler() -> Path:
    """The g++ whose preprocessor and headers nvcc uses."""
    chosen = os.environ.get("NVCC_CCBIN")  # A program, or the folder that holds it.
    name = os.path.join(chosen, "g++") if chosen and os.path.isdir(chosen) else chosen
    if path := shutil.which(name or "g++"):
        return Path(path)
    if chosen:
        raise CompileError(
            f"NVCC_CCBIN is {chosen!r}, which is not a program. Point it at a g++, or unset it."
        )
    raise CompileError(
        "g++ is not on PATH, and nvcc needs it. Install it, for example with `apt install g++`, "
        "or activate the conda environment that has it."
    )


@functools.cache
def _identify(path: Path) -> Compiler:
    def ask(folder: Path) -> None:
        result = subprocess.run([path, "--version"], capture_output=True, text=True, check=False)
        version = re.search(r"\bV(\d+\.\d+\.\d+)", result.stdout)
        if not version:
            raise CompileError(f"{path} does not answer --version as nvcc does", result.stderr)
        (folder / "version").write_text(version[1])

    stat = path.stat()
    folder = cache.entry(cache.digest(str(path), f"{stat.st_size} {stat.st_mtime_ns}"), ask)
    return Compiler(path, (folder / "version").read_text())


def installed_driver() -> int | None:
    """The newest CUDA major version that NVIDIA's driver supports, whatever torch makes of it."""
    try:
        status, version = cuda.cuDriverGetVersion()
    except (OSError, RuntimeError):  # There is no libcuda.
        return None
    return None if status else int(version) // 1000


def driver_major() -> int | None:
    """As `installed_driver`, but None if torch has no GPU: the emulator takes any compiler."""
    return installed_driver() if torch.cuda.is_available() else None


def check_driver() -> None:
    """Raise if the GPU's driver is too old for what the compiler makes."""
    found, newest = compiler(), driver_major()
    if newest is not None and found.major > newest:
        raise RuntimeError(
            f"the GPU's driver supports CUDA {newest}, but the compiler is CUDA {found.version}. "
            f"Update the driver, or put an nvcc {newest} on PATH (conda-forge has cuda-nvcc), or "
            "use the emulator: CPU tensors, or FA_KERNELS_DEVICE=cpu."
        )


def compiler() -> Compiler:
    """$FA_KERNELS_NVCC, else the first nvcc that suits the driver, else the first of all."""
    if chosen := os.environ.get("FA_KERNELS_NVCC"):
        path = shutil.which(chosen)
        if not path:
            raise CompileError(
                f"FA_KERNELS_NVCC is {chosen!r}, which is not a program. Point it at nvcc, or "
                "unset it to use the compiler from NVIDIA's wheels."
            )
        return _identify(Path(path).absolute())
    first = program("nvcc", "It comes with this package's dependencies: run `pip install` again.")
    newest = driver_major()
    suitable = (
        found
        for found in map(_identify, _candidates("nvcc"))
        if newest is None or found.major <= newest
    )
    return next(suitable, None) or _identify(first)


@functools.cache
def cute_include() -> Path:
    """The folder that holds cute/ and cutlass/."""
    for folder in _package_folders("cutlass_library"):
        include = folder / "source" / "include"
        if (include / "cute").is_dir():
            return include
    raise CompileError(
        "CuTe's headers were not found. Install them with `pip install nvidia-cutlass` "
        "(PyPI's `cutlass` is an unrelated package)."
    )


def run_tool(name: str, *arguments: str | Path) -> str:
    """What one of the programs for machine code prints: ptxas, nvdisasm or cuobjdump."""
    packages = "nvidia-cuda-nvcc nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm"
    cure = f"Install it with `pip install {packages}`."
    tools = {"NVDISASM_PATH": str(program("nvdisasm", cure).parent)}  # cuobjdump calls it.
    command = [program(name, cure), *arguments]
    done = subprocess.run(
        command, capture_output=True, text=True, check=False, env=os.environ | tools
    )
    if done.returncode:
        raise CompileError(f"{name} could not read the kernel: {done.stderr}", done.stderr)
    return done.stdout + done.stderr
