"""Plain explanations of CuTe's commonest compile errors.

CuTe checks layouts with static assertions deep in its headers, and the layouts at fault appear
only as C++ types in the trail of instantiations. This module recognises the assertion, and prints
those layouts as cute::print would.
"""

import re
import textwrap
from dataclasses import dataclass, field


@dataclass(frozen=True)
class _Rule:
    pattern: str  # Searched in the first error, with its trail of instantiations.
    text: str  # May refer to the pattern's groups as \1.
    shown: dict[str, str] = field(default_factory=dict)  # Label -> CuTe's template parameter.


_ONE_INSTRUCTION = {"one instruction's source": "SLayout", "its destination": "DLayout"}

_RULES = (
    _Rule(
        r"(src|dst) (?:failed to|layout doesn't) vectorize into registers",
        r"This copy instruction moves several elements at once, so they must lie side by side in "
        r"memory, and the compiler must be able to prove it. In the \1 tensor it cannot. Check "
        r"that the contiguous mode has the static stride _1 (a run-time 1 is not enough), that the "
        r"TiledCopy's value layout runs along that mode, and that a swizzle leaves each vector "
        r"whole (Swizzle<B, M, S> keeps runs of 2^M elements together).",
        _ONE_INSTRUCTION,
    ),
    _Rule(
        r"TiledCopy uses too few vals",
        "Each thread's number of values must be a multiple of what one copy instruction moves: "
        "8 halves or 4 floats for 128 bits, and 8 halves for an x4 ldmatrix. Give each thread more "
        "values, or choose a narrower atom. With make_tiled_copy_A or _B the values come from the "
        "TiledMMA: widen its third argument, as in Tile<_64, _16, _16>.",
        {"(thread, value) layout": "LayoutCopy_TV"},
    ),
    _Rule(
        r"TiledCopy uses too few thrs",
        "This copy instruction is issued by several threads together (32 for ldmatrix), so the "
        "size of the thread layout must be a multiple of that number.",
        {"(thread, value) layout": "LayoutCopy_TV"},
    ),
    _Rule(
        r"partitioning does not match the instruction",
        "The first mode of the tensors given to copy() must hold whole instructions' worth of "
        "elements, and here it does not. Pass what partition_S and partition_D return; for an "
        "MMA's fragment, pass the view that retile_D or retile_S returns.",
        _ONE_INSTRUCTION,
    ),
    _Rule(
        r"CopyAtom rank-mismatch",
        "copy() needs the same number of modes in its source and destination (and its predicate). "
        "Often one still has a mode for the k tile or the pipeline stage: slice it, as in "
        "src(_, _, _, k).",
        {"source": "SrcLayout", "destination": "DstLayout"},
    ),
    _Rule(
        r"static_assert\(decltype\(\s*size<1>\(src_\w\) ==\s+size<1>\(dst_\w\)",
        "The source and destination of this copy() have different sizes. Partition tiles of the "
        "same shape, with the same TiledCopy.",
        {"source": "SrcLayout", "destination": "DstLayout"},
    ),
    _Rule(
        r"Expected (?:gmem source|smem destination) for cp\.async",
        "cp.async copies from global to shared memory, and CuTe tells them apart by the pointer's "
        "type. Build the source with make_gmem_ptr and the destination with make_smem_ptr.",
    ),
    _Rule(
        r"(?:Stride|Shape) Divisibility Condition",
        "This composition has no shape:stride form. Composing A with B steps through A by B's "
        "stride and takes B's extent of elements; both must cut A's modes evenly. Divides, "
        "local_tile and the partition calls all compose, so the usual cause is a tile or thread "
        "layout that does not divide a mode of a nested layout. A(B(i)) works point by point.",
        {
            "A's shape": "LShape",
            "A's stride": "LStride",
            "B's extent": "RShape",
            "B's stride": "RStride",
        },
    ),
    _Rule(
        r"tile_to_shape: block shape does not divide",
        "tile_to_shape repeats a small layout to fill a shape, so each extent of the shape must be "
        "a multiple of the small layout's. For a narrower tile, start from a narrower layout.",
        {"the small layout's shape": "Shape", "the shape to fill": "TrgShape"},
    ),
    _Rule(
        r"Too many modes in tiler|Rank of tensor to be partitioned too small",
        "The tiler has more modes than the tensor that it cuts. To use one (M, N, K) tiler for a "
        "matrix, select two of its modes: local_tile(A, tiler, coord, Step<_1, X, _1>{}).",
        {"the tensor's shape": "LShape", "tiler": "Tiler"},
    ),
    _Rule(
        r"Non-injective Layout detected in complement",
        "A tiler or thread layout must not overlap or interleave with itself: sorted by stride, "
        "each mode must start at or beyond the end of the one before.",
        {"shape": "Shape", "stride": "Stride"},
    ),
    _Rule(
        r"static_assert\(tuple_size<Shape>::value == tuple_size<Stride>::value",
        "A layout needs one stride for each extent, nested in the same way.",
        {"shape": "Shape", "stride": "Stride"},
    ),
    _Rule(
        r'failed with "Mismatched [Rr]anks"',
        "A coordinate needs one entry for each mode of the layout (or is a single integer). "
        "local_tile and the partition calls add modes: print(shape(tensor)) shows how many there "
        "are, and _ keeps a mode whole.",
        {"coordinate": "Coord", "shape": "Shape"},
    ),
    _Rule(
        r"gemm\.hpp\(\d+\): error: static assertion failed",
        "The fragments given to gemm() do not fit together. It needs A as (MMA, M, K), B as "
        "(MMA, N, K) and C as (MMA, M, N). Note that B's tile is (N, K), not (K, N), and that "
        "all three must be partitioned by the same TiledMMA.",
        {"A": "ALayout", "B": "BLayout", "C": "CLayout"},
    ),
    _Rule(
        r"static_assert\(decltype\(size\(r([ABCD])\) == Int<RegNum",
        r"Operand \1 does not fill the MMA instruction's registers: it has the wrong number of "
        r"values or the wrong element type, or its values are not side by side. Make it with "
        r"partition_fragment_A, _B or _C, and check that A and B are not swapped.",
        {"A": "ALayout", "B": "BLayout", "C": "CLayout"},
    ),
    _Rule(
        r'Expected registers in MMA_Atom|no instance of overloaded function "cute::gemm"',
        "gemm() found no way to multiply these tensors. mma.sync reads registers: partition_A "
        "and partition_B only give views of memory, so copy() them into fragments first. The three "
        "fragments need matching ranks: (MMA, M, K), (MMA, N, K), (MMA, M, N), or A and B both "
        "sliced at one k.",
    ),
    _Rule(
        r"Dynamic owning tensors not supported",
        "A tensor that owns its elements lives in registers, so its shape and strides must be "
        "known at compile time. Write Int<8>{} or _8{} for 8; a plain int is a run-time value, "
        "even if it is constexpr.",
        {"shape or layout": "Arg0"},
    ),
    _Rule(
        r"abs\(SShift\) must be more than BBits",
        "Swizzle<B, M, S> XORs B bits with the B bits that lie S places higher. The two groups "
        "must not overlap, so S must be at least B.",
    ),
    _Rule(
        r'cute[/\\][\w/\\]+\.hpp\(\d+\): error: static assertion failed with "Index out of range"',
        "This asks for a mode that the layout or tuple does not have. Modes count from 0, and "
        "slicing a mode with an integer removes it.",
    ),
    _Rule(
        r'"auto" type is "[^"]*Tensor<.* but was previously implied',
        "Tensors with different layouts have different types, and one declaration can have only "
        "one type. Declare each tensor in a statement of its own.",
    ),
    _Rule(
        r'identifier "_(\d+)" is undefined',
        r"CuTe has short names such as _8 only for common numbers, and only after "
        r"`using namespace cute;`. Int<\1> is the general form.",
    ),
    _Rule(
        r"error: expected a type specifier\n.*\b(?:Shape|Stride|Tile|Step)<",
        "Shape<...>, Stride<...> and Tile<...> list types, not numbers: write Shape<_4, _8> or "
        "Shape<Int<kRows>, _8>. For run-time extents, call make_shape(rows, 8).",
    ),
    _Rule(
        r'error: (?:identifier ")?SM80_CP_ASYNC"? is ',
        "No atom is called SM80_CP_ASYNC. For 16 bytes use SM80_CP_ASYNC_CACHEGLOBAL<uint128_t>; "
        "SM80_CP_ASYNC_CACHEALWAYS also moves 4 or 8.",
    ),
)

_ERROR = re.compile(r"^\S.*\(\d+\): (?:catastrophic )?error\b", re.MULTILINE)
_DIAGNOSTIC = re.compile(r"^\S.*\(\d+\): (?:catastrophic )?(?:error|warning)\b", re.MULTILINE)


def explain(log: str) -> str | None:
    """What the first error in nvcc's output means, if it is a common CuTe mistake.

    Later errors are ignored: in template code they are nearly always consequences of the first.
    """
    first = _ERROR.search(log)
    if first is None:
        return None
    following = _DIAGNOSTIC.search(log, first.end())
    error = log[first.start() : following.start() if following else len(log)]
    for rule in _RULES:
        if match := re.search(rule.pattern, error):
            lines = textwrap.wrap(match.expand(rule.text), 96)
            values = {label: _argument(error, name) for label, name in rule.shown.items()}
            shown = [f"  {label}: {value}" for label, value in values.items() if value]
            if any("?" in line for line in shown):
                shown.append("  (? is a number known only at run time)")
            return "\n".join(lines + shown)
    return None


def _argument(error: str, name: str) -> str | None:
    """The innermost value of a template parameter, in CuTe's printed form if it has one."""
    match = re.search(rf"(?:\[with |, ){name}=", error)
    if match is None:
        return None
    tokens = re.findall(r"[<>,\]]|[^<>,\]]+", error[match.end() : match.end() + 4000])
    try:
        return _printed(tokens[::-1])
    except (IndexError, ValueError):
        return None


def _printed(tokens: list[str]) -> str:
    """Pop one C++ type off a reversed list of tokens, and write it as cute::print does."""
    name = tokens.pop().replace("const ", "").replace("cute::", "").strip(" &")
    parts = []
    if tokens[-1] == "<":
        while tokens.pop() != ">":
            parts.append(_printed(tokens))
    if name in ("tuple", "Shape", "Stride", "Tile", "Coord"):
        return f"({','.join(parts)})"
    if name == "Layout":
        return ":".join(parts)
    if name in ("C", "Int"):
        return f"_{parts[0]}"
    if name == "Underscore":
        return "_"
    if re.fullmatch(r"(?:unsigned )?(?:int|long|long long)|u?int\d+_t|size_t", name):
        return "?"
    if number := re.fullmatch(r"(_?-?\d+)[UL]*", name):
        return number[1]
    raise ValueError(name)
