"""Times the contenders of a case in turns: a training job step by step, and a command from launch to exit."""

import io
import math
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch

from stillhouse.core.utils.device import release_memory, synchronize
from stillhouse.core.utils.errors import UserError
from stillhouse.tools.benchmarks.suite.inputs import CaseInputs
from stillhouse.tools.benchmarks.turns import Pause, Workers

OURS = "stillhouse"
# A training job calls its argument before each step and after the last. It returns a value for each step.
Job = Callable[[Pause], list[float]]


class Command(NamedTuple):
    arguments: Callable[[Path], Sequence[object]]  # for `python -m`, given a new path to write to
    result: Callable[[Path, str], Any]  # from that path, and the last line that the command printed


@dataclass
class Timing:
    """A contender's time in each round, and what it computed."""

    seconds: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)  # of all its threads and processes
    result: Any = None


Outcomes = dict[str, Timing | Exception]


def _time_job(job: Job, device: torch.device, pause: Pause) -> Timing:
    """Times a job's steps, in the job's own process."""
    pauses: list[tuple[float, float]] = []  # the clock's time at the start of each, and at its end
    cpu_pauses: list[tuple[float, float]] = []

    def timed_pause() -> None:
        synchronize(device)
        began = time.perf_counter()
        cpu_began = time.process_time()
        pause()
        pauses.append((began, time.perf_counter()))
        cpu_pauses.append((cpu_began, time.process_time()))

    def steps_between(spans: list[tuple[float, float]]) -> list[float]:
        return [after[0] - before[1] for before, after in pairwise(spans[1:])]  # the first step warms up

    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            result = job(timed_pause)
    finally:
        release_memory(device)
    return Timing(steps_between(pauses), steps_between(cpu_pauses), result)


def time_jobs(jobs: Mapping[str, Job], inputs: CaseInputs, workers: Workers) -> Outcomes:
    return workers.run_in_turns({name: partial(_time_job, job, inputs.device) for name, job in jobs.items()})


def launch(arguments: Sequence[str], cache: Path) -> str:
    """Runs `python -m`, with `cache` for the token store. Returns the output."""
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    process = subprocess.run([sys.executable, "-m", *arguments], env=environment, capture_output=True, text=True)
    if process.returncode:
        raise UserError(_last_line(process.stderr) or f"it ended with status {process.returncode}")
    return process.stdout


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _time_command(command: Command, inputs: CaseInputs, timing: Timing) -> None:
    """Adds a round to `timing`. The token store is empty, as it is when a command first meets its data."""
    output = inputs.new_path()
    arguments = [str(argument) for argument in command.arguments(output)]
    began = time.perf_counter()
    cpu_began = _cpu_seconds_of_children()
    printed = launch(arguments, cache=output.with_name("cache"))
    timing.seconds.append(time.perf_counter() - began)
    timing.cpu_seconds.append(_cpu_seconds_of_children() - cpu_began)
    if timing.result is None:
        timing.result = command.result(output, _last_line(printed))


def time_commands(commands: Mapping[str, Command], inputs: CaseInputs) -> Outcomes:
    """Times the commands in turns, in half as many rounds as steps get, since a launch takes far longer."""
    outcomes: Outcomes = {name: Timing() for name in commands}
    for _ in range(math.ceil(inputs.repeats / 2)):
        for name, outcome in outcomes.items():
            if isinstance(outcome, Timing):
                try:
                    _time_command(commands[name], inputs, outcome)
                except UserError as error:
                    outcomes[name] = error
    return outcomes


# The relative gap that rounding may leave between two results, by device. A GPU computes in bf16.
ROUNDING = {"cpu": 1e-4, "cuda": 3e-2}


def relative_gap(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Returns the mean gap between two lists of results, as a share of the size of ours."""
    return sum(abs(our - their) for our, their in zip(ours, theirs, strict=True)) / sum(map(abs, ours))


class Case(NamedTuple):
    """Describes a row of the table: how to time its contenders, and how to tell that they compute the same thing."""

    time: Callable[[CaseInputs, Workers], Outcomes]
    compared: str  # what the contenders' results are
    tolerance: Mapping[str, float] = ROUNDING
    gap: Callable[[Any, Any], float] = relative_gap  # between our result and a peer's
    needs: tuple[str, ...] = ()  # the libraries without which it has no peer
