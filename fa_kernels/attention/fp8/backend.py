"""Which FP8 calls `cuda/fp8_forward.cu` takes, with which tiles, and its launches."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fa_kernels import jit
from fa_kernels.attention import arguments, rules, schedule, switches
from fa_kernels.attention.problem import Answer, Phase, Plan, Problem, Spec, Tiles
from fa_kernels.attention.sm90 import launch, tuning
from fa_kernels.jit.plan import Launch, per_call

_SOURCE = "fp8_forward.cu"
_MAX_HEAD_DIM = 256
_SLAB_BYTES = 128  # of a row of Q or K
_RULES = {"Softcap", "Alibi"}
_TRANSPOSE_WAVES = 32  # blocks for each SM, from which on a block may transpose several tiles
_PRETRANSPOSE_FROM = 3072  # queries that see a key, on average
_MANY_KEYS = 4096  # that a query sees; up to here, what a job costs beyond its tiles shows
_FLAGS = "pingpong", "pretranspose", "lazy_rescale"


@dataclass(frozen=True)
class Tiling:
    """The macros of the kernel, and the length of its segments."""

    head_dim: int
    value_dim: int
    consumers: int  # warpgroups of 64 queries
    block_n: int
    stages: int = 4  # buffers of K, and of V
    q_stages: int = 2
    pingpong: bool = False  # warpgroups take turns at the Tensor Cores
    pretranspose: bool = False  # an earlier kernel transposes all of V
    lazy_rescale: bool = True  # weights are first tried with the references as they are
    segment: int = 1024  # at most so many keys, in whole tiles, are summed in the Tensor Cores

    persistent = True

    @property
    def block_m(self) -> int:
        """Queries of a job."""
        return 64 * self.consumers

    @property
    def shared_bytes(self) -> int:
        """The size of the kernel's `Shared`."""
        k, v = (-(-x // _SLAB_BYTES) * _SLAB_BYTES for x in (self.head_dim, self.value_dim))
        keys = self.stages * self.block_n * (k + (self.value_dim if self.pretranspose else v))
        return self.block_m * (self.q_stages * k + 2 * self.value_dim) + keys + 1024


@contextlib.contextmanager
def customized(**fields: int) -> Iterator[None]:
    """Inside this block, change fields of the `Tiling`: `with customized(segment=4096):`.

    It is for experiments, and holds for every thread.
    """
    known = [field.name for field in dataclasses.fields(Tiling) if not field.name.endswith("_dim")]
    for name, value in fields.items():
        if name not in known:
            raise ValueError(f"the FP8 kernel has no switch {name!r}; it has {known}")
        if not isinstance(value, int) or not (name in _FLAGS or 0 < value < 2**30):
            raise ValueError(f"{name} must be a positive integer below 2**30, not {value!r}")
    with switches.customized("fp8", "forward", fields):
        yield


def tilings(head_dim: int, value_dim: int, many_keys: bool = True) -> dict[Tiling, float]:
    """The tilings to choose from, each with its relative speed.

    Up to head dim 128 the exponentials take at least as long as the multiplies, and more than two
    consumers fill the gaps that two leave.
    """
    k, v = (-(-width // 64) * 64 for width in (head_dim, value_dim))
    if max(k, v) > 128:
        return {Tiling(k, v, 2, 128, stages=2, q_stages=1 if v > 128 else 2, pingpong=True): 1.0}
    if v == 128:
        return {Tiling(k, v, 3, 96): 1.0, Tiling(k, v, 2, 128): 0.88}
    return {
        Tiling(k, v, 3, 128, pingpong=True): 1.0,
        Tiling(k, v, 4, 64): 0.91 if many_keys else 1.05,
        Tiling(k, v, 2, 128, pingpong=True): 0.88,
    }


def compiled(tiling: Tiling, variant: dict[str, object]) -> jit.Module:
    """The two kernels, with the macros of `rules.defines`."""
    fields = dataclasses.asdict(tiling).items()
    macros = {name.upper(): int(x) for name, x in fields if name != "segment"}
    return arguments.compiled(_SOURCE, "sm_90a", macros | variant)


@per_call
def _shares(longest: int, average: int, heads: int, processors: int) -> int:
    """The blocks that transpose one head of one sequence. Lengths here count tiles."""
    return min(longest, max(average, _TRANSPOSE_WAVES * processors // heads, 1))


def _pretranspose(tiling: Tiling, module: jit.Module, p: Problem) -> Generator[Launch, None, Any]:
    """Makes the `fa::Values`, and fills them in."""
    spec, n = p.spec, tiling.block_n
    longest = -(-p.seqlen_k // n)
    tiles = p.k.size(0) // n + p.batch if spec.packed else p.batch * longest
    values = arguments.struct(_SOURCE, "Values")(
        p.v.new_empty((1 + spec.kv_heads * tiles, n * tiling.value_dim), dtype=torch.uint8), tiles
    )
    shares = _shares(longest, tiles // p.batch, p.batch * spec.kv_heads, spec.processors)
    blocks = schedule.count_blocks(p.batch, spec.kv_heads, shares)
    threads, problem = n * tiling.value_dim // 64, arguments.problem_struct(p)
    yield Launch(module.transpose_values, blocks, threads, 0, problem, values, shares)
    return values


def _forward(tiling: Tiling, p: Problem) -> Iterator[Any]:
    spec, n = p.spec, tiling.block_n
    module, problem = compiled(tiling, rules.defines(spec)), arguments.problem_struct(p)
    values = arguments.struct(_SOURCE, "Values")()
    if tiling.pretranspose:
        values = yield from _pretranspose(tiling, module, p)

    row_bytes = -(-(spec.head_dim + spec.value_dim) // spec.group)
    blocks, scheduler = yield from launch.scheduler_for(tiling, p, spec.heads, row_bytes, (p.out,))
    q = launch.rows_map(p.q, tiling.block_m, _SLAB_BYTES)
    k, v = launch.rows_map(p.k, n, _SLAB_BYTES), launch.rows_map(p.v, n, _SLAB_BYTES)
    descales = arguments.struct(_SOURCE, "Descales")
    factors = descales().of._make((p.q_descale, p.k_descale, p.v_descale))
    yield Launch(
        module.attention_forward,
        blocks,
        128 * (1 + tiling.consumers),
        tiling.shared_bytes,
        *(q, k, v, values, launch.rows_map(p.out, 16), problem, scheduler),
        *(descales(factors), max(tiling.segment // n, 1), p.lse),
    )


def _refusal(spec: Spec, phase: Phase) -> str | None:
    if spec.capability not in (None, 90):
        return f"FP8 needs a Hopper GPU (sm_90), and this GPU is sm_{spec.capability}: use bfloat16"
    if phase == "backward":
        return "FP8 has no backward pass"
    if phase == "decode" or spec.paged:
        return "FP8 queries take no block_table; flash_attn_with_kvcache reads an FP8 cache"
    if max(spec.head_dim, spec.value_dim) > _MAX_HEAD_DIM:
        return f"FP8 takes only head dims up to {_MAX_HEAD_DIM}"
    if spec.dropout_p:
        return "FP8 takes no dropout_p"
    if not _RULES.issuperset(spec.rules):
        return "FP8 takes no mask, and no score rule but softcap and ALiBi"
    return None


def _plan(spec: Spec, tiling: Tiling) -> Plan:
    tiling = dataclasses.replace(tiling, **spec.switches("fp8", "forward"))
    registers = tiling.block_n * 5 // 8 + tiling.value_dim // 2
    values = "on a transposed copy of V" if tiling.pretranspose else "transposing each tile of V"
    reason = (
        f"FP8, {values}; {tiling.consumers} consumer warpgroups each keep S, P and O of 64 queries "
        f"in {registers} registers a thread"
    )
    sizes = tiling.block_m, tiling.block_n, tiling.head_dim, 4 * (1 + tiling.consumers)
    tiles = Tiles(*sizes, tiling.shared_bytes, reason)
    return Plan(tiles, functools.partial(_forward, tiling), zeroed=False)


def _plan_by_length(spec: Spec) -> Callable[[Problem], Plan]:
    processors = launch.processors_to_plan_for(spec)
    plans = functools.cache(functools.partial(_plan, spec))

    def best(batch: int, queries: int, keys: int) -> Plan:
        seen = keys  # by a query, on average
        if spec.left >= 0 and spec.right >= 0:
            seen = min(keys, spec.left + spec.right + 1)
        elif spec.banded:
            seen -= min(queries, keys) // 2
        speeds = tilings(spec.head_dim, spec.value_dim, seen > _MANY_KEYS)
        choices = [(tiling, tiling.block_m, speed) for tiling, speed in speeds.items()]
        tiling = tuning.soonest(choices, batch * spec.heads, queries, processors)
        often_read = spec.group * queries * seen >= _PRETRANSPOSE_FROM * max(keys, 1)
        return plans(
            dataclasses.replace(tiling, pretranspose=tiling.value_dim > 128 and often_read)
        )

    def by_length(p: Problem) -> Plan:
        if spec.packed:  # The host knows only the average lengths.
            return best(p.batch, *(-(-x.size(0) // (p.batch or 1)) for x in (p.q, p.k)))
        return best(p.batch, p.seqlen_q, p.seqlen_k)

    return by_length


class Fp8Backend:
    """See `Backend`. To callers it is the FP8 side of `kernel="sm90"`."""

    name = "sm90"

    def plan(self, spec: Spec, phase: Phase) -> Answer:
        """See `Backend`."""
        return _refusal(spec, phase) or _plan_by_length(spec)


SM90_FP8 = Fp8Backend()
