"""The runs and caches in `format-1` were written under version 1 of the data rules. Never regenerate them."""

import datetime
import json
import os
import shutil
from pathlib import Path

import pytest

from stillhouse.core.api import evaluate, load_config, train
from stillhouse.core.build.data_rules import choose_rules
from stillhouse.core.build.inputs import read_inputs
from stillhouse.core.checkpoint.index import open_checkpoint
from stillhouse.core.commands.cache import fill_cache
from stillhouse.core.commands.eval import evaluate_run
from stillhouse.core.run.stages import plan_stages
from tests.support.byte_level import STEPS, file_ids
from tests.support.tiny import token_rows, write_rows

FIXTURE = Path(__file__).parents[1] / "setup" / "format-1"
FORMAT_2_CACHE = Path(__file__).parents[1] / "teacher" / "format-2" / "cache"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())  # as the release that wrote the fixture computed them
DATED = ["data.chat_template=dated.jinja", "teacher.cache=dated-cache", "run.dir=dated-run"]
NO_TEACHER = ["teacher.cache=null", "teacher.top_k=null"]
DAY_IN_SAMPLES = datetime.datetime(2025, 3, 9, 12)
NOTICE = "tokenize differently"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "token-store"))


def config(*overrides):
    return load_config("train.yaml", list(overrides))


def has_the_files_ids(inputs):
    answer = " ".join(map(str, file_ids(Path("model"), STEPS)))
    return answer in " ".join(map(str, inputs.datasets["train"].ids(0)))


def manifest(folder):
    return json.loads(Path(folder, "manifest.json").read_text())


def test_a_stored_run_resumes_with_its_own_ids_and_says_so_once(caplog):
    assert train(config("train.steps=3"))["step"] == 3
    assert caplog.text.count(f"A fresh start would {NOTICE}") == 1
    assert "choose a new run.dir and score a new teacher.cache" in caplog.text
    assert open_checkpoint(Path("run/checkpoints/step-3")).state["data_rules"] == 1
    assert train(config("train.steps=4"))["loss"] == pytest.approx(EXPECTED["plain"]["loss_at_step_4"], rel=1e-4)


def test_a_stored_cache_serves_a_new_run_and_grows_under_its_own_rules(caplog):
    loss = evaluate(config("run.dir=new"))["val_loss"]
    assert loss == pytest.approx(EXPECTED["plain"]["val_loss_at_start"], rel=1e-4)
    assert caplog.text.count(NOTICE) == 1
    write_rows(Path("more.jsonl"), [{"prompt": "More?", "completion": STEPS}])
    fill_cache(config("run.dir=new", "teacher.path=teacher", "data.test=more.jsonl"))
    assert "4 samples are cached and 1 are to be scored" in caplog.text
    assert manifest("cache")["version"] == 1


def test_a_fresh_start_gets_the_files_ids_and_a_format_2_cache(caplog):
    fresh = ["run.dir=new", "teacher.cache=new-cache"]
    fill_cache(config(*fresh, "teacher.path=teacher"))
    assert (manifest("new-cache")["version"], manifest("new-cache")["data_rules"]) == (2, 2)
    assert has_the_files_ids(read_inputs(config(*fresh), ["train"]))
    assert NOTICE not in caplog.text
    assert not has_the_files_ids(read_inputs(config(), ["train"]))
    stored_loss = evaluate(config("run.dir=new", f"teacher.cache={FORMAT_2_CACHE}"))["val_loss"]
    assert stored_loss == pytest.approx(evaluate(config(*fresh))["val_loss"], rel=1e-3)


@pytest.mark.parametrize(
    ("command", "overrides", "rules"),
    [
        ("train", [], 1),
        ("actor", [], 1),
        ("cache", [], 1),
        ("inspect", [], 1),
        ("generate", [], 2),
        ("train", ["run.dir=new"], 2),
        ("train", ["run.dir=new", "run.branch_from=run"], 1),
        ("train", ["run.dir=new", "run.branch_from=run/checkpoints/step-2"], 1),
        ("train", ["run.dir=new", "model.path=run/checkpoints/step-2"], 2),
        ("eval", ["run.dir=new", "model.path=run/checkpoints/step-2"], 1),
        ("eval", ["run.dir=new", "model.path=run/final"], 1),
        ("eval", ["run.dir=new"], 2),
    ],
)
def test_which_rules_a_command_gets(command, overrides, rules):
    Path("run/final").mkdir()
    assert choose_rules(config(*NO_TEACHER, *overrides), command).rules == rules


def test_evaluating_a_stored_runs_folder_follows_its_rules(caplog):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "No.", "weight": 0}]
    turns += [{"role": "user", "content": "Again"}, {"role": "assistant", "content": "Yes."}]
    write_rows(Path("weighted.jsonl"), [{"messages": turns}])  # version 1 counts both answers
    overrides = [*NO_TEACHER, "data.val=weighted.jsonl", "loss.kd_weight=0", "loss.ce_weight=1"]
    loss = evaluate_run("run", overrides, checkpoint="last")["val_loss"]
    assert caplog.text.count(NOTICE) == 1
    assert loss == pytest.approx(evaluate(config(*overrides, "model.path=run/checkpoints/step-2"))["val_loss"])


def test_a_finished_run_without_checkpoints_keeps_its_rules():
    shutil.rmtree("run/checkpoints")
    assert choose_rules(config(*NO_TEACHER), "train").rules == 2
    Path("run/final").mkdir()
    assert choose_rules(config(*NO_TEACHER), "train").rules == 1


def test_one_stages_cache_decides_for_all_stages(caplog):
    stages = "stages=[{name: a, steps: 1, overrides: {teacher.cache: null, teacher.top_k: null}}, {name: b, steps: 1}]"
    planned = plan_stages(config("run.dir=new", "train.steps=null", stages))
    assert [stage.inputs.text_format.rules for stage in planned] == [1, 1]
    assert caplog.text.count(NOTICE) == 1


def test_nothing_is_said_where_the_rules_make_no_difference(caplog):
    write_rows(Path("ids.jsonl"), token_rows())
    assert read_inputs(config("data.train=ids.jsonl"), ["train"]).text_format.rules == 1
    assert NOTICE not in caplog.text


def test_a_run_and_a_cache_with_other_rules_are_named(caplog):
    assert choose_rules(config(f"teacher.cache={FORMAT_2_CACHE}"), "train").rules == 1
    assert "the run in run are version 1, but those of the teacher cache" in caplog.text


@pytest.mark.parametrize(("folder", "days_later"), [("dated-run", 0), ("dated-cache", 2)])
def test_samples_that_hold_a_date_are_made_again_for_that_day(folder, days_later):
    written = (DAY_IN_SAMPLES + datetime.timedelta(days=days_later)).timestamp()
    os.utime(next(Path(folder).iterdir()), (written, written))
    run_dir = "dated-run" if folder == "dated-run" else "new"
    loss = train(config(*DATED, f"run.dir={run_dir}", "train.steps=4"))["loss"]
    assert loss == pytest.approx(EXPECTED["dated"]["loss_at_step_4"], rel=1e-4)


def test_the_export_of_a_stored_checkpoint_suits_transformers_4():
    train(config())
    settings = json.loads(Path("run/final/tokenizer_config.json").read_text())
    assert "extra_special_tokens" not in settings
    assert "<|im_start|>" in settings["additional_special_tokens"]
    assert "rows.jsonl" in Path("run/final/README.md").read_text()
