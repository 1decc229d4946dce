"""Puts the components into the skeleton: writes the kernel's source and gathers its arguments."""

import functools
import numbers
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fa_kernels import jit
from fa_kernels.gemm import tiling, views
from fa_kernels.gemm.components import Epilogue, Layout, Operator, Params, Transforms, Value, body
from fa_kernels.gemm.views import View

CUDA = Path(__file__).parent / "cuda"
FLOATS = {
    torch.float16: "half",
    torch.bfloat16: "bfloat16",
    torch.float32: "float",
    torch.float64: "double",
}
_TYPES = FLOATS | {
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long long",
}
_LONGEST = 2**30  # Keeps sums of two indices within an int.
_MOST_TILES = 2**31

Operand = Sequence[View] | Layout  # A view for each part of its numbers, or a user's layout.


class Arithmetic(NamedTuple):
    """An operator as C++."""

    instruction: str
    header: str
    type: str
    sum_registers: int  # For one element of D.
    definition: str = ""
    variables: Mapping[str, Value] = {}


class Problem(NamedTuple):
    """D = A · B + C, with the sizes that all agree on."""

    device: torch.device
    batches: int
    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    c: Operand | None
    d: Operand


@dataclass
class Plan:
    """An assembled GEMM, bound to its tensors. A call runs it, and returns `result`.

    It reads the tensors' memory anew each time. Only a conjugated view, and a strided vector given
    to `bias` or `diagonal`, were copied when it was made.
    """

    result: Any = field(repr=False)
    instruction: str
    params: Params  # With nothing left open.
    source: str = field(repr=False)
    kernel: jit.Kernel = field(repr=False)
    _steps: list[Callable[[], object]] = field(repr=False)

    def __call__(self) -> Any:
        for step in self._steps:
            step()
        return self.result


def choose_instruction(operator: Operator, dtype: torch.dtype, device: torch.device) -> str:
    """The operator's instruction, or the fastest for 16-bit `dtype`, if this device has it."""
    capability = jit.capability(device)
    possible = ["fma"]
    if operator.update is None and dtype.itemsize == 2:
        if dtype == torch.float16 or capability != 75:
            possible += ["wmma", "mma"]
        if capability in (None, 90):
            possible.append("wgmma")
    if operator.instruction is None:  # The emulator stands for sm80, unless it is asked for more.
        return "mma" if capability is None and "mma" in possible else possible[-1]
    if operator.instruction in possible:
        return operator.instruction
    if dtype.itemsize > 2:
        raise ValueError(
            f"{operator.instruction!r} multiplies float16 or bfloat16, not {dtype}; use 'fma', or "
            "mode='corrected' for float32"
        )
    raise ValueError(
        f"this sm_{capability} GPU has no {operator.instruction!r} for {dtype}; use one of "
        f"{possible}, or CPU tensors for the emulator"
    )


def arithmetic(
    operator: Operator, kind: str, dtype: torch.dtype, device: torch.device
) -> Arithmetic:
    """`operator` on numbers of `kind` ("Real", "Complex" or "Dual") whose parts are `dtype`."""
    instruction = choose_instruction(operator, dtype, device)
    scalar = "double" if dtype == torch.float64 else "float"
    registers = (1 if kind == "Real" else 2) * (2 if scalar == "double" else 1)
    definition, rest = "", f", {scalar}" if instruction == "fma" else ""
    if operator.products is not None:
        if kind == "Real":
            raise ValueError("`products` multiplies numbers of two parts; pass Complex or Dual")
        kind = "Numbers"
        definition += (
            "struct Numbers {\n  static constexpr int kParts = 2;\n  template <class Mac>\n"
            f"  static FA_INLINE void multiply(Mac mac) {{\n    {operator.products}\n  ;}}\n}};\n"
        )
    if operator.update is not None:
        rest += ", Rule"
        definition += (
            f"struct Rule {{\n  static FA_INLINE {scalar} start() {{ {body(operator.start)} }}\n"
            f"  static FA_INLINE {scalar} update({scalar} sum, {scalar} a, {scalar} b) {{\n"
            f"    {body(operator.update)}\n  }}\n}};\n"
        )
    name = f"{instruction.capitalize()}<P, {kind}{rest}>"
    return Arithmetic(instruction, instruction, name, registers, definition)


def assemble(
    problem: Problem,
    result: object,
    operator: Arithmetic,
    params: Params,
    transforms: Transforms,
    epilogue: Epilogue | None,
) -> Plan:
    """Compile the skeleton with these components, and bind it to the problem's tensors."""
    device, batches, m, n, k = problem[:5]
    if max(batches, m, n, k) > _LONGEST:
        raise ValueError(f"M, N, K and the batch are at most 2**30 each, not {(m, n, k, batches)}")
    tma = _use_tma(params, operator.instruction, device)
    hopper = tma or operator.instruction == "wgmma"
    capability = 90 if hopper else jit.capability(device) or 80
    multiprocessors = jit.multiprocessors(device)

    inputs = {"a": problem.a, "b": problem.b}
    dense = not any(isinstance(x, Layout) for x in inputs.values())
    store = _access(problem.d, tiling.STORE_LINES if tma and _row_major(problem.d) else 0)
    needs = tiling.Needs(
        operator.instruction,
        capability,
        tma,
        operator.sum_registers,
        tuple((_parts(x), _dtype(x).itemsize, _row_major(x)) for x in inputs.values()),
        few_tiles=batches * -(-m // 128) * -(-n // 256) < 0.7 * multiprocessors,
        narrow=tuple(map(_is_narrow, inputs.values())),
        shares_b=tma and dense and m > 128 and _access(problem.b, 64) == "Tma",
        store_itemsize=_dtype(problem.d).itemsize if store == "Tma" else 0,
    )
    tiles = tiling.complete(params, needs)
    count = batches * -(-m // (tiles.m * tiles.cluster)) * -(-n // tiles.n) * tiles.cluster
    if count >= _MOST_TILES:
        raise ValueError(f"D has {count} tiles, and at most 2**31 are numbered; split the batch")

    text = _Text("double" if _dtype(problem.a) == torch.float64 else "float")
    sizes = zip(("batches", "m", "n", "k"), (batches, m, n, k), strict=True)
    arguments = [f"Problem{{{', '.join(text.parameter('int', *size) for size in sizes)}}}"]
    for name, shape in (("a", (tiles.m, tiles.k)), ("b", (tiles.k, tiles.n))):
        operand = inputs[name]
        lines, width = shape if _row_major(operand) else shape[::-1]
        whole_boxes = width * _dtype(operand).itemsize % views.PANEL_BYTES == 0
        box = min(lines, 64) if tma and whole_boxes and name not in transforms.code else 0
        arguments.append(text.operand(name, operand, box, transforms, problem))
    if problem.c is None:
        arguments.append("Absent{}")
    else:
        arguments.append(text.operand("c", problem.c, 0, transforms, problem))
    box = tiling.STORE_LINES if tiles.buffers else 0
    arguments.append(text.operand("d", problem.d, box, transforms, problem))
    text.definitions.append(operator.definition)
    arguments.append(f"{operator.type}{{{text.variables('op', operator.variables)[1]}}}")
    arguments.append(text.epilogue(epilogue))

    source, kernel = _compile(
        "sm_90a" if hopper else f"sm_{capability}",
        operator.header,
        tiles,
        "Rule" not in operator.type,
        tuple(text.definitions),
        tuple(text.parameters),
        tuple(arguments),
    )
    steps: list[Callable[[], object]] = []
    if count:
        # The emulator judges a launch's length by its first blocks, so those get few tiles each.
        blocks = multiprocessors if device.type == "cuda" else max(multiprocessors, count // 4)
        grid = min(count, blocks - blocks % tiles.cluster)
        launch = kernel[grid, tiles.threads, tiles.shared_bytes]
        steps.append(functools.partial(launch, *text.values))
    return Plan(result, operator.instruction, _params(tiles, params, tma), source, kernel, steps)


class _Text:
    """The pieces of entry.cu that depend on the components, and the values of its parameters."""

    def __init__(self, scalar: str) -> None:
        self.scalar = scalar
        self.definitions: list[str] = []
        self.parameters: list[str] = []
        self.values: list[object] = []

    def parameter(self, kind: str, name: str, value: object) -> str:
        self.parameters.append(f"{kind} {name}")
        self.values.append(value)
        return name

    def variables(
        self, owner: str, variables: Mapping[str, Value], writes: bool = False
    ) -> tuple[str, str]:
        """The fields of a struct that holds a user's variables, and their initialisers."""
        fields, names = "", []
        for name, value in variables.items():
            if isinstance(value, torch.Tensor):
                if value.dtype not in _TYPES:
                    raise TypeError(f"code cannot read {name}, a tensor of {value.dtype}")
                kind = held = f"{_TYPES[value.dtype]}*"
                if value.dtype in (torch.float16, torch.bfloat16) and not writes:
                    held = f"Widened<{_TYPES[value.dtype]}>"
            else:
                kind = held = "long long" if isinstance(value, numbers.Integral) else self.scalar
            fields += f"  {held} {name};\n"
            names.append(self.parameter(kind, f"{owner}_{name}_", value))
        return fields, ", ".join(names)

    def struct(self, name: str, code: Layout | Transforms | Epilogue, members: str) -> str:
        """Defines a struct with the variables of `code`, and returns an instance of it."""
        fields, values = self.variables(name.lower(), code.variables, writes=name == "LayoutD")
        self.definitions.append(f"struct {name} {{\n{fields}{members}}};\n")
        return f"{name}{{{values}}}"

    def epilogue(self, epilogue: Epilogue | None) -> str:
        if epilogue is None:
            return "Identity{}"
        head = f"{self.scalar} operator()({self.scalar} x, int part, int batch, int i, int j)"
        return self.struct("Epilogue", epilogue, _method(head, epilogue.code))

    def operand(
        self, name: str, operand: Operand, box: int, transforms: Transforms, problem: Problem
    ) -> str:
        """`box` is the height of a TMA box, or 0 where TMA must not be used."""
        if isinstance(operand, Layout):
            kind, parts = self._layout(name, operand, problem.batches)
        else:
            kind, parts = self._views(name, operand, box)
        if name not in transforms.code:
            return f"Operand<{kind}, {_parts(operand)}>{{{{{parts}}}}}"
        transform = f"Transform{name.upper()}"
        head = f"{self.scalar} operator()({self.scalar} x, int part)"
        instance = self.struct(transform, transforms, _method(head, transforms.code[name]))
        return f"Operand<{kind}, {_parts(operand)}, {transform}>{{{{{parts}}}, {instance}}}"

    def _layout(self, name: str, layout: Layout, batches: int) -> tuple[str, str]:
        kind = f"Layout{name.upper()}"
        broadcast = len(layout.shape) == 2 or layout.shape[0] != batches
        head = f"{'Element&' if name == 'd' else self.scalar} find(int batch, int i, int j)"
        members = (
            f"  using Element = {FLOATS[layout.dtype]};\n"
            f"  static constexpr bool kRowMajor = {str(layout.row_major).lower()};\n"
            "  static constexpr Access kAccess = Access::kElements;\n"
            + _method(head, layout.code)
            + _method(
                f"{'Element&' if name == 'd' else 'Element'} at(int batch, int i, int j)",
                f"find({0 if broadcast else 'batch'}, i, j)",
            )
        )
        instance = self.struct(kind, layout, members)
        if layout.band is None:
            return kind, instance
        rows, columns = layout.shape[-2:]
        lowest, highest = (max(-rows, min(edge, columns)) for edge in layout.band)
        edges = (
            self.parameter("int", f"{name}_lowest", lowest),
            self.parameter("int", f"{name}_highest", highest),
        )
        return f"Banded<{kind}>", f"{{{instance}, {', '.join(edges)}}}"

    def _views(self, name: str, parts: Sequence[View], box: int) -> tuple[str, str]:
        access, first = _access(parts, box), parts[0]
        modes = (len(first.batches), len(first.rows), len(first.columns))
        kind, parameters, instances = _strided(
            name, len(parts), first.dtype, modes, first.row_major, access
        )
        self.parameters += parameters
        for view in parts:
            self.values.append(view.tensor)
            for mode in view.batches + view.rows + view.columns:
                self.values += mode
            if access == "Tma":
                self.values.append(view.tensor_map(box))
        return kind, instances


@functools.lru_cache(maxsize=1024)
def _strided(
    name: str, parts: int, dtype: torch.dtype, modes: tuple[int, ...], row_major: bool, access: str
) -> tuple[str, list[str], str]:
    """The C++ type of a view, the kernel parameters of its parts, and their initialisers."""
    parameters, instances = [], []
    for part in range(parts):
        prefix = f"{name}{part}" if parts > 1 else name
        own = [(f"{FLOATS[dtype]}*", prefix)]
        for axis, count in zip(("batches", "rows", "columns"), modes, strict=True):
            for mode in range(count):
                label = f"{prefix}_{axis}{mode if count > 1 else ''}"
                own += [("int", label), ("long long", f"{label}_stride")]
        values = [label for _, label in own]
        if access == "Tma":
            own.append(("const __grid_constant__ CUtensorMap", f"{prefix}_map"))
            values.append(f"&{prefix}_map")
        parameters += [" ".join(parameter) for parameter in own]
        instances.append(f"{{{', '.join(values)}}}")
    options = (FLOATS[dtype], *modes, str(row_major).lower(), f"Access::k{access}")
    return f"Strided<{', '.join(map(str, options))}>", parameters, ", ".join(instances)


@functools.lru_cache(maxsize=256)
def _compile(
    arch: str,
    header: str,
    tiles: tiling.Tiling,
    skip_zeros: bool,
    definitions: tuple[str, ...],
    parameters: tuple[str, ...],
    arguments: tuple[str, ...],
) -> tuple[str, jit.Kernel]:
    flags = {
        "hopper": arch == "sm_90a",
        "copy_async": arch not in ("sm_75", "sm_90a"),
        "skip_zeros": skip_zeros,
    }
    source = string.Template((CUDA / "entry.cu").read_text(encoding="utf-8")).substitute(
        tiles._asdict() | {name: str(flag).lower() for name, flag in flags.items()},
        includes=f'#include "fa_kernels/gemm/cuda/operators/{header}.cuh"',
        cluster_dims=f"__cluster_dims__({tiles.cluster})" if tiles.cluster > 1 else "",
        definitions="".join(definitions),
        parameters=",\n    ".join(parameters),
        arguments=",\n      ".join(arguments),
    )
    return source, jit.compile(source, arch, name="gemm.cu")["gemm"]


_params = functools.lru_cache(maxsize=1024)(tiling.Tiling.as_params)


def _method(head: str, code: str) -> str:
    return f"  FA_INLINE {head} const {{\n    {body(code)}\n  }}\n"


def _use_tma(params: Params, instruction: str, device: torch.device) -> bool:
    if params.tma is None:
        return instruction == "wgmma"
    if params.tma and instruction in ("fma", "wmma"):
        raise ValueError(f"TMA cannot write the padded tiles that {instruction!r} reads")
    if params.tma and jit.capability(device) not in (None, 90):
        raise ValueError("tma=True needs a Hopper GPU, or CPU tensors for the emulator")
    return bool(params.tma)


def _access(operand: Operand, box: int) -> str:
    if isinstance(operand, Layout):
        return "Elements"
    first, last = operand[0], operand[-1]
    if all(view.moves_in_vectors() for view in operand):
        return "Tma" if box and first.fits_tma(box) else "Vectors"
    alternate = last.tensor.data_ptr() - first.tensor.data_ptr() == first.dtype.itemsize
    return "Interleaved" if alternate and first.moves_in_vectors(apart=2) else "Elements"


def _is_narrow(operand: Operand) -> bool:
    band = operand.band if isinstance(operand, Layout) else None
    return band is not None and band[1] - band[0] < 64


def _parts(operand: Operand) -> int:
    return 1 if isinstance(operand, Layout) else len(operand)


def _dtype(operand: Operand) -> torch.dtype:
    return operand.dtype if isinstance(operand, Layout) else operand[0].dtype


def _row_major(operand: Operand) -> bool:
    return operand.row_major if isinstance(operand, Layout) else operand[0].row_major
