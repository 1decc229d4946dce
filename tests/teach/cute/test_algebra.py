"""tensor-layouts, which the lessons and pictures rely on, against CuTe's compiled C++.

Operations that CuTe can do on run-time values are driven by hypothesis. Those that need static
layouts get seeded random cases, all in one compile.
"""

import random
from math import prod
from pathlib import Path

import pytest
import tensor_layouts as tl
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fa_kernels as fa
from fa_kernels.teach import cute

extents = st.lists(st.integers(1, 6), min_size=3, max_size=3)
strides = st.lists(st.integers(0, 40), min_size=3, max_size=3)
few = settings(max_examples=60)


@pytest.fixture(scope="module")
def module():
    return fa.compile(Path(__file__).with_name("algebra.cu"))


def offsets(layout):
    return [layout(i) for i in range(tl.size(layout))]


def nested(shape, stride):
    return tl.Layout((tuple(shape[:2]), shape[2]), (tuple(stride[:2]), stride[2]))


def compiled(kernel, numbers, *arguments):
    """The offsets that a kernel of algebra.cu lists."""
    device = fa.device()
    out = torch.full((1024,), -1, dtype=torch.int32, device=device)
    kernel[1, 256](torch.tensor(numbers, dtype=torch.int32, device=device), out, *arguments)
    return out[out >= 0].tolist()


@few
@given(extents, strides, st.integers(0, 99))
def test_evaluation_sizes_and_swizzles(module, shape, stride, offset):
    layout, sizes = nested(shape, stride), torch.zeros(2, dtype=torch.int32, device=fa.device())
    assert compiled(module.evaluate, shape + stride, sizes) == offsets(layout)
    assert sizes.tolist() == [tl.size(layout), tl.cosize(layout)]
    swizzled = cute.parse(f"Sw<2,1,3> o {offset} o {layout}")
    assert compiled(module.swizzle, [*shape, *stride, offset]) == offsets(swizzled)


@few
@given(st.lists(st.integers(0, 3), min_size=3, max_size=3), strides, st.data())
def test_composition_by_powers_of_two_is_pointwise_in_both(module, bits, stride, data):
    shape = [2**n for n in bits]
    skipped = data.draw(st.integers(0, sum(bits)))
    inner = tl.Layout(2 ** data.draw(st.integers(0, sum(bits) - skipped)), 2**skipped)
    outer = nested(shape, stride)
    truth = [outer(index) for index in offsets(inner)]
    assert offsets(tl.compose(outer, inner)) == truth
    assert compiled(module.compose, shape + stride, inner.shape, inner.stride) == truth


@few
@given(extents, strides, st.integers(1, 4), st.integers(1, 4))
def test_ragged_tilings_round_up_in_both(module, shape, stride, rows, columns):
    shape = [extent + 1 for extent in shape]  # A mode of extent 1 may be given any stride.
    divided = tl.zipped_divide(tl.Layout(tuple(shape[:2]), tuple(stride[:2])), (rows, columns))
    assert compiled(module.divide, shape + stride, rows, columns) == offsets(divided)


def test_an_illegal_composition_is_refused_by_python_and_wrong_in_dynamic_cpp(module):
    outer = nested([4, 6, 1], [6, 1, 0])
    with pytest.raises(tl.LayoutError):
        tl.compose(outer, tl.Layout(6, 1))
    assert compiled(module.compose, [4, 6, 1, 6, 1, 0], 6, 1) == offsets(outer)[:4]


def cpp(value):
    if isinstance(value, tl.Layout):
        return f"Layout<{cpp(value.shape)}, {cpp(value.stride)}>"
    if isinstance(value, tuple):
        return f"tuple<{', '.join(map(cpp, value))}>"
    return f"Int<{value}>"


def shuffled(rng, shape):
    """A compact layout with its modes laid out in a random order."""
    order = rng.sample(range(len(shape)), len(shape))
    return tl.Layout(
        tuple(shape),
        tuple(prod(shape[j] for j in order[: order.index(i)]) for i in range(len(shape))),
    )


def static_cases(rng):
    """One legal case of each operation: (its name in C++, the Python function, the arguments)."""
    a, b = (shuffled(rng, rng.choices([2, 3, 4], k=2)) for _ in range(2))
    cube = shuffled(rng, rng.choices([2, 3, 4, 5], k=3))
    binary = shuffled(rng, rng.choices([2, 4, 8], k=3))
    tile = tl.Layout(rng.choice([2, 4]), rng.choice([1, 2]))
    gappy = tl.Layout(cube.shape[:2], cube.stride[:2])
    return [
        ("coalesce", tl.coalesce, (cube,)),
        ("complement", tl.complement, (gappy, 2 * tl.size(cube))),
        ("right_inverse", tl.right_inverse, (cube,)),
        ("composition", tl.compose, (binary, shuffled(rng, [2, 4]))),
        ("logical_divide", tl.logical_divide, (binary, tile)),
        ("zipped_divide", tl.zipped_divide, (shuffled(rng, [8, 24]), (tile, tl.Layout(3, 2)))),
        ("blocked_product", tl.blocked_product, (a, b)),
        ("raked_product", tl.raked_product, (a, b)),
    ]


def test_static_operations_agree(capsys):
    cases = [case for seed in range(6) for case in static_cases(random.Random(seed))]
    calls = [f"{name}({', '.join(cpp(x) + '{}' for x in args)})" for name, _, args in cases]
    body = "".join(f'print(decltype({call}){{}}); print("\\n");\n' for call in calls)
    source = (
        f"#include <cute/layout.hpp>\nusing namespace cute;\n__global__ void all() {{\n{body}}}"
    )
    cute.run(fa.compile(source).all)
    lines = capsys.readouterr().out.splitlines()
    for call, (_, function, args), line in zip(calls, cases, lines, strict=True):
        got, want = cute.parse(line), function(*args)
        assert offsets(got) == offsets(want), call
        assert tl.product_each(tl.as_tuple(got.shape)) == tl.product_each(
            tl.as_tuple(want.shape)
        ), call
