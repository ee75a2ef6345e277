"""Engines, views and routes together: however they are run, a step is the same."""

import pytest

from stillhouse.core.api import load_config
from stillhouse.core.commands.cache import fill_cache
from tests.support.actors import act
from tests.support.clocks import HUNG_SECONDS
from tests.support.loopback import Loopback
from tests.support.ranks import end_ranks, start_ranks
from tests.support.runs import metric_rows
from tests.support.teaching import SGD
from tests.support.tiny import make_model
from tests.support.vocabularies import byte_level, sentencepiece

HINT = "{{ hint }} {{ prompt }}"
ROWS = [
    {"prompt": "the ant " * (1 + n % 3), "completion": "a café 日本", "hint": "hand " * n, "teacher": "abc"[n % 3]}
    for n in range(6)
]
ON_POLICY = {"rollout.mode": "colocated", "rollout.samples_per_prompt": 2, "rollout.max_new_tokens": 4}
ON_POLICY |= {"loss.divergence": "reverse_kl", "train.batch_size": 12, "train.steps": 1}
COMPARED = ("kd_loss", "teacher_share", "grad_norm")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {}
    for seed, (name, tokenizer) in enumerate({"student": byte_level(), "other": sentencepiece()}.items()):
        folders[name] = tmp_path_factory.mktemp(name)
        sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "num_hidden_layers": 2}
        make_model("llama", seed, **sizes).save_pretrained(folders[name])
        tokenizer.save_pretrained(folders[name])
    return folders


@pytest.fixture
def settings(bench, folders):
    """Two aligned teachers, one with a prompt, and the student's own base with a prompt."""
    aligned = {"path": folders["other"], "align": "bytes", "top_k": 20}
    teachers = {"a": aligned | {"prompt_template": HINT}, "b": aligned | {"top_k": 6}}
    teachers["c"] = {"path": "self", "prompt_template": HINT, "top_k": 4}
    flat = {f"teachers.{name}.{key}": value for name, teacher in teachers.items() for key, value in teacher.items()}
    return SGD | flat | {"model.path": folders["student"], "model.lora.rank": 2, "data.train": bench.file(ROWS)}


def assert_same_steps(found, expected, compared=COMPARED, tolerance=2e-4):
    for ours, theirs in zip(metric_rows(found), metric_rows(expected), strict=True):
        wanted = {name: value for name, value in theirs.items() if name.startswith(compared)}
        assert {name: ours[name] for name in wanted} == pytest.approx(wanted, rel=tolerance)
        assert len(wanted) > 4 and all(wanted[name] > 0 for name in wanted if name.startswith("kd_loss"))


def test_on_fixed_data_other_engines_a_layout_and_caches_change_nothing(bench, folders, settings):
    plain = bench.train(settings)
    with Loopback(folders["other"]) as server:
        settings |= {"teachers.a.url": server.url, "teachers.b.engine": "transformers"}
        spread = bench.train(settings, world=2)
        assert_same_steps(spread, plain, (*COMPARED, "aligned_"))
        for name in "abc":
            settings |= {f"teachers.{name}.cache": bench.folder / name, f"teachers.{name}.min_prob": 0}
        fill_cache(load_config(bench.config(settings)))
    assert server.url.encode() not in (bench.folder / "a/manifest.json").read_bytes()
    only_named = {key: value for key, value in settings.items() if not key.startswith("teachers.b.")}
    only_named |= {"teachers.b.cache": bench.folder / "b", "teachers.b.min_prob": 0}
    assert_same_steps(bench.train(only_named), plain, tolerance=5e-3)

    assert "teachers.c.prompt_template=" in bench.refused(settings | {"teachers.c.prompt_template": "{{ prompt }}"})
    other_hints = bench.file([row | {"hint": "then"} for row in ROWS])  # the student's tokens stay the same
    assert "is missing 2 of the 6 samples" in bench.refused(settings | {"data.train": other_hints})


@pytest.mark.parametrize("runs_on_learner", [False, True])
def test_actors_and_a_learner_take_the_colocated_step(bench, folders, settings, tmp_path, runs_on_learner):
    settings |= ON_POLICY | {"teachers.c.ema": 0.5 if runs_on_learner else None}
    colocated = bench.train(settings)
    with Loopback(folders["other"]) as server:
        settings |= {"rollout.mode": "async", "teachers.a.url": server.url, "run.dir": bench.folder / "async"}
        (tmp_path / "ranks").mkdir()
        actor = start_ranks(1, tmp_path / "ranks", act, bench.config(settings))
        try:
            run = bench.train(settings)
        finally:
            end_ranks(actor, HUNG_SECONDS)
    assert_same_steps(run, colocated)
    assert ("aligned_mass/a" in metric_rows(run)[0]) == runs_on_learner
