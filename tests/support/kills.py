"""Kills a run with SIGKILL at seeded moments, starts the same command again, and checks what it leaves in the end."""

import itertools
import os
import random
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

from stillhouse.core.api import load_config, train
from stillhouse.core.checkpoint.index import open_checkpoint
from stillhouse.core.monitoring.metrics import read_rows
from stillhouse.core.training import loop
from tests.support.clocks import HUNG_SECONDS
from tests.support.ranks import end_ranks, start_ranks
from tests.support.runs import stored


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _changes_files(event, arguments, run_dir):
    if event == "open":
        path, _, flags = arguments
        return str(path).startswith(run_dir) and bool(flags & (os.O_WRONLY | os.O_RDWR))
    if event in ("os.remove", "os.rmdir"):  # `rmtree` gives bare names
        return str(arguments[0]).startswith(run_dir) or not os.path.isabs(arguments[0])
    return event in ("os.rename", "os.mkdir") and str(arguments[0]).startswith(run_dir)


def train_until_killed(path, operation=None, step=None, name=None):
    """Dies just before the change to the run's folder with this number, this step, or a change to a path so named."""
    config = load_config(path)
    numbers = itertools.count()
    take_step = loop.train_step

    def watch(event, arguments):
        if not _changes_files(event, arguments, str(config.run.dir)):
            return
        if next(numbers) == operation or (name is not None and name in str(arguments[0])):
            _die()

    def step_or_die(trainer, *rest):
        if trainer.engine.step + 1 == step:
            _die()
        return take_step(trainer, *rest)

    loop.train_step = step_or_die
    sys.addaudithook(watch)
    train(config)


def _attempt(path, moment):
    train_until_killed(path, **moment)


def is_killed(path, world=1, **moment):
    """Runs the config at `path` in processes of its own. False if it ended before the moment came."""
    with tempfile.TemporaryDirectory() as folder:
        processes = start_ranks(world, folder, _attempt, path, moment)
        processes[0].join(HUNG_SECONDS)
        status = processes[0].exitcode
        end_ranks(processes)
        report = b"".join(file.read_bytes() for file in Path(folder).glob("*.pickle")).decode(errors="replace")
    assert status in (0, -signal.SIGKILL), report
    return status != 0


def kill_at_random(path, seed, steps, kills=3, operations=120):
    """Kills the run up to `kills` times, each within so many steps or changes to files. Returns how often it did."""
    rng = random.Random(seed)
    for done in range(kills):
        moment = {"step": rng.randint(1, steps)} if rng.random() < 0.25 else {"operation": rng.randrange(operations)}
        if not is_killed(path, **moment):
            return done
    return kills


def assert_export_matches(export, checkpoint):
    """Names are left aside, since an adapter's export has PEFT's."""

    def values(tensors):
        return {tuple(tensor.float().flatten().tolist()) for tensor in tensors}

    saved = [tensor.read_rows() for tensor in open_checkpoint(checkpoint).weights.values()]
    assert values(stored(export).values()) == values(saved), f"{export} is not {checkpoint}"


def assert_finished(run, steps, evaluated=(), tested=(), exported_step=None):
    """Each step has one row, each of `evaluated` a `val_loss`, each of `tested` a `test_loss`; `final/` is right."""
    rows = read_rows(run)
    assert [row["step"] for row in rows if "loss" in row] == list(range(1, steps + 1))
    assert Counter(row["step"] for row in rows if "val_loss" in row) == Counter(evaluated)
    assert Counter(row["step"] for row in rows if "test_loss" in row) == Counter(tested)
    assert_export_matches(run / "final", run / f"checkpoints/step-{exported_step or steps}")
