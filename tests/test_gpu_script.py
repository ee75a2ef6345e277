"""`.ci/gpu` rehearsed on the CPU, so that a GPU's time is not spent on finding faults in the script."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

CI = Path(__file__).parents[1] / ".ci"
SCRIPT = runpy.run_path(str(CI / "gpu_report.py"))


def gpu(*arguments):
    environment = os.environ | {"PYTHON": sys.executable}
    return subprocess.run([CI / "gpu", *arguments], env=environment, capture_output=True, text=True)


def test_the_layouts_agree_with_one_process(tmp_path):
    done = gpu("--rehearse", "--folder", tmp_path, "nccl")
    assert done.returncode == 0, done.stdout + done.stderr
    report = (tmp_path / "report.md").read_text()
    assert report.count("agrees") == 10 and all(f"{axis}, on-policy" in report for axis in ("dp", "tp", "pp", "ep"))


@pytest.mark.parametrize("name", [name for name in SCRIPT["PARTS"] if name != "nccl"])
def test_each_other_part_runs_alone_and_finds_its_figures(tmp_path, name):
    assert SCRIPT["run_part"](name, tmp_path, rehearses=True)
    report = (tmp_path / f"{name}.md").read_text()
    # A rehearsal runs no peer, and only distillation's target is a ratio to one.
    assert report.count(" against ") >= len(SCRIPT["PARTS"][name].targets) - (name == "distil")


def test_a_verdict_goes_by_the_worst_row():
    rows = [
        {"name": "stillhouse", "case": case, "ratio": ratio} for case, ratio in [("a", 1.0), ("a b", 1.2), ("c", 9)]
    ]
    upper = SCRIPT["Target"]("time", "ratio", 1.1, max, case="a")
    assert upper.verdict(rows) == "- time: 1.2 against 1.1, MISSED" and upper.verdict(rows[:1]).endswith(", met")
    assert SCRIPT["Target"]("speed", "ratio", 1.1).verdict(rows) == "- speed: 1 against 1.1, MISSED"
    assert upper.verdict([]) == "- time: not measured"


def test_a_part_that_fails_is_reported_and_so_is_an_unknown_one(tmp_path, monkeypatch):
    monkeypatch.setitem(SCRIPT["PARTS"], "broken", SCRIPT["Part"](30, "-c raise(SystemExit(3))", ""))
    assert not SCRIPT["run_part"]("broken", tmp_path, rehearses=True)
    assert "Exit status 3" in (tmp_path / "broken.md").read_text()
    assert "there is no part heads" in gpu("heads").stderr
