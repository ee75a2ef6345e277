import itertools
import json
import os
import random
import shutil
import signal
from pathlib import Path

import pytest
import torch

from stillhouse.core.checkpoint.index import saved_steps
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.training import loop
from tests.support.checkpoints import SETTINGS, rewound
from tests.support.clocks import HUNG_SECONDS, expect_a_frozen_rank
from tests.support.ranks import end_ranks, run_ranks, start_ranks
from tests.support.runs import assert_same_weights, metric_rows, train_file, whole_tensors
from tests.support.tiny import token_rows

FIXTURE = Path(__file__).parent / "format-1"


def column(run, key):
    return [row[key] for row in metric_rows(run)]


@pytest.mark.parametrize(
    ("world", "extra"),
    [
        (1, {}),
        (1, {"run.precision": "bf16", "run.export_dtype": "fp32", "model.freeze.patterns": ["k_proj"]}),
        (1, {"run.precision": "fp16"}),
        (8, {"parallel.tp": 2, "parallel.pp": 2, "model.freeze.patterns": ["up_proj"]}),
    ],
)
def test_the_same_layout_resumes_bit_for_bit(bench, world, extra):
    unbroken = bench.train(SETTINGS | extra, world)
    resumed = bench.train(SETTINGS | extra | {"run.dir": rewound(unbroken, bench.folder / "cut", 2)}, world)
    assert_same_weights(resumed / "final", unbroken / "final")
    assert column(resumed, "step") == [1, 2, 3, 4, 5, 6]
    assert column(resumed, "loss") == column(unbroken, "loss")
    assert column(resumed, "step_seconds")[:2] == column(unbroken, "step_seconds")[:2]  # so it did not start over


@pytest.mark.parametrize(
    ("family", "before", "after"),
    [
        ("llama", (2, 2, 1), (2, 1, 2)),
        ("gpt2", (6, 2, 1), (3, 1, 1)),
        ("qwen3", (4, 1, 2), (1, 1, 1)),
        ("qwen2", (1, 1, 1), (4, 4, 1)),
    ],
)
def test_another_layout_resumes_to_rounding(bench, family, before, after):
    def on(layout, **more):
        parallel = {"parallel.tp": layout[1], "parallel.pp": layout[2], "model.path": bench.zoo(family)}
        return bench.train(SETTINGS | parallel | more, layout[0])

    first, alone = on(before), on((1, 1, 1))
    moved = on(after, **{"run.dir": rewound(first, bench.folder / "cut", 2), "train.micro_batch_tokens": 50})
    assert column(moved, "tokens") == column(alone, "tokens") and column(moved, "lr") == column(alone, "lr")
    assert column(moved, "loss") == pytest.approx(column(alone, "loss"), rel=1e-5)
    for step in ("step-2", "step-6"):  # weights and both moments
        saved = [whole_tensors(run / "checkpoints" / step) for run in (moved, alone)]
        assert any(name.startswith("exp_avg_sq/") for name in saved[0])
        torch.testing.assert_close(*saved, atol=1e-5, rtol=1e-4)


def test_random_state_is_restored(bench, monkeypatch):
    draws, step = [], loop.train_step
    monkeypatch.setattr(loop, "train_step", lambda *a: (draws.append(torch.rand(1).item()), step(*a))[1])
    bench.train(SETTINGS | {"run.dir": rewound(bench.train(SETTINGS), bench.folder / "cut", 4)})
    assert draws[6:] == draws[4:6]


def _train_and_signal_self(path, rank, at_step, number):
    step = loop.train_step

    def step_then_signal(trainer, *rest):
        if trainer.engine.step + 1 == at_step and number == signal.SIGSTOP:
            expect_a_frozen_rank(trainer.engine.mesh, rank)
        if trainer.engine.step + 1 == at_step and trainer.engine.mesh.rank == rank:
            os.kill(os.getpid(), number)
        return step(trainer, *rest)

    loop.train_step = step_then_signal
    return train_file(path)


def test_sigterm_to_one_rank_saves_and_stops_all(bench):
    settings = SETTINGS | {"parallel.pp": 2, "run.dir": bench.folder / "run"}
    results = run_ranks(2, _train_and_signal_self, bench.config(settings), 1, 3, signal.SIGTERM)
    assert [result["step"] for result in results] == [3, 3]
    assert saved_steps(bench.folder / "run/checkpoints") == [2, 3] and not (bench.folder / "run/final").exists()
    assert_same_weights(bench.train(settings, 2) / "final", bench.train(SETTINGS | {"parallel.pp": 2}, 2) / "final")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "freezes"])
def test_when_a_rank_is_lost_the_others_exit(bench, tmp_path, number):
    path = bench.config(SETTINGS | {"parallel.pp": 2, "parallel.timeout_seconds": HUNG_SECONDS})
    processes = start_ranks(4, tmp_path, _train_and_signal_self, path, 3, 3, number)
    try:
        assert end_ranks(processes[:3], HUNG_SECONDS / 2)
    finally:
        end_ranks(processes)
    assert [process.exitcode for process in processes[:3]] == [1, 1, 1]
    assert not any(b"AssertionError" in report.read_bytes() for report in tmp_path.glob("*.pickle"))


def _train_and_die_at_a_write(path, survive):
    """SIGKILL just before the n-th flush, rename or removal, which are the moments at which a save is exposed."""
    count = iter(range(10**6))

    def fatal(function):
        return lambda *a, **k: os.kill(os.getpid(), signal.SIGKILL) if next(count) == survive else function(*a, **k)

    os.fsync, os.rename, os.replace, os.unlink = map(fatal, (os.fsync, os.rename, os.replace, os.unlink))
    train_file(path)


def _train_and_die_in_a_step(path, survive):
    """SIGKILL just before the n-th forward pass, wherever the save of the step before has got to."""
    count, forward = itertools.count(), Transformer.forward
    Transformer.forward = lambda *a: os.kill(os.getpid(), signal.SIGKILL) if next(count) == survive else forward(*a)
    train_file(path)


@pytest.mark.parametrize("world", [1, 2])
def test_sigkill_at_random_moments_ends_on_the_unbroken_weights(bench, tmp_path_factory, world):
    rng, run = random.Random(world), bench.folder / "run"
    settings = SETTINGS | {"train.steps": 8, "train.save_every": 1, "train.keep_last": 1, "parallel.tp": world}
    settings |= {"data.val": bench.file(token_rows(2)), "train.eval_every": 3}
    unbroken, path = bench.train(settings, world), bench.config(settings | {"run.dir": run})
    kills = mid_save = 0
    while not (run / "final").exists():
        assert kills < 80
        if kills % 3 == 2:
            job = _train_and_die_in_a_step, path, rng.randrange(6)
        else:
            job = _train_and_die_at_a_write, path, rng.randrange(20 + 24 * kills)
        processes = start_ranks(world, tmp_path_factory.mktemp("ranks"), *job)
        processes[0].join(HUNG_SECONDS)
        end_ranks(processes)
        kills += 1
        mid_save += any((run / "checkpoints").glob(".*.partial"))
    assert kills >= 4 and mid_save >= 2
    assert_same_weights(run / "final", unbroken / "final")
    for key in ("loss", "val_loss"):
        rows = [[(row["step"], row[key]) for row in metric_rows(folder, key)] for folder in (run, unbroken)]
        assert rows[0] == rows[1]


@pytest.mark.parametrize("world", [1, 2])
def test_a_format_1_checkpoint_still_resumes(tmp_path, monkeypatch, world):
    """The fixture was saved at step 2 of 4 by tp=2, dp=2. Never regenerate it."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    run_ranks(world, train_file, "resume.yaml")
    expected = json.loads(Path("expected-losses.json").read_text())
    assert column("run", "loss") == pytest.approx(expected, rel=1e-5)
    assert column("run", "step_seconds")[:2] == column(FIXTURE / "run", "step_seconds")


def test_sigterm_to_one_rank_at_the_end_of_a_stage_stops_all(bench):
    settings = {"stages": [{"name": "a", "steps": 2}, {"name": "b", "steps": 1}], "run.dir": bench.folder / "run"}
    results = run_ranks(2, _train_and_signal_self, bench.config(settings), 1, 2, signal.SIGTERM)
    assert [result["step"] for result in results] == [2, 2]
    assert (bench.train(settings) / "stages/a/summary.json").exists()
