"""Runs and caches that earlier releases really wrote: 9fa3b49 those in `format-1`, and 8b42bda those in `format-2`.

Never regenerate them. All use the model and the teacher of `BASE`. Of `mixed.jsonl`, the last two rows have since been
corrected: one has a turn of weight 0, and one has digits that the first release tokenized otherwise.

    grown-cache      `mixed.jsonl`, as the first release tokenized it. 8b42bda kept to that as it added rows
    unchanged-run    at step 2, from that cache, on `plain.jsonl`, whose ids are the same today
    corrected-run    at step 2, from that cache, on `mixed.jsonl`
    staged-run       a step of 2 rows of `mixed.jsonl`, and then a stage that started over, with two steps of 3 rows
    continued-run    `BASE`'s run, which 8b42bda took to step 3 with one more row
    new-*, view-*    begun by 8b42bda, with today's ids. The second teacher has a system prompt of its own
    async-run        a step on an actor's records
    split-run        at step 2, with `data.val_fraction`, on `repeated.jsonl`, which has two answers to each prompt

`expected-losses.json` has the losses of four steps, as the release that wrote each run computed them.

Three more runs of 8b42bda are at step 2 of `experts.yaml`, and have their losses in `experts-losses.json`:

    drafting-run     of `experts-model`, which has a layer for multi-token prediction, and an untrained end token
    adapter-run      with `all-linear` on that model. It was made to name its base by a relative path
    two-heads-run    of `two-heads-model`, a multimodal Gemma 3 that stores its tied head under both names
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from stillhouse.core.api import Engine, Model, Sample, evaluate_run, load_config, open_mesh, train
from stillhouse.core.checkpoint.index import open_checkpoint
from stillhouse.core.commands.actor import run_actor
from stillhouse.core.commands.cache import fill_cache
from stillhouse.core.config.schema import Config
from stillhouse.core.config.settings import walk_keys
from stillhouse.core.config.trees import flatten
from stillhouse.core.data.tokens.text_format import vocabulary_digest
from stillhouse.core.data.tokens.tokenizer import load_tokenizer
from stillhouse.core.run.prompting import model_settings
from stillhouse.core.run.saved_settings import decides_results
from stillhouse.core.run.stages import plan_stages
from stillhouse.core.teacher.cache.manifest import Manifest, read_manifest
from stillhouse.tools import convert
from tests.support.byte_level import write_tokenizer
from tests.support.oracle import load_reference, reference_loss
from tests.support.resuming import contents
from tests.support.runs import metric_rows, refusal
from tests.support.tiny import write_rows

HERE = Path(__file__).parent
BASE = HERE.parent / "setup" / "format-1"
CORRECTED = ["run.dir=corrected-run", "data.train=mixed.jsonl", "teacher.cache=grown-cache"]
ACCEPT = "run.accept_changed=[data]"
NO_TEACHER = ["teacher.cache=null", "teacher.top_k=null", "loss.kd_weight=0", "loss.ce_weight=1"]
TEMPLATE = "data.chat_template=run/checkpoints/step-2/chat_template.jinja"
both_releases = pytest.mark.parametrize("stored", [1, 2], indirect=True)
first_release = pytest.mark.parametrize("stored", [1], indirect=True)
second_release = pytest.mark.parametrize("stored", [2], indirect=True)


@pytest.fixture
def stored(request, tmp_path, monkeypatch):
    """The working directory has a copy of one release's folders."""
    shutil.copytree(BASE, tmp_path, dirs_exist_ok=True)
    shutil.copytree(HERE / f"format-{request.param}", tmp_path, dirs_exist_ok=True)
    for name in ("plain.yaml", "async.yaml", "plain.jsonl", "mixed.jsonl"):
        shutil.copy(HERE / "format-1" / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "token-store"))


def config(*overrides, base="plain.yaml"):
    return load_config(base, overrides)


def losses(run):
    return [row["loss"] for row in metric_rows(run) if "loss" in row]


def expected_losses(run):
    return json.loads(Path("expected-losses.json").read_text())[run]


def state_at(run, step):
    return open_checkpoint(Path(run, "checkpoints", f"step-{step}")).state


def adam_state(run, step):
    """One matrix, and its two moments."""
    tensors = open_checkpoint(Path(run, "checkpoints", f"step-{step}")).tensors
    name = "model.layers.0.mlp.down_proj.weight"
    return [tensors[prefix + name].read_rows().double() for prefix in ("", "exp_avg/", "exp_avg_sq/")]


def assert_adam_step(old, new, step):
    """The first moments tell the gradient, from which the second moments and the weights follow."""
    gradient = (new[1] - 0.9 * old[1]) / 0.1
    torch.testing.assert_close(new[2], 0.95 * old[2] + 0.05 * gradient**2, rtol=1e-4, atol=0)
    update = new[1] / (1 - 0.9**step) / ((new[2] / (1 - 0.95**step)).sqrt() + 1e-8)
    torch.testing.assert_close(new[0], old[0] - 0.01 * update, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("stored", "run", "overrides"),
    [
        (1, "unchanged-run", ["teacher.cache=grown-cache"]),
        (2, "unchanged-run", ["teacher.cache=grown-cache"]),
        (2, "new-run", ["teacher.cache=new-cache", "data.train=mixed.jsonl"]),
        (2, "view-run", ["teacher.cache=view-cache"]),
    ],
    indirect=["stored"],
)
def test_a_run_whose_ids_are_unchanged_resumes_as_its_release_did(stored, run, overrides):
    train(config(f"run.dir={run}", *overrides, "train.steps=4"))
    assert losses(run) == pytest.approx(expected_losses(run), rel=1e-4)


@both_releases
def test_a_run_whose_ids_were_corrected_resumes_once_that_is_accepted(stored, caplog):
    before = contents(Path("corrected-run"))
    message = refusal(train, config(*CORRECTED, "train.steps=4"))
    assert "has corrected how rows are tokenized" in message and ACCEPT in message
    message = refusal(train, config(*CORRECTED, "train.steps=4", ACCEPT))
    assert "missing 2 of the 8 samples" in message and "corrected" in message and "keeps all entries" in message
    assert before.items() <= contents(Path("corrected-run")).items()

    shards = {path: path.read_bytes() for path in Path("grown-cache").glob("shard-*")}
    fill_cache(config(*CORRECTED, "teacher.path=teacher"))
    assert "6 samples are cached and 2 are to be scored" in caplog.text
    assert shards.items() <= contents(Path("grown-cache")).items()
    assert json.loads(Path("grown-cache/manifest.json").read_text())["version"] == 2

    old = adam_state("corrected-run", 2)
    train(config(*CORRECTED, "train.steps=3", ACCEPT))
    assert_adam_step(old, adam_state("corrected-run", 3), step=3)
    train(config(*CORRECTED, "train.steps=4"))  # the change has been recorded
    state = state_at("corrected-run", 4)
    assert (state["updates"], state["run"]["position"]["rows"], state["data_rules"]) == (4, 8, 5)
    assert state["run"]["accepted"] == [{"input": "data", "step": 2}]


@both_releases
def test_a_new_run_on_an_old_cache_trains_no_turn_of_weight_0(stored):
    (stage,) = plan_stages(config(*CORRECTED, "run.dir=new"))
    labels = stage.dataset.labels(6)
    assert stage.inputs.text_format.decode(labels[labels >= 0].tolist()) == "Yes."


@second_release
def test_a_run_that_two_releases_took_steps_of_resumes_at_its_place(stored):
    overrides = ["run.dir=continued-run", "train.steps=4", "train.batch_size=1"]
    fill_cache(config(*overrides, "teacher.path=teacher", base="train.yaml"))
    assert "corrected" in refusal(train, config(*overrides, base="train.yaml"))
    train(config(*overrides, ACCEPT, base="train.yaml"))
    assert state_at("continued-run", 4)["run"]["position"]["rows"] == 2 + 2 + 1 + 1


@first_release
def test_a_stage_that_started_its_data_over_resumes_at_its_place(stored):
    stages = "stages=[{name: a, steps: 1}, {name: b, steps: 3, overrides: {train.batch_size: 3}}]"
    overrides = ["data.train=mixed.jsonl", "teacher.top_k=null", TEMPLATE, "train.steps=null", stages]
    train(config("run.dir=staged-run", *overrides, ACCEPT))
    assert state_at("staged-run", 4)["run"]["position"]["rows"] == 3 * 3


@first_release
@pytest.mark.parametrize(("name", "template"), [("run", []), ("dated-run", ["data.chat_template=dated.jinja"])])
def test_a_run_with_a_validation_set_or_a_date_in_its_samples_resumes(stored, caplog, name, template):
    overrides = [f"run.dir={name}", f"teacher.cache={name.replace('run', 'cache')}", *template]
    fill_cache(config(*overrides, "teacher.path=teacher", base="train.yaml"))
    assert train(config(*overrides, "train.steps=3", ACCEPT, base="train.yaml"))["step"] == 3
    assert "Later scores cannot be compared" in caplog.text


@second_release
def test_a_run_with_the_earlier_split_resumes_and_says_that_it_has_trained_on_held_out_rows(stored, caplog):
    evaluate_run("split-run")
    assert "An earlier release held out other rows" in caplog.text
    assert train(config("train.steps=3", base="split.yaml"))["step"] == 3
    assert "has trained on the prompts of 2 rows that are now held out" in caplog.text  # rows 9 and 10; it read row 10
    Path("repeated.jsonl").write_text(Path("repeated.jsonl").read_text().replace("Tea!", "Tee!"))
    assert ACCEPT in refusal(train, config("train.steps=4", base="split.yaml"))


@both_releases
@pytest.mark.parametrize(("accepted", "rows"), [([], 2), ([ACCEPT], 6)])
def test_a_corrected_run_can_be_branched_from(stored, caplog, accepted, rows):
    branch = ["run.dir=branch", "run.branch_from=corrected-run", "train.steps=3", *NO_TEACHER, TEMPLATE]
    train(config(*CORRECTED, *branch, *accepted))
    assert ("has corrected how rows are tokenized" in caplog.text) == (not accepted)
    state = state_at("branch", 3)
    assert (state["updates"], state["run"]["position"]["rows"]) == (3, rows)


@both_releases
def test_a_finished_run_is_known_without_its_checkpoints(stored, caplog):
    shutil.rmtree("corrected-run/checkpoints")
    train(config(*CORRECTED, ACCEPT))
    assert "already finished" in caplog.text
    assert "no checkpoint to resume from" in refusal(train, config(*CORRECTED, ACCEPT, "train.steps=3"))


@both_releases
def test_a_corrected_run_can_be_evaluated_converted_and_talked_to(stored):
    convert.main(["to-hf", "corrected-run", "converted"])
    assert "mixed.jsonl" in Path("converted/README.md").read_text()
    assert "extra_special_tokens" not in json.loads(Path("converted/tokenizer_config.json").read_text())
    assert model_settings("corrected-run")["model.path"] == "corrected-run/final"

    Path("ids.jsonl").write_text('{"input_ids": [5, 6, 7, 8]}\n')
    ids = torch.tensor([[5, 6, 7, 8]])
    expected = AutoModelForCausalLM.from_pretrained("converted")(ids, labels=ids).loss.item()
    for checkpoint in (None, "last"):
        loss = evaluate_run("corrected-run", [*NO_TEACHER, "data.val=ids.jsonl"], checkpoint)["val_loss"]
        assert loss == pytest.approx(expected, rel=1e-5)


@first_release
def test_the_export_of_a_format_1_checkpoint_suits_transformers_4(stored):
    train(config("run.dir=unchanged-run", "teacher.cache=grown-cache"))
    settings = json.loads(Path("unchanged-run/final/tokenizer_config.json").read_text())
    assert "extra_special_tokens" not in settings
    assert "<|im_start|>" in settings["additional_special_tokens"]
    assert "plain.jsonl" in Path("unchanged-run/final/README.md").read_text()


@both_releases
def test_an_async_run_can_be_lengthened(stored):
    settings = ["rollout.actors=0", "rollout.timeout_seconds=0.1"]
    longer = config(*settings, "train.steps=9", base="async.yaml")
    assert "No actor" in refusal(train, longer)  # it has trained on the records that were left, and published
    reached = metric_rows("async-run")[-1]["step"]
    assert "No learner" in refusal(run_actor, longer)  # it has filled the store
    assert train(config(*settings, f"train.steps={reached + 1}", base="async.yaml"))["step"] == reached + 1


@second_release
def test_a_run_that_was_saved_with_flex_attention_still_opens(stored):
    path = Path("new-run/config.yaml")
    expected = evaluate_run("new-run", ["data.val=plain.jsonl"])["val_loss"]
    assert path.read_text().count("attention: auto") == 2
    path.write_text(path.read_text().replace("attention: auto", "attention: flex"))
    assert evaluate_run("new-run", ["data.val=plain.jsonl"])["val_loss"] == expected
    assert model_settings("new-run")["model.path"] == "new-run/final"
    assert "flex" in refusal(load_config, path)  # in a config of one's own it is a mistake


@first_release
def test_a_run_that_had_another_default_is_refused_and_resumes_with_its_own_config(stored):
    path = Path("unchanged-run/config.yaml")
    path.write_text(path.read_text().replace("weight_decay: 0.0", "weight_decay: 0.5"))
    message = refusal(train, config("run.dir=unchanged-run", "teacher.cache=grown-cache", "train.steps=3"))
    assert "optim.weight_decay was 0.5" in message and f"`stillhouse train {path}`" in message
    assert train(config("train.steps=3", base=path))["step"] == 3


@pytest.mark.parametrize("path", [HERE.parent / "checkpoint/format-1-defaults.yaml", HERE / "format-2/defaults.yaml"])
def test_no_default_that_decides_results_has_changed(path):
    """Runs that left such a key at its default would be refused. To change one, list it here and in CHANGELOG.md."""
    released = flatten(yaml.safe_load(path.read_text()))
    present = {key.dotted: key.value for key in walk_keys(Config())}
    assert [key for key in released if decides_results(key) and present[key] != released[key]] == []


def test_a_format_1_cache_fits_a_tokenizer_whose_class_added_tokens(tmp_path):
    (tmp_path / "own").mkdir()
    folder = write_tokenizer(tmp_path / "own", tokenizer_class="GemmaTokenizer")
    by_class = AutoTokenizer.from_pretrained(folder)
    tokenizer = load_tokenizer(folder, trust_remote_code=False)
    assert len(by_class) > len(tokenizer)
    fields = vars(read_manifest(BASE / "cache")) | {"vocabularies": [vocabulary_digest(by_class)]}
    assert Manifest(**fields).fits_tokenizer(tokenizer)
    assert not Manifest(**fields | {"data_rules": 2}).fits_tokenizer(tokenizer)
    tokenizer.add_tokens(["<new>"])
    assert not Manifest(**fields).fits_tokenizer(tokenizer)


@both_releases
def test_an_engine_loads_the_weights_and_the_optimizer(stored):
    old = adam_state("corrected-run", 2)
    with open_mesh(device="cpu") as mesh:
        engine = Engine(Model.from_pretrained("model", mesh), optim={"name": "adamw"})
        engine.load("corrected-run/checkpoints/step-2")
        engine.forward_backward([Sample([5, 6, 7, 8], [5, 6, 7, 8])])
        engine.optim_step(lr=0.01)
        engine.save("own/checkpoints/step-3")
    assert_adam_step(old, adam_state("own", 3), step=3)


@first_release
def test_what_an_engine_saved_is_a_model_and_not_a_run(stored):
    with open_mesh(device="cpu") as mesh:
        engine = Engine(Model.from_pretrained("model", mesh))
        engine.forward_backward([Sample([5, 6, 7, 8], [5, 6, 7, 8])])
        engine.optim_step(lr=0.1)
        engine.save("saved")
        engine.export("exported")
    message = refusal(train, config("run.dir=branch", "run.branch_from=saved", *NO_TEACHER, TEMPLATE))
    assert "not a training run's checkpoint" in message and "model.path" in message

    convert.main(["to-hf", "saved", "converted"])
    for source in ("saved", "converted", "exported", "model"):
        train(config(f"run.dir=from-{source}", f"model.path={source}", "train.steps=1", *NO_TEACHER, TEMPLATE))
    assert losses("from-saved") == losses("from-converted") == losses("from-exported") != losses("from-model")

    shutil.move("saved", "unchanged-run/checkpoints/step-3")  # as a callback might have saved it
    message = refusal(train, config("run.dir=unchanged-run", "teacher.cache=grown-cache", "train.steps=4"))
    assert "was not saved by a training run" in message


@second_release
@pytest.mark.parametrize(
    ("run", "overrides"),
    [
        ("adapter-run", ["model.lora.rank=2"]),
        ("drafting-run", []),
        ("two-heads-run", ["model.path=two-heads-model", "optim.name=sgd"]),
    ],
)
def test_a_run_keeps_its_targets_and_its_base_though_more_is_adapted_and_carried_now(stored, run, overrides):
    convert.main(["to-hf", run, "export"])
    rows = [{"input_ids": [5, 6, 7, 8], "labels": [5, 6, 7, 8]}]
    ours = evaluate_run(run, [f"data.val={write_rows(Path('ids.jsonl'), rows)}"], checkpoint="last")["val_loss"]
    assert reference_loss(load_reference(Path("export")), rows).item() == pytest.approx(ours, rel=1e-5)

    branch = ["run.dir=branch", f"run.branch_from={run}", "train.steps=3"]
    train(config(*branch, *overrides, base="experts.yaml"))
    for steps in (3, 4):
        train(config(f"run.dir={run}", f"train.steps={steps}", *overrides, base="experts.yaml"))
    expected = json.loads(Path("experts-losses.json").read_text())[run]
    assert losses(run) == pytest.approx(expected, rel=1e-5) and losses("branch")[-1] == pytest.approx(
        expected[2], rel=1e-5
    )


@second_release
def test_an_engine_loads_an_adapter_that_left_out_the_experts(stored, caplog):
    samples = [Sample([5, 6, 7, 8], [5, 6, 7, 8])]
    expected = reference_loss(
        load_reference("adapter-run/final"), [{"input_ids": [5, 6, 7, 8], "labels": [5, 6, 7, 8]}]
    )
    for lora in ({"experts": False, "tokens": []}, {}):
        with open_mesh(device="cpu") as mesh:
            engine = Engine(Model.from_pretrained("experts-model", mesh, lora={"rank": 2} | lora))
            engine.load("adapter-run/checkpoints/step-2")
            assert engine.forward(samples).metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)
        assert ("anew" in caplog.text) == (not lora)
    assert "add {'experts': False, 'tokens': []} to `lora`" in caplog.text
