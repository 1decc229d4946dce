"""Records a Hopper GPU's answers: `python -m tests.emulator.hardware.record [--to DIR] [PART ...]`.

Run it at the project's root. `counters` needs ncu on PATH, and `faults` compute-sanitizer.
"""

import argparse
import contextlib
import csv
import itertools
import json
import os
import re
import subprocess
import sys
import time
from collections import ChainMap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from cuda.bindings import driver

from fa_kernels.jit import toolchain
from tests.emulator.hardware import cases, instructions

_SECTORS = "l1tex__t_sectors_pipe_lsu_mem_global_op_{}.sum"
_SHARED = "l1tex__data_{}_mem_shared_op_{}.sum"
_MEMORY_METRICS = {
    **{f"{op} sectors": _SECTORS.format(op) for op in ("ld", "st", "atom", "red")},
    **{f"{op} wavefronts": _SHARED.format("pipe_lsu_wavefronts", op) for op in ("ld", "st")},
    **{f"{op} conflicts": _SHARED.format("bank_conflicts_pipe_lsu", op) for op in ("ld", "st")},
    "wavefronts": "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum",
    "conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
}
# For these ncu patches the code, which is slow.
_INSTRUCTION_METRICS = {
    **{
        op: f"smsp__sass_thread_inst_executed_op_{op}_pred_on.sum"
        for op in ("fadd", "fmul", "ffma", "dadd", "dmul", "dfma")
    },
    "divergent": "smsp__sass_branch_targets_threads_divergent.sum",
}


def _save(path, tool, entries):
    """One entry a line, below the card and the versions."""
    versions = (
        subprocess.run([tool, "--version"], capture_output=True, text=True, check=True).stdout
        if tool
        else ""
    )
    made_by = {
        "card": torch.cuda.get_device_name(),
        "nvcc": str(toolchain.compiler().version),
        "tool": " ".join([tool, *re.findall(r"Version ([\d.]+)", versions)]),
    }
    lines = [
        f"{json.dumps(k)}: {json.dumps(v)}" for k, v in {"made by": made_by, **entries}.items()
    ]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _under(tool, options, names):
    """The output of a tool that watches this module launch some cases."""
    command = [tool, *options, sys.executable, "-m", __spec__.name, "--launch", *names]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # Each tensor's own bounds.
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment).stdout


def _launch(names):
    for name in names:
        print(f"LAUNCH {name}", flush=True)
        with contextlib.suppress(RuntimeError):
            ChainMap(*cases.FAULTS.values(), cases.COUNTED)[name].run("cuda")
        time.sleep(0 if name in cases.COUNTED else 0.1)  # Reports come from another process.


def results(folder):
    found = {name: case.run("cuda") for name, case in cases.RESULTS.items()}
    card = np.array(torch.cuda.get_device_name())
    np.savez_compressed(folder / "results.npz", card=card, **found)
    found = instructions.run("cuda")
    np.savez_compressed(
        folder / "instructions.npz", card=card, opcodes=list(found), bits=list(found.values())
    )


def counters(folder):
    entries = {name: {} for name in cases.COUNTED}

    def measure(metrics, names):
        options = ["--clock-control", "none", "--cache-control", "none", "--csv", "--page", "raw"]
        text = _under("ncu", [*options, "--metrics", ",".join(metrics.values())], names)
        rows = list(csv.DictReader(line for line in text.splitlines() if line.startswith('"')))
        if len(rows) != 1 + len(names):  # The first holds the units.
            raise RuntimeError(f"ncu missed some launches:\n{text[-2000:]}")
        for name, row in zip(names, rows[1:], strict=True):
            entries[name] |= {k: int(float(row[m].replace(",", ""))) for k, m in metrics.items()}

    names = list(entries)
    batches = [(_MEMORY_METRICS, names[i : i + 20]) for i in range(0, len(names), 20)]
    batches.append((_INSTRUCTION_METRICS, names[: names.index("mandelbrot") + 1]))
    with ThreadPoolExecutor() as pool:
        list(pool.map(measure, *zip(*batches, strict=True)))
    _save(folder / "counters.json", "ncu", {k: dict(sorted(v.items())) for k, v in entries.items()})


def faults(folder):
    def check(tool):
        options = ["--tool", tool, "--destroy-on-device-error", "kernel", "--show-backtrace", "no"]
        text = _under("compute-sanitizer", [*options, "--print-limit", "0"], cases.FAULTS[tool])
        reports = re.split(r"^LAUNCH .*\n", text, flags=re.MULTILINE)[1:]
        pattern = r"(Invalid __\w+ \w+|Race reported|Barrier error)"
        found = [next(iter(re.findall(pattern, report)), None) for report in reports]
        return zip(cases.FAULTS[tool], found, strict=True)

    with ThreadPoolExecutor() as pool:
        entries = dict(itertools.chain(*pool.map(check, cases.FAULTS)))
    _save(folder / "faults.json", "compute-sanitizer", entries)


def occupancy(folder):
    torch.zeros(1).cuda()
    module, attribute = cases.module("everyday.cu"), driver.CUfunction_attribute
    threads, dynamic = (
        (32, 96, 128, 200, 256, 384, 640, 1024),
        (0, 5000, 16384, 48000, 76000, 115000, 200000),
    )
    entries = {"threads": threads, "dynamic shared bytes": dynamic}
    for kernel in module.kernels.values():
        _, function = driver.cuModuleGetFunction(module._load(0), kernel._signature.entry.encode())
        driver.cuFuncSetAttribute(
            function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, max(dynamic)
        )
        registers, static = (
            driver.cuFuncGetAttribute(each, function)[1]
            for each in (
                attribute.CU_FUNC_ATTRIBUTE_NUM_REGS,
                attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
            )
        )
        entries[f"{registers} registers, {static} static bytes"] = [
            driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, *each)[1]
            for each in itertools.product(threads, dynamic)
        ]
    _save(folder / "occupancy.json", "", entries)


def main():
    parts = {part.__name__: part for part in (results, occupancy, counters, faults)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--to", type=Path, default=cases.FOLDER / "recorded")
    parser.add_argument("--launch", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.launch:
        return _launch(options.launch)
    for name in options.parts:
        group = {"results": cases.RESULTS, "faults": cases.FAULTS["memcheck"]}.get(
            name, cases.COUNTED
        )
        with ThreadPoolExecutor() as pool:
            list(pool.map(cases.module, {case.file for case in group.values()}))
        parts[name](options.to)
        print(f"recorded {name}", flush=True)


if __name__ == "__main__":
    main()
