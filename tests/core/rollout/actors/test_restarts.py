"""However an asynchronous run is killed or lengthened, it ends at its full length, with each prompt trained on once."""

import os
import random
import signal

import numpy as np
import pytest

from stillhouse.core.rollout.actors.folder import RolloutDir
from tests.support.actors import ASYNC, act, first_rows, learn, numbered_rows, trained_rows
from tests.support.clocks import HUNG_SECONDS, wait_for
from tests.support.kills import assert_finished
from tests.support.ranks import end_ranks
from tests.support.records import put_record, record_bytes
from tests.support.runs import metric_rows

DRAWS = int(os.environ.get("STILLHOUSE_ASYNC_DRAWS", "3"))


def settings_for(bench, rows):
    return ASYNC | {"run.dir": bench.folder / "run", "data.train": bench.file(numbered_rows(rows))}


def status_of(processes):
    assert end_ranks(processes, HUNG_SECONDS), "it hung"
    return processes[0].exitcode


def beats_after_start(run):
    beats = [path.read_text() for path in run.glob("rollouts/actors/*.alive")]
    return [beat for beat in beats if '"progress": 0' not in beat]


def test_a_run_in_epochs_that_is_killed_at_step_30_of_40_ends_at_40(bench, spawn):
    run = bench.folder / "run"
    path = bench.config(settings_for(bench, 40) | {"train.epochs": 2, "train.save_every": 12})
    actor = spawn(1, act, path)
    assert status_of(spawn(1, learn, path, {"step": 31})) == -signal.SIGKILL
    (run / "rollouts/actors/0123456789ab.done").touch()
    (run / "rollouts/actors/0123456789ab.counted").touch()
    assert status_of(spawn(1, learn, path)) == status_of(actor) == 0
    assert_finished(run, 40)
    assert trained_rows(run) == first_rows(80, epoch=40)


@pytest.mark.parametrize(("key", "lengths", "prompts"), [("steps", (4, 12), 24), ("epochs", (1, 3), 21)])
def test_a_finished_run_is_lengthened_with_an_actor_that_starts_first(bench, spawn, key, lengths, prompts):
    run = bench.folder / "run"
    settings = settings_for(bench, 7)
    short, long = (bench.config(settings | {f"train.{key}": length}) for length in lengths)
    actor = spawn(1, act, short)
    assert status_of(spawn(1, learn, short)) == status_of(actor) == 0
    assert status_of(spawn(1, act, short)) == 0  # it has nothing to wait for
    (run / "rollouts/actors/engine.done").touch()

    actor = spawn(1, act, long)
    wait_for(lambda: any('"waiting"' in beat for beat in beats_after_start(run)))
    assert status_of(spawn(1, learn, long)) == status_of(actor) == 0
    assert trained_rows(run) == first_rows(prompts, epoch=7)


def test_a_done_mark_holds_only_for_the_learner_that_counted_it(bench):
    rollout_dir = RolloutDir(bench.folder / "run")
    rollout_dir.create()
    (rollout_dir.actors / "engine.done").touch()
    settings = settings_for(bench, 7) | {"train.steps": 3, "rollout.timeout_seconds": 0.05}
    assert "none of them left a usable record" in bench.refused(settings)
    assert "No actor has given a sign of life" in bench.refused(settings)


def test_another_engine_may_use_ids_that_look_like_positions_and_a_short_end_is_named(bench, caplog):
    run = bench.folder / "run"
    for first_token in range(7, 11):  # four records of row 0
        content = record_bytes({"id": "0"}, prompt_ids=np.array([1, 5]), ids=np.array([first_token, 2, 8, 9, 10]))
        put_record(run / "rollouts/ready", content)
    (run / "rollouts/actors").mkdir()
    (run / "rollouts/actors/engine.done").touch()
    bench.train(settings_for(bench, 7) | {"train.steps": 3})
    assert len(metric_rows(run)) == 2
    (warning,) = [record.getMessage() for record in caplog.records if "drained" in record.getMessage()]
    assert "ends at step 2, short of its 3" in warning


def draw_run(bench, rng, kind):
    """The settings, the last step, the steps that are evaluated, and the rows that are trained on by rollouts."""
    settings = settings_for(bench, 7) | {"data.val": bench.file(numbered_rows(2)), "train.eval_every": 4}
    settings |= {"train.save_every": rng.randint(1, 5), "rollout.max_staleness": rng.choice([0, 1, 3])}
    settings |= {"rollout.strict_versions": rng.random() < 0.4, "rollout.publish_every": rng.choice([1, 2])}
    if kind == "steps":
        return settings | {"train.steps": 10}, 10, [4, 8, 10], first_rows(20, epoch=7)
    if kind == "epochs":
        return settings | {"train.epochs": 3}, 11, [4, 8, 11], first_rows(21, epoch=7)
    plain = {"rollout": {"mode": "none", "rewards": []}}
    stages = [
        {"name": "warm", "steps": 2, "overrides": plain},
        {"name": "small", "steps": 4},
        {"name": "large", "steps": 4, "overrides": {"train": {"batch_size": 6}}},
    ]
    return settings | {"stages": stages}, 10, [2, 4, 6, 8, 10], first_rows(20, epoch=7)


@pytest.mark.parametrize("seed", range(DRAWS))
def test_kills_at_seeded_moments(bench, spawn, seed):
    rng = random.Random(seed)
    run = bench.folder / "run"
    settings, steps, evaluated, rows = draw_run(bench, rng, ["steps", "epochs", "stages"][seed % 3])
    path = bench.config(settings)
    moments = [{"step": rng.randint(2, steps)}, {"operation": rng.randrange(350)}]
    rng.shuffle(moments)
    fatal_records = [rng.randrange(12), rng.randrange(12)]

    def start_actor():
        return spawn(1, act, path, fatal_records.pop() if fatal_records else None)

    actors = [start_actor() for _ in range(rng.choice([1, 2]))]
    for moment in [*moments, None]:
        learner = spawn(1, learn, path, moment)

        def has_ended(learner=learner):
            for index, (actor,) in enumerate(actors):
                if actor.exitcode == -signal.SIGKILL:
                    actors[index] = start_actor()
            return not learner[0].is_alive()

        wait_for(has_ended)
        if learner[0].exitcode == 0:
            break
        assert learner[0].exitcode == -signal.SIGKILL
        if rng.random() < 0.3:  # as when the machine of both goes down
            end_ranks(actors[0])
        records = sorted(run.glob("rollouts/[rc]*/*v*.safetensors"))
        if records and rng.random() < 0.5:
            rng.choice(records).write_bytes(b"damaged")

    assert all(status_of(actor) in (0, -signal.SIGKILL) for actor in actors)
    assert_finished(run, steps, evaluated)
    assert trained_rows(run) == rows
