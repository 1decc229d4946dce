"""The emulator back end: gives tensors device addresses, and runs the PTX on their memory."""

import abc
import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from fa_kernels import emulator
from fa_kernels.jit import printing
from fa_kernels.jit.arguments import Packer
from fa_kernels.jit.driver import Dim3
from fa_kernels.jit.progress import Progress

if TYPE_CHECKING:
    from fa_kernels.jit.kernel import Kernel

_ALLOCATION_SPACING = 1 << 40  # No overrun, however long, lands in another tensor.

# Not per thread: autograd runs a backward pass on a thread of its own.
profiles: list[emulator.Profile] = []


@contextlib.contextmanager
def profile(trace: bool = False, *, keep_going: bool = False) -> Iterator[emulator.Profile]:
    """Count what the kernels launched inside the block do: sectors, bank conflicts, FLOPs, ...

    The counts come from the emulator, so kernels on CUDA tensors run there, on copies, and their
    results are copied back. `trace=True` also keeps each access, for pictures. With
    `keep_going=True` a launch goes on past the faults that it can survive, and `findings` lists
    them. Of nested blocks, the innermost counts.
    """
    with counting(emulator.Profile(trace=trace, keep_going=keep_going)) as counters:
        yield counters


@contextlib.contextmanager
def counting(counters: emulator.Profile) -> Iterator[emulator.Profile]:
    profiles.append(counters)
    try:
        yield counters
    finally:
        profiles[:] = [other for other in profiles if other is not counters]


class Launch(NamedTuple):
    """A launch in the emulator, as an estimate sees it."""

    kernel: "Kernel"
    program: emulator.Program
    grid: Dim3
    block: Dim3
    shared_bytes: int
    cluster: Dim3 | None
    memory: object  # What keeps its buffers alive; None if their owner may free them.


class Estimator(emulator.Profile, abc.ABC):
    """As the innermost profile, it brings every launch to the emulator, and takes it over."""

    @abc.abstractmethod
    def estimate(self, launch: Launch, run: Callable[..., None]) -> None: ...


def run(launch: Launch, parameters: bytes, buffers: list[emulator.Buffer], **options: Any) -> None:
    """Launch as the innermost profile asks. `options` are `emulator.Program.launch`'s."""
    signature, program = launch.kernel._signature, launch.program
    arguments = signature.entry, launch.grid, launch.block, launch.shared_bytes, parameters, buffers
    start = functools.partial(program.launch, *arguments, cluster=launch.cluster, **options)
    innermost = profiles[-1] if profiles else None
    if isinstance(innermost, Estimator):
        return innermost.estimate(launch, start)
    with Progress(f"Emulating {signature.short_name}", "block") as progress:
        start(profile=innermost, progress=progress.update)


@dataclass
class _Allocation:
    """The memory behind arguments that may alias, from `start` to `end` in their own addresses."""

    start: int
    end: int
    views: dict[int, torch.Tensor]


def _span(tensor: torch.Tensor) -> int:
    """The bytes from a view's first element to the end of its last."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def _allocations(tensors: dict[int, torch.Tensor]) -> list[_Allocation]:
    """Group by storage; storages overlap when they wrap one NumPy array. In argument order."""
    found: list[_Allocation] = []
    for slot, tensor in sorted(tensors.items(), key=lambda t: t[1].untyped_storage().data_ptr()):
        storage = tensor.untyped_storage()
        start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        if found and start < found[-1].end:
            found[-1].end = max(found[-1].end, end)
            found[-1].views[slot] = tensor
        else:
            found.append(_Allocation(start, end, {slot: tensor}))
    return sorted(found, key=lambda allocation: min(allocation.views))


@contextlib.contextmanager
def _in_host_memory(allocation: _Allocation) -> Iterator[int]:
    """What to add to an address in `allocation` to find those bytes on the host."""
    views = list(allocation.views.values())
    if not views[0].is_cuda:
        yield 0
        return
    first = min(view.data_ptr() for view in views)
    last = max(view.data_ptr() + _span(view) for view in views)
    storage = views[0].untyped_storage()
    whole = torch.empty(0, dtype=torch.uint8, device=views[0].device).set_(storage)
    used = whole[first - storage.data_ptr() : last - storage.data_ptr()]
    copy = used.cpu()
    yield copy.data_ptr() - first
    used.copy_(copy)


@contextlib.contextmanager
def buffers_of(
    tensors: dict[int, torch.Tensor], names: Sequence[str]
) -> Iterator[dict[int, emulator.Buffer]]:
    """The tensors as the emulator sees them, for one launch. Their keys index `names`."""
    for slot, x in tensors.items():
        room = x.untyped_storage().nbytes() - x.storage_offset() * x.element_size()
        if x.numel() and _span(x) > room:
            raise ValueError(
                f"the storage of `{names[slot]}` has been freed or shrunk, and no longer holds its "
                f"{tuple(x.shape)} elements; pass a tensor that has its values"
            )
    buffers: dict[int, emulator.Buffer] = {}
    with contextlib.ExitStack() as stack:
        for number, allocation in enumerate(_allocations(tensors), start=1):
            to_host = stack.enter_context(_in_host_memory(allocation))
            for slot, view in allocation.views.items():
                buffers[slot] = emulator.Buffer(
                    name=names[slot],
                    address=number * _ALLOCATION_SPACING + view.data_ptr() - allocation.start,
                    host=view.data_ptr() + to_host,
                    nbytes=_span(view),
                    itemsize=view.element_size(),
                )
        yield buffers


def launch(
    kernel: "Kernel",
    shape: tuple[Dim3, Dim3, int],
    packer: Packer,
    values: list[Any],
    tensors: dict[int, torch.Tensor],
    resident_blocks: int,
) -> None:
    """Run one kernel to its end. `shape` is (grid, block, shared bytes)."""
    with contextlib.ExitStack() as stack:
        buffers = stack.enter_context(buffers_of(tensors, [field.name for field in packer.fields]))
        for slot in packer.pointers:  # On a GPU, too, an empty tensor's address is null.
            values[slot] = buffers[slot].address if slot in buffers and buffers[slot].nbytes else 0
        for slot in packer.maps + packer.map_pointers:
            g = values[slot].geometry
            values[slot] = emulator.encode_tensor_map(
                buffers[slot].address,
                g.itemsize,
                g.dims,
                g.strides,
                g.box,
                g.swizzle,
                g.kind,
            )
        # Each in an allocation of its own, after the tensors'. `held` keeps their bytes alive.
        held = {slot: ctypes.create_string_buffer(values[slot]) for slot in packer.map_pointers}
        for slot, encoded in held.items():
            values[slot] = (len(tensors) + 1 + slot) * _ALLOCATION_SPACING
            name, host = f"the tensor map {packer.fields[slot].name}", ctypes.addressof(encoded)
            buffers[len(values) + slot] = emulator.Buffer(name, values[slot], host, 128, 1)
        on_cpu = not any(tensor.is_cuda for tensor in tensors.values())
        run(
            Launch(
                kernel, kernel.module._program, *shape, None, (kernel, tensors) if on_cpu else None
            ),
            packer.pack(values),
            [buffer for _, buffer in sorted(buffers.items()) if buffer.nbytes],
            resident_blocks=resident_blocks,
            output=printing.write,
        )
