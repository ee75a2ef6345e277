"""Times the contenders of a case in turns: a training job step by step, and a command from launch to exit."""

import io
import math
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from stillhouse.core.utils.device import release_memory
from stillhouse.core.utils.errors import UserError
from stillhouse.tools.benchmarks.harness import Timing, Timings, failure_of, time_in_turns
from stillhouse.tools.benchmarks.processes import Pause
from stillhouse.tools.benchmarks.suite.inputs import CaseInputs

# The relative gap that rounding may leave between two results, by device. A GPU computes in bf16.
ROUNDING = {"cpu": 1e-4, "cuda": 3e-2}
# A training job calls its argument before each step and after the last. It returns a value for each step.
Job = Callable[[Pause], list[float]]


def _relative_gap(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Returns the mean gap between two lists of results, as a share of the size of ours."""
    return sum(abs(our - their) for our, their in zip(ours, theirs, strict=True)) / sum(map(abs, ours))


class SuiteCase(NamedTuple):
    """Describes a row of the table: how to time its contenders, and how to tell that they compute the same thing."""

    time: Callable[[CaseInputs], Timings]
    compared: str = "losses"  # what the contenders' results are
    tolerance: Mapping[str, float] = ROUNDING
    gap: Callable[[Any, Any], float] = _relative_gap  # between our results and a peer's
    needs: str | None = None  # the library without which it has no peer


def _time_job(job: Job, device: torch.device, pause: Pause) -> Timing:
    """Times the spans between a job's pauses, in the job's own process."""
    spans = Timing()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), ExitStack() as span:

        def end_span_and_pause() -> None:
            span.close()
            pause()
            span.enter_context(spans.round(device))

        try:
            results = job(end_span_and_pause)
        finally:
            release_memory(device)
    steps = slice(1, -1)  # the first step warms up, and the last span is no step
    return Timing(spans.seconds[steps], spans.cpu_seconds[steps], results)


def time_jobs(inputs: CaseInputs, jobs: Mapping[str, Job]) -> Timings:
    outcomes = inputs.workers.run_in_turns({name: partial(_time_job, job, inputs.device) for name, job in jobs.items()})
    return {
        name: Timing(failure=failure_of(outcome)) if isinstance(outcome, Exception) else outcome
        for name, outcome in outcomes.items()
    }


class Command(NamedTuple):
    arguments: Callable[[Path], Sequence[object]]  # for `python -m`, given a new path to write to
    results: Callable[[Path, str], list[Any]]  # from that path, and the last line that the command printed


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def launch(arguments: Sequence[str], cache: Path) -> str:
    """Runs `python -m`, with `cache` for the token store. Returns the output."""
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    process = subprocess.run([sys.executable, "-m", *arguments], env=environment, capture_output=True, text=True)
    if process.returncode:
        raise UserError(_last_line(process.stderr) or f"it ended with status {process.returncode}")
    return process.stdout


def time_commands(inputs: CaseInputs, commands: Mapping[str, Command]) -> Timings:
    """Times the commands in turns, in half as many rounds as steps get, since a launch takes far longer."""

    def run(command: Command) -> tuple[Path, str]:
        output = inputs.new_path()
        empty_cache = output.with_name("cache")  # as it is when a command first meets its data
        return output, _last_line(launch(list(map(str, command.arguments(output))), empty_cache))

    works = {name: partial(run, command) for name, command in commands.items()}
    timings = time_in_turns(works, inputs.device, math.ceil(inputs.repeats / 2), warm_ups=0, may_fail=works)
    for name, timing in timings.items():
        if not timing.failure:
            timing.results = commands[name].results(*timing.results[0])
    return timings
