"""`compile`: from CUDA C++ to a module of kernels."""

import collections
import contextlib
import functools
import os
import re
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fa_kernels import emulator
from fa_kernels.jit import devices, diagnostics, driver, names, ptx, signature, toolchain
from fa_kernels.jit.architectures import Arch
from fa_kernels.jit.build import Artifacts, build
from fa_kernels.jit.host import function
from fa_kernels.jit.kernel import Kernel
from fa_kernels.jit.source import Source, load
from fa_kernels.jit.variables import Variables


def compile(
    source: str | os.PathLike[str],
    arch: str | None = None,
    *,
    defines: Mapping[str, object] | None = None,
    flags: Sequence[str] = (),
    include: Sequence[str | os.PathLike[str]] = (),
    name: str | None = None,
) -> "Module":
    """Compile CUDA C++ or PTX (text, or a Path) with nvcc, or take the result from the cache.

    CuTe is on the include path, with the source's folder (for text, the current one) and the
    folders in `include`.
    `arch` is a target such as "sm_90a": by default the GPU's, or sm_80 for the emulator.
    `defines` are macros, `flags` go to nvcc, and `name` is what messages call the source.
    Raises `CompileError`.
    """
    for what, listed in (("flags", flags), ("include", include)):
        if isinstance(listed, str | os.PathLike):
            raise TypeError(f"{what} must be a list, such as [{listed!r}]")
    target = devices.native_arch(devices.device()) if arch is None else Arch.parse(arch)
    loaded = load(source, name, include)
    if arch is None and ptx.is_ptx(loaded.text):
        target = ptx.target(loaded.text, target)
    if devices.device_for(target).type == "cpu":
        _prepare_emulator_meanwhile()
    return Module(loaded, target, build(loaded, target, defines or {}, flags))


@functools.cache
def _prepare_emulator_meanwhile() -> None:
    def prepare() -> None:
        with contextlib.suppress(Exception):  # The first launch tries again, and reports it.
            emulator.prepare()

    threading.Thread(target=prepare, name="build the emulator").start()


class Module:
    """The kernels of one source: `module.name`, or `module["name<int>"]` for a template's."""

    def __init__(self, source: Source, arch: Arch, artifacts: Artifacts) -> None:
        self.source = source.text
        self.arch = str(arch)
        self.ptx = artifacts.ptx
        self.log = artifacts.log  # The compiler's warnings, and ptxas's report.
        # The file names of the headers that it was compiled with, but CUDA's and CuTe's.
        self.headers = {file.name for file in artifacts.files.values()} - {source.name}
        self._name, self._arch, self._artifacts = source.name, arch, artifacts
        self._loaded: dict[int, Any] = {}
        self._latest_gpu: int | None = None  # Where its latest kernel ran; None for the emulator.
        self._variables: Variables | None = None

        found = signature.signatures(artifacts.ptx, artifacts.parameters)
        shorts = collections.Counter(one.short_name for one in found)
        fulls = collections.Counter(one.name for one in found)
        self.kernels: dict[str, Kernel] = {}  # By the shortest name that tells each from the rest.
        for one in found:
            key = one.name if fulls[one.name] == 1 else str(one)
            key = one.short_name if shorts[one.short_name] == 1 else key
            self.kernels[key] = Kernel(self, one, artifacts.log)
        self.functions = function.functions(self)  # Host code: main(), and extern "C" functions.
        for key, value in {**self.kernels, **self.functions}.items():
            if key == "variables" or (key not in vars(self) and not hasattr(Module, key)):
                setattr(self, key, value)

    def __getitem__(self, name: str) -> Kernel:
        wanted = name.replace(" ", "")
        for key, kernel in self.kernels.items():
            if wanted in (key.replace(" ", ""), kernel.name.replace(" ", "")):
                return kernel
        spelt = names.plain(name)
        alike = [kernel for kernel in self.kernels.values() if names.plain(kernel.name) == spelt]
        if len(alike) == 1:
            return alike[0]
        raise KeyError(self._missing(name))

    def __getattr__(self, name: str) -> Kernel:
        raise AttributeError(name if name.startswith("_") else self._missing(name))

    def __repr__(self) -> str:
        host = f"; host code: {', '.join(self.functions)}" * bool(self.functions)
        return f"<module of kernels: {', '.join(self.kernels) or 'none'}{host}>"

    @functools.cached_property
    def variables(self) -> Variables:
        """Its `__constant__` and `__device__` variables, by name, to set and to read.

        A kernel that is itself called `variables` takes this name.
        """
        self._variables = Variables(self)
        return self._variables

    @functools.cached_property
    def sass(self) -> str:
        """The machine code of every kernel."""
        with tempfile.TemporaryDirectory() as folder:
            cubin = Path(folder) / "kernel.cubin"
            cubin.write_bytes(self._artifacts.cubin)
            return toolchain.run_tool("cuobjdump", "--dump-sass", cubin)

    def _warnings(self) -> str:
        return diagnostics.warnings(self.log, self._artifacts.files)

    def _missing(self, name: str) -> str:
        if name in self.functions:
            return f"{name} is host code, not a kernel: it is module.functions[{name!r}]"
        listed = (
            ", ".join(f"[{names.brief(key)!r}]" for key in self.kernels) or "no __global__ function"
        )
        if re.search(rf"\b{re.escape(name)}\s*\(", self.source) and "<<<" in self.source:
            listed += '. Python can call a host function only if it is declared extern "C"'
        return (
            f"{self._name} has no single kernel named {name!r}; it has {listed}. A template "
            "exists only once it is instantiated: `template __global__ void f<int>(int*);`"
        )

    @functools.cached_property
    def _program(self) -> emulator.Program:
        return emulator.Program(self.ptx, self._artifacts.files)

    def _load(self, index: int) -> Any:
        if index not in self._loaded:
            capability = devices.gpu_capability(index)
            if not self._arch.runs_on(capability):
                raise ValueError(
                    f"{self._name} was compiled for {self.arch}, which this sm_{capability} GPU "
                    "cannot run. Put the tensors on the CPU to run it in the emulator."
                )
            self._loaded[index] = driver.load(self._artifacts, self._arch, index)
            if self._variables is not None:
                self._variables._copy_to(self._loaded[index], index)
        return self._loaded[index]
