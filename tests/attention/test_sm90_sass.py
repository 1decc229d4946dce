"""The machine code of the Hopper kernels.

Several lines of their source do nothing but steer ptxas. If a new ptxas takes no notice, results
stay right and the kernels only get slower, so no other test would fail.
"""

import itertools
import re
from types import SimpleNamespace

import pytest
import torch

from fa_kernels import jit
from fa_kernels.attention import arguments
from fa_kernels.attention.sm90 import tuning


def spec(head_dim, value_dim):
    plain = {"rules": (), "dropout_p": 0, "has": lambda tensor: False}
    return SimpleNamespace(head_dim=head_dim, value_dim=value_dim, **plain)


def built(tiling):
    """With the types that test_sm90.py uses, so that the builds are shared."""
    element = arguments.C_TYPES[torch.float16 if tiling.head_dim == 64 else torch.bfloat16]
    return arguments.compiled(tiling.source, "sm_90a", tuning.macros(tiling) | {"ELEMENT": element})


def instructions(tiling):
    module = built(tiling)
    forward = isinstance(tiling, tuning.Forward)
    kernel = module.attention_forward if forward else module.attention_backward
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([^;]*);", kernel.sass)


def tilings(*widths):
    return [x for w in widths for x in (*tuning.forward(spec(*w)), tuning.backward(spec(*w)))]


def name(tiling):
    sizes = tiling.head_dim, tiling.value_dim, tiling.block_m, tiling.block_n
    return "-".join(map(str, (type(tiling).__name__, *sizes)))


@pytest.mark.full
@pytest.mark.parametrize("tiling", tilings(*tuning.WIDTHS), ids=name)
def test_every_tiling_fits_and_keeps_its_multiplies_asynchronous(tiling):
    assert tiling.shared_bytes <= jit.limits("sm_90").shared_per_block
    module = built(tiling)
    assert "wgmma.mma_async" in module.ptx
    assert "serialized" not in module.log and "setmaxnreg" not in module.log
    if isinstance(tiling, tuning.Backward):  # Spilling the descriptors would take over 200 bytes.
        assert max(map(int, re.findall(r"(\d+) bytes spill stores", module.log))) < 64


@pytest.mark.parametrize(
    "tiling", [*tilings((64, 64), (128, 128)), tuning.backward(spec(256, 256))], ids=name
)
def test_the_steps_of_a_product_follow_each_other_closely(tiling):
    """No spill lies between them, and no descriptor has to be fetched from a lane with R2UR."""
    code = instructions(tiling)
    steps = [i for i, line in enumerate(code) if line.startswith("HGMMA")]
    pairs = [(i, j) for i, j in itertools.pairwise(steps) if "gsb0" not in code[i]]
    assert pairs
    for i, j in pairs:
        first = int(re.search(r"gdesc\[UR(\d+)", code[j])[1])
        slow = ("LDL", "STL", *(f"R2UR UR{n}," for n in range(first, first + 4)))
        assert not [line for line in code[i:j] if line.startswith(slow)]


def test_the_exponentials_run_before_the_wait_for_the_output():
    (tiling,) = tuning.forward(spec(128, 128))
    code = "\n".join(instructions(tiling))
    steps = [step.split("DEPBAR.LE gsb0, 0x0") for step in code.split("DEPBAR.LE gsb0, 0x1")[1:]]
    per_softmax = tiling.block_n // 2
    softmaxes = [[part.count("MUFU.EX2") // per_softmax for part in step] for step in steps]
    # In the loop, the short cut has a wait of its own; a guessed and an exact softmax share the
    # next. A job's first step has only the exact one.
    assert softmaxes == [[1, 2, 0], [1, 0, 0]]


def test_the_forward_loop_keeps_its_scale_in_a_uniform_register():
    """If ptxas gives that up, it also works out each buffer's address in every lane."""
    (tiling,) = tuning.forward(spec(128, 128))
    scaled = [line for line in instructions(tiling) if re.match(r"FFMA .*UR\d+, -R", line)]
    assert len(scaled) >= tiling.block_n // 2


@pytest.mark.parametrize("width", [64, 128])
def test_backward_leaves_the_address_of_its_atomics_alone(width):
    """Writing that register would stop the warp until the atomics have left the SM."""
    code = "\n".join(instructions(tuning.backward(spec(width, width))))
    last_atomic = r"REDG\.E\.ADD\.F32x4[^\n]*\[R(\d+)\.64[^\n]*\n(?!REDG)"
    found = re.findall(last_atomic + r"(.*?)(DEPBAR.LE gsb0, 0x0|PHASECHK)", code, re.DOTALL)
    # In the loop over steps, the atomics are followed by the wait for dK and dV.
    ((register, until_the_wait),) = [(r, lines) for r, lines, end in found if "DEPBAR" in end]
    assert not re.search(rf"^\S+ R{register},", until_the_wait, re.MULTILINE)
