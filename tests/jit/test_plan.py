"""Launch plans, the structs that are read from C++, and the launcher's calls into the driver."""

import ctypes
import functools
import struct

import pytest
import torch

from fa_kernels import jit
from fa_kernels.jit import declarations, driver, structs, symbols
from fa_kernels.jit.plan import Launch, LaunchPlan, per_call

SOURCE = """
#include <cstdint>
#include <cuda.h>
struct Range {
  int first, last;  // a comment; with { signs
  __device__ bool has(int i) const { if (i < first) { return false; } return i <= last; }
};
struct Fill {
  static constexpr int kUnused = 3;
  bool on;
  const Range ranges[2];
  float* out;
  double value = 1;
};
extern "C" __global__ void fill(Fill f) {
  int i = blockIdx.x;
  if (f.on && (f.ranges[0].has(i) || f.ranges[1].has(i))) f.out[i] = f.value;
}
extern "C" __global__ void mapped(int n, const __grid_constant__ CUtensorMap map) {}
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / "fill.cu"
    path.write_text(SOURCE)
    return path


@pytest.fixture(scope="module")
def module(source):
    return jit.compile(source)


def test_one_plan_serves_every_length(source, module, device):
    fill, span = (declarations.struct(source, name) for name in ("Fill", "Range"))
    x, n = symbols.given("x", torch.empty(1)), symbols.given("n")
    ranges = span(first=1, last=per_call(min)(n, 2)), span(first=n - 1, last=n)
    argument = fill(on=True, ranges=ranges, out=x, value=n / 2)
    steps = [Launch(module.fill, x.size(0), 1, 0, argument)]
    plan = LaunchPlan(steps, torch.empty(0, device=device).device)
    for length, expected in [(0, []), (2, [1, 1]), (6, [3, 3, 0, 0, 3, 3])]:
        out = torch.zeros(length + 1 if length else 0, device=device)
        plan.run({"x": out, "n": length})
        assert out[1:].tolist() == expected
    with pytest.raises(ValueError, match=r"f.ranges.item1.first.*cannot hold"):
        plan.run({"x": out, "n": 2**40})


def test_a_struct_is_laid_out_as_the_compiler_lays_it_out(source, module):
    layout = structs.layout(declarations.struct(source, "Fill"))
    assert [field.offset for field in layout.fields] == [0, 4, 8, 12, 16, 24, 32]
    assert layout.size == module.fill._signature.parameters[0].size
    with pytest.raises(TypeError, match="Other is neither a number nor a struct"):
        declarations.struct(source, "Other")


@pytest.mark.parametrize("use", [bool, range, lambda n: n == 1, lambda n: max(n, 1)])
def test_a_plan_cannot_depend_on_one_calls_value_by_accident(use):
    with pytest.raises(TypeError, match="per_call"):
        use(symbols.given("n"))


@pytest.mark.parametrize("current", [7, 8])
def test_the_launcher_encodes_maps_and_launches_in_the_kernels_context(module, current):
    calls, word = [], ctypes.c_uint64
    words, small = ctypes.POINTER(word), ctypes.c_uint32

    def function(body, *types):
        return ctypes.CFUNCTYPE(ctypes.c_int, *types)(lambda *x: body(*x) or 0)

    def encode(place, kind, rank, address, dims, strides, box, *_):
        calls.append((address, dims[:rank], strides[: rank - 1], box[:rank]))
        place[0] = 99

    def launch(handle, *rest):
        *shape, parameters = rest
        calls.append((handle, *shape, parameters[0][0] % 2**32, parameters[1][0]))

    entry_points = [
        function(lambda out: out.__setitem__(0, current), words),
        function(lambda context: calls.append(f"push {context}"), word),
        function(lambda out: calls.append("pop"), words),
        function(encode, words, small, small, word, words, words, ctypes.POINTER(small)),
        function(launch, word, *[small] * 7, word, ctypes.POINTER(words)),
    ]
    packer = module.mapped._packer((int, jit.TensorMap))
    described = driver.map_describer(2, "f16", (8, 4, 1), 0)(4096, 64, 5, 1, 128, 3)
    packed = driver.pack_function(
        driver.pack_driver(entry_points, 90), 7, 11, module.mapped._signature
    )
    run = functools.partial(driver._launcher_library().launch, packed)
    assert run(struct.pack("<Q7I", 5, 1, 2, 3, 4, 5, 6, 256), packer.pack([42, described])) == 0
    inside = [(4096, [64, 5, 1], [128, 16], [8, 4, 1]), (11, 1, 2, 3, 4, 5, 6, 256, 5, 42, 99)]
    assert calls == (inside if current == 7 else ["push 7", *inside, "pop"])


@pytest.mark.parametrize(
    ("capability", "rows", "cleared"),
    [(100, 512, True), (120, 1, True), (100, 513, False), (90, 512, False)],
)
def test_bit_85_of_a_small_tensors_map_is_cleared_on_blackwell(capability, rows, cleared):
    """Rows of 128 bytes lie 256 apart, so 512 of them span just under 128 KiB."""
    encode = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(
        lambda place: ctypes.memset(place, 0xFF, 128) and 0
    )
    described = driver.map_describer(2, "f16", (8, 1), 0)(4096, 64, rows, 256)
    place = ctypes.create_string_buffer(described, 128)
    packed = driver.pack_driver([encode] * 5, capability)
    assert driver._launcher_library().encode_in_place(packed, place) == 0
    assert int.from_bytes(place.raw, "little") == 2**1024 - 1 - cleared * 2**85
