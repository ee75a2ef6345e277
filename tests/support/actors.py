"""Runs a learner and its actors as processes that can be killed, and finds which prompts were trained on."""

import itertools
import json
import os
import signal
import sys
from pathlib import Path

from stillhouse.core.api import load_config
from stillhouse.core.commands.actor import run_actor
from stillhouse.core.rollout.actors import heartbeat
from stillhouse.core.rollout.on_policy import RolloutSteps
from tests.support.clocks import HUNG_SECONDS
from tests.support.kills import train_until_killed

ASYNC = {"rollout.mode": "async", "rollout.max_new_tokens": 2, "rollout.samples_per_prompt": 2, "train.batch_size": 4}
ASYNC |= {"optim.lr": 0.01, "rollout.timeout_seconds": HUNG_SECONDS}
ASYNC |= {"rollout.rewards": ["tests.support.rewards:low_ids"]}
# These only set how soon a killed actor's prompts go to another. A live one that is taken for dead changes no result.
BEAT_SECONDS = 0.05
SILENT_SECONDS = 0.5


def numbered_rows(count):
    """The prompt of row N is `[N + 1, 5]`."""
    return [{"input_ids": [row + 1, 5, 7], "labels": [-100, -100, 7]} for row in range(count)]


def act(path, fatal_record=None):
    """Dies, with prompts in hand, just before it would deliver the record with this number."""
    numbers = itertools.count()

    def watch(event, arguments):
        if event == "os.rename" and "/ready/" in str(arguments[1]) and next(numbers) == fatal_record:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    heartbeat.BEAT_SECONDS = BEAT_SECONDS
    run_actor(load_config(path))


def _notes(run):
    return Path(f"{run}-prompts.jsonl")


def learn(path, moment=None, silent_seconds=SILENT_SECONDS):
    """Notes each step's rows beside the run's folder. `moment` is when it dies: see `train_until_killed`."""
    notes = _notes(load_config(path).run.dir)
    build = RolloutSteps.build

    def noting(self, groups, metrics):
        step = sys._getframe(1).f_locals["step"]  # the learner's
        with notes.open("a") as file:
            file.write(json.dumps([step, [group.prompt[0] - 1 for group in groups]]) + "\n")
        return build(self, groups, metrics)

    RolloutSteps.build = noting
    heartbeat.SILENT_SECONDS = silent_seconds
    train_until_killed(path, **moment or {})


def trained_rows(run):
    """The last try at each step is the one that the final weights hold."""
    by_step = dict(map(json.loads, _notes(run).read_text().splitlines()))
    return sorted(row for rows in by_step.values() for row in rows)


def first_rows(count, epoch):
    """What an unbroken run in file order trains on."""
    return sorted(position % epoch for position in range(count))
