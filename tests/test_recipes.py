"""Every bundled recipe takes a step or two, with tiny stand-ins for its models and for data that it would download."""

import json
from contextlib import ExitStack

import datasets
import pytest

from stillhouse.core.api import load_config, train
from stillhouse.core.config.fragments import BUNDLED
from tests.support.agents import agent_model
from tests.support.commands import command
from tests.support.data import texts
from tests.support.int4 import fitting
from tests.support.loopback import Loopback
from tests.support.runs import metric_rows

FAMILIES = {"moe": ("qwen3_moe", None), "moe-teacher": ("qwen3", "qwen3_moe"), "vision": ("qwen2_5_vl", None)}
FAMILIES |= {"hybrid": ("qwen3_5", "qwen3_5_moe")}
STUDY = {"CONTEXTS": ["mice", "rats"], "LONG_ANSWER": "they do", "final_decision": "no"}
HUB_ROWS = [{"question": f"{n}+1?", "answer": n % 2, "choices": ["x", "y"]} for n in range(6)]


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.Dataset.from_list(HUB_ROWS))
    (tmp_path / "input.txt").write_text("".join(f"Line {n} of the play.\n" for n in range(99)))
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in HUB_ROWS))
    (tmp_path / "ori_pqal.json").write_text(json.dumps({n: STUDY | {"QUESTION": f"do {n}?"} for n in range(6)}))


@pytest.mark.parametrize("recipe", sorted(path.stem for path in BUNDLED.glob("*.yaml")))
def test_recipe(zoo, downloads, recipe):
    config, (student, teacher) = load_config(recipe), FAMILIES.get(recipe, ("llama", "qwen3"))
    config.run.device, config.train.batch_size, config.train.epochs = "cpu", config.rollout.samples_per_prompt * 2, None
    config.parallel, config.teacher.parallel = type(config.parallel)(), type(config.teacher.parallel)()
    config.data.max_samples, config.eval.max_samples, config.eval.max_new_tokens = 6, 2, 3
    config.rollout.max_new_tokens, config.train.steps = 3, None if config.stages else 2
    if str(config.data.val).startswith(("task:", "['task:")):
        config.data.val = {"path": "task:countdown" if config.stages else "task:sort", "max_samples": 2}
    for stage in config.stages:
        stage.steps = 1
    if config.model.init == "pretrained":
        config.model.path = str(zoo(student))
    for settings in (config.teacher, *config.teachers.values()):
        if settings.path not in (None, "self"):
            settings.path = str(zoo(teacher, 1))
    if recipe == "int4":
        config.model.path = str(fitting(zoo, num_hidden_layers=1))
    if recipe == "draft":
        arguments = "--prompts", "train.jsonl", "--output", "teacher-answers.jsonl", "--max-new-tokens", 3
        command("generate", config.teacher.path, *arguments, "--temperature", 1, "run.device=cpu")
    if recipe == "agent":  # its models need a template with tools, and its data is the environment's own
        config.model.path, config.teacher.path = (str(agent_model(zoo, seed=seed)) for seed in (0, 1))
        config.data.val = "task:orders"
    if recipe == "pubmedqa-generated":
        arguments = (
            "--config",
            "pubmedqa",
            "--prompts",
            "ori_pqal.json",
            "--output",
            "made.jsonl",
            "--max-new-tokens",
            3,
        )
        command("generate", zoo(), *arguments, "--judge", "multiple_choice", "run.device=cpu")
        with open("made.jsonl") as made, open("answers.jsonl", "w") as kept:  # the stand-in is never right by itself
            kept.write(made.read().replace('"multiple_choice": 0.0', '"multiple_choice": 1.0'))
    with ExitStack() as servers:  # a recipe's address is a placeholder
        for section, model in ((config.teacher, config.teacher.path), (config.rollout, config.model.path)):
            if section.url:
                section.url = servers.enter_context(Loopback(model, context=1024)).url
        train(config)
    assert [row["skipped"] for row in metric_rows(config.run.dir)] == [False] * (len(config.stages) or 2)


def test_shots_come_before_the_question_and_are_not_targets(bench):
    shots = {"shots": 2, "shots_from": {"path": bench.file([{"prompt": f"{n}=", "completion": n} for n in "123"])}}
    rows = [{"prompt": "9=", "completion": "9"}]
    assert texts(bench, rows, chat_template="none", **shots) == ["<s>1=1\n\n2=2\n\n9=«9</s>»"]
    (chat,) = texts(bench, rows, **shots)
    assert (
        chat.count("assistant") == 3
        and chat.endswith("9=<|end|>\n<|start|>assistant\n«9<|end|>»\n")
        and chat.count("«") == 1
    )
