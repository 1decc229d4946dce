"""The GPU back end: loads compiled code and launches it through the CUDA driver."""

import contextlib
import ctypes
import functools
import math
import os
import platform
import struct
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver as cuda

from fa_kernels import cache
from fa_kernels.emulator import native
from fa_kernels.errors import KernelFault
from fa_kernels.jit import printing, toolchain
from fa_kernels.jit.architectures import Arch
from fa_kernels.jit.build import Artifacts
from fa_kernels.jit.signature import Signature

Dim3 = tuple[int, int, int]

_FAULTS = {
    cuda.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS: "out of bounds",
    cuda.CUresult.CUDA_ERROR_MISALIGNED_ADDRESS: "misaligned",
    cuda.CUresult.CUDA_ERROR_ASSERT: "assertion",
    cuda.CUresult.CUDA_ERROR_ILLEGAL_INSTRUCTION: "trap",
    cuda.CUresult.CUDA_ERROR_LAUNCH_FAILED: "trap",
}
_PORTABLE_CLUSTER = 8  # Blocks. Larger clusters need an opt-in.
_printing = threading.Lock()

# The structs of launcher.cpp.
_DRIVER = (
    "cuCtxGetCurrent",
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuTensorMapEncodeTiled",
    "cuLaunchKernel",
)
_pack_shape = struct.Struct("<Q7I").pack


def _check(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returns after its status."""
    status = result[0]
    if status:
        text = cuda.cuGetErrorString(status)[1].decode()
        if status in _FAULTS:
            raise KernelFault(
                f"the GPU reports: {text}. CUDA is unusable until Python restarts. Run the kernel "
                "on CPU tensors, and the emulator will name the thread and the line.",
                _FAULTS[status],
            )
        raise RuntimeError(f"the CUDA driver reports {status.name}: {text}")
    return result[-1]


@functools.cache
def _primary_context(index: int) -> Any:
    _check(cuda.cuInit(0))
    return _check(cuda.cuDevicePrimaryCtxRetain(_check(cuda.cuDeviceGet(index))))


@contextlib.contextmanager
def _on_device(index: int) -> Iterator[None]:
    _check(cuda.cuCtxPushCurrent(_primary_context(index)))
    try:
        yield
    finally:
        cuda.cuCtxPopCurrent()


def load(artifacts: Artifacts, arch: Arch, index: int) -> Any:
    """Load a module on GPU `index`: its cubin if that fits, else its PTX."""
    toolchain.check_driver()
    fits = torch.cuda.get_device_capability(index)[0] == arch.capability // 10
    with _on_device(index):
        image = artifacts.cubin if fits else artifacts.ptx.encode() + b"\0"
        return _check(cuda.cuModuleLoadData(image))


class Function:
    """One kernel on one GPU."""

    def __init__(
        self,
        module: Any,
        signature: Signature,
        index: int,
        max_shared: int,
        prints: bool,
        cooperative: bool,
    ) -> None:
        self._index, self.prints = index, prints
        self.stream = functools.partial(torch._C._cuda_getCurrentRawStream, index)
        with _on_device(index):
            self.handle = _check(cuda.cuModuleGetFunction(module, signature.entry.encode()))
            attribute = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _check(cuda.cuFuncSetAttribute(self.handle, attribute, max_shared))
            if math.prod(signature.cluster) > _PORTABLE_CLUSTER:
                attribute = (
                    cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
                )
                _check(cuda.cuFuncSetAttribute(self.handle, attribute, 1))
        driver, context = _driver_for(index, cooperative), int(_primary_context(index))
        self.packed = pack_function(driver, context, int(self.handle), signature)
        self._launch = functools.partial(_launcher_library().launch, self.packed)

    def launch(self, grid: Dim3, block: Dim3, shared_bytes: int, parameters: bytes) -> None:
        """Queue the kernel on torch's current stream. Tensor maps come from `map_describer`."""
        (x, y, z), (a, b, c) = grid, block
        shape = _pack_shape(self.stream(), x, y, z, a, b, c, shared_bytes)
        if self.prints:
            self._launch_and_print(shape, parameters)
        elif status := self._launch(shape, parameters):
            _check((cuda.CUresult(status),))

    def _launch_and_print(self, shape: bytes, parameters: bytes) -> None:
        with torch.cuda.device(self._index), _on_device(self._index):
            waits = not torch.cuda.is_current_stream_capturing()
            with _device_output_through_python() if waits else contextlib.nullcontext():
                _check((cuda.CUresult(self._launch(shape, parameters)),))
                if waits:
                    _check(cuda.cuCtxSynchronize())


def pack_driver(entry_points: Sequence[Any], capability: int) -> bytes:
    """The `Driver` of launcher.cpp, for a GPU of that compute capability."""
    addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in entry_points]
    return struct.pack("<6Q", *addresses, 100 <= capability < 130)


def _driver_for(index: int, cooperative: bool = False) -> bytes:
    major, minor = torch.cuda.get_device_capability(index)
    return pack_driver(_entry_points(cooperative), 10 * major + minor)


def pack_function(driver: bytes, context: int, handle: int, signature: Signature) -> bytes:
    """The `Function` of launcher.cpp. `driver` comes from `pack_driver`."""
    parameters = signature.parameters
    size = sum(p.offset + p.size for p in parameters[-1:])
    function = driver + struct.pack("<2Q2I", context, handle, size, len(parameters))
    return function + b"".join(
        struct.pack("<2I", p.offset, p.type == "CUtensorMap_st") for p in parameters
    )


@functools.cache
def _entry_points(cooperative: bool = False) -> list[Any]:
    """A cooperative launch takes the arguments of an ordinary one, and ignores the last."""
    library = ctypes.CDLL("libcuda.so.1")
    names = (*_DRIVER[:-1], "cuLaunchCooperativeKernel") if cooperative else _DRIVER
    return [library[name] for name in names]


@functools.cache
def _launcher_library() -> ctypes.CDLL:
    source = Path(__file__).with_name("launcher.cpp")
    flags = "-std=c++17", "-O2", "-shared", "-fPIC"

    def build(folder: Path) -> None:
        native.compile_library("the launcher", source, folder / "launcher.so", flags)

    key = cache.digest(
        "launcher", platform.machine(), *platform.libc_ver(), *flags, source.read_bytes()
    )
    return ctypes.CDLL(str(cache.entry(key, build) / "launcher.so"))


@contextlib.contextmanager
def _device_output_through_python() -> Iterator[None]:
    """The driver writes a kernel's printf to file descriptor 1, which a notebook does not show."""
    libc = ctypes.CDLL(None)
    with _printing, tempfile.TemporaryFile() as captured:
        sys.stdout.flush()
        libc.fflush(None)
        saved = os.dup(1)
        os.dup2(captured.fileno(), 1)
        try:
            yield
        finally:
            libc.fflush(None)
            os.dup2(saved, 1)
            os.close(saved)
            captured.seek(0)
            printing.write(captured.read().decode(errors="replace"))


@functools.cache
def map_describer(
    itemsize: int, kind: str, box: tuple[int, ...], swizzle: int
) -> Callable[..., bytes]:
    """A function of (address, *dims, *strides), as in `Geometry`, that packs a `Description`."""
    head = map_head(itemsize, kind, box, swizzle)
    return functools.partial(struct.Struct(f"<{map_format(len(box))}").pack, head)


def map_format(rank: int) -> str:
    """How `struct` packs a `Description` from its `map_head`, address, dims and strides."""
    return f"32s{2 * rank}Q"


def map_head(itemsize: int, kind: str, box: tuple[int, ...], swizzle: int) -> bytes:
    """The fields of a `Description` that are the same for all tensors."""
    name = {"f16": "FLOAT16", "bf16": "BFLOAT16", "f32": "FLOAT32"}.get(kind, f"UINT{8 * itemsize}")
    span = f"{swizzle}B" if swizzle else "NONE"
    return struct.pack(
        f"<3I{len(box)}I",
        getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{name}"),
        len(box),
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{span}"),
        *box,
    )


def map_in_memory(description: bytes, index: int) -> torch.Tensor:
    """The tensor map that `map_describer` has described, in the memory of GPU `index`."""
    place = ctypes.create_string_buffer(description, 128)
    with _on_device(index):
        status = _launcher_library().encode_in_place(_driver_for(index), place)
    _check((cuda.CUresult(status),))
    return torch.frombuffer(place, dtype=torch.uint8).to(torch.device("cuda", index))


def read_variable(module: Any, symbol: str, index: int) -> bytes:
    """The bytes of a loaded module's variable, once the GPU has finished its work."""
    with _on_device(index):
        _check(cuda.cuCtxSynchronize())
        _, address, size = found = cuda.cuModuleGetGlobal(module, symbol.encode())
        data = ctypes.create_string_buffer(_check(found))
        _check(cuda.cuMemcpyDtoH(ctypes.addressof(data), address, size))
    return data.raw


def write_variable(module: Any, symbol: str, data: bytes, index: int) -> None:
    """Set a variable's first bytes, after the work so far and before any later work."""
    with _on_device(index):
        _check(cuda.cuCtxSynchronize())
        found = cuda.cuModuleGetGlobal(module, symbol.encode())
        _check(found)
        source = ctypes.create_string_buffer(data)
        _check(cuda.cuMemcpyHtoD(found[1], ctypes.addressof(source), len(data)))
        _check(cuda.cuCtxSynchronize())


def lasting_zero(index: int) -> torch.Tensor:
    """An int32 on GPU `index`, in memory of the driver's that is never freed.

    torch's allocator might take it from the pool of a CUDA graph, where nothing may outlast a call.
    """
    with _on_device(index):
        address = int(_check(cuda.cuMemAlloc(4)))
    layout = {"shape": (1,), "typestr": "<i4", "data": (address, False), "version": 2}
    memory = SimpleNamespace(__cuda_array_interface__=layout)
    return torch.as_tensor(memory, device=torch.device("cuda", index)).zero_()


def clock_khz(index: int) -> int:
    """A GPU's highest clock. torch must have used that GPU already."""
    attribute = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLOCK_RATE
    return int(_check(cuda.cuDeviceGetAttribute(attribute, _check(cuda.cuDeviceGet(index)))))
