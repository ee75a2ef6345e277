"""`train.callbacks`, through the config."""

import json

import pytest

from stillhouse.core.monitoring.metrics import is_built_in
from tests.support.runs import assert_same_weights, metric_rows
from tests.support.tiny import token_rows

RUN = {"train.steps": 5, "train.batch_size": 2, "optim.schedule": "constant", "optim.lr": 0.01}


def named(*names):
    return {"train.callbacks": [f"tests.support.terms:{name}" for name in names]}


def with_held_out(bench):
    rows = bench.file(token_rows(2, seed=1))
    return RUN | {"data.val": rows, "data.test": rows, "train.eval_every": 2, "train.save_every": 2}


@pytest.mark.parametrize("world", [1, 2])
def test_they_are_called_once_after_each_step_evaluation_and_whole_save(bench, world):
    run = bench.train(with_held_out(bench) | named("watch") | {"train.steps": 3, "train.eval_first": True}, world)
    calls = list(map(json.loads, (run / "events.jsonl").read_text().splitlines()))
    assert [f"{event} {step}" for event, step, *_ in calls] == [
        "evaluation 0", "step 1", "step 2", "evaluation 2", "save 2", "step 3", "evaluation 3", "save 3",
    ]  # fmt: skip
    assert all(whole == (event == "save") for event, _, _, whole in calls)
    assert "grad_norm" in calls[1][2] and {"val_loss", "test_loss"} <= set(calls[6][2])
    assert [row["after_step"] for row in metric_rows(run)] == [10, 20, 30]
    assert [row["after_evaluation"] for row in metric_rows(run, "val_loss")] == [0, 20, 30]
    assert metric_rows(run, "after_save") == [{"step": 2, "after_save": 20}, {"step": 3, "after_save": 30}]


@pytest.mark.parametrize(("event", "world"), [("step", 1), ("evaluation", 2), ("save", 1)])
def test_a_stop_ends_the_run_as_its_last_step_would(bench, event, world):
    settings = with_held_out(bench) | {"run.dir": bench.folder / "run"} | named(f"stop_after_{event}")
    run = bench.train(settings, world)
    assert [len(metric_rows(run, key)) for key in ("loss", "val_loss", "test_loss")] == [2, 1, 1]
    assert_same_weights(run / "final", bench.train(RUN | {"train.steps": 2}, world) / "final")
    assert len(metric_rows(bench.train(settings))) == 2, "the same command went on with a run that had ended"


def test_a_stop_skips_the_later_stages(bench):
    stages = [{"name": "first", "steps": 2}, {"name": "second", "steps": 2}]
    run = bench.train({"train.batch_size": 2, "stages": stages} | named("stop_after_step"))
    assert_same_weights(run / "final", run / "stages/first")
    assert not (run / "stages/second").exists()


def test_a_stop_before_the_first_step_exports_nothing(bench):
    (bench.folder / "mine.py").write_text("def never():\n    return {'stop': True}\n")
    callbacks = {"train.callbacks": [f"{bench.folder}/mine.py:never"], "train.eval_first": True}
    run = bench.train(with_held_out(bench) | callbacks)
    assert not metric_rows(run) and not (run / "final").exists()


def test_one_that_raises_is_named_and_no_step_is_lost(bench):
    settings = RUN | {"run.dir": bench.folder / "run", "data.train": bench.file(token_rows())}
    assert bench.refused(settings | named("fail_at_2")) == "train.callbacks: fail_at_2 raised KeyError: 'no such chart'"
    assert (bench.folder / "run/checkpoints/step-2").exists() and not (bench.folder / "run/final").exists()
    assert_same_weights(bench.train(settings) / "final", bench.train(RUN) / "final")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def mine(trainer): pass", "takes trainer. A callback can take event, step, metrics, run_dir, checkpoint"),
        ("def mine(): return True", "must return None or a dict"),
        ("def mine(): return {'loss': 1}", "loss, and that name is taken"),
        ("def mine(): return {'note': 'fine'}", "must give the metric note one number"),
        ("def other(): pass", "has no function mine"),
    ],
)
def test_mistakes_are_named(bench, source, message):
    (bench.folder / "mine.py").write_text(source)
    assert message in bench.refused({"train.callbacks": [f"{bench.folder}/mine.py:mine"]})


def test_a_metric_may_be_written_into_the_dict_that_was_given(bench):
    (bench.folder / "mine.py").write_text("def mine(**given):\n    given['metrics']['two'] = 2\n")
    assert metric_rows(bench.train({"train.callbacks": [f"{bench.folder}/mine.py:mine"]}))[0]["two"] == 2


def test_the_list_of_built_in_names_has_all_that_a_run_reports(bench):
    rollout = {"mode": "colocated", "samples_per_prompt": 2, "max_new_tokens": 2}
    settings = {
        "model.path": bench.zoo("mixtral"),
        "teacher.path": bench.zoo(),
        "train.steps": 2,
        "train.batch_size": 2,
    }
    settings |= {"rollout": rollout | {"rewards": ["tests.support.rewards:low_ids"]}, "loss.gold_ce_weight": 1}
    run = bench.train(settings | {"loss.grpo.kl_weight": 1})
    assert [name for name in metric_rows(run)[-1] if not is_built_in(name)] == []
