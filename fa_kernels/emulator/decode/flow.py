"""Control flow and register lifetimes."""

from typing import NamedTuple

import numpy as np

from fa_kernels.emulator.decode.ptx import Statement

_BRANCHES = frozenset({"bra", "bra.uni", "brx.idx", "brx.idx.uni"})
_ENDS = _BRANCHES | {"ret", "ret.uni", "exit"}


class BasicBlock(NamedTuple):
    """Statements [start, end). If `falls`, control may go on to statement `end`."""

    start: int
    end: int
    falls: bool


def ordered_blocks(statements: list[Statement]) -> list[BasicBlock]:
    """The reachable blocks, each after those that lead to it, and each loop in one piece.

    The core runs the lanes at the lowest program counter first. In this order, lanes that a branch
    has parted meet again where their paths join, as on the hardware. nvcc's order does not do that.
    """
    jumps = {
        i: each.scope.destinations(each.opcode, each.operands) if each.opcode in _BRANCHES else []
        for i, each in enumerate(statements)
        if each.opcode in _ENDS
    }
    starts = sorted({0, *(i + 1 for i in jumps), *(to for each in jumps.values() for to in each)})
    blocks = {
        start: BasicBlock(start, end, end - 1 not in jumps or bool(statements[end - 1].guard))
        for start, end in zip(starts, starts[1:], strict=False)  # noqa: RUF007
    }
    successors = {
        start: sorted({*jumps.get(block.end - 1, ()), *[block.end] * block.falls})
        for start, block in blocks.items()
    }
    order = _reverse_postorder(successors)
    rank = {start: i for i, start in enumerate(order)}
    predecessors: dict[int, list[int]] = {start: [] for start in order}
    for start in order:
        for to in successors[start]:
            predecessors[to].append(start)
    loops: dict[int, list[int]] = {start: [] for start in order}  # Enclosing heads, outer first.
    for head in order:
        inside: set[int] = set()
        pending = [latch for latch in predecessors[head] if rank[latch] >= rank[head]]
        while pending:
            start = pending.pop()
            if start not in inside and rank[start] > rank[head]:
                inside.add(start)
                loops[start].append(rank[head])
                pending += predecessors[start]
    return [blocks[start] for start in sorted(order, key=lambda b: (*loops[b], rank[b]))]


def _reverse_postorder(successors: dict[int, list[int]]) -> list[int]:
    order, seen, path = [], {0}, [(0, list(successors[0]))]
    while path:
        start, left = path[-1]
        if not left:
            order.append(start)
            path.pop()
        elif (to := left.pop()) not in seen:
            seen.add(to)
            path.append((to, list(successors[to])))
    return order[::-1]


def allocate(
    registers: np.ndarray, at: np.ndarray, defines: np.ndarray, block: np.ndarray, wide: list[bool]
) -> tuple[np.ndarray, int]:
    """Each register's slot, and the number of slots.

    Mention i is of `registers[i]`, by instruction `at[i]`, and overwrites it if `defines[i]`.
    `block` gives each instruction's basic block. PTX names a new register for nearly every result;
    those that live within one block share slots, which keeps a warp in the host's cache.
    """
    count = len(wide)
    first, last, first_read = (
        np.full(count, len(block) - 1),
        np.zeros(count, int),
        np.full(count, -1),
    )
    first[registers[::-1]] = at[::-1]
    last[registers] = at
    first_read[registers[~defines][::-1]] = at[~defines][::-1]
    local = (
        (block[first] == block[last]) & (first_read != first) & np.isin(np.arange(count), registers)
    )
    sizes = np.where(local, 0, 1 + np.array(wide, int))
    slots = np.cumsum(sizes) - sizes
    total = int(sizes.sum())
    shared = np.flatnonzero(local)
    times = np.concatenate([2 * first[shared], 2 * last[shared] + 1])
    events = np.concatenate([shared, ~shared])[np.argsort(times, kind="stable")]
    free: tuple[list[int], list[int]] = ([], [])
    assigned = slots.tolist()
    for register in events.tolist():
        if register < 0:
            free[wide[~register]].append(assigned[~register])
        elif free[wide[register]]:
            assigned[register] = free[wide[register]].pop()
        else:
            assigned[register] = total
            total += 1 + wide[register]
    return np.array(assigned, np.int64), total
