"""The docs' examples run as they are written, and the docs name only what exists."""

import json
import math
import re
from pathlib import Path

import pytest

from stillhouse.core import api
from stillhouse.core.api import Model, Teacher
from tests.support.agents import agent_model
from tests.support.commands import command
from tests.support.oracle import load_reference
from tests.support.runs import metric_rows

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]


@pytest.fixture
def run_example(tmp_path, monkeypatch, zoo):
    """Each block that opens with a file's name is saved under it. Tiny models stand in for the recipes'."""
    monkeypatch.chdir(tmp_path)
    pages = (ROOT / "docs/extending.md").read_text() + (ROOT / "docs/agents.md").read_text()
    for name, text in re.findall(r"^```\w+\n# (\S+)\n(.*?)^```", pages, re.M | re.S):
        (tmp_path / name).write_text(text)

    def run(name, *overrides):
        models = f"model.path={zoo()}", f"teacher.path={zoo(seed=1)}"
        command("train", f"my_{name}.yaml", *models, "run.device=cpu", "run.peak_tflops=1", *overrides)
        return tmp_path / f"runs/my-{name}"

    return run


def test_the_loss(run_example):
    run = run_example("loss")
    for row in metric_rows(run):
        assert row["loss"] == pytest.approx(row["total_variation_loss"] + 0.5 * row["focal_loss"])
    before, after = metric_rows(run, "val_loss")
    assert after["val_focal_loss"] < before["val_focal_loss"] and 0 < after["val_label_probability"] < 1


def test_the_optimizer(run_example):
    run = run_example("optimizer")
    before, after = metric_rows(run, "val_loss")
    assert after["val_loss"] < before["val_loss"]
    saved = json.loads((run / "checkpoints/step-8/index.json").read_text())["tensors"]
    with_state = "optimizer/model.embed_tokens.weight", "optimizer/model.layers.0.mlp.up_proj.weight"
    assert {*with_state, "exp_avg/model.norm.weight"} <= saved.keys()


def test_the_reward(run_example):
    (row,) = metric_rows(run_example("reward", "train.steps=1", "rollout.max_new_tokens=4"))
    assert row["reward/brevity"] == pytest.approx(-row["answer_length"] / 100) and "policy_loss" in row


def test_the_agent(run_example, zoo):
    models = f"model.path={agent_model(zoo)}", f"teacher.path={agent_model(zoo, seed=1)}"
    rows = metric_rows(run_example("agent", *models, "rollout.environment=my_game.py:Guess"))
    assert len(rows) == 2 and all({"reward/final_number", "reward/Guess"} <= row.keys() for row in rows)
    assert rows[0]["episode_turns"] == 3


def test_the_callback(run_example, zoo):
    rows = metric_rows(run_example("callback", "train.eval_first=false", f"teacher.path={zoo()}"))  # so the loss is 0
    assert [row["bits_per_token"] * math.log(2) for row in rows] == pytest.approx([row["ce_loss"] for row in rows])
    assert len(rows) == 2


@pytest.fixture
def run_python(tmp_path, monkeypatch, zoo):
    """Runs a page's Python blocks one after the other. Tiny models stand in for those of the hub."""
    monkeypatch.chdir(tmp_path)
    student, teacher = zoo(), zoo(seed=1)
    open_student, open_teacher, load_config = Model.from_pretrained, Teacher.from_pretrained, api.load_config

    def tiny_config(name, overrides):
        given = overrides if isinstance(overrides, dict) else dict(override.split("=") for override in overrides)
        return load_config(
            name, {"model.path": str(student), "teacher.path": str(teacher), "run.peak_tflops": 1} | given
        )

    monkeypatch.setattr(Model, "from_pretrained", lambda path, mesh, **keys: open_student(student, mesh, **keys))
    monkeypatch.setattr(Teacher, "from_pretrained", lambda path, mesh, **keys: open_teacher(teacher, mesh, **keys))
    monkeypatch.setattr(api, "load_config", tiny_config)

    def run(page):
        variables = {}
        for block in re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S):
            exec(compile(block, page, "exec"), variables)
        return variables

    return run


def test_the_readmes_loop(run_python, zoo, capsys):
    run_python("README.md")
    losses = [float(line) for line in re.findall(r"^\d+\.\d+$", capsys.readouterr().out, re.M)]
    assert len(losses) == 8 and losses[-1] < losses[0]
    assert not load_reference("final").lm_head.weight.equal(load_reference(zoo()).lm_head.weight)


def test_the_python_page(run_python):
    found = run_python("docs/python.md")
    assert found["gradient"].any() and not found["update"].skipped
    assert [len(values) for values in found["logprobs"]] == [2, 2]  # a digit and the end of the turn
    assert len(found["rollouts"]) == 4 and found["advantages"].any()
    assert found["result"].metrics["loss"] == pytest.approx(2 * found["result"].metrics["ce_loss"])
    assert not load_reference("model").lm_head.weight.equal(load_reference("final").lm_head.weight)
    assert found["metrics"]["val_loss"] == pytest.approx(found["last_metrics"]["val_loss"])


def test_the_python_page_has_every_public_name():
    page = (ROOT / "docs/python.md").read_text()
    assert [name for name in api.__all__ if not re.search(rf"\b{name}\b", page)] == []


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", prose, re.M)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
    for path in set(re.findall(r"`((?:core|kernels|parallel|tools|tests|configs)/[\w/.]*)`", text)):
        assert (ROOT / path).exists(), path


def test_the_pages_that_the_source_points_to_exist():
    folders = "core", "kernels", "parallel", "tools", "configs", "tests", ".ci"
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".yaml")]
    pointers = {
        (source, page, anchor)
        for source in [*sources, ROOT / ".ci/run", ROOT / ".ci/gpu"]
        for page, anchor in re.findall(r"\b(docs/[\w-]+\.md)(?:#([\w-]+))?", source.read_text(errors="replace"))
    }
    assert any(anchor for _, _, anchor in pointers)
    for source, page, anchor in pointers:
        assert (ROOT / page).exists() and (not anchor or anchor in anchors(ROOT / page)), f"{source}: {page}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"](docs/{page.name})" not in readme] == []
