import json
import re
from pathlib import Path

import pytest

from fa_kernels import bench
from fa_kernels.__main__ import main

ROOT = Path(__file__).parents[1]


def test_doctor_runs_the_attention_kernel(capsys):
    assert main(["doctor"]) == 0
    error, limit = re.search(r"float64 (\S+) \(allowed (\S+)\)", capsys.readouterr().out).groups()
    assert 0 < float(error) <= float(limit) < 1e-2


@pytest.mark.parametrize("variable", ["FA_KERNELS_CACHE", "FA_KERNELS_NVCC"])
def test_doctor_names_the_cure(variable, tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv(variable, str(tmp_path / "file" / "inside"))
    assert main(["doctor"]) == 1
    assert re.search(f"FAILED\n.*{variable}", capsys.readouterr().out)


def test_course_fills_a_folder_and_never_overwrites(tmp_path, capsys):
    folder = tmp_path / "my 강의"
    assert main(["course", str(folder)]) == 0
    first, second, *_ = sorted(folder.rglob("*.ipynb"))
    original = second.read_bytes()
    first.write_text("my work")
    second.unlink()
    assert main(["course", str(folder)]) == 0
    assert first.read_text() == "my work" and second.read_bytes() == original
    assert first.name in capsys.readouterr().out.split("were kept")[1]


def test_bench_refuses_the_emulator_and_unknown_suites(monkeypatch, capsys):
    monkeypatch.setenv("FA_KERNELS_DEVICE", "cpu")
    assert main(["bench"]) == 1 and "need a GPU" in capsys.readouterr().err
    assert main(["bench", "atention"]) == 1 and "choose from attention" in capsys.readouterr().err


def test_a_record_is_read_back_and_summarised(tmp_path):
    rows = [bench.Row("g", {"n": n}, "TFLOP/s", {"a": 2.0 * n}, {"b": 1.0}) for n in (1, 4)]
    record = bench.Record("suite", "card", "2026-01-01", {"torch": "2"}, "hash", rows)
    record.save(tmp_path / "r.json")
    assert bench.Record.load(tmp_path / "r.json") == record
    assert "a / b: 4.00× (2.00× to 8.00×)" in record.markdown()
    (tmp_path / "r.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="not a benchmark record"):
        bench.Record.load(tmp_path / "r.json")


@pytest.mark.parametrize("suite", ["attention", "shapes", "decoding", "memory"])
def test_the_manual_shows_the_recorded_results(suite):
    assert bench.recorded(suite).markdown() in (ROOT / "docs" / "benchmarks.md").read_text()
