"""Scalar PTX instructions, applied to edge cases and random bits by one generated kernel."""

import functools
import itertools

import numpy as np
import torch

import fa_kernels as fa
from fa_kernels.emulator.decode import forms

SAMPLES = 256
_PATTERNS = """
add|sub|min|max|div|rem|mul.lo|mul.hi|mad.hi s16|u32|s32|u64|s64
mul.wide|mad.wide s16|u32|s32
add.sat|sub.sat|mad.hi.sat|abs|neg|sad|mul24.lo|mul24.hi|mad24.lo|min.relu s32
add|max u16x2|s16x2
popc|clz|brev|bfi|shl b32|b64
bfind|bfind.shiftamt|bfe|shr u32|s32|s64
shf.l|shf.r|bmsk wrap|clamp b32
szext wrap|clamp u32|s32
prmt.b32|prmt.b32.f4e|prmt.b32.b4e|prmt.b32.rc8|prmt.b32.ecl|prmt.b32.ecr|prmt.b32.rc16
dp4a|dp2a.lo|dp2a.hi u32|s32 s32
add|mul|fma|div|rcp|sqrt rn|rz|rm|rp f32|f64
add|mul|fma|div|sqrt rn.ftz.f32
add|fma rn.sat.f32
abs|neg|min|max f32|ftz.f32|f64|f16|bf16x2
min.NaN|max.xorsign.abs f32|f16x2
copysign f32|f64
add|sub|mul|fma rn f16|f16x2|bf16|bf16x2
fma.rn.relu|fma.rn.sat|mul.rn.ftz f16
rcp|sqrt|rsqrt|lg2|ex2|div approx|approx.ftz f32
div.full.f32|tanh.approx.f32|sin.approx.f32|cos.approx.f32
rcp.approx.ftz.f64|rsqrt.approx.ftz.f64|rsqrt.approx.f64
tanh.approx.f16|ex2.approx.f16x2|ex2.approx.ftz.bf16|tanh.approx.bf16x2
setp eq|ne|lt|geu|nan f32|ftz.f32|f16
set.le.u32.f64|set.gt.f32.s32|set.ltu.f16x2.f16x2|set.eq.u32.bf16x2|slct.u32.s32|slct.ftz.u32.f32
testp finite|normal|subnormal f32
cvt rn|rz|rm|rp f16.f32|f16.f64|bf16.f32|f32.f64|f32.s32|f32.u64|f64.s64|f16.s32
cvt rni|rzi|rmi|rpi s32.f32|u64.f32|f32.f32|s32.f64
cvt.rzi u32.f32|s64.f32|u16.f32|s8.f32|u32.f64|s64.f64|u64.f64|s16.f64
cvt.rzi s32.f16|u16.f16|s64.f16|s32.bf16
cvt f32.f16|f32.bf16|f64.f32|f64.f16|ftz.f64.f32|sat.f32.f32|rn.ftz.f32.f64|rn.bf16.f16|rn.f16.bf16
cvt rn|rz|rn.relu|rn.satfinite f16x2.f32|bf16x2.f32
cvt rna|rn|rz tf32.f32
cvt rn.satfinite e4m3x2.f32|e5m2x2.f32|e4m3x2.f16x2
cvt.rn.f16x2 e4m3x2|e5m2x2
cvt sat.u8.s32|sat.s16.u32|sat.s32.s64|s64.s16|u32.s8|u16.u64
"""
OPCODES = [
    ".".join(parts)
    for line in _PATTERNS.split("\n")[1:-1]
    for parts in itertools.product(*(part.split("|") for part in line.split()))
]
_FLOATS = {"f16": torch.half, "bf16": torch.bfloat16, "f32": torch.float, "f64": torch.double}
_FLOATS["tf32"] = torch.float


@functools.cache
def types_of(opcode):
    """The result's type, then the sources'."""
    for operands in range(2, 6):
        try:
            return [arg.type for arg in forms.decode(opcode, (1,) * operands).args]
        except forms.UnknownForm:
            continue
    raise ValueError(opcode)


def as_floats(bits, type):
    """Results in 64-bit words as float64, or None if the type is no float."""
    if (dtype := _FLOATS.get(type.removesuffix("x2"))) is None:
        return None
    values = torch.from_numpy(bits.astype(f"u{forms.bits(type) // 8}"))
    return values.view(dtype)


@functools.cache
def samples(type, position):
    """Twelve edge cases crossed with one another, then random bits and random small numbers."""
    rng, width = np.random.RandomState(position), forms.bits(type)
    bits = rng.randint(0, 2**64, SAMPLES, "u8") >> np.uint64(64 - width)
    if dtype := _FLOATS.get(type.removesuffix("x2")):
        info = torch.finfo(dtype)
        edges = [0, -0.0, 1, -1, 0.5, 2.5, np.inf, -np.inf, np.nan, info.max, info.tiny / 4, 65520]
        known = torch.tensor(
            [*edges, *rng.randint(-(2**40), 2**40, 64) / 2**37], dtype=torch.double
        )
        known = (
            known.to(dtype).numpy(force=True)
            if dtype != torch.bfloat16
            else known.to(dtype).view(torch.int16).numpy()
        )
        known = known.view(f"u{known.itemsize}").astype("u8")
        known[8] = 2 ** (info.bits - 1) - 1  # One NaN, whatever the host makes of it.
        known |= np.roll(known, 1) << np.uint64(16) if type.endswith("x2") else np.uint64(0)
    else:
        edges = [0, 1, 2, 31, 32, 33, 64, 255, 2**width - 1, 2**width - 2, 2 ** (width - 1)]
        known = np.array([*edges, 2 ** (width - 1) - 1, *rng.randint(0, 70, 64).tolist()], "u8")
    index = np.arange(144)
    bits[:144], bits[-64:] = (
        known[(index, index // 12, index // 5, index // 7)[position] % 12],
        known[12:],
    )
    return bits


def _statement(number, opcode):
    lines, names = [], "dabce"[: len(types_of(opcode))]
    for k, (name, type) in enumerate(zip(names, types_of(opcode), strict=True)):
        width = max(16, forms.bits(type))
        lines.append(f".reg .{'pred' if type == 'pred' else f'b{width}'} {name};")
        if k:
            lines.append(f"ld.global.b{width} {name}, [%0+{8 * SAMPLES * (4 * number + k - 1)}];")
    lines.append(f"{opcode} {', '.join(names)};")
    result, to = types_of(opcode)[0], f"[%1+{8 * SAMPLES * number}]"
    store = (
        f"@d st.global.b8 {to}, 1;"
        if result == "pred"
        else f"st.global.b{forms.bits(result)} {to}, d;"
    )
    return f'asm volatile("{{ {" ".join(lines)} {store} }}" :: "l"(x), "l"(y));'


def run(device):
    """Each opcode's results, as 64-bit words."""
    body = "\n".join(itertools.starmap(_statement, enumerate(OPCODES)))
    head = "__global__ void all(long long* x, long long* y) { x += threadIdx.x, y += threadIdx.x;"
    x = np.zeros((len(OPCODES), 4, SAMPLES), "u8")
    for row, opcode in zip(x, OPCODES, strict=True):
        for position, type in enumerate(types_of(opcode)[1:]):
            row[position] = samples(type, position)
    y = torch.zeros(len(OPCODES), SAMPLES, dtype=torch.int64).to(device)
    kernel = fa.compile(f"{head}\n{body}\n}}", "sm_90a").all
    kernel[1, SAMPLES](torch.from_numpy(x.view("i8")).to(device), y)
    return dict(zip(OPCODES, y.cpu().numpy().view("u8"), strict=True))
