"""`kernel="sm90"`: which calls the Hopper kernels take, and with which plan."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

import torch

from fa_kernels.attention import switches, tile_lists
from fa_kernels.attention.problem import Answer, Phase, Plan, Problem, Spec, Tiles
from fa_kernels.attention.sm80.backend import is_decoding
from fa_kernels.attention.sm90 import caches, launch, tuning
from fa_kernels.attention.sm90.tuning import Backward, Forward

_TOO_LARGE = "its summary of this broadcast mask would take far more memory than the mask"


@contextlib.contextmanager
def customized(phase: Phase = "forward", **fields: object) -> Iterator[None]:
    """Inside this block, change fields of the phase's tiling: `with customized(pingpong=False):`.

    It is for experiments, and holds for every thread.
    """
    kind = Forward if phase == "forward" else Backward
    known = [field.name for field in dataclasses.fields(kind) if not field.name.endswith("_dim")]
    if unknown := set(fields) - set(known):
        raise ValueError(f"the {phase} kernel has no switch {unknown.pop()!r}; it has {known}")
    with switches.customized("sm90", phase, fields):
        yield


def _refusal(spec: Spec, phase: Phase) -> str | None:
    if spec.capability is None and spec.kernel is None:
        return "the emulator runs it only for kernel='sm90'"
    if spec.capability not in (None, 90):
        return f"it needs a Hopper GPU (sm_90), and this GPU is sm_{spec.capability}"
    if spec.dtype is not torch.float16 and spec.dtype is not torch.bfloat16:
        return "it takes only float16 and bfloat16"
    if max(spec.head_dim, spec.value_dim) > 256:
        return "it takes only head dims up to 256"
    if phase == "decode" or spec.paged:
        return caches.refusal(spec)
    if spec.mask_dtype not in (None, torch.bool):
        return "it takes no float mask"
    if spec.score_code and spec.score_code.gradients and tuning.backward(spec).paired:
        return "with heads this wide, it gives no gradient to the tensors that score_mod captures"
    return None


def _plan(spec: Spec, phase: Phase, tiling: Forward | Backward, box_rows: int = 0) -> Plan:
    tiling = dataclasses.replace(tiling, **spec.switches("sm90", phase))
    sizes = tiling.block_m, tiling.block_n, tiling.head_dim, 4 * (1 + tiling.consumers)
    tiles = Tiles(*sizes, tiling.shared_bytes, tiling.reason)
    if isinstance(tiling, Forward):
        return Plan(
            tiles, functools.partial(launch.forward, tiling, box_rows=box_rows), zeroed=False
        )
    return Plan(tiles, functools.partial(launch.backward, tiling), zeroed=False)


def _over_a_cache(spec: Spec) -> Answer:
    tiling = next(x for x in tuning.forward(spec) if x.consumers == 2)
    block_n = spec.switches("sm90", "forward").get("block_n", tiling.block_n)
    plans = {rows: _plan(spec, "forward", tiling, rows) for rows in caches.boxes(block_n)}

    def by_layout(problem: Problem) -> Plan | str:
        rows = caches.box_rows(spec, problem, block_n)
        return rows if isinstance(rows, str) else plans[rows]

    return by_layout


class HopperBackend:
    """See `Backend`."""

    name = "sm90"

    def plan(self, spec: Spec, phase: Phase) -> Answer:
        """See `Backend`."""
        if reason := _refusal(spec, phase):
            return reason
        if phase == "decode" or spec.paged:
            return _over_a_cache(spec)
        masked = spec.has("mask")
        if phase == "backward":
            plan = _plan(spec, phase, tuning.backward(spec))
            return (lambda p: _TOO_LARGE if tile_lists.too_large(p) else plan) if masked else plan
        choices = [
            (_plan(spec, phase, tiling), tiling.block_m, speed)
            for tiling, speed in tuning.forward(spec).items()
        ]
        processors = launch.processors_to_plan_for(spec)

        def by_length(problem: Problem) -> Plan | str:
            if spec.kernel is None and is_decoding(spec, problem):
                return "with so few queries, splitting the keys between blocks is faster"
            if masked and tile_lists.too_large(problem):
                return _TOO_LARGE
            queries = problem.seqlen_q
            if spec.packed:
                queries = -(-problem.q.size(0) // (problem.batch or 1))
            return tuning.soonest(choices, problem.batch * spec.heads, queries, processors)

        return by_length


SM90 = HopperBackend()
