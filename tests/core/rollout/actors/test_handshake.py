"""An actor is known by the content of its inputs, and a local one by none of the learner's layout."""

import json
import shutil

import pytest

from stillhouse.core.api import load_config
from stillhouse.core.commands.actor import run_actor
from stillhouse.core.config.loading import save_config
from stillhouse.core.rollout.actors.folder import RolloutDir
from stillhouse.core.rollout.actors.heartbeat import Heartbeat
from stillhouse.core.rollout.actors.local_actors import single_process_config
from stillhouse.core.run.stages import plan_stages
from tests.support.actors import ASYNC, numbered_rows
from tests.support.runs import metric_rows, refusal


@pytest.fixture
def published(bench):
    """The settings of a learner that has published once, and given up."""
    settings = ASYNC | {"run.dir": bench.folder / "run", "data.train": bench.file(numbered_rows(4)), "train.epochs": 1}
    settings |= {"teacher.path": bench.zoo(seed=1), "teacher.top_k": 4, "rollout.timeout_seconds": 0.1}
    assert "No actor" in bench.refused(settings)
    return settings


def act(bench, settings):
    run_actor(load_config(bench.config(settings)))


def test_other_content_is_refused_by_name(bench, published):
    changes = {
        "the weights of the model (model.path)": {"model.path": bench.zoo(seed=2)},
        "the weights of the teacher (teacher.path)": {"teacher.path": bench.zoo(seed=2)},
        "data.train": {"data.train": bench.file(numbered_rows(5)[1:])},
        "data.shuffle is True": {"data.shuffle": True},
        "model.lora.rank is 2": {"model.lora.rank": 2},
    }
    for name, change in changes.items():
        assert name in refusal(act, bench, published | change)
    assert not RolloutDir(published["run.dir"]).store.ready()


def test_other_paths_to_the_same_content_are_accepted(bench, published):
    mount = bench.folder / "mount"
    moved = {
        "model.path": shutil.copytree(bench.zoo(), mount / "student"),
        "teacher.path": shutil.copytree(bench.zoo(seed=1), mount / "teacher"),
        "data.train": shutil.copy(published["data.train"], mount / "rows.jsonl"),
    }
    act(bench, published | moved)
    assert len(metric_rows(bench.train(published))) == 2


def test_only_a_learner_that_takes_records_makes_a_difference_final(bench, published, monkeypatch):
    """Until then, the newest version may be that of an earlier start."""
    other = published | {"data.shuffle": True}
    with Heartbeat(published["run.dir"] / "rollouts/run.alive", timeout_seconds=0.04) as learner:
        with monkeypatch.context() as patch:
            patch.setattr("stillhouse.core.rollout.actors.actor.stuck_seconds", lambda timeout: 0.1)
            assert "has done no work" in refusal(act, bench, other)
        learner.beat(takes_records=True)
        assert "data.shuffle is True" in refusal(act, bench, other)


def test_an_actor_reports_progress_while_it_decodes(bench, published, monkeypatch):
    activities = []
    monkeypatch.setattr(Heartbeat, "report", lambda self, activity, **options: activities.append(activity))
    act(bench, published)
    assert activities.count("sampling") > activities.count("computing rewards") > 0


def test_a_version_of_the_first_release_gives_way_to_the_learners_next(bench, published):
    act(bench, published)
    root = published["run.dir"] / "rollouts"
    (root / "versions/v0/inputs.json").unlink()
    shutil.rmtree(root / "prompts")
    note = json.loads((root / "versions/v0/version.json").read_text())
    assert list(note) == ["format", "version", "model_version", "step", "since", "first_prompt", "settings", "policy"]
    assert note["version"] == 1

    assert "An earlier release published" in refusal(act, bench, published)
    assert len(metric_rows(bench.train(published))) == 2


@pytest.mark.parametrize(
    "layout",
    [
        {"parallel.ep": 2, "teacher.parallel.ep": 2},
        {"stages": [{"name": "a", "steps": 1, "overrides": {"teacher": {"parallel": {"ep": 2}}}}]},
        {"stages": [{"name": "a", "steps": 1, "overrides": {"teacher.parallel.tp": 2}}]},
    ],
)
def test_a_local_actor_takes_none_of_the_layout(bench, layout):
    experts = bench.zoo("qwen3_moe")
    config = load_config(
        bench.config(ASYNC | {"model.path": experts, "teacher.path": experts, "teacher.top_k": 4} | layout)
    )
    assert refusal(plan_stages, config, "actor")
    save_config(single_process_config(config), bench.folder / "actor.yaml")
    (stage,) = plan_stages(load_config(bench.folder / "actor.yaml"), "actor")
    assert stage.inputs.kind.runs_teacher
