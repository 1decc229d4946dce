"""ptxas's report of what a kernel uses."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Resources:
    """What one kernel takes of an SM."""

    registers: int  # Per thread.
    spill_bytes: int  # Stores of registers that did not fit, to local memory.
    stack_bytes: int  # Local memory per thread: spills, and arrays indexed at run time.
    shared_bytes: int  # Static shared memory per block; the launch adds the dynamic part.

    def __str__(self) -> str:
        return (
            f"{self.registers} registers, {self.spill_bytes} bytes spilled, "
            f"{self.stack_bytes} bytes of stack, {self.shared_bytes} bytes of static shared memory"
        )


def parse(log: str, entry: str) -> Resources:
    """The resources of the kernel `entry`, from the output of `ptxas -v`."""
    report = log.partition(f"Compiling entry function '{entry}'")[2].split("Compiling entry")[0]

    def number(unit: str) -> int:
        match = re.search(rf"(\d+) {unit}", report)
        return int(match[1]) if match else 0

    return Resources(
        registers=number("registers"),
        spill_bytes=number("bytes spill stores"),
        stack_bytes=number("bytes stack frame"),
        shared_bytes=number("bytes smem"),
    )
