"""Builds the C++ core at first use, and loads it."""

import contextlib
import ctypes
import functools
import os
import platform
import re
import shutil
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path

from fa_kernels import cache
from fa_kernels.emulator.isa import CORE, Launch
from fa_kernels.errors import CompileError

_FLAGS = (
    *("-std=c++17", "-O2", "-ftree-vectorize", "-march=native", "-shared", "-fPIC", "-w"),
    *("-fvisibility=hidden", "-fno-strict-aliasing", "-fwrapv"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
)
_lock = threading.Lock()


def _forget_lock() -> None:
    """A process forked during the build has no thread that would release the lock."""
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_lock)


def prepare() -> None:
    """Build and load the core, if that has not happened yet. Any thread may call this."""
    core()


def core() -> ctypes.CDLL:
    """The loaded core."""
    with _lock:
        return _load()


@functools.cache
def vector_routines() -> dict[str, int]:
    """The numbers of the routines in core/vector.cpp, by name."""
    routines: dict[str, int] = {}
    while name := core().vector_routine(len(routines)):
        routines[name.decode()] = len(routines)
    return routines


@functools.cache
def _load() -> ctypes.CDLL:
    sources = [path.read_bytes() for path in sorted(CORE.glob("*.[ch]pp"))]
    folder = cache.entry(cache.digest("emulator", processor(), *_FLAGS, *sources), _build)
    library = ctypes.CDLL(str(folder / "core.so"))
    machine, u64 = ctypes.c_void_p, ctypes.c_uint64
    for name, result, *arguments in (
        ("vector_routine", ctypes.c_char_p, ctypes.c_uint32),
        ("create", machine, ctypes.POINTER(Launch)),
        ("destroy", None, machine),
        ("advance", ctypes.c_uint8, machine, u64),
        ("blocks_done", u64, machine),
        ("work_done", u64, machine),
        ("undo", None, ctypes.c_char_p, u64),
        ("last_pc", ctypes.c_uint32, machine),
        ("still_tracing", ctypes.c_bool, machine),
        ("read_output", u64, machine, ctypes.c_uint8, ctypes.POINTER(ctypes.c_void_p)),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def processor() -> str:
    """What a build depends on, beside its sources: machines may share a cache folder."""
    features = []
    with contextlib.suppress(OSError):
        features = re.findall(r"(?m)^(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text())
    return " ".join([platform.machine(), *platform.libc_ver(), *features[:1]])


def _build(folder: Path) -> None:
    compile_library("the emulator's core", CORE / "core.cpp", folder / "core.so", _FLAGS)


def compile_library(what: str, source: Path, library: Path, flags: Sequence[str]) -> None:
    """Build a shared library from C++. `what` is its name in messages."""
    compiler = shutil.which("g++")
    if compiler is None:
        raise CompileError(
            f"{what} is built with g++, which is not on PATH. Install it, for "
            "example with `apt install g++` or `conda install -c conda-forge gxx`"
        )
    command = [compiler, str(source), *flags, "-o", str(library)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise CompileError(f"g++ could not build {what}:\n{done.stderr[:2000]}", done.stderr)
