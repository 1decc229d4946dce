"""Counters and traces."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fa_kernels as fa
from fa_kernels.emulator import Event, Kind, Profile, Space, lanes

TYPES = {
    "char": (torch.int8, 1),
    "short": (torch.int16, 1),
    "float": (torch.float32, 1),
    "double": (torch.float64, 1),
    "float4": (torch.float32, 4),
}


@pytest.fixture(scope="module")
def k(build):
    return build("counted.cu", "sm_80")


def at(profile, comment):
    (counters,) = (found for line, found in profile.lines.items() if comment in line.text)
    return counters


@given(st.integers(0, 40), st.integers(0, 9), st.integers(1, 70))
def test_sectors_bytes_and_flops(k, stride, offset, threads):
    with fa.profile() as p:
        k.strided[1, threads](torch.ones(3000), torch.ones(70), stride, offset)
    touched = {(t // 32, (t * stride + offset) // 8) for t in range(threads)}
    assert at(p, "// load").global_sectors == p.global_load_sectors == len(touched)
    assert at(p, "// store").global_sectors == -(-threads // 8)
    assert (p.global_bytes, p.flops) == (8 * threads, 2 * threads)


def gathered(k, type, index):
    dtype, width = TYPES[type]
    with fa.profile() as p:
        k[f"gather<{type}>"][1, 32](torch.tensor(index).int(), torch.ones(32 * width, dtype=dtype))
    assert p.shared_store_conflicts == 0
    return p.shared_load_wavefronts, p.bank_conflicts


@pytest.mark.parametrize(
    ("type", "stride", "wavefronts", "conflicts"),
    [
        *(("char", 1, 1, 0), ("char", 4, 1, 0), ("char", 32, 8, 7), ("short", 4, 2, 1)),
        *(("float", 0, 1, 0), ("float", 2, 2, 1), ("float", 32, 32, 31), ("float", 33, 1, 0)),
        *(("double", 0, 1, 0), ("double", 1, 2, 0), ("double", 2, 4, 2), ("double", 16, 32, 30)),
        *(("float4", 0, 2, 0), ("float4", 1, 4, 0), ("float4", 8, 32, 28), ("float4", 9, 4, 0)),
    ],
)
def test_bank_conflicts(k, type, stride, wavefronts, conflicts):
    assert gathered(k, type, [t * stride for t in range(32)]) == (wavefronts, conflicts)


@given(st.lists(st.integers(0, 200), min_size=32, max_size=32))
def test_the_busiest_bank_decides(k, index):
    busiest = np.bincount(np.unique(index) % 32).max()
    assert gathered(k, "float", index) == (busiest, busiest - 1)


@pytest.mark.parametrize(("stride", "conflicts"), [(1, 0), (2, 4), (8, 28), (9, 0)])
def test_ldmatrix_and_copies(k, stride, conflicts):
    with fa.profile() as p:
        k.matrix_rows[1, 32](torch.ones(128), torch.ones(32).int(), stride)
    assert (p.shared_load_conflicts, p.shared_store_conflicts) == (conflicts, conflicts)
    assert (p.global_load_sectors, p.barriers) == (16, 1)


@pytest.mark.parametrize(("group", "divergent"), [(1, 4), (16, 4), (32, 0)])
def test_lanes_part_at_a_branch_and_meet_again(k, group, divergent):
    y = torch.zeros(130, dtype=torch.int32)
    with fa.profile() as p:
        k.branch[1, 128](y, group)
    assert p.divergent_branches == divergent
    assert (p.divergence > 0) == bool(divergent)
    assert y[:128].eq(-1).all() and at(p, "together again").global_requests == 4


def test_launches_add_up(k):
    with fa.profile() as p:
        for _ in range(3):
            k.strided[1, 32](torch.ones(32), torch.ones(32), 1, 0)
    assert (p.launches, p.global_sectors) == (3, 24)
    assert sum(line.instructions for line in p.lines.values()) == p.instructions
    assert "24 sectors for 768 bytes in 6 requests" in repr(p)
    with pytest.raises(ValueError, match="trace=True"):
        _ = p.trace


def test_a_trace_follows_the_data(k):
    x = torch.arange(128.0)
    with fa.profile(trace=True) as p:
        k.matrix_rows[1, 32](x, torch.ones(32).int(), 9)
    trace = p.trace
    fetched, stored, loaded, result = trace.accesses
    assert [(each["space"], each["kind"]) for each in (fetched, stored, loaded)] == [
        (Space.GLOBAL, Kind.LOAD),
        (Space.SHARED, Kind.STORE),
        (Space.SHARED, Kind.LOAD),
    ]
    assert fetched["order"] == stored["order"] < loaded["order"]
    assert trace.elements(trace.accesses)[0].tolist() == list(range(0, 128, 4))
    assert trace.buffers[result["buffer"][0]].name == "y"
    assert loaded["address"].tolist() == [144 * lane for lane in range(32)]
    assert loaded["data"].tobytes() == x.numpy().tobytes()
    assert trace.opcodes[loaded["op"]].startswith("ldmatrix")
    assert [Event(kind).name for kind in trace.events["kind"]] == [
        *("COPY_COMMIT", "COPY_WAIT", "BARRIER_ARRIVE", "BARRIER_RELEASE", "EXIT")
    ]
    assert trace.steps["instructions"].sum() == p.instructions
    assert lanes(trace.steps["mask"]).all() and not trace.truncated


def test_a_trace_is_bounded_and_the_counters_are_not(run_ptx):
    p = Profile(trace=True, trace_limit=10)
    body = ".reg .b64 x; .reg .b32 r; ld.param.u64 x, [p0]; ld.global.b32 r, [x];"
    run_ptx(body, np.zeros(1, "u4"), blocks=100, profile=p)
    assert p.trace.truncated and len(p.trace.accesses) == 10 and p.global_requests == 100
