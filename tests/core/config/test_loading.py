import re
from dataclasses import asdict
from pathlib import Path

import pytest

from stillhouse.core.api import load_config
from stillhouse.core.config.data_sources import sources_of
from stillhouse.core.config.effects import unused_settings
from stillhouse.core.config.fragments import BUNDLED
from stillhouse.core.config.loading import stage_configs
from stillhouse.core.config.validation import resolve, terms_of
from tests.support.runs import refusal

MINIMAL = "model:\n  path: somewhere\n"


@pytest.fixture
def config_file(tmp_path):
    def write(text=MINIMAL, name="run.yaml", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


def test_later_layers_win(config_file):
    config_file("base: quickstart\noptim: {lr: 0.1, weight_decay: 0.2}\n", "middle.yaml")
    top = config_file("base: middle.yaml\noptim:\n  lr: 1e-3\nloss:\n")
    config = load_config(top, ["train.batch_size=5", "model.recompute=[mlp,norm]", "optim.name=none"])
    assert (config.optim.lr, config.optim.weight_decay, config.train.batch_size) == (1e-3, 0.2, 5)
    assert (config.model.recompute, config.optim.name) == (["mlp", "norm"], "none")
    assert Path(config.data.train).is_file()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(config_file, encoding):
    assert load_config(config_file("model:\r\n  path: café\r\n", encoding=encoding)).model.path == "café"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "optim:\n  lr: 1\n  warmup_step: 3\n",
            r"run.yaml:5: unknown key optim.warmup_step. Did you mean optim.warmup_steps\?",
        ),
        ("train:\n  lr: 1\n", r"run.yaml:4: .*Did you mean optim.lr\?"),
        ("lora:\n  rank: 1\n", r"run.yaml:3: .*Did you mean model.lora\?"),
        ("optimizer:\n  lr: 1\n", r"run.yaml:3: .*Did you mean optim\?"),
        ("optim:\n  groups:\n  - pattern: a\n    rate: 1\n", r"run.yaml:6: unknown key optim.groups.rate"),
        ("optim:\n  lr: fast\n", r"run.yaml:4: optim.lr has the wrong type"),
        ("optim: 3\n", r"run.yaml:3: optim must be a section"),
        ("optim.lr: 3\n", "nest it"),
        ("run:\n  log_to: wandb\n", r"run.yaml:4: run.log_to must be a list"),
        ("run:\n\tseed: 1\n", r"run.yaml:4: not valid YAML \(a tab\). Indent with spaces"),
        ("run:\n  seed:\xa01\n  dir: a\n", r"run.yaml:4: not valid YAML \(a no-break space\)"),
        ("```\n", r"run.yaml:3: not valid YAML \(a Markdown fence\)"),
        ("model:\n  path: twice\n", "duplicate key"),
        ("base: run.yaml\n", "builds on itself"),
        ("base: absent.yaml\n", "absent.yaml is neither a file nor a bundled recipe"),
        ("run:\n  dir: ${nowhere}\n", "nowhere"),
    ],
)
def test_mistakes_in_a_file_name_the_line(config_file, text, message):
    assert re.search(message, refusal(load_config, config_file(MINIMAL + text)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optim.lrr=1", "Did you mean optim.lr?"),
        ("optim.lr", "key=value"),
        ("optim.lr=-1", "optim.lr must be zero or more"),
        ("optim.lr=.nan", "optim.lr must be"),
        ("optim.betas=[0.9]", "two numbers"),
        ("optim.betas=[0.9", "not valid YAML"),
        ("optim.groups=[{lr:1}]", "optim.groups"),
        ("train.batch_size=0", "positive"),
        ("train.steps=2 train.epochs=1", "both set"),
        ("model.recompute=[attention]", "attn_up_proj"),
        ("loss.temperature=2", "needs a teacher"),
        ("loss.kd_weight=1", "needs a teacher"),
        ("loss.ce_weight=0", "both 0"),
        ("teacher.path=t loss.divergence=jsd loss.jsd_beta=1", "strictly between 0 and 1"),
        ("teacher.path=t teacher.top_k=1 loss.tail=renormalize", "loss of 0"),
        ("parallel.virtual_stages=2", "needs a pipeline"),
        ("data.train=rows.jsonl data.response_key=q", "go together"),
        ("data.train=rows.jsonl data.shots=-1", "shots must be zero or more"),
        ("data.train=rows.jsonl data.shots=1", "needs shots_from"),
        ("teachers.a.path=t teachers.a.revision=''", "teachers.a.revision is empty"),
        ("loss.terms=my.py:focal", "must be a list"),
        ("loss.dpo_weight=-1", "zero or more"),
        ("loss.dpo_weight=1 loss.dpo.beta=0", "positive"),
        ("loss.dpo_weight=1 rollout.mode=colocated", "rollout.mode=none"),
        ("train.callbacks=['']", "each needs a name"),
    ],
)
def test_bad_overrides(config_file, overrides, message):
    assert message in refusal(load_config, config_file(), overrides.split())


def test_the_model_is_required(config_file):
    assert "model.path is not set" in refusal(load_config, config_file(""))


@pytest.mark.parametrize(("divergence", "top_k"), [("forward_kl", 64), ("reverse_kl", 0), ("jsd", 0)])
def test_defaults_with_a_teacher(config_file, divergence, top_k):
    config = resolve(load_config(config_file(), ["teacher.path=t", f"loss.divergence={divergence}"]))
    assert (config.teacher.top_k, config.loss.kd_weight, config.loss.ce_weight) == (top_k, 1, 0)


def test_terms_have_weights_and_leave_the_other_weights_alone(config_file):
    config = resolve(load_config(config_file(), ["loss.terms=[my.py:a, {name: my.py:b, weight: -0.5}]"]))
    assert [(term.name, term.weight) for term in terms_of(config)] == [("my.py:a", 1), ("my.py:b", -0.5)]
    assert (config.loss.ce_weight, config.loss.kd_weight) == (1, 0)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("{weight: 2}", "each needs a name"),
        ("{name: my.py:a, weight: .inf}", "must be a number"),
        ("{name: my.py:a, wieght: 1}", "Did you mean loss.terms.weight?"),
    ],
)
def test_bad_terms(config_file, term, message):
    assert message in refusal(load_config, config_file(), [f"loss.terms=[{term}]"])


@pytest.mark.parametrize(
    ("other", "message"), [("loss.ce_weight=0", "both 0"), ("rollout.mode=async", "Nothing scores")]
)
def test_a_term_is_something_to_learn_from_unless_its_weight_is_0(config_file, other, message):
    load_config(config_file(), [other, "loss.terms=[my.py:a]"])
    assert message in refusal(load_config, config_file(), [other, "loss.terms=[{name: my.py:a, weight: 0}]"])


@pytest.mark.parametrize(
    ("overrides", "ce_weight", "kd_weight"), [([], 0, 0), (["loss.ce_weight=0.5"], 0.5, 0), (["teacher.path=t"], 0, 1)]
)
def test_defaults_with_dpo(config_file, overrides, ce_weight, kd_weight):
    loss = resolve(load_config(config_file(), ["loss.dpo_weight=1", *overrides])).loss
    assert (loss.ce_weight, loss.kd_weight) == (ce_weight, kd_weight)


@pytest.mark.parametrize(
    ("overrides", "unused"),
    [
        ("loss.dpo.beta=0.5", ["loss.dpo.beta"]),
        ("loss.dpo.beta=0.5 loss.dpo_weight=1", []),
        ("run.log_to=[tensorboard] run.tracker.name=n", ["run.tracker.name"]),
        ("run.log_to=[mlflow] run.tracker.name=n run.tracker.entity=e", ["run.tracker.entity"]),
        ("run.log_to=[wandb] run.tracker.name=n run.tracker.entity=e", []),
    ],
)
def test_keys_that_depend_on_another(config_file, overrides, unused):
    sentences = unused_settings(load_config(config_file(), overrides.split()))
    assert [sentence.split()[0] for sentence in sentences] == unused


def test_a_key_without_effect_is_reported(config_file):
    assert unused_settings(load_config(config_file())) == []
    (sentence,) = unused_settings(load_config(config_file(), ["optim.name=sgd", "optim.eps=0.1"]))
    assert sentence.startswith("optim.eps has no effect")


@pytest.mark.parametrize("recipe", sorted(path.stem for path in BUNDLED.glob("*.yaml")))
def test_bundled_recipes_load(recipe):
    assert not any(map(unused_settings, stage_configs(load_config(recipe))))


def test_resolving_and_reading_change_no_config(config_file):
    overrides = ["teacher.path=t", "data.train=[a.jsonl, a.csv]", "loss.terms=[my.py:a]", "train.micro_batch_tokens=9"]
    loaded = load_config(config_file(), overrides)
    resolved = resolve(loaded)
    before = asdict(loaded), asdict(resolved)
    assert resolve(resolved) == resolved
    sources_of(resolved.data, "train"), terms_of(resolved), unused_settings(resolved), stage_configs(resolved)
    assert (asdict(loaded), asdict(resolved)) == before
    assert loaded.teacher.top_k is None
