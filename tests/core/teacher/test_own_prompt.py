import re

import numpy as np
import pytest
import torch

from stillhouse.core.api import load_config
from stillhouse.core.build.teacher_views import ModelVocabulary, open_view
from stillhouse.core.commands.cache import fill_cache
from stillhouse.core.config.schema import TeacherConfig
from stillhouse.core.teacher.view import StudentSample
from tests.core.model.test_vision import pictured
from tests.support.oracle import load_reference, target_logits, token_losses
from tests.support.rows import RowLoader, assistant, user
from tests.support.runs import PROBE, assert_same_weights, assert_step_matches, metric_rows
from tests.support.tiny import make_tokenizer

ROWS = [{"prompt": f"{n}+{n * 7}?", "completion": "is " * n + str(n * 8), "hint": "h" * (9 - 2 * n)} for n in range(4)]
OWN = {"teacher.prompt_template": "{{ hint }}: {{ prompt }}", "teacher.system": "be brief"}


def token_row(prompt, answer):
    tokenizer = make_tokenizer()
    context = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
    targets = tokenizer.encode(answer + "<|end|>", add_special_tokens=False)
    return {"input_ids": context + targets, "labels": [-100] * len(context) + targets}


@pytest.mark.parametrize(("top_k", "world", "layout"), [(0, 1, {}), (6, 2, {"parallel.pp": 2})])
def test_a_step_equals_transformers_with_two_prompts(bench, top_k, world, layout):
    teacher = bench.zoo(seed=1)
    settings = {"data.train": bench.file(ROWS), "train.batch_size": 4, "teacher.path": teacher, "teacher.top_k": top_k}
    run = bench.train(settings | OWN | PROBE | layout, world)

    system = {"role": "system", "content": "be brief"}
    told = [token_row([system, user(f"{row['hint']}: {row['prompt']}")], row["completion"]) for row in ROWS]
    teacher_logits = target_logits(load_reference(teacher), told)[0].detach()
    model = load_reference(bench.zoo())
    logits, labels = target_logits(model, [token_row([user(row["prompt"])], row["completion"]) for row in ROWS])
    ids = teacher_logits.topk(top_k).indices if top_k else None
    assert_step_matches(run, model, token_losses(logits, teacher_logits, labels, ids)[0].mean())


@pytest.mark.parametrize("kind", ["chats", "rollouts", "images"])
def test_the_students_own_prompt_changes_nothing(bench, kind):
    chats = [{"messages": [user("a"), assistant("b" * n), user("c"), assistant("d")]} for n in (1, 5)]
    settings = {"data.train": bench.file(chats), "teacher.path": bench.zoo(seed=1)}
    if kind == "rollouts":
        settings |= {"rollout.mode": "colocated", "rollout.max_new_tokens": 4}
    elif kind == "images":
        settings = pictured(bench)[0] | {"teacher.path": bench.zoo("qwen2_5_vl", 1)}
    settings |= PROBE | {"optim.lr": 1.0, "train.batch_size": 2, "train.steps": 1}
    plain = bench.train(settings)
    same = bench.train(settings | {"teacher.prompt_template": "{{ prompt }}"})
    other = bench.train(settings | {"teacher.prompt_template": "so {{ prompt }}"})
    assert metric_rows(same)[0]["loss"] == pytest.approx(metric_rows(plain)[0]["loss"], rel=1e-5)
    assert metric_rows(other)[0]["loss"] != pytest.approx(metric_rows(plain)[0]["loss"], rel=1e-4)
    assert_same_weights(plain / "final", same / "final", atol=1e-5)


def test_a_cache_tells_rows_apart_that_differ_only_in_what_the_teacher_sees(bench, tmp_path):
    rows = [ROWS[1] | {"hint": hint} for hint in ("x", "another")]
    settings = {"data.train": bench.file(rows), "teacher.path": bench.zoo(seed=1), "train.batch_size": 1} | OWN
    settings |= {"teacher.top_k": 8, "optim.lr": 0}
    cached = settings | {"teacher.cache": tmp_path / "scores", "teacher.min_prob": 0}
    fill_cache(load_config(bench.config(cached)))
    live, from_cache = ([row["loss"] for row in metric_rows(bench.train(each))] for each in (settings, cached))
    assert from_cache == pytest.approx(live, rel=2e-3)
    assert live[0] != pytest.approx(live[1], rel=1e-2)
    assert "teacher.system" in bench.refused(cached | {"teacher.system": "be long"})


CHAT = [{"role": "system", "content": "x"}, user("a"), assistant("b"), user("c"), assistant("d")]
HINTED = {"prompt_template": "{{ prompt }}{% if hint %} {{ hint }}{% endif %}"}


@pytest.mark.parametrize(
    ("row", "settings", "data", "is_rollout", "expected"),
    [
        ({"messages": CHAT, "hint": "{{ 1 }}"}, HINTED, {}, False, "|s:x$|u:a$|a:«b$»|u:c {{ 1 }}$|a:«d$»"),
        ({"messages": CHAT, "hint": None}, HINTED, {}, False, "|s:x$|u:a$|a:«b$»|u:c$|a:«d$»"),
        ({"messages": CHAT[:4], "hint": "h"}, HINTED, {}, False, "|s:x$|u:a h$|a:«b$»"),
        ({"messages": CHAT[:4], "hint": "h"}, HINTED, {}, True, "|s:x$|u:a h$|a:«z»"),
        ({"messages": CHAT[:4], "hint": "h"}, HINTED, {"train_on": "last"}, True, "|s:x$|u:a$|a:b$|u:c h$|a:«z»"),
        ({"messages": CHAT}, {"system": "y"}, {"train_on": "last"}, False, "|s:y\n\nx$|u:a$|a:b$|u:c$|a:«d$»"),
        ({"prompt": "a", "completion": "bbbbbb", "hint": "h"}, HINTED, {"cut": "response"}, True, "|u:a h$|a:CUT«z»"),
        ({"prompt": "a", "completion": "b", "hint": "h"}, HINTED, {"chat_template": "none"}, False, "<s>a h«b</s>»"),
        ({"text": "ab", "hint": "h"}, HINTED, {}, False, "<s> h«ab</s>»"),
    ],
)
def test_what_the_teacher_reads(tmp_path, caplog, row, settings, data, is_rollout, expected):
    loader = RowLoader(tmp_path, caplog)
    dataset = loader.load([row], data, prompt_only=is_rollout, keeps_rows=True)["train"]
    ids, labels = dataset.ids(0), dataset.labels(0)
    if is_rollout:
        prompt = dataset.prompt(0).ids
        sampled = loader.tokenizer.convert_tokens_to_ids("z")
        ids, labels = np.array([*prompt, sampled]), np.array([-100] * len(prompt) + [sampled])
        expected = expected.replace("CUT", "b" * prompt.count(loader.tokenizer.convert_tokens_to_ids("b")))
    side = ModelVocabulary(loader.tokenizer, [], len(loader.tokenizer))
    view = open_view(TeacherConfig(**settings), side, side, is_aligned=False)
    sequence = view.read(StudentSample(ids, labels, row=dataset.row(0), is_rollout=is_rollout)).sequence
    pieces = loader.tokenizer.convert_ids_to_tokens(torch.from_numpy(sequence.ids))
    marked = [piece if label == -100 else f"«{piece}»" for piece, label in zip(pieces, sequence.labels, strict=True)]
    assert "".join(marked).replace("»«", "").replace("<|start|>", "|").replace("<|end|>", "$") == expected


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"teacher.prompt_template": "{{ hint "}, "teacher.prompt_template is not valid Jinja"),
        (
            {"teacher.prompt_template": "{{ hint }}"},
            "sample 5 of .*teacher.prompt_template failed: 'hint' is undefined",
        ),
        ({"teacher.prompt_template": "{{ prompt.__class__.__mro__ }}"}, "unsafe"),
        ({"teacher.system": "x", "data.train_on": "all"}, "data.train_on=all"),
        ({"teacher.system": "x", "data.chat_template": "none"}, "teacher.system needs a chat template"),
    ],
)
def test_a_prompt_that_cannot_be_made_is_refused_before_the_first_step(bench, settings, words):
    rows = [*ROWS, {"prompt": "a", "completion": "b"}]
    first_step = {"train.steps": 1, "train.batch_size": 1}
    settings = settings | first_step | {"data.train": bench.file(rows), "teacher.path": bench.zoo(seed=1)}
    assert re.search(words, bench.refused(settings))
