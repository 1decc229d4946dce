"""What is read from the emulator's trace: one element's journey, and a pipeline's timeline."""

from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fa_kernels as fa
from fa_kernels.teach import cute
from fa_kernels.teach.cute.pipeline import spans


@pytest.fixture(scope="module")
def module():
    return fa.compile(Path(__file__).with_name("journeys.cu"), arch="sm_80")


@settings(max_examples=40)
@given(st.integers(0, 31), st.integers(0, 7), st.booleans(), st.booleans())
def test_the_element_is_in_the_register_that_follow_names(module, row, column, is_async, transpose):
    device = fa.device(needs="sm80")
    x = torch.arange(256, device=device).view(32, 8).half()
    registers = torch.zeros(32, 4, 2, device=device, dtype=torch.half)
    arguments = (x, registers, is_async, transpose)
    journey = cute.follow(module.to_registers[1, 32], *arguments, of=x, at=(row, column))
    assert not registers.any() and x[row, column] == 8 * row + column  # It worked on copies.

    module.to_registers[1, 32](*arguments)
    load, store, read = journey.hops
    assert (load.thread, load.register) == (row, None if is_async else column // 2)
    assert store.bank == (12 * row + 4 + column // 2) % 32
    assert read.supplier == 31 - row
    assert registers[read.thread, read.register, read.byte // 2] == x[row, column]


def test_equal_values_and_a_reused_buffer_do_not_mislead(module):
    x, y = torch.ones(2, 256)
    journey = cute.follow(module.reverse[2, 64], x, y, of=x, at=(133,))
    assert journey.block == 1
    steps = [(hop.step, hop.thread) for hop in journey.hops]
    assert steps == [("global load", 5), ("shared store", 5), ("shared load", 58)]
    assert "warp 1, lane 26" in repr(journey) and "bank 5" in journey._repr_svg_()


def test_elements_that_cannot_be_followed(module):
    x, y = torch.ones(256), torch.ones(256)
    launch = module.reverse[1, 64]
    with pytest.raises(ValueError, match=r"does not load x\[200\]"):
        cute.follow(launch, x, y, of=x, at=(200,))
    with pytest.raises(IndexError, match="shape"):
        cute.follow(launch, x, y, of=x, at=(256,))
    with pytest.raises(ValueError, match="one of the tensors"):
        cute.follow(launch, x, y, of=x.clone(), at=(0,))


def test_each_tile_is_in_flight_while_the_two_before_it_are_read(module):
    with fa.profile(trace=True) as profile:
        module.three_stages[1, 32](torch.ones(160), torch.ones(160), 5)
    _, found = spans(profile.trace, 3)
    reads = [span for span in found if span.doing == "read"]
    assert [(span.tile, span.stage) for span in reads] == [(tile, tile % 3) for tile in range(5)]
    for flight in (span for span in found if span.doing == "in flight"):
        overlapped = [read.tile for read in reads if flight.start < read.start < flight.end]
        assert overlapped == list(range(max(flight.tile - 2, 0), flight.tile))
    assert "read 4" in cute.timeline(profile.trace, 3)._repr_svg_()


def test_a_kernel_without_a_pipeline_has_no_timeline(module):
    with fa.profile(trace=True) as profile:
        module.reverse[1, 64](torch.ones(128), torch.ones(128))
    with pytest.raises(ValueError, match=r"no cp\.async"):
        cute.timeline(profile.trace, 1)
