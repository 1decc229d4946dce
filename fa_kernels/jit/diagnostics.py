"""Turns the compiler's output into a short message that points at the user's own line."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from fa_kernels import emulator
from fa_kernels.jit.explain import explain

_MAX_ERRORS = 3
_MAX_WIDTH = 240

_ERROR = re.compile(
    r"^(?:(?P<file>[^\s(][^(\n]*)\((?P<line>\d+)\): (?:catastrophic )?[Ee]rror(?: #[\w-]+)?"  # nvcc
    r"|(?P<cpp_file>[^:\n]+):(?P<cpp_line>\d+):(?:\d+:)? (?:fatal )?error"  # the preprocessor
    r"|ptxas (?:\S+, line (?P<ptx_line>\d+); )?(?:error|fatal) *"
    r"|nvcc (?:error|fatal) *): (?P<text>.*)$",
    re.MULTILINE,
)
_NEXT_DIAGNOSTIC = re.compile(r"^\S.*(?:: warning|: error|errors? detected)", re.MULTILINE)
_CALLER = re.compile(r"at line (\d+)(?: of (.+))?$", re.MULTILINE)
_CURES = {
    "unsupported GNU version": "This g++ is too new for nvcc. Install an older one, and name it "
    "in NVCC_CCBIN (for example NVCC_CCBIN=g++-13).",
    "No space left on device": "The disk is full. Free some space, or set FA_KERNELS_CACHE to a "
    "folder on another disk.",
    "uses too much shared data": "Static __shared__ arrays may take 48 KiB in all. For more, "
    "declare `extern __shared__` and give the size at launch: kernel[grid, block, shared_bytes].",
    "requires .target": "The instruction needs a newer architecture. Compile with arch='sm_80' "
    "or 'sm_90a'; the emulator runs both on any machine.",
    "not supported on .target": "The instruction needs another architecture. Compile with "
    "arch='sm_80' or 'sm_90a'; the emulator runs both on any machine.",
}


class _Place(NamedTuple):
    file: str
    line: int


def summarize(log: str, files: Mapping[str, emulator.Source], ptx: str) -> str:
    """The first errors of `log`, each at a line of `files`, without the template backtraces."""
    errors: dict[object, str] = {}
    for match in _ERROR.finditer(log):
        if "aborted due to errors" in match["text"]:
            continue
        following = _NEXT_DIAGNOSTIC.search(log, match.end())
        details = log[match.end() : following.start() if following else None]
        places = _places(match, details, ptx)
        own = [place for place in places if place.file in files]
        # One mistake in a CuTe call sets off many errors, all leading back to the same line.
        identity = own[0] if own else match["text"]
        errors.setdefault(identity, _render(match["text"], details, places, own, files))

    parts = [explain(log), *(cure for sign, cure in _CURES.items() if sign in log)]
    parts += list(errors.values())[:_MAX_ERRORS] or [log[-2000:] or "the compiler was stopped"]
    if len(errors) > _MAX_ERRORS:
        parts.append(f"... and {len(errors) - _MAX_ERRORS} more; the exception's .log has all.")
    return "\n\n".join(part for part in parts if part)


def _places(match: re.Match[str], details: str, ptx: str) -> list[_Place]:
    """Where the error is, then the lines that led there, innermost first."""
    if match["ptx_line"]:
        return _inlined_from(ptx, int(match["ptx_line"]))
    file = match["file"] or match["cpp_file"]
    if not file:
        return []
    places = [_Place(file, int(match["line"] or match["cpp_line"]))]
    backtrace = details.partition("detected during")[2]
    return places + [_Place(name or file, int(line)) for line, name in _CALLER.findall(backtrace)]


def _inlined_from(ptx: str, ptx_line: int) -> list[_Place]:
    names = dict(re.findall(r'\.file\s+(\d+) "([^"]*)"', ptx))
    before = "\n".join(ptx.split("\n")[:ptx_line])
    locations = re.findall(r"\.loc\s+(\d+ \d+ \d+)(?:.*inlined_at (\d+ \d+ \d+))?", before)
    places: list[_Place] = []
    wanted = locations[-1][0] if locations else ""
    for location, caller in reversed(locations):
        if location == wanted:
            file, line, _ = location.split()
            places.append(_Place(names.get(file, ""), int(line)))
            wanted = caller
    return places


def _render(
    text: str,
    details: str,
    places: list[_Place],
    own: list[_Place],
    files: Mapping[str, emulator.Source],
) -> str:
    text = _fold(text)
    if not own:
        return f"{places[0].file}, line {places[0].line}: {text}" if places else text
    lines = [f"{files[own[0].file].name}, line {own[0].line}: {text}", _quote(own[0], files)]
    if own[0] != places[0]:
        lines.append(f"  (raised in {places[0].file.removeprefix('cutlass/')})")
    elif caret := re.search(r"^  (\s*\^)$", details, re.MULTILINE):
        echoed = details.lstrip("\n").split("\n")[0][2:]
        if lines[-1].endswith(f"| {echoed}"):  # Else a macro or a comment has moved the column.
            lines.append(f"      | {caret[1]}")
    lines += [f"  {_fold(hint)}" for hint in re.findall(r"argument types are: .*", details)[:1]]
    if own[-1] != own[0]:
        lines += [f"  used from {files[own[-1].file].name}:", _quote(own[-1], files)]
    return "\n".join(lines)


def _quote(place: _Place, files: Mapping[str, emulator.Source]) -> str:
    lines = files[place.file].text.split("\n")
    text = lines[place.line - 1] if 0 < place.line <= len(lines) else ""
    return f"{place.line:5} | {text[:_MAX_WIDTH]}"


def _fold(text: str) -> str:
    """Shorten CuTe's type names: its own notation for integers, then `<…>` from the inside."""
    text = re.sub(r" \[with .*\]", "", text).replace("cute::", "")
    text = re.sub(r"\bC<(\d+)\w*>", r"_\1", text)
    while len(text) > _MAX_WIDTH:
        text, folded = re.subn(r"<[^<>]*>", "‹…›", text)
        if not folded:
            break
    return text.replace("‹", "<").replace("›", ">")[: 2 * _MAX_WIDTH]
