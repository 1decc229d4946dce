"""Runs benchmark suites and saves their records.

A suite is a module of this package with `SOURCES`, the folders of the kernels that it times, and
`run()`, which checks each case's result, then times it, and yields a `Row`.
"""

import importlib
from collections.abc import Sequence
from pathlib import Path

from fa_kernels import jit
from fa_kernels.bench.record import Record

SUITES = ("attention", "workloads", "shapes", "decoding", "memory", "host", "gemm", "cute90")


def run(names: Sequence[str], folder: Path) -> list[Record]:
    """Run the named suites, print their tables, and save each as `folder`/NAME.json."""
    if unknown := [name for name in names if name not in SUITES]:
        raise ValueError(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if jit.device().type != "cuda":
        raise RuntimeError(
            "benchmarks need a GPU: the emulator's speed says nothing of a kernel's. "
            "`python -m fa_kernels bench --recorded` shows the recorded results."
        )
    folder.mkdir(parents=True, exist_ok=True)
    records = []
    for name in names:
        suite = importlib.import_module(f"{__package__}.{name}")
        rows = []
        for row in suite.run():
            print(row, flush=True)
            rows.append(row)
        record = Record.of(name, suite.SOURCES, rows)
        record.save(folder / f"{name}.json")
        print(f"\n{record.markdown()}\n\nSaved as {folder / name}.json\n", flush=True)
        records.append(record)
    return records
