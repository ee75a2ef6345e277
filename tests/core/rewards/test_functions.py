import json
import math

import numpy as np
import pytest

from stillhouse.core.config.schema import RewardConfig
from stillhouse.core.rewards import builtin as checks
from stillhouse.core.rewards.functions import Answer, Reward, group_advantages, load_rewards, total_rewards
from tests.support.data import read_splits
from tests.support.runs import metric_rows, refusal


@pytest.mark.parametrize(
    ("text", "reference", "score"),
    [
        ("so 3 + 4 = 7.", "3 + 4\n#### 7", 1),
        ("#### 1,200 and then 5", "#### 1200", 1),
        ("It costs $18.00", "18", 1),
        ("a loss of -$5", "-5", 1),
        ("10-3", "-3", 0),
        ("1,2,3", "3", 1),
        ("about .5", "0.50", 1),
        ("7 or 8", "7", 0),
        ("none", "7", 0),
        ("9" * 10_000, "7", 0),
        ("7", "seven", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_final_number(text, reference, score):
    assert checks.final_number(text, reference) == score


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        (" B", "B"),
        ("(C) cats", "C"),
        ("D.\nQuestion: answer: A", "D"),
        ("A cat, so the answer is B.", "B"),
        ("A cat", None),
    ],
)
def test_chosen_letter(text, letter):
    assert checks.chosen_letter(text) == letter


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("(6 - 2) * 5", [1, 1, 1]),
        ("5*(6-2) = 20", [1, 1, 1]),
        ("6 / 2 * 5", [0, 1, 0.75]),
        ("20", [0, 0, 0]),
        ("5 * 2 * 2", [0, 0, 0]),
        ("5 ** 6 ** 2", [0, 0, 0]),
        ("5 // 6 + 2", [0, 0, 0]),
        ("6 / (2 - 2) + 5", [0, 0, 0]),
        ("(" * 99 + "5" + ")" * 99, [0, 0, 0]),
        ("__import__('os').abort()", [0, 0, 0]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_countdown(answer, expected):
    text, nums = f"<think>hm</think>\n<answer>{answer}</answer>", [2, 5, 6]
    scores = checks.countdown_correct(text, nums, 20), checks.countdown_valid_numbers(text, nums)
    assert [*scores, checks.countdown_proximity(text, nums, 20)] == expected
    assert [checks.countdown_format(t) for t in (text, "so " + text, text + text, text[17:])] == [1, 0, 0, 0]


def test_countdowns_own_solutions_earn_every_reward(bench):
    names = [name for name in checks.CHECKS if name.startswith("countdown")]
    settings = {"rollout": {"mode": "colocated", "rewards": names, "samples_per_prompt": 7}, "data.max_samples": 100}
    inputs = read_splits(bench, settings | {"data.train": "task:countdown"})
    prompts = [inputs.datasets["train"].prompt(index) for index in range(100)]
    answers = [Answer(prompt.given, prompt.reference, [], prompt.columns) for prompt in prompts]
    assert [reward.score(answers, 0) for reward in inputs.scoring.rewards] == [[1] * 100] * 4


def test_advantages():
    assert group_advantages(np.full(8, 0.35)).tolist() == [0] * 8
    found = group_advantages(np.array([1, math.nan, 3, 2]))
    assert math.isnan(found[1]) and found[[0, 2, 3]] == pytest.approx([-1, 1, 0], rel=2e-4)
    totals = total_rewards(np.array([[1, 2], [math.nan, 2], [math.nan, math.nan]]), [0.5, 2])
    assert totals[:2].tolist() == [4.5, 4] and math.isnan(totals[2])


def test_trls_calling_convention_and_weights(bench, monkeypatch):
    monkeypatch.chdir(bench.folder)
    (bench.folder / "my_rewards.py").write_text(
        "import json\n"
        "def spy(prompts, completions, completion_ids, level, trainer_state, **kwargs):\n"
        "    json.dump([prompts, completions, level, kwargs['reference']], open('seen.json', 'w'))\n"
        "    return level\n"
        "async def two(completions, **kwargs):\n"
        "    return [2] * len(completions)\n"
    )
    chat = [{"role": "user", "content": "b"}]
    rows = [{"prompt": "a", "completion": "x", "level": 1}, {"prompt": chat, "level": 3}]
    rewards = [{"name": "my_rewards:spy", "weight": 0.5}, "my_rewards.py:two"]
    rollout = {"mode": "colocated", "samples_per_prompt": 2, "max_new_tokens": 3, "rewards": rewards}
    (row,) = metric_rows(bench.train({"data.train": bench.file(rows), "rollout": rollout, "train.batch_size": 4}))
    prompts, completions, levels, references = json.loads((bench.folder / "seen.json").read_text())
    assert (prompts, levels, references) == (["a", "a", chat, chat], [1, 1, 3, 3], ["x", "x", None, None])
    assert isinstance(completions[0], str) and completions[2][0]["role"] == "assistant"
    assert (row["reward/spy"], row["reward/two"], row["reward"]) == (2, 2, 3)


@pytest.mark.parametrize("result", [None, 1.0, [1], ["good", "bad"], [1, math.inf]])
def test_a_reward_that_returns_nonsense_is_named(result):
    reward = Reward("judge", 1, lambda completions: result, False)
    assert "judge must return a finite number" in refusal(reward.score, [Answer("a", "b", [], {})] * 2, 0)


def test_two_rewards_of_one_name():
    assert "two are called" in refusal(load_rewards, [RewardConfig("exact_match")] * 2, "rollout.rewards")


@pytest.mark.parametrize("name", ["exact", ":exact"])
def test_an_unknown_name_is_answered_with_the_built_in_ones(name):
    message = refusal(load_rewards, [RewardConfig(name)], "eval.metrics", ["rouge"])
    assert "is not built in (exact_match, " in message and ", rouge)" in message
