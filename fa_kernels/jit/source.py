"""Reads a user's CUDA source and the headers that it includes."""

import codecs
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
MAX_SOURCE_BYTES = 16 << 20

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)
_STRING_OR_ODD_SPACE = re.compile(r'"(?:\\.|[^"\\\n])*"|[\u00a0\u2000-\u200b\u202f\u3000\ufeff]')


@dataclass(frozen=True)
class Source:
    """One translation unit."""

    name: str  # What messages call it.
    text: str
    folders: tuple[Path, ...]  # Where the user's headers are looked for, its own first.

    def headers(self) -> dict[Path, str]:
        """The text of the user's and this package's headers that it may include, in order."""
        found: dict[Path, str] = {}

        def visit(text: str, folder: Path) -> None:
            for name in _INCLUDE.findall(text):
                places = [place / name for place in (folder, *self.folders)]
                if name.startswith(f"{PACKAGE.name}/"):
                    places.insert(0, PACKAGE.parent / name)
                path = next((place.resolve() for place in places if os.path.isfile(place)), None)
                if path and path not in found:
                    found[path] = read_text(path)
                    visit(found[path], path.parent)

        visit(self.text, self.folders[0])
        return found


def read_text(path: Path) -> str:
    """A source file's text, in whichever way an editor saved it."""
    with path.open("rb") as file:
        data = file.read(MAX_SOURCE_BYTES + 1)
    _check_size(len(data), str(path))
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace")


def load(
    source: str | os.PathLike[str], name: str | None, include: Sequence[str | os.PathLike[str]]
) -> Source:
    """The source given to `compile`: text, or a path."""
    folders = [Path(folder).resolve() for folder in include]
    if isinstance(source, os.PathLike):
        path = Path(source)
        if not path.is_file():
            raise FileNotFoundError(f"there is no CUDA source file at {path}")
        return Source(name or path.name, _tidy(read_text(path)), (path.resolve().parent, *folders))
    if not isinstance(source, str):
        raise TypeError(
            f"source must be CUDA C++ text or a pathlib.Path, not {type(source).__name__}"
        )
    _check_size(len(source), "the source")
    if re.fullmatch(r"[^\n;{#]*\.cuh?", source):
        raise ValueError(f"{source!r} looks like a file name; pass pathlib.Path({source!r})")
    return Source(name or "source", _tidy(source), (Path.cwd(), *folders))


def _check_size(size: int, what: str) -> None:
    if size > MAX_SOURCE_BYTES:
        raise ValueError(
            f"{what} is larger than the limit of {MAX_SOURCE_BYTES >> 20} MiB; "
            "pass large tables to the kernel as tensors"
        )


def _tidy(text: str) -> str:
    """Undo what editors and web pages add: CRLF, a BOM, and odd spaces outside of strings."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return _STRING_OR_ODD_SPACE.sub(lambda match: match[0] if match[0][0] == '"' else " ", text)
