"""Cuts the query heads that share a key head into parts, when backward has too few blocks.

One block can sum a whole group's dK and dV in its registers, but with few key heads and short
sequences that leaves SMs idle. Each part then gets a dK and a dV of its own, added up afterwards.
"""

from torch import Tensor

from fa_kernels.attention import arguments
from fa_kernels.attention.problem import Problem
from fa_kernels.jit.plan import Launch, per_call
from fa_kernels.jit.symbols import either

_THREADS, _CHUNK = 256, 8  # Each thread adds up so many columns.


def count_parts(problem: Problem, key_tiles: int, blocks_wanted: int) -> int:
    """The fewest equal parts that give the launch this many blocks, or one for each query head."""
    spec = problem.spec
    if spec.group == 1:
        return 1
    return _fewest(spec.group, problem.batch * spec.kv_heads * key_tiles, blocks_wanted)


@per_call
def _fewest(group: int, blocks: int, blocks_wanted: int) -> int:
    enough = (n for n in range(1, group) if group % n == 0 and n * blocks >= blocks_wanted)
    return next(enough, group)


def partials(problem: Problem, parts: int, zeroed: bool = True) -> tuple[Tensor, Tensor]:
    """The dK and dV for a kernel to fill, with `parts` heads for each key head.

    Packed rows may be in no sequence, so they come `zeroed` unless the kernels see to those rows.
    """
    if problem.spec.group == 1:
        return problem.dk, problem.dv
    zeroed &= problem.spec.packed
    return _partial(problem.dk, parts, zeroed), _partial(problem.dv, parts, zeroed)


def _several(parts: int) -> int:
    """1 if there is more than one part, else 0. A symbol cannot be compared."""
    return per_call(min)(parts - 1, 1)


def _partial(x: Tensor, parts: int, zeroed: bool) -> Tensor:
    """With one part it is `x` itself, and the new tensor has no heads."""
    several = _several(parts)
    new = x.new_zeros if zeroed else x.new_empty
    return either(x, new((*x.shape[:-2], x.size(-2) * parts * several, x.size(-1))), several)


def add_up(problem: Problem, dk: Tensor, dv: Tensor) -> Launch | None:
    """The step that sums the `partials` into the problem's dK and dV."""
    if dk is problem.dk:
        return None
    spec, kind = problem.spec, arguments.struct("groups.cu", "Sum")
    defines = {"ELEMENT": arguments.C_TYPES[spec.dtype]}
    kernel = arguments.compiled("groups.cu", f"sm_{spec.capability or 80}", defines).add_up_parts
    sums = [
        kind(arguments.view(partial), arguments.view(total), width // _CHUNK)
        for partial, total, width in (
            (dk, problem.dk, spec.head_dim),
            (dv, problem.dv, spec.value_dim),
        )
    ]
    batch, keys = (1, *problem.dk.shape[:-2])[-2:]
    threads = batch * keys * (spec.kv_heads * max(x.chunks for x in sums))
    parts = dk.size(-2) // spec.kv_heads
    grid = -(-threads // _THREADS) * _several(parts), 2  # With one part, nothing is launched.
    return Launch(kernel, grid, _THREADS, 0, *sums, batch, keys, spec.kv_heads, parts)
