"""Whole runs on the episodes of a random model, against transformers on the very samples that were logged."""

import json
import statistics
from contextlib import ExitStack
from functools import partial

import PIL.Image
import pytest
import torch

from stillhouse.core.api import Engine, Model, Teacher, load_config, open_mesh, read_samples, train
from stillhouse.core.commands.generate import answer_file, answer_prompt
from stillhouse.core.config.loading import make_config
from stillhouse.core.monitoring.report import write_report
from tests.support.actors import act
from tests.support.agents import EPISODES, FORGETTING, KEEPING, PHRASES, ROWS, Game, add, agent_model, logged_episodes
from tests.support.clocks import HUNG_SECONDS
from tests.support.engines import gradients_of
from tests.support.fake_gpu.runtime import fake_gpu
from tests.support.gradients import their_gradients
from tests.support.loopback import Loopback
from tests.support.oracle import grpo_terms, load_reference, reference_loss, target_logits
from tests.support.ranks import end_ranks, run_ranks, start_ranks
from tests.support.runs import (
    PROBE,
    assert_close_tensors,
    assert_same_weights,
    assert_step_matches,
    metric_rows,
    refusal,
)
from tests.support.tiny import VISION_TEMPLATE, make_image_processor


def settings_of(bench, family="llama", template=KEEPING):
    student, teacher = (agent_model(bench.zoo, family, seed, template) for seed in (0, 1))
    return EPISODES | {
        "model.path": student,
        "teacher.path": teacher,
        "data.train": bench.file(ROWS),
        "teacher.top_k": 0,
    }


def by_episode(rows):
    return list({row["episode_index"]: row for row in rows}.values())


def assert_step_is_distillation_with_grpo(run, settings, top_k=0):
    rows = logged_episodes(run)
    episodes = by_episode(rows)
    rewards = [episode["reward"] for episode in episodes]
    advantages = []
    for row in rows:  # an episode counts once in its group, however many samples it has
        group = rewards[row["episode_index"] // 3 * 3 :][:3]
        advantage = (row["reward"] - statistics.mean(group)) / (statistics.stdev(group) + 1e-4)
        advantages += [advantage] * sum(label != -100 for label in row["labels"])
    model, teacher = load_reference(settings["model.path"]), load_reference(settings["teacher.path"])
    logits, labels = target_logits(model, rows)
    log_q = logits.double().log_softmax(1)[range(len(labels)), labels]
    surrogate, _ = grpo_terms(log_q, log_q.detach(), torch.tensor(advantages), log_q.detach())
    assert_step_matches(run, model, surrogate.mean() + reference_loss(model, rows, teacher, top_k), tolerance=1e-4)

    (metrics,) = metric_rows(run)
    turns = [sum(message["role"] == "assistant" for message in episode["messages"]) for episode in episodes]
    results = [
        message["content"] for episode in episodes for message in episode["messages"] if message["role"] == "tool"
    ]
    assert len(episodes) == 6 and any(advantages) and results and metrics["logprob_gap"] < 1e-4
    assert metrics["reward"] == metrics["reward/Game"] == pytest.approx(statistics.mean(rewards))
    assert metrics["episode_turns"] == pytest.approx(statistics.mean(turns)) and max(turns) == 4
    assert metrics["episode_calls"] == pytest.approx(len(results) / 6)
    assert metrics["episode_failed_calls"] == pytest.approx(sum('"error"' in result for result in results) / 6)
    assert metrics["episode_end/max_turns"] == statistics.mean(row["finish_reason"] == "max_turns" for row in episodes)
    assert metrics["kd_tokens"] == metrics["policy_tokens"] == len(labels) == round(6 * metrics["answer_length"])
    return rows


@pytest.mark.parametrize(
    ("family", "template", "world", "layout"),
    [
        ("llama", KEEPING, 1, {}),
        ("qwen3_5_text", FORGETTING, 1, {}),
        ("llama", FORGETTING, 8, {"parallel.tp": 2, "parallel.pp": 2}),
        ("llama", KEEPING, 4, {"parallel.cp": 2, "parallel.zero": 3}),
    ],
    ids=["one sample", "several", "tp, pp and dp", "cp and ZeRO-3"],
)
def test_distillation_with_grpo(bench, family, template, world, layout):
    settings = settings_of(bench, family, template)
    rows = assert_step_is_distillation_with_grpo(bench.train(settings | PROBE | layout, world), settings)
    assert template == KEEPING or len(rows) > 6


def test_with_actors_that_run_the_teacher(bench, tmp_path_factory):
    settings = settings_of(bench, template=FORGETTING) | PROBE | {"run.dir": bench.folder / "run", "teacher.top_k": 8}
    settings |= {"rollout.mode": "async", "rollout.timeout_seconds": HUNG_SECONDS}
    actor = start_ranks(1, tmp_path_factory.mktemp("actor"), act, bench.config(settings))
    with ExitStack() as stack:
        stack.callback(end_ranks, actor, HUNG_SECONDS)
        run = bench.train(settings)
    assert len(assert_step_is_distillation_with_grpo(run, settings, top_k=8)) > 6


def test_on_a_server_with_a_served_teacher(bench):
    settings = settings_of(bench) | {"teacher.top_k": 8}
    with Loopback(settings["model.path"]) as student, Loopback(settings["teacher.path"]) as teacher:
        student.context = teacher.context = 1024
        run = bench.train(settings | PROBE | {"rollout.url": student.url, "teacher.url": teacher.url})
    assert_step_is_distillation_with_grpo(run, settings, top_k=8)


@pytest.mark.parametrize("template", [KEEPING, FORGETTING], ids=["one sample", "several"])
def test_a_teacher_with_its_own_prompt_reads_the_episode_after_that(bench, template):
    own = {"teacher.system": "Hint", "teacher.prompt_template": "{{ prompt }}!{{ number }}", "loss.policy_weight": 0}
    settings = settings_of(bench, template=template)
    run = bench.train(settings | PROBE | own)
    rows = logged_episodes(run)
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(settings["model.path"])
    encode = partial(tokenizer.encode, add_special_tokens=False)
    seen = []
    for row in rows:
        question = row["messages"][0]["content"]
        old = encode(f"[add][push]<|start|>user\n{question}")
        new = encode(f"[add][push]<|start|>system\nHint<|end|>\n<|start|>user\n{question}!{question[5]}")
        assert row["input_ids"][: len(old)] == old
        rest = slice(len(old), None)
        seen.append({"input_ids": new + row["input_ids"][rest], "labels": [-100] * len(new) + row["labels"][rest]})
    if template == FORGETTING:  # a later sample's history is written anew, so only the first ones are compared
        assert len(rows) > 6 and metric_rows(run)[0]["kd_tokens"] == sum(
            label != -100 for row in rows for label in row["labels"]
        )
        return
    model = load_reference(settings["model.path"])
    log_q = target_logits(model, rows)[0].double().log_softmax(1)
    log_p = target_logits(load_reference(settings["teacher.path"]), seen)[0].detach().double().log_softmax(1)
    assert_step_matches(run, model, (log_p.exp() * (log_p - log_q)).sum(1).mean(), tolerance=1e-4)


def test_an_aligned_teacher_scores_every_turn(bench):
    teacher = agent_model(
        bench.zoo, seed=1, template=KEEPING.replace("|>{{ m.role }}", "|>{{ m.role }}:"), phrases=PHRASES[:9]
    )
    settings = settings_of(bench, template=FORGETTING) | {
        "teacher.path": teacher,
        "teacher.align": "bytes",
        "teacher.top_k": 8,
    }
    (row,) = metric_rows(bench.train(settings | {"loss.policy_weight": 0}))
    assert row["aligned_positions"] > 0.9 and row["grad_norm"] > 0 and row["episode_turns"] > 2


def test_episodes_about_an_image(bench):
    """The second template's opening grows with the chat, so each turn moves the image."""
    template = bench.folder / "moving.jinja"
    template.write_text("{{ 'a' * (messages | length) }}" + VISION_TEMPLATE)
    picture = PIL.Image.effect_noise((12, 8), 60).convert("RGB")
    picture.save(bench.folder / "a.png")
    row = {"messages": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}]}
    settings = {"model.path": bench.zoo("qwen3_5"), "data.train": bench.file([row | {"images": ["a.png"]}])}
    settings |= {"rollout.mode": "colocated", "rollout.environment": f"{__name__}:Nagging", "rollout.max_turns": 3}
    settings |= {"rollout.max_new_tokens": 2, "rollout.top_k": 5, "loss.ce_weight": 1, "model.max_seq_len": 200}
    model, pictures = load_reference(settings["model.path"]), make_image_processor()([picture], return_tensors="pt")
    for chat_template, samples in (("auto", 1), (template, 3)):
        run = bench.train(settings | PROBE | {"data.chat_template": chat_template})
        rows = [row | {"pictures": pictures} for row in logged_episodes(run)]
        assert len(rows) == samples and metric_rows(run)[0]["logprob_gap"] < 1e-4
        model.zero_grad()
        assert_step_matches(run, model, reference_loss(model, rows), tolerance=1e-4)


class Nagging:
    def reset(self):
        return "!"

    def reply(self, messages):
        return "more"


def train_on_a_fake_gpu(config):
    with fake_gpu():
        train(config)


def test_episodes_keep_each_tensor_on_its_device(bench):
    settings = settings_of(bench, "qwen3_5_text") | {"run.device": "cuda", "run.precision": "bf16"}
    config = load_config(bench.config(settings | {"rollout.max_new_tokens": 4, "train.batch_size": 3}))
    run_ranks(1, train_on_a_fake_gpu, config)
    assert metric_rows(config.run.dir)[0]["episode_turns"] > 2


def total_and_turns(environments, completions):
    return [game.total + len(messages) / 100 for game, messages in zip(environments, completions, strict=True)]


def test_evaluation_a_resume_the_log_and_the_report(bench):
    settings = settings_of(bench) | {
        "teacher.path": None,
        "teacher.top_k": None,
        "rollout.rewards": [f"{__name__}:total_and_turns"],
    }
    settings |= {"data.val": bench.file(ROWS[:3]), "rollout.log_episodes": 2, "optim.schedule": "constant"}
    settings |= {"train.save_every": 1, "train.keep_last": 9, "eval.temperature": 1.0, "train.steps": 2}
    whole = bench.train(settings)
    on_ranks = bench.train(settings | {"train.steps": 1}, world=2)
    with (on_ranks / "episodes.jsonl").open("a") as file:  # as a kill after the checkpoint leaves it
        file.write('{"step": 2, "messages": []}\n{"step": 3, "mess')
    bench.train(settings | {"run.dir": on_ranks}, world=2)
    assert logged_episodes(on_ranks) == logged_episodes(whole)
    assert_same_weights(whole / "final", on_ranks / "final", atol=1e-5)
    assert [(row["step"], row["episode_index"]) for row in by_episode(logged_episodes(whole))] == [(2, 0), (2, 3)]

    evaluation, other = (metric_rows(run, "val_reward")[-1] for run in (whole, on_ranks))
    assert evaluation["val_reward"] == pytest.approx(evaluation["val_Game"] + evaluation["val_total_and_turns"])
    assert evaluation["val_reward"] == other["val_reward"] and evaluation["val_episode_turns"] > 2

    write_report([whole], bench.folder / "report.html")
    page = (bench.folder / "report.html").read_text()
    assert page.count("user: Play") == 4 and "<tool_call>" not in page and "<think>" not in page


def test_a_run_without_rollouts_evaluates_episodes_and_trains_on_its_rows_as_they_are(bench):
    rows = bench.file([row | {"completion": "Done"} for row in ROWS])
    plain = {"model.path": agent_model(bench.zoo), "model.max_seq_len": 700, "data.train": rows, "train.steps": 1}
    episodes = {key: EPISODES[f"rollout.{key}"] for key in ("tools", "environment", "max_turns", "max_new_tokens")}
    run = bench.train(plain | {"data.val": rows, "rollout": episodes, "eval.temperature": 1.0})
    (evaluation,) = metric_rows(run, "val_reward")
    assert evaluation["val_reward"] == evaluation["val_Game"] > 0 and evaluation["val_episode_calls"] > 0
    assert metric_rows(run)[0]["loss"] == metric_rows(bench.train(plain))[0]["loss"]


def test_single_turns_are_logged_as_rows_that_train(bench, caplog):
    settings = {"rollout.mode": "colocated", "rollout.max_new_tokens": 5, "teacher.path": bench.zoo(seed=1)}
    run = bench.train(settings | {"data.train": bench.file([{"prompt": f"say {n}"} for n in range(7)])})
    rows = logged_episodes(run)
    assert [row["messages"][0]["content"] for row in rows] == ["say 0", "say 1", "say 3", "say 5"]
    assert all(row["step"] == 1 and row["reward"] is None and len(row["messages"]) == 2 for row in rows)
    (again,) = metric_rows(bench.train({"data.train": run / "episodes.jsonl"}))
    assert again["target_tokens"] == sum(label != -100 for row in rows for label in row["labels"])
    assert "not read" not in caplog.text
    assert not (bench.train(settings | {"rollout.log_episodes": 0}) / "episodes.jsonl").exists()


def test_generate_writes_episodes_that_train(bench):
    keys = ("rollout.tools", "rollout.environment", "rollout.max_turns", "rollout.max_new_tokens", "data.train")
    settings = {key: value for key, value in settings_of(bench).items() if key in keys}
    settings |= {
        "model.path": str(agent_model(bench.zoo)),
        "data.train": str(bench.file([{"number": 3}, {"number": 4}])),
    }
    output = bench.folder / "episodes.jsonl"
    answer_file(make_config(settings | {"rollout.samples_per_prompt": 3, "model.max_seq_len": 700}), output)
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    assert [row["prompt"][0]["content"] for row in rows] == [" (30)"] * 6  # these rows have no prompt of their own
    assert all([tool["function"]["name"] for tool in row["tools"]] == ["add", "push"] for row in rows)
    assert len({row["reward"] for row in rows}) > 1 and any("tool_calls" in row["completion"][0] for row in rows)
    assert metric_rows(
        bench.train({"model.path": settings["model.path"], "data.train": output, "model.max_seq_len": 999})
    )

    del settings["rollout.environment"], settings["data.train"]
    assert len(answer_prompt(make_config(settings | {"model.max_seq_len": 700}), "Go")) == 1


def test_the_engine_samples_episodes_and_trains_on_them(bench):
    student, teacher = (agent_model(bench.zoo, seed=seed, template=FORGETTING) for seed in (0, 1))
    with open_mesh(device="cpu") as mesh:
        model = Model.from_pretrained(student, mesh, max_seq_len=700)
        engine = Engine(
            model, Teacher.from_pretrained(teacher, mesh, top_k=0), rollout={"tools": [add], "max_new_tokens": 7}
        )
        prompts = [ROWS[0], *read_samples(ROWS[1:2], model, prompts=True)]
        rollouts = engine.generate(prompts, environment=Game, max_turns=4, samples_per_prompt=3)
        engine.forward_backward(rollouts)
        found = gradients_of(engine)
        assert "ids or plain text" in refusal(engine.generate, [[5, 6]])
        assert engine.generate([[5, 6]], tools=[])[0].messages is None
    numbers = [rollout.number for rollout in rollouts]
    assert numbers == sorted(numbers) and set(numbers) == set(range(6)) and len(numbers) > 6
    assert all(rollout.reward in range(7) and rollout.text == rollout.messages[-1]["content"] for rollout in rollouts)
    reference = load_reference(student)
    reference_loss(
        reference, [vars(rollout) | {"images": None} for rollout in rollouts], load_reference(teacher)
    ).backward()
    assert_close_tensors(found, their_gradients(reference), tolerance=1e-4)


class Silent:
    def reset(self, level):
        pass


class Crashing(Game):
    def reply(self, messages):
        if "Play 1" in messages[0]["content"]:
            raise KeyError("lost")
        return super().reply(messages)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"rollout.environment": f"{__name__}:Silent", "teacher.path": None, "teacher.top_k": None},
            "has no method get_reward",
        ),
        ({"rollout.environment": f"{__name__}:Silent"}, "Silent.reset needs the column level"),
        (
            {"teacher.path": None, "teacher.top_k": None, "rollout.samples_per_prompt": 1},
            "GRPO compares different answers",
        ),
        ({"data.cut": "random"}, "an episode starts from messages"),
        ({"data.chat_template": "none"}, "needs a chat template"),
    ],
)
def test_refusals(bench, change, message):
    assert message in bench.refused(settings_of(bench) | change)


def test_one_ranks_broken_environment_stops_all(bench):
    settings = settings_of(bench) | {"rollout.environment": f"{__name__}:Crashing", "parallel.tp": 2}
    with pytest.raises(AssertionError, match=r"Crashing\.reply raised KeyError"):
        bench.train(settings, world=4)


def test_beside_a_teacher_one_episode_for_each_prompt_only_logs_its_reward(bench):
    run = bench.train(settings_of(bench) | {"rollout.samples_per_prompt": 1, "train.batch_size": 2})
    (row,) = metric_rows(run)
    assert "reward/Game" in row and "policy_loss" not in row and row["loss"] == row["kd_loss"]
