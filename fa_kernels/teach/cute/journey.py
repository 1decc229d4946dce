"""Follow one element through a kernel's trace: global memory, a bank, a lane and a register."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from fa_kernels import jit
from fa_kernels.emulator.trace import Kind, Space, Trace, lanes
from fa_kernels.teach import style
from fa_kernels.teach.svg import Canvas

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_ROWS = 6


class Hop(NamedTuple):
    """One instruction that moves the element. `address` is a byte offset in shared memory."""

    step: str  # "global load", "shared store" or "shared load"
    opcode: str
    line: str
    thread: int  # The thread that has the element afterwards, or that stored it.
    address: int | None = None
    register: int | None = None  # Which of the 32-bit registers that the instruction fills.
    byte: int = 0  # Where the element starts in that register.
    supplier: int | None = None  # For ldmatrix, the lane that gave the row's address.

    @property
    def bank(self) -> int | None:
        return None if self.address is None else self.address // 4 % 32


@dataclass(repr=False)
class Journey:
    """The hops of one element in the first block that loads it. A notebook draws them."""

    name: str
    block: int
    itemsize: int
    hops: list[Hop] = field(default_factory=list)

    def _words(self, hop: Hop) -> str:
        who = f"thread {hop.thread} (warp {hop.thread // 32}, lane {hop.thread % 32})"
        if hop.step == "shared store":
            return f"{who} puts it at byte {hop.address} of shared memory, in bank {hop.bank}"
        if hop.register is None:
            return f"{who} asks for it; no register is involved"
        half = f", {'high' if hop.byte else 'low'} half" if self.itemsize == 2 else ""
        given = f"lane {hop.supplier} names its row; " * (hop.supplier is not None)
        return f"{given}{who} gets it in register {hop.register}{half}"

    def _repr_svg_(self) -> str:
        canvas = Canvas(f"The journey of {self.name}, in block {self.block}")
        for number, hop in enumerate(self.hops[:_MOST_ROWS]):
            y, stored = number * 96, hop.step == "shared store"
            colour = style.GLOBAL if hop.step == "global load" else style.REGISTER
            colour = style.SHARED if stored else colour
            canvas.rect(0, y, 96, 72, style.tint(colour), radius=6, label=hop.step)
            if number and hop.step != self.hops[number - 1].step:
                canvas.arrow(48, y - 23, 48, y - 1)
            canvas.text(110, y + 8, self._words(hop))
            canvas.text(110, y + 26, hop.opcode, size=10, mono=True, colour=style.MUTED)
            canvas.text(110, y + 40, hop.line[:100], size=10, mono=True, colour=style.MUTED)
            canvas.text(110, y + 62, "bank" if stored else "lane", size=10, colour=style.MUTED)
            for place in range(32):
                lit = place == (hop.bank if stored else hop.thread % 32)
                fill = style.tint(colour, 0.6) if lit else style.EMPTY
                canvas.rect(142 + 18 * place, y + 53, 17, 18, fill, label=place, size=9)
        if len(self.hops) > _MOST_ROWS:
            canvas.caption = f"{len(self.hops) - _MOST_ROWS} more hops are in .hops"
        if not any(hop.step == "shared store" for hop in self.hops):
            canvas.caption += "\nThis block never stores the element, unchanged, in shared memory."
        return canvas._repr_svg_()

    def __repr__(self) -> str:
        return "\n".join([f"{self.name}:", *(f"  {self._words(hop)}" for hop in self.hops)])


def follow(launch: Any, *arguments: Any, of: torch.Tensor, at: Sequence[int]) -> Journey:
    """Run `launch(*arguments)` in the emulator, on copies, and follow the element `of[at]`.

    `launch` is `kernel[grid, block]`, and `of` one of the arguments. The element is given a bit
    pattern that no other has, and followed for as long as it keeps it: not through a conversion.
    """
    position = next((i for i, argument in enumerate(arguments) if argument is of), None)
    if position is None:
        raise ValueError("`of` must be one of the tensors passed to the kernel")
    at = (at,) if isinstance(at, int) else tuple(at)
    if len(at) != of.ndim or not all(0 <= i < n for i, n in zip(at, of.shape, strict=True)):
        raise IndexError(f"{list(at)} is not an element of a tensor of shape {tuple(of.shape)}")
    copies = [_copy(a) if isinstance(a, torch.Tensor) else a for a in arguments]
    marker = _mark(copies[position], at, [c for c in copies if isinstance(c, torch.Tensor)])
    with jit.profile(trace=True) as profile:
        launch(*copies)
    trace = profile.trace
    element = copies[position][at].data_ptr()
    buffer = next(b for b in trace.buffers if b.host <= element < b.host + b.nbytes)
    name = f"{buffer.name}{list(at)}"
    return _journey(trace, name, buffer.address + element - buffer.host, marker)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU copy with the same strides, which the kernel may have been told."""
    storage = tensor.untyped_storage().clone().cpu()
    empty = torch.empty(0, dtype=tensor.dtype)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _mark(tensor: torch.Tensor, at: tuple[int, ...], others: list[torch.Tensor]) -> bytes:
    """Give the element the bits of a finite number that no argument holds, and return them."""
    bits = tensor.view(_BITS[tensor.itemsize])
    alike = [t.view(bits.dtype).flatten() for t in others if t.itemsize == tensor.itemsize]
    unused = np.setdiff1d(np.arange(1, 2 ** min(8 * tensor.itemsize, 14)), torch.cat(alike).numpy())
    if not len(unused):
        raise ValueError("every marker value is in use: follow an element of smaller tensors")
    bits[at] = int(unused[0])
    return int(unused[0]).to_bytes(tensor.itemsize, "little")


def _journey(trace: Trace, name: str, address: int, marker: bytes) -> Journey:
    accesses, itemsize = trace.accesses, len(marker)
    active = lanes(accesses["mask"])
    starts, widths = accesses["address"].astype(np.int64), accesses["width"][:, None]

    def touching(space: Space, kind: Kind, target: int) -> list[tuple[int, int, int]]:
        """(access, lane, byte within the lane's part) wherever the marker moves at `target`."""
        chosen = ((accesses["space"] == space) & (accesses["kind"] == kind))[:, None] & active
        found = np.argwhere(chosen & (starts <= target) & (target < starts + widths)).tolist()
        places = [(index, lane, target - int(starts[index, lane])) for index, lane in found]
        return [place for place in places if holds(*place)]

    def holds(index: int, lane: int, byte: int) -> bool:
        return accesses["data"][index, lane, byte : byte + itemsize].tobytes() == marker

    def hop(step: str, index: int, lane: int, **details: Any) -> Hop:
        access = accesses[index]
        thread = 32 * int(access["warp"]) + lane
        return Hop(
            step, trace.opcodes[access["op"]], trace.lines[access["line"]].text, thread, **details
        )

    if not (loads := touching(Space.GLOBAL, Kind.LOAD, address)):
        why = "within the trace's limit: use a smaller problem" if trace.truncated else "at all"
        raise ValueError(f"the kernel does not load {name} {why}")
    block = int(min(accesses["block"][index] for index, _, _ in loads))
    here = accesses["block"] == block
    timed: list[tuple[int, Hop]] = []
    for index, lane, byte in loads:
        if not here[index]:
            continue
        load, order = hop("global load", index, lane), int(accesses["order"][index])
        if not load.opcode.startswith("cp.async"):
            load = load._replace(register=byte // 4, byte=byte % 4)
        timed.append((order, load))
        stores = here & (accesses["space"] == Space.SHARED) & (accesses["kind"] == Kind.STORE)
        stores &= (accesses["warp"] == accesses["warp"][index]) & (accesses["order"] >= order)
        for store in np.flatnonzero(stores & active[:, lane]).tolist():
            bytes_held = range(0, int(accesses["width"][store]), itemsize)
            if (byte_held := next((b for b in bytes_held if holds(store, lane, b)), None)) is None:
                continue
            place = int(starts[store, lane]) + byte_held
            timed.append(
                (int(accesses["order"][store]), hop("shared store", store, lane, address=place))
            )
            for read, reader, part in touching(Space.SHARED, Kind.LOAD, place):
                if here[read]:
                    plain = hop("shared load", read, reader, address=place)
                    timed.append((int(accesses["order"][read]), _received(plain, part)))
            break
    timed.sort(key=lambda pair: pair[0])
    return Journey(name, block, itemsize, list(dict.fromkeys(hop for _, hop in timed)))


def _received(read: Hop, byte: int) -> Hop:
    """Who ends up with the element that lies `byte` bytes into what a lane's address covers."""
    if not read.opcode.startswith("ldmatrix"):
        return read._replace(register=byte // 4, byte=byte % 4)
    # Lane 8i + r names row r of matrix i. In register i, lane 4r + c/2 then holds (r, c).
    supplier = read.thread % 32
    row, column = supplier % 8, byte // 2
    if ".trans" in read.opcode:
        row, column = column, row
    thread = read.thread - supplier + 4 * row + column // 2
    return read._replace(
        thread=thread, register=supplier // 8, byte=column % 2 * 2 + byte % 2, supplier=supplier
    )
