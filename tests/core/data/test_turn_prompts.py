"""An on-policy run samples each of a recorded chat's answers."""

import pytest

from stillhouse.core.api import load_config
from stillhouse.core.build.inputs import read_inputs
from tests.support.agents import add, agent_model, logged_episodes
from tests.support.chats import say
from tests.support.runs import metric_rows

CALL = say("assistant", "", tool_calls=[{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}])
CHAT = [say("user", "Q1"), CALL, say("tool", "R1"), say("assistant", "A1"), say("user", "Q2"), say("assistant", "A2")]


def settings_of(bench, rows):
    models = {"model.path": agent_model(bench.zoo), "teacher.path": agent_model(bench.zoo, seed=1)}
    return models | {"rollout.mode": "colocated", "rollout.max_new_tokens": 3, "data.train": bench.file(rows)}


def prompts(bench, row, command="train", **settings):
    """Each prompt's last words, its reference, and the text of its sample's targets."""
    inputs = read_inputs(load_config(bench.config(settings_of(bench, [row]) | settings)), ["train"], command)
    dataset, decode = inputs.datasets["train"], inputs.text_format.decode
    found = []
    for index in range(len(dataset)):
        prompt, labels = dataset.prompt(index), dataset.labels(index)
        assert list(dataset.ids(index)[: len(prompt.ids)]) == prompt.ids or prompt.reference is None
        found.append((prompt.given[-1]["content"], prompt.reference, decode(labels[labels >= 0])))
    return found


WRITTEN = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


def test_each_answer_has_a_prompt_of_its_recorded_history(bench):
    assert prompts(bench, {"messages": CHAT}) == [("Q1", WRITTEN, WRITTEN), ("R1", "A1", "A1"), ("Q2", "A2", "A2")]
    assert prompts(bench, {"messages": CHAT[:-1]})[1:] == [("R1", "A1", "A1"), ("Q2", None, "")]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"messages": CHAT}, {"data.train_on": "last"}),
        ({"messages": CHAT[:-1]}, {"data.train_on": "last"}),
        ({"messages": CHAT}, {"command": "generate", "rollout.mode": "none", "teacher.path": None}),
        ({"prompt": CHAT[:-1], "completion": CHAT[-1:]}, {}),
        ({"messages": [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in CHAT[:-1]]}, {}),
        ({"messages": [say("assistant", "Welcome"), *CHAT[-2:]]}, {}),
    ],
)
def test_only_the_last_answer_is_sampled(bench, row, options):
    assert [words for words, _, _ in prompts(bench, row, **options)] == ["Q2"]


def test_with_tools_an_episode_starts_at_each_question(bench):
    found = prompts(bench, {"messages": CHAT + CHAT[:4]}, **{"rollout.tools": [f"{add.__module__}:add"]})
    assert found == [("Q1", "A1", f"{WRITTEN}A1"), ("Q2", "A2", "A2"), ("Q1", "A1", f"{WRITTEN}A1")]


def test_an_epoch_trains_on_every_turn_and_a_chats_turns_are_held_out_together(bench):
    rows = [{"messages": [say("user", f"Q{number}"), *CHAT[1:]]} for number in range(4)]
    settings = {"train.batch_size": 3, "data.val_fraction": 0.25, "rollout.log_episodes": 9}
    run = bench.train(settings_of(bench, rows) | settings)
    chats = [row["messages"] for row in logged_episodes(run)]
    trained = len({chat[0]["content"] for chat in chats})
    assert len(metric_rows(run)) == trained < 4 and [len(chat) for chat in chats] == [2, 4, 6] * trained
