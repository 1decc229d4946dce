"""What the lessons are made of. docs/writing-a-lesson.md is the manual."""

from fa_kernels.teach import checks, diagrams, pictures, style, svg
from fa_kernels.teach.cells import build, expect_fault
from fa_kernels.teach.exercises import Wrong, check, exercise, hint, progress, solution
from fa_kernels.teach.listings import code, diff, listing
from fa_kernels.teach.style import axes
from fa_kernels.teach.timing import Work, measured, timings
from fa_kernels.teach.widgets import slider

__all__ = [
    "Work",
    "Wrong",
    "axes",
    "build",
    "check",
    "checks",
    "code",
    "diagrams",
    "diff",
    "exercise",
    "expect_fault",
    "hint",
    "listing",
    "measured",
    "pictures",
    "progress",
    "slider",
    "solution",
    "style",
    "svg",
    "timings",
]
