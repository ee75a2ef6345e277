"""`.ci/gpu` rehearsed on the CPU, so that a GPU's time is not spent on finding faults in the script."""

import importlib
import json
import os
import runpy
import subprocess
import sys
import zipfile
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.support.ranks import CONTEXT

CI = Path(__file__).parents[1] / ".ci"
with patch.object(sys, "path", [str(CI), *sys.path]):
    script = importlib.import_module("gpu_report")
    parts = importlib.import_module("gpu_parts")


def gpu(*arguments):
    environment = os.environ | {"PYTHON": sys.executable}
    return subprocess.run([CI / "gpu", *arguments], env=environment, capture_output=True, text=True)


def _run_here(arguments, seconds, log):
    """Runs a part's own command line in this process, which has already imported all that it needs."""
    is_module = arguments[0] == "-m"
    arguments = arguments[1:] if is_module else [str(CI.parent / arguments[0]), *arguments[1:]]
    with patch.object(sys, "argv", arguments), log.open("w") as output, redirect_stdout(output):
        namespace = vars(importlib.import_module(arguments[0])) if is_module else runpy.run_path(arguments[0])
        namespace["main"]()
    return 0


@pytest.fixture
def rehearse(tmp_path, monkeypatch):
    """A new interpreter costs more than most rehearsals do."""
    monkeypatch.setattr(script, "run_python", _run_here)
    monkeypatch.setattr("multiprocessing.get_context", lambda method=None: CONTEXT)

    def run(name):
        script.Report(tmp_path, rehearses=True).run_parts([name], deadline=float("inf"))
        return (tmp_path / "report.md").read_text()

    return run


def test_the_script_installs_the_project_runs_a_part_and_writes_the_report(tmp_path):
    wheels = tmp_path / "wheels"
    wheels.mkdir()
    with zipfile.ZipFile(wheels / "carried-1-py3-none-any.whl", "w") as wheel:
        # As a plugin of pytest, it speaks only if the part's process finds it.
        wheel.writestr("carried.py", "import stillhouse.kernels.launch\nprint('the wheel is installed')")
        wheel.writestr("carried-1.dist-info/entry_points.txt", "[pytest11]\ncarried = carried\n")
        wheel.writestr("carried-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: carried\nVersion: 1\n")
        wheel.writestr("carried-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("carried-1.dist-info/RECORD", "")
    done = gpu("--rehearse", "--wheels", wheels, "--folder", tmp_path / "out", "tests")
    assert done.returncode == 0, done.stdout + done.stderr
    report = (tmp_path / "out/report.md").read_text()
    assert "## tests" in report and "the wheel is installed" in report
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["report.json", "report.md"]


def test_the_step_agrees_with_transformers(rehearse):
    assert rehearse("step").count("agrees") == 4


def test_the_layouts_agree_with_one_process(rehearse):
    report = rehearse("nccl")
    table = runpy.run_path(str(CI / "layouts.py"))
    assert report.count("agrees") == len(table["RUNS"])
    assert all(f"{axis}, on-policy" in report for axis in ("dp", "tp", "pp", "ep"))


@pytest.mark.parametrize("name", [name for name, part in parts.PARTS.items() if part.command.startswith(parts.BENCH)])
def test_each_benchmark_runs_and_finds_its_figures(rehearse, name):
    report = rehearse(name)
    without_peers = [target for target in parts.PARTS[name].targets if "TRL" not in target.wording]  # it runs none
    assert report.count(" against ") >= len(without_peers)
    assert ("the profile" in report) == ("--profile" in parts.PARTS[name].command)


def test_a_verdict_goes_by_the_worst_row():
    rows = [
        {"name": "stillhouse", "case": case, "ratio": ratio} for case, ratio in [("a", 1.0), ("a b", 1.2), ("c", 9)]
    ]
    upper = parts.Target("time", "ratio", 1.1, max, case="a")
    assert upper.verdict(rows) == "- time: 1.2 against 1.1, MISSED" and upper.verdict(rows[:1]).endswith(", met")
    assert parts.Target("speed", "ratio", 1.1).verdict(rows) == "- speed: 1 against 1.1, MISSED"
    assert upper.verdict([]) == "- time: not measured"


def test_a_call_stops_in_time_and_the_next_goes_on_from_there(tmp_path, monkeypatch):
    needs = {"a": 20, "b": 50, "broken": 1, "endless": 500, "c": 10}
    monkeypatch.setattr(script, "PARTS", {name: parts.Part(300, name, "") for name in needs})
    now, ran = [0], []

    def run_python(arguments, seconds, log):
        (name,) = arguments
        if ran:
            assert f"{ran[-1]} began" in (tmp_path / "report.md").read_text(), "the report is written after each part"
        ran.append(name)
        log.write_text(f"{name} began")
        now[0] += min(needs[name], seconds)
        return 124 if needs[name] > seconds else 3 * (name == "broken")

    def call():
        report = script.Report(tmp_path, rehearses=False, clock=lambda: now[0])
        deadline = now[0] + 60
        report.run_parts(report.parts_left(), deadline)
        assert now[0] <= deadline
        return report.summary()

    monkeypatch.setattr(script, "run_python", run_python)
    assert call() == "Failed: none. Left to run: b broken endless c."
    assert "b began\n```\n\nCut off after 37 s" in (tmp_path / "report.md").read_text()
    assert [call() for _ in range(4)][-1] == "Failed: broken, endless. Left to run: none."
    assert ran == ["a", "b", "b", "broken", "endless", "endless", "c"]
    assert json.loads((tmp_path / "report.json").read_text())["broken"]["status"] == 3
    assert script.Report(tmp_path, rehearses=True).parts_left() == list(needs)


def test_a_part_that_is_killed_keeps_its_output(tmp_path):
    code = "import os, signal; print('so far'); os.kill(os.getpid(), signal.SIGKILL)"
    assert script.run_python(["-c", code], 600, tmp_path / "log") != 0
    assert (tmp_path / "log").read_text() == "so far\n"


def test_wrong_arguments_are_named(tmp_path):
    assert "there is no part heads" in gpu("heads").stderr
    assert "holds no wheels" in gpu("--wheels", tmp_path).stderr
    assert "leaves no time" in gpu("--minutes", "0.1").stderr
