"""A software pipeline as its kernel ran it: what each stage was doing, in order."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from fa_kernels.emulator.trace import Event, Kind, Space, Trace, lanes
from fa_kernels.teach import style
from fa_kernels.teach.svg import Canvas

_WIDTHS = {"copy": 16, "read": 60, "commit": 0, "wait": 12, "barrier": 10}
_MOST_STEPS = 400


class Span(NamedTuple):
    """A stretch of one stage's life, in steps of the warp's program."""

    doing: str  # "in flight" or "read"
    stage: int
    tile: int  # How many fills, of any stage, came before this one.
    start: int
    end: int


def spans(trace: Trace, stages: int) -> tuple[list[str], list[Span]]:
    """The steps of the first warp, and each fill and each reading of a stage among them.

    Every __shared__ array that cp.async fills is taken to hold `stages` equal stages.
    """
    if stages < 1:
        raise ValueError(f"stages must be positive, not {stages}")
    accesses, events = (
        a[(a["block"] == 0) & (a["warp"] == 0)] for a in (trace.accesses, trace.events)
    )
    names = {Event.COPY_COMMIT: "commit", Event.COPY_WAIT: "wait", Event.BARRIER_RELEASE: "barrier"}
    ordered = [
        (int(event["order"]), names[Event(event["kind"])], int(event["value"]))
        for event in events
        if event["kind"] in names
    ]
    for access in accesses[accesses["space"] == Space.SHARED]:
        copied = trace.opcodes[access["op"]].startswith("cp.async")
        if copied or access["kind"] == Kind.LOAD:
            address = int(access["address"][np.argmax(lanes(access["mask"]))])
            array = next(a for a in trace.shared if a.address <= address < a.address + a.nbytes)
            stage = (address - array.address) * stages // array.nbytes
            ordered.append((int(access["order"]), "copy" if copied else "read", stage))
    steps = []
    for step, repeats in groupby(sorted(ordered), lambda entry: entry[1:]):
        steps += [step] * (len(list(repeats)) if step[0] == "commit" else 1)
    if not any(name == "copy" for name, _ in steps):
        raise ValueError("the kernel's first warp issues no cp.async, so there is no pipeline")
    if len(steps) > _MOST_STEPS:
        raise ValueError(f"{len(steps)} steps are too many to draw: run fewer tiles")

    found: list[Span] = []
    groups: list[list[Span]] = [[]]  # Committed groups still in flight, then the open one.
    holds: dict[int, int] = {}
    for number, (name, value) in enumerate(steps):
        if name == "copy":
            holds[value] = 1 + max(holds.values(), default=-1)
            groups[-1].append(Span("in flight", value, holds[value], number, len(steps) - 1))
        elif name == "read":
            found.append(Span("read", value, holds.get(value, -1), number, number))
        elif name == "commit":
            groups.append([])
        elif name == "wait":
            while len(groups) - 1 > value:
                found += [span._replace(end=number) for span in groups.pop(0)]
    found += [span for group in groups for span in group]
    return [name for name, _ in steps], sorted(found, key=lambda span: span.start)


def timeline(trace: Trace, stages: int, title: str = "") -> Canvas:
    """When each stage is being filled by cp.async and when it is read, in program order."""
    steps, found = spans(trace, stages)
    caption = "The first warp's program, left to right. Widths are not times."
    canvas = Canvas(title or f"{stages} stage{'s' * (stages > 1)}", caption)
    edges = (60 + np.cumsum([0, *(_WIDTHS[name] for name in steps)])).tolist()
    fills = {"in flight": style.tint(style.GLOBAL), "read": style.tint(style.REGISTER, 0.5)}
    for stage in range(stages):
        canvas.text(52, 31 + 30 * stage, f"stage {stage}", anchor="end")
        canvas.rect(60, 20 + 30 * stage, edges[-1] - 60, 22, style.EMPTY)
    for span in found:
        left, right = edges[span.start], edges[span.end + 1]
        label = f"read {span.tile}" if span.doing == "read" else span.tile
        canvas.rect(
            left,
            20 + 30 * span.stage,
            right - left - 1,
            22,
            fills[span.doing],
            label=label,
            size=11,
        )
    bottom = 16 + 30 * stages
    for number, name in enumerate(steps):
        middle = (edges[number] + edges[number + 1]) / 2
        if name == "barrier":
            canvas.line(middle, 14, middle, bottom, style.INK)
        if name in ("wait", "barrier"):
            canvas.text(middle, 6, name[0], size=10, anchor="middle")
    legend = {"tile in flight": fills["in flight"], "tile read and multiplied": fills["read"]}
    canvas.legend(60, bottom + 16, legend)
    canvas.text(380, bottom + 16, "w: wait    b: barrier", size=11)
    return canvas
