"""C structs passed by value, written as NamedTuples whose annotations give the C types.

class View(NamedTuple):      # struct View {
    data: Pointer            #   const float* data;
    stride: Int64            #   int64_t stride;
    n: Int32                 #   int n; };
"""

import functools
import struct
import typing
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import torch

POINTER = "P"

Pointer = Annotated[torch.Tensor | None, POINTER]
Bool = Annotated[bool, "?"]
Int32 = Annotated[int, "i"]
UInt32 = Annotated[int, "I"]
Int64 = Annotated[int, "q"]
UInt64 = Annotated[int, "Q"]
Float32 = Annotated[float, "f"]
Float64 = Annotated[float, "d"]


class Field(NamedTuple):
    """A scalar or a pointer at some depth of a struct."""

    name: str  # Such as "q.stride".
    format: str  # Its code for the `struct` module.
    offset: int


@dataclass(frozen=True)
class Layout:
    """Where C puts the fields of a struct."""

    fields: tuple[Field, ...]
    size: int
    alignment: int
    nested: tuple[tuple[int, "Layout"], ...]  # The members that are structs, last first.

    def flatten(self, value: tuple[Any, ...]) -> list[Any]:
        """The values of `fields`."""
        flat = list(value)
        for index, inner in self.nested:
            member = value[index]
            flat[index : index + 1] = inner.flatten(member) if inner.nested else member
        return flat


def is_struct(kind: object) -> bool:
    """Whether `kind` is a NamedTuple class."""
    return isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")


@functools.cache
def layout(kind: type) -> Layout:
    """The layout of the C struct that the NamedTuple class `kind` describes."""
    hints = typing.get_type_hints(kind, include_extras=True)
    fields: list[Field] = []
    nested = []
    offset, alignment = 0, 1
    for index, name in enumerate(kind._fields):  # type: ignore[attr-defined]
        hint: Any = hints.get(name)
        if is_struct(hint):
            member = layout(hint)
            nested.append((index, member))
        elif typing.get_origin(hint) is Annotated:
            code = hint.__metadata__[0]
            size = struct.calcsize(code)
            member = Layout((Field("", code, 0),), size, size, ())
        else:
            raise TypeError(
                f"{kind.__name__}.{name} has no C type. Annotate it with jit.Pointer, jit.Int32, "
                "jit.Int64, jit.Float32 or the like, or with another such NamedTuple"
            )
        offset += -offset % member.alignment
        fields += [
            Field(f"{name}.{field.name}".rstrip("."), field.format, offset + field.offset)
            for field in member.fields
        ]
        offset += member.size
        alignment = max(alignment, member.alignment)
    size = max(1, offset + -offset % alignment)  # In C++ an empty struct takes a byte.
    return Layout(tuple(fields), size, alignment, tuple(reversed(nested)))
