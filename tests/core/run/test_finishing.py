"""Whether a run is done follows from its saved state and the present config.

STILLHOUSE_KILL_DRAWS=200 makes that many draws of the test that kills runs.
"""

import os
import random
import shutil

import pytest

from stillhouse.core.api import load_config
from stillhouse.core.checkpoint.index import saved_steps
from stillhouse.core.commands.cache import fill_cache
from stillhouse.core.monitoring.metrics import read_rows
from tests.support.kills import assert_export_matches, assert_finished, is_killed, kill_at_random
from tests.support.resuming import contents, interrupted
from tests.support.runs import assert_same_weights, metric_rows, train_file
from tests.support.tiny import token_rows

RUN = {"optim.schedule": "constant", "optim.lr": 0.01, "train.batch_size": 2}
KINDS = ("plain", "cached", "colocated", "staged", "export_best", "stopped", "branch")
DRAWS = int(os.environ.get("STILLHOUSE_KILL_DRAWS", len(KINDS)))


@pytest.fixture
def settings(bench):
    held_out = bench.file(token_rows(2, seed=1))
    return RUN | {
        "run.dir": bench.folder / "run",
        "data.train": bench.file(token_rows()),
        "data.val": held_out,
        "data.test": held_out,
    }


def kind_settings(kind, bench, rng):
    if kind == "cached":
        return {"teacher.path": bench.zoo(seed=1), "teacher.cache": bench.folder / "cache", "teacher.top_k": 4}
    if kind == "colocated":
        rewards = ["tests.support.rewards:low_ids"]
        rollout = {"mode": "colocated", "samples_per_prompt": 2, "max_new_tokens": 3, "rewards": rewards}
        return {"rollout": rollout, "loss.grpo.kl_weight": 0.1, "loss.ce_weight": 1}  # it learns even if rewards tie
    if kind == "staged":
        stages = [{"name": "a", "steps": 2}, {"name": "b", "steps": 3, "overrides": {"train.batch_size": 3}}]
        return {"stages": stages, "train.steps": None, "train.stage_mode": rng.choice(["fresh", "continuous"])}
    if kind == "export_best":  # the worst loss, so that the best step is an early one
        return {"eval.best_metric": "val_loss", "eval.best_mode": rng.choice(["min", "max"]), "eval.export_best": True}
    if kind == "stopped":
        return {"train.callbacks": [f"tests.support.terms:stop_after_{rng.choice(['step', 'evaluation'])}"]}
    if kind == "branch":
        return {"run.branch_from": bench.train(RUN | {"train.steps": 2, "data.shuffle": True})}
    return {"model.lora.rank": rng.choice([0, 2])}


def without_timings(run):
    return [
        {key: row[key] for key in ("step", "loss", "val_loss", "test_loss") if key in row} for row in read_rows(run)
    ]


@pytest.mark.parametrize("seed", range(DRAWS))
def test_a_run_that_is_killed_at_seeded_moments_ends_as_an_unbroken_one(bench, settings, seed):
    rng = random.Random(seed)
    kind = KINDS[seed % len(KINDS)]
    settings |= {"train.steps": 5, "train.eval_every": 2, "train.eval_first": True, "data.shuffle": True}
    settings |= {"train.save_every": rng.randint(0, 3), "train.keep_last": rng.randint(1, 2)}
    settings |= kind_settings(kind, bench, rng)
    path = bench.config(settings)
    if kind == "cached":
        fill_cache(load_config(path))
    unbroken = bench.train(settings | {"run.dir": bench.folder / "unbroken"})

    kills = kill_at_random(path, seed, steps=5, kills=2 if len(KINDS) >= DRAWS else 4, operations=80)
    print(f"kills: {kills}")
    last_step = train_file(path)["step"]
    run = settings["run.dir"]
    assert last_step == (2 if kind == "stopped" else 5)
    assert without_timings(run) == without_timings(unbroken)
    assert saved_steps(run / "checkpoints") == saved_steps(unbroken / "checkpoints")
    for export in (unbroken / "final", *unbroken.glob("stages/*")):
        assert_same_weights(run / export.relative_to(unbroken), export)
    best_steps = [row["best_step"] for row in metric_rows(run, "best_step")]
    assert_export_matches(run / "final", run / f"checkpoints/step-{(best_steps or [last_step])[0]}")
    assert not list(run.glob("final-*"))


def test_4_steps_then_8_cut_short_then_4_then_8(bench, monkeypatch, settings):
    run = bench.train(settings | {"train.steps": 4})
    interrupted(bench, monkeypatch, settings | {"train.steps": 8}, after_step=6)
    bench.train(settings | {"train.steps": 4})
    assert_finished(run, 4, evaluated=[4], tested=[4])
    bench.train(settings | {"train.steps": 8})
    assert_finished(run, 8, evaluated=[4, 8], tested=[4, 8])
    assert [path.name for path in run.glob("final-*")] == ["final-step-4"]
    assert_export_matches(run / "final-step-4", run / "checkpoints/step-4")


def test_a_run_that_is_shortened_to_its_checkpoint_is_evaluated_there(bench, monkeypatch, settings):
    settings |= {"train.save_every": 3, "train.eval_every": 2, "eval.best_metric": "val_loss", "eval.export_best": True}
    settings |= {"data.val": settings["data.train"]}  # so that each evaluation is the best so far
    interrupted(bench, monkeypatch, settings | {"train.steps": 8}, after_step=3)
    assert_finished(bench.train(settings | {"train.steps": 3}), 3, evaluated=[2, 3], tested=[3])


def test_a_new_run_in_an_emptied_folder_writes_new_stages(bench, settings):
    settings |= {"stages": [{"name": "a", "steps": 1}, {"name": "b", "steps": 1}]}
    run = bench.train(settings)
    shutil.rmtree(run / "checkpoints")
    shutil.rmtree(run / "final")
    bench.train(settings | {"optim.lr": 0.1})
    assert_export_matches(run / "stages/a", run / "checkpoints/step-1")
    assert_export_matches(run / "stages/b", run / "checkpoints/step-2")


def test_the_last_stage_may_grow_and_stages_may_follow_but_a_past_one_is_fixed(bench, settings):
    def staged(*lengths):
        return settings | {"stages": [{"name": f"s{i}", "steps": steps} for i, steps in enumerate(lengths)]}

    run = bench.train(staged(1, 1) | {"train.keep_last": 9})
    assert "stage s0 ran to step 1" in bench.refused(staged(2, 1))
    bench.train(staged(1, 2, 1) | {"train.keep_last": 9})
    assert_finished(run, 4, evaluated=[1, 2, 3, 4], tested=[1, 2, 3, 4])
    assert_export_matches(run / "stages/s1", run / "checkpoints/step-3")


def test_a_kill_while_the_best_is_exported_leaves_one_test_row(bench, settings):
    settings |= {"train.steps": 2, "train.eval_every": 1, "eval.best_metric": "val_loss", "eval.export_best": True}
    path = bench.config(settings)
    assert is_killed(path, name=".final.partial/")
    train_file(path)
    assert len(metric_rows(settings["run.dir"], "test_loss")) == 1


def test_final_follows_export_best_and_is_restored_when_it_was_replaced(bench, settings):
    settings |= {"train.steps": 3, "train.eval_every": 1, "eval.best_metric": "val_loss", "eval.best_mode": "max"}
    settings |= {"data.val": settings["data.train"]}
    run = bench.train(settings)
    assert_export_matches(bench.train(settings | {"eval.export_best": True}) / "final", run / "checkpoints/step-1")
    assert_export_matches(run / "final-step-3", run / "checkpoints/step-3")
    shutil.copy(bench.zoo() / "model.safetensors", run / "final")
    assert_export_matches(bench.train(settings | {"eval.export_best": True}) / "final", run / "checkpoints/step-1")


@pytest.mark.parametrize("event", ["step", "save"])
def test_a_run_that_a_callback_ended_stays_ended_until_it_is_lengthened(bench, monkeypatch, settings, event):
    settings |= {
        "train.steps": 4,
        "train.save_every": 2,
        "train.callbacks": [f"tests.support.terms:stop_after_{event}"],
    }

    def stop_the_process(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("stillhouse.core.run.history.to_hugging_face", stop_the_process)
        if event == "save":  # its last evaluation comes after its checkpoint
            patch.setattr("stillhouse.core.build.engine.Engine.evaluate", stop_the_process)
        bench.train(settings)
    assert_finished(bench.train(settings), 2, evaluated=[2], tested=[2])
    assert_finished(bench.train(settings | {"train.steps": 5}), 5, evaluated=[2, 5], tested=[2, 5])


@pytest.mark.parametrize(("family", "rank"), [("gpt2", 0), ("qwen3_5", 2)])
def test_every_kind_of_export_is_known_again(bench, family, rank):
    settings = {"model.path": bench.zoo(family), "model.lora.rank": rank, "run.export_dtype": "bf16"}
    run = bench.train(settings)
    before = contents(run)
    assert contents(bench.train(settings | {"run.dir": run})) == before


def test_an_export_without_checkpoints_is_finished_only_for_what_it_was_made_from(bench, settings):
    run = bench.train(settings | {"train.steps": 2})
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    bench.train(settings | {"train.steps": 2})
    assert "no checkpoint to resume from" in bench.refused(settings | {"train.steps": 3})
    settings["data.train"].write_text(bench.file(token_rows(seed=3)).read_text())
    assert "data.train" in bench.refused(settings | {"train.steps": 2})
    assert contents(run) == before
