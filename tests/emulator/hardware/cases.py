"""The launches that are run on both the hardware and the emulator."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import fa_kernels as fa
from fa_kernels.jit import TensorMap

FOLDER = Path(__file__).parent
F16, BF16, F32, F64, I32 = torch.half, torch.bfloat16, torch.float, torch.double, torch.int32
# The other tests build these for sm_80 already. A later GPU's driver assembles their PTX.
_AMPERE = ("../ordinary.cu", "../tensor_cores.cu", "../counted.cu", "../findings.cu")


@functools.cache
def module(file):
    return fa.compile((FOLDER / file).resolve(), "sm_80" if file in _AMPERE else "sm_90a")


class Data(NamedTuple):
    """A tensor of zeros, of given values, or of numbers that are the same on every machine."""

    shape: tuple
    dtype: torch.dtype = F32
    scale: float = 0  # Uniform up to this size.
    spread: int = 0  # Then scaled by powers of two, up to this exponent.
    values: tuple = ()
    box: tuple = ()  # If given, it is passed as a TensorMap.
    swizzle: int = 0

    def make(self, seed):
        if self.values:
            return torch.tensor(self.values, dtype=self.dtype)
        rng = np.random.RandomState(seed)
        x = rng.randint(-(2**40), 2**40, self.shape) / 2**40 * self.scale
        x = np.ldexp(x, rng.randint(-self.spread, self.spread + 1, self.shape))
        if not self.dtype.is_floating_point or not self.scale:
            x = np.abs(x) if self.dtype in (I32, torch.uint8) or not self.scale else x
        return torch.from_numpy(x if self.dtype.is_floating_point else x.astype("i8")).to(
            self.dtype
        )


def zeros(*shape, dtype=F32):
    return Data(shape, dtype)


def noise(*shape, dtype=F32, scale=4, spread=0):
    return Data(shape, dtype, scale, spread)


def ints(*values):
    return Data((), I32, values=values)


class Case(NamedTuple):
    file: str
    kernel: str
    shape: tuple
    arguments: tuple

    def run(self, device):
        """Launches it, and returns the tensors that it changed, as bytes."""
        before = {
            i: each.make(i) for i, each in enumerate(self.arguments) if isinstance(each, Data)
        }
        tensors = {i: tensor.to(device, copy=True) for i, tensor in before.items()}
        arguments = [tensors.get(i, each) for i, each in enumerate(self.arguments)]
        for i, tensor in tensors.items():
            if self.arguments[i].box:
                arguments[i] = TensorMap(tensor, self.arguments[i].box, self.arguments[i].swizzle)
        module(self.file)[self.kernel][self.shape](*arguments)
        before, after = ({i: _bytes(x) for i, x in side.items()} for side in (before, tensors))
        changed = [after[i] for i in after if not np.array_equal(after[i], before[i])]
        return np.concatenate([np.zeros(0, "u1"), *changed])


def _bytes(tensor):
    return tensor.cpu().flatten().view(torch.uint8).numpy()


def _cases(file, *rows):
    """Rows are: "kernel" or "kernel: remark", the launch shape, then the arguments."""
    return {
        name: Case(file, name.partition(": ")[0], shape, tuple(rest)) for name, shape, *rest in rows
    }


_LANES = range(32)
_BANK_PATTERNS = {
    "dense": list(_LANES),
    "stride 2": [2 * t for t in _LANES],
    "stride 32": [32 * t for t in _LANES],
    "broadcast": [5] * 32,
    "scattered": np.random.RandomState(0).randint(0, 1024, 32).tolist(),
}
_WIDE_BANK_PATTERNS = {
    "pairs": [t // 2 for t in _LANES],
    "alternate pairs": [t // 4 * 2 + t % 2 for t in _LANES],
    "repeated halves": [t % 16 for t in _LANES],
    "repeated quarters": [t % 8 for t in _LANES],
    "pairs in conflict": [t // 2 * 8 for t in _LANES],
    "mixed pairs": [t // 2 if t < 16 else t // 4 * 2 + t % 2 for t in _LANES],
    "first eight lanes": [t if t < 8 else -1 for t in _LANES],
    "every fourth lane": [-1 if t % 4 else t // 4 for t in _LANES],
}
_BANK_TYPES = {
    "char": torch.int8,
    "short": torch.int16,
    "int": I32,
    "long long": torch.int64,
    "int4": I32,
}
_SQUARE = noise(64, 64), zeros(64, 64), 64
_MATMUL = ((2, 2), (16, 16)), noise(32, 32), noise(32, 32), zeros(32, 32), 32

COUNTED = _cases(
    "everyday.cu",
    ("saxpy", (3, 96), noise(1000), noise(1000), 2.5, 1000),
    ("copy_vectors", (2, 64), noise(512), zeros(512)),
    (
        "gather_halves",
        (2, 64),
        noise(999, dtype=F16),
        noise(128, dtype=I32, scale=999),
        zeros(128, dtype=F16),
    ),
    ("norms", (2, 64), noise(128, 3), zeros(128)),
    ("transpose_naive", ((2, 2), (32, 32)), noise(50, 50), zeros(50, 50), 50),
    ("transpose_tiled", ((2, 2), (32, 32)), *_SQUARE, 32, 0),
    ("transpose_tiled: padded", ((2, 2), (32, 32)), *_SQUARE, 33, 0),
    ("transpose_tiled: swizzled", ((2, 2), (32, 32)), *_SQUARE, 32, 31),
    ("sum_interleaved", (2, 256, 1024), noise(512), zeros(2)),
    ("sum_sequential", (2, 256, 1024), noise(512), zeros(2)),
    ("prefix_sum", (1, 128), noise(128, dtype=I32, scale=99)),
    ("bitonic_sort", (1, 128), noise(128, dtype=I32, scale=999)),
    ("histogram", (2, 128), noise(256, dtype=torch.uint8, scale=255), zeros(64, dtype=I32)),
    ("softmax", (3, 32), noise(3, 100), zeros(3, 100), 100),
    ("stencil", (2, 64), noise(128, dtype=F64), zeros(128, dtype=F64), 128),
    ("matmul_naive", *_MATMUL),
    ("matmul_tiled", *_MATMUL),
    ("mandelbrot", (8, 64), zeros(512, dtype=I32)),
    *(
        (
            f"banks<{type}>: {name}",
            (1, 32),
            ints(*index, *index),
            noise(4352 if type == "int4" else 1088, dtype=dtype, scale=99),
        )
        for type, dtype in _BANK_TYPES.items()
        for name, index in (
            _BANK_PATTERNS | (_WIDE_BANK_PATTERNS if type in ("long long", "int4") else {})
        ).items()
    ),
) | _cases(
    "../counted.cu",
    *(
        (f"strided: {s}, from {at}", (1, 64), noise(640), zeros(64), s, at)
        for s, at in ((1, 3), (3, 0), (9, 1))
    ),
    *(
        (f"matrix_rows: stride {s}", (1, 32), noise(128), zeros(32, dtype=I32), s)
        for s in (1, 2, 8, 9)
    ),
    ("branch", (1, 128), zeros(130, dtype=I32), 16),
)

_FRAGMENTS = (
    *(
        "16,16,16,__half,__half,float",
        "32,8,16,__half,__half,__half",
        "8,32,16,__half,__half,float",
    ),
    *("32,8,16,__nv_bfloat16,__nv_bfloat16,float", "16,16,16,signed char,signed char,int"),
    "16,16,8,nvcuda::wmma::precision::tf32,float,float",
)
_INTERLEAVED, _SWIZZLED = 8 << 16 | 16 << 32, 1 << 62 | 64 << 16 | 64 << 32


def _mma(name, depth, dtype, scale, spread):
    a, b = (noise(rows, depth, dtype=dtype, scale=scale, spread=spread) for rows in (16, 8))
    return (
        f"{name}: {scale:g}, 2^{spread}",
        (1, 32),
        a,
        b,
        noise(16, 8, scale=scale**2, spread=spread),
    )


def _wgmma(name, dtype, total, layout=_INTERLEAVED, scale=4):
    bits = noise(16384 // dtype.itemsize, dtype=dtype, scale=scale, spread=3 * (scale == 4))
    return f"wgmma_{name}", (1, 128), bits, noise(4096 // total.itemsize, dtype=total), layout


def _box(columns, swizzle, column, row, mistake=0):
    maps = (Data((20, 40), F32, scale, box=(8, columns), swizzle=swizzle) for scale in (4, 0))
    name = f"box: swizzle {swizzle} at {column}, {row}"
    return name, (1, 64), *maps, zeros(8 * columns), 8 * columns, column, row, mistake


def _box_3d(dtype, row_bytes, swizzle, offset):
    data = Data((4, 7, 72), dtype, 4, box=(3, 5, row_bytes // dtype.itemsize), swizzle=swizzle)
    name = f"box_3d: {dtype}, rows of {row_bytes}, swizzle {swizzle}, offset {offset}"
    return name, (1, 32), data, data, zeros(1024, dtype=I32), 15 * row_bytes, offset


RESULTS = {
    **COUNTED,
    **_cases(
        "../ordinary.cu",
        ("libm<float>", (2, 64), noise(128, scale=40), zeros(18, 128), 128),
        ("libm<double>", (2, 64), noise(128, dtype=F64, scale=40), zeros(18, 128, dtype=F64), 128),
        *(
            (
                f"halves<{name}>",
                (1, 32),
                noise(128, dtype=dtype),
                zeros(128, dtype=dtype),
                zeros(4, dtype=dtype),
            )
            for name, dtype in (("__half2", F16), ("__nv_bfloat162", BF16))
        ),
        ("collatz", (1, 64), zeros(64, dtype=I32), zeros(64, dtype=torch.uint32)),
        ("sort_rows", (1, 40), noise(40, 17, dtype=torch.int16, scale=999), 17),
        ("recursion", (1, 44), zeros(44, dtype=torch.int64), zeros(44, dtype=F64)),
        ("virtual_calls", (1, 70), zeros(70, dtype=I32)),
        ("warp_functions", (1, 32), zeros(9, 32, dtype=I32)),
        ("groups", (1, 128), zeros(3, 128, dtype=I32)),
    ),
    **_cases(
        "../tensor_cores.cu",
        *(_mma("f16_k16", 16, F16, *each) for each in ((1, 0), (1, 6), (1e-4, 4))),
        *(_mma("bf16_k16", 16, BF16, *each) for each in ((1, 8), (1e-20, 3), (4e18, 2))),
        *(
            _mma(*each, 1, 4)
            for each in (("f16_k8", 8, F16), ("tf32_k8", 8, F32), ("tf32_k4", 4, F32))
        ),
        *(
            (
                f"wmma_{name}",
                (1, 32),
                *(noise(512, dtype=each, spread=2) for each in (factor, factor, total)),
                False,
            )
            for name, factor, total in (
                *(("f16", F16, F32), ("f16_sum", F16, F16), ("wide", BF16, F32)),
                *(("tf32", F32, F32), ("f64", F64, F64), ("s8", torch.int8, I32)),
            )
        ),
        (
            "matrix_loads",
            (1, 32),
            noise(256, dtype=torch.int16, scale=999),
            zeros(576, dtype=torch.int16),
        ),
    ),
    **_cases(
        "raw.cu",
        _wgmma("f16", F16, F32),
        _wgmma("f16: 128-byte swizzle, from row 1", F16, F32, _SWIZZLED + 8),
        _wgmma("f16: base offset", F16, F32, _SWIZZLED + 24 + (3 << 49)),
        _wgmma("f16_sum", F16, F16, _SWIZZLED),
        _wgmma("bf16", BF16, F32),
        _wgmma("tf32", F32, F32, _SWIZZLED),
        _wgmma("s8", torch.int8, I32, scale=127),
        _wgmma("e4m3", torch.float8_e4m3fn, F32),
        *(
            (
                f"fragments<{each}>",
                (1, 32),
                noise(1024, dtype=I32, scale=2**31),
                zeros(2048, dtype=I32),
            )
            for each in _FRAGMENTS
        ),
        *(
            _box_3d(*each)
            for each in (
                (F16, 128, 128, 0),
                (BF16, 64, 64, 128),
                (F32, 48, 0, 0),
                (F16, 128, 128, 384),
                (F16, 64, 128, 0),
            )
        ),
        ("sundry", (1, 128), noise(512, dtype=I32, scale=2**31), zeros(1536, dtype=I32), zeros(8)),
        ("exchange", (4, 32), zeros(256, dtype=I32)),
    ),
    **_cases(
        "../hopper.cu",
        *(
            _box(*each)
            for each in ((12, 0, -4, -3), (8, 32, 36, 15), (16, 64, 4, 1), (32, 128, 16, 14))
        ),
        ("ring", (1, 96), noise(7, 64), noise(64), 7, 0),
        ("pair", (4, 64), Data((4, 32), F32, 4, box=(1, 32)), zeros(256), 0),
        ("library_barrier", (1, 64), noise(256), zeros(256)),
    ),
    **_cases(
        "../wgmma_layouts.cu",
        *(
            (
                f"{major}_{swizzle}: A in {'registers' if held else 'shared'}",
                (1, 128, 16384),
                *[noise(4096, dtype=F16)] * 2,
                zeros(4096),
                held,
            )
            for major in ("K", "MN")
            for swizzle in ("INTER", "SW32", "SW64", "SW128")
            for held in (False, True)
        ),
    ),
}

_WORDS = zeros(1024, dtype=I32)
# By the tool of compute-sanitizer that looks for such mistakes. Some of the launches are correct.
FAULTS = {
    "memcheck": _cases(
        "../findings.cu",
        ("copy: correct", (4, 256), noise(1024), zeros(1024), 0),
        ("copy: writes past the end", (4, 256), noise(1024), zeros(1000), 0),
        ("copy: reads before the start", (1, 32), noise(32), zeros(32), -2),
        ("crooked", (1, 1), noise(8), zeros(4)),
        ("overrun_shared: into the next array", (1, 32), zeros(32), 1),
        ("overrun_shared: far", (1, 32), zeros(32), 4000),
        ("dynamic_shared: correct", (1, 32, 128), zeros(32)),
        ("dynamic_shared: too small", (1, 1024, 128), zeros(1024)),
        ("overrun_local", (1, 1), _WORDS, 8),
    ),
    "racecheck": _cases(
        "../findings.cu",
        *(
            (
                f"pass_on: {threads} threads, barriers {syncs:03b}",
                (1, threads),
                zeros(64),
                1,
                syncs,
                threads == 32,
            )
            for threads in (32, 64)
            for syncs in (7, 6, 5, 3)
        ),
        ("pass_on: __syncwarp across warps", (1, 64), zeros(64), 1, 7, True),
        ("write_together: different values", (1, 64), _WORDS, 1, True),
        ("write_together: one value", (1, 64), _WORDS, 0, True),
        ("neighbouring_bytes: correct", (1, 32), zeros(32, dtype=torch.uint32), True),
        ("neighbouring_bytes: no barrier", (1, 32), zeros(32, dtype=torch.uint32), False),
        ("volatile_sum", (1, 32), _WORDS),
        ("histogram: correct", (1, 128), _WORDS, 7),
        ("histogram: no second barrier", (1, 128), _WORDS, 5),
        ("staged<1>: correct", (1, 64), noise(128), zeros(64), 0, 33, True),
        ("staged<1>: group not awaited", (1, 64), noise(128), zeros(64), 1, 33, True),
        ("staged<1>: no barrier", (1, 64), noise(128), zeros(64), 0, 33, False),
        ("increment: in global memory", (1, 64), _WORDS),
        ("half_filled", (1, 64), zeros(64)),
    ),
    "synccheck": _cases(
        "../findings.cu",
        *((f"conditional_barrier: {n} of 64", (1, 64), _WORDS, n) for n in (64, 32, 16)),
        ("two_barriers", (1, 64), _WORDS, 32),
        ("early_return", (1, 64), _WORDS, 40),
    ),
}
