"""That each case of `bench all` runs, and that its contenders compute the same thing. No speed is asserted."""

import json
import logging
import runpy
import sys
from contextlib import redirect_stdout, suppress
from io import StringIO

import pytest
import torch

from stillhouse.core.utils.logging import log
from stillhouse.tools.benchmarks.harness import OURS, Timing, failure_of
from stillhouse.tools.benchmarks.processes import Workers
from stillhouse.tools.benchmarks.suite import table, timing
from stillhouse.tools.benchmarks.suite.inputs import CaseInputs, CaseSize
from stillhouse.tools.benchmarks.suite.timing import SuiteCase
from tests.support.commands import command

CPU = torch.device("cpu")
TINY = CaseSize(64, 2, 512, 5, 4, 16, new_tokens=3, rows=8, launch_rows=8, peer_tokens=32)
ON_GPU = [pytest.param(name, "cuda", marks=pytest.mark.cuda) for name in ("top-k-teacher", "cache")]


def _launch_here(arguments, cache):
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(StringIO()) as output, suppress(SystemExit):
        patch.setattr(sys, "argv", arguments)
        patch.setattr(log, "handlers", [logging.StreamHandler(output)])
        patch.setattr("os._exit", sys.exit)
        patch.delitem(sys.modules, arguments[0], raising=False)
        runpy.run_module(arguments[0], run_name="__main__")
    return output.getvalue()


@pytest.fixture
def in_this_process(monkeypatch):
    """A new process would spend seconds on its imports."""

    def one_by_one(self, contenders):
        if any(name.startswith("TRL") for name in contenders):
            pytest.importorskip("trl")
        return {name: run(lambda: None) for name, run in contenders.items()}

    monkeypatch.setattr(Workers, "run_in_turns", one_by_one)
    monkeypatch.setattr(timing, "launch", _launch_here)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {device: tmp_path_factory.mktemp("inputs") for device in ("cpu", "cuda")}


@pytest.mark.parametrize(("name", "device"), [(name, "cpu") for name in table.CASES] + ON_GPU)
def test_the_peers_agree(name, device, folders, tmp_path, in_this_process):
    case = table.CASES[name]
    inputs = CaseInputs(TINY, torch.device(device), 1, folders[device], tmp_path, Workers())
    outcomes = case.time(inputs)
    assert len(outcomes) > 1 and all(len(outcome.seconds) == 1 for outcome in outcomes.values())
    assert table.summarize(case, outcomes, inputs.device)["note"] is None


def _timing(*seconds, result=(1.0,)):
    return Timing(list(seconds), [2 * value for value in seconds], result)


def test_the_table_has_the_fastest_peer_and_the_worst_first(monkeypatch, capsys, in_this_process):
    ours = {OURS: _timing(1, 2, 4)}
    outcomes = {
        "ahead": ours
        | {
            "slow": _timing(9, 9, 9),
            "fast": _timing(3, 2, 8),
            "absent": Timing(failure=failure_of(ModuleNotFoundError())),
        },
        "behind": ours | {"fast": _timing(0.5, 1, 2)},
        "wrong": ours | {"right": _timing(1, 1, 1), "other": _timing(9, 9, 9, result=[1.01])},
        "broken": {OURS: Timing(failure="no"), "fast": _timing(1, 1, 1)},
    }
    cases = {name: SuiteCase(lambda *_, found=found: found, "losses") for name, found in outcomes.items()}
    cases["lonely"] = SuiteCase(None, "losses", needs="no_such_library")
    cases["unprepared"] = SuiteCase(lambda *_: 1 / 0, "losses")
    monkeypatch.setattr(table, "CASES", cases)
    command("bench", "all", "--device", "cpu", "--sizes", "large", "--only", *cases)
    rows = json.loads(capsys.readouterr().out.splitlines()[-1])["results"]
    assert [(row["name"], row["ratio"], row["fastest_peer"], row["note"]) for row in rows] == [
        ("wrong", None, None, "other disagrees on the losses, by 0.01"),
        ("broken", None, None, "stillhouse: no"),
        ("lonely", None, None, "no_such_library: not installed"),
        ("unprepared", None, None, "stillhouse: division by zero"),
        ("behind", 0.5, "fast", None),
        ("ahead", 2, "fast", "absent: not installed"),
    ]


def test_a_step_is_timed_without_its_pauses(monkeypatch):
    clock = [0]

    def spend(seconds):
        clock[0] += seconds

    def job(pause):
        for seconds in (100, 2, 3, 100):  # the first warms up, and the last is the export
            pause()
            spend(seconds)
        return [1.0]

    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    assert timing._time_job(job, CPU, lambda: spend(50)).seconds == [2, 3]
