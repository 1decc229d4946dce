"""Writes the course into a learner's own folder."""

import shutil
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent


def _course() -> Path:
    """Inside the package when it came from a wheel, else beside it in the checkout."""
    for folder in (_PACKAGE / "_course", _PACKAGE.parent / "course"):
        if (folder / "00_start_here.ipynb").is_file():
            return folder
    raise FileNotFoundError("this installation of fa_kernels lacks the course; reinstall it")


def write_course(folder: Path) -> str:
    """Copy what `folder` lacks, never overwriting a file. Returns a report for the learner."""
    course = _course()
    written, kept = 0, []
    for source in sorted(course.rglob("*")):
        relative = source.relative_to(course)
        if source.is_dir() or any(part.startswith((".", "__pycache__")) for part in relative.parts):
            continue
        target = folder / relative
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            # By way of another name, so that a full disk leaves no half file to be kept later.
            partial = target.with_name(f".{target.name}.partial")
            shutil.copyfile(source, partial)
            partial.rename(target)
            written += 1
        elif target.read_bytes() != source.read_bytes():
            kept.append(f"  {relative}")
    report = [f"Wrote {written} files to {folder}. Open 00_start_here.ipynb there in JupyterLab."]
    if kept:
        report += ["These differ from the course's, and were kept (move one away to renew it):"]
    return "\n".join(report + kept)
