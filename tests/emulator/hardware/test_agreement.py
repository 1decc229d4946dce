"""The emulator against a GPU's recorded answers; see docs/emulator-agreement.md."""

import functools
import itertools
import json
import re

import numpy as np
import pytest
import torch

import fa_kernels as fa
from tests.emulator.hardware import cases, instructions


@functools.cache
def recorded(name):
    path = cases.FOLDER / "recorded" / name
    return json.loads(path.read_text()) if path.suffix == ".json" else dict(np.load(path))


# These use the approximate instructions, whose last bits the emulator does not reproduce.
ULPS = {"softmax": ("i4", 4), "libm<float>": ("i4", 4), "libm<double>": ("i8", 2)}


@pytest.mark.parametrize("name", cases.RESULTS)
def test_results(name):
    dtype, ulps = ULPS.get(name, ("u1", 0))
    ours, theirs = cases.RESULTS[name].run("cpu"), recorded("results.npz")[name]
    assert ours.size == theirs.size > 0
    assert np.abs(ours.view(dtype).astype("i8") - theirs.view(dtype)).max() <= ulps


@pytest.fixture(scope="module")
def answers():
    """The emulator's and the GPU's, by opcode."""
    theirs = recorded("instructions.npz")
    assert theirs["opcodes"].tolist() == instructions.OPCODES
    ours = instructions.run("cpu")
    return {op: (ours[op], bits) for op, bits in zip(ours, theirs["bits"], strict=True)}


APPROXIMATE = [each for each in instructions.OPCODES if re.search("approx|full", each)]
ANOTHER_NAN = ("neg.f64", "cvt.ftz.f64.f32", "cvt.rna.tf32.f32")


@pytest.mark.parametrize("opcode", [op for op in instructions.OPCODES if op not in APPROXIMATE])
def test_instructions_agree_bit_for_bit(answers, opcode):
    same = np.equal(*answers[opcode])
    if opcode in ANOTHER_NAN:
        type = instructions.types_of(opcode)[0]
        ours, theirs = (instructions.as_floats(bits, type) for bits in answers[opcode])
        same |= (ours.isnan() & theirs.isnan()).numpy()
    assert same.all()


@pytest.mark.parametrize("opcode", APPROXIMATE)
def test_approximate_instructions_agree_within_the_manuals_bounds(answers, opcode):
    type = instructions.types_of(opcode)[0]
    ours, theirs = (instructions.as_floats(bits, type) for bits in answers[opcode])
    info = torch.finfo(ours.dtype)
    rtol, atol = 2 * info.eps, info.tiny * info.eps
    if opcode.startswith(("sin", "cos")):  # The manual promises nothing for large angles.
        small = instructions.as_floats(instructions.samples(type, 0), type).abs() <= torch.pi
        ours, theirs, atol = ours[small], theirs[small], 2**-20.5
    elif opcode.startswith("lg2"):
        atol = 2**-22
    elif opcode.startswith("tanh"):
        rtol = max(rtol, 2**-11)
    elif opcode.endswith("ftz.f64"):
        rtol = 2**-19  # Only the upper word is computed.
    torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)


# Where the counters differ, as (the emulator's, Nsight Compute's).
DIFFERENCES = {
    # ptxas expands division and square roots into FMAs.
    "norms": {"flops": (1408, 2176)},
    "softmax": {"flops": (7380, 10380), "divergent_branches": (18, 15)},
    # It turns short branches into predicates.
    "transpose_naive": {"divergent_branches": (50, 0)},
    "sum_interleaved": {"divergent_branches": (12, 0)},
    "sum_sequential": {"divergent_branches": (12, 0)},
    "prefix_sum": {"divergent_branches": (5, 0)},
    "bitonic_sort": {"divergent_branches": (205, 100)},
    # It merges neighbouring loads.
    "matmul_tiled": {"shared_load_wavefronts": (2048, 1536)},
    # Nsight Compute counts neither atomics nor cp.async as shared stores. A cp.async whose
    # destinations lie apart fetches each sector twice.
    "histogram": {"shared_store_wavefronts": (20, 4), "shared_store_conflicts": (8, 0)},
    "matrix_rows: stride 1": {"shared_store_wavefronts": (4, 0)},
    **{
        f"matrix_rows: stride {stride}": {
            "global_load_sectors": (16, 32),
            "shared_store_wavefronts": (wavefronts, 0),
            "shared_store_conflicts": (wavefronts - 4, 0),
        }
        for stride, wavefronts in ((2, 8), (8, 32), (9, 4))
    },
}
METRICS = {
    "global_load_sectors": ["ld sectors"],
    "global_store_sectors": ["st sectors", "atom sectors", "red sectors"],
    "shared_load_wavefronts": ["ld wavefronts"],
    "shared_store_wavefronts": ["st wavefronts"],
    "shared_load_conflicts": ["ld conflicts"],
    "shared_store_conflicts": ["st conflicts"],
    "flops": ["fadd", "fmul", "dadd", "dmul", *["ffma", "dfma"] * 2],
    "divergent_branches": ["divergent"],
}


@pytest.mark.parametrize("name", cases.COUNTED)
def test_counters(name):
    measured = recorded("counters.json")[name]
    with fa.profile() as profile:
        cases.COUNTED[name].run("cpu")
    compared = {counter: parts for counter, parts in METRICS.items() if parts[0] in measured}
    assert len(compared) >= 6
    for counter, parts in compared.items():
        theirs = sum(measured[part] for part in parts)
        expected = DIFFERENCES.get(name, {}).get(counter, (theirs, theirs))
        assert (getattr(profile, counter), theirs) == expected, counter


# What compute-sanitizer does not look for, or lets pass.
ONLY_THE_EMULATOR_FINDS = {
    "overrun_shared: into the next array": "out of bounds",
    "overrun_local": "out of bounds",
    "histogram: no second barrier": "race",
    "increment: in global memory": "race",
    "half_filled": "uninitialised",
    "conditional_barrier: 32 of 64": "divergent barrier",
}
ONLY_THE_SANITIZER_FINDS = {"early_return"}
KINDS = {
    "memcheck": ("out of bounds", "misaligned"),
    "racecheck": ("race", "missing wait"),
    "synccheck": ("divergent barrier",),
}


@pytest.mark.parametrize(("tool", "name"), [(t, n) for t in cases.FAULTS for n in cases.FAULTS[t]])
def test_faults(tool, name):
    theirs, ours = recorded("faults.json")[name], None
    try:
        cases.FAULTS[tool][name].run("cpu")
    except fa.KernelFault as fault:
        ours = fault.kind
    if theirs is None:
        assert ours == ONLY_THE_EMULATOR_FINDS.get(name)
    else:
        assert name not in ONLY_THE_EMULATOR_FINDS
        assert ours in ((None,) if name in ONLY_THE_SANITIZER_FINDS else KINDS[tool])


def test_occupancy():
    table = dict(recorded("occupancy.json"))
    del table["made by"]
    launches = list(itertools.product(table.pop("threads"), table.pop("dynamic shared bytes")))
    assert len(table) > 15
    for kernel, blocks in table.items():
        registers, static = map(int, re.findall(r"\d+", kernel))
        ours = [fa.occupancy(90, threads, registers, static + extra) for threads, extra in launches]
        assert [each.blocks for each in ours] == blocks, kernel
