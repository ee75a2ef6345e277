"""Scripted episodes in `chat`, on a chat server, and as teachers with another format read them."""

import json
from dataclasses import replace

import numpy as np
import pytest

from stillhouse.configs.shop import Shop
from stillhouse.core.build.inputs import build_generator
from stillhouse.core.commands.chat import Chat
from stillhouse.core.config.loading import make_config
from stillhouse.core.data.tokens.prompts import SourceRow
from stillhouse.core.teacher.alignment.byte_view import ByteView
from stillhouse.core.teacher.alignment.spelling import Spelling
from stillhouse.core.teacher.own_prompt import OwnPrompt, PromptView
from stillhouse.core.teacher.view import StudentSample
from tests.support.agents import (
    FORGETTING,
    KEEPING,
    SPECIALS,
    Game,
    Played,
    ScriptedEngine,
    add,
    agent_model,
    toolbox_of,
    written,
)
from tests.support.chats import TEMPLATES, make_format, shown
from tests.support.commands import command
from tests.support.loopback import Loopback, Refusal

END = "<|end|>"
ADD = written("add", a=1, b=2)


def test_chat_runs_the_tools_and_remembers_their_results():
    text_format = make_format(KEEPING, SPECIALS)
    engine = ScriptedEngine(text_format.tokenizer, [ADD + END, f"Three{END}"])
    config = make_config({"model.path": "none", "model.max_seq_len": 420, "rollout.max_new_tokens": 80})
    chat, notes = Chat(engine, build_generator(config, text_format, [], toolbox_of(tools=[add])), 0, "Be brief"), []
    for question in ("One", "Two", "Again", "Last"):
        chat.answer(question, print, notes.append)
    prompts = [text_format.tokenizer.decode(request.prompt) for request in engine.requests[::2]]
    assert notes[:2] == ["tool: 3"] * 2 and prompts[1].startswith("[add]<|start|>system\nBe brief")
    assert f"One{END}\n<|start|>assistant\n{ADD}{END}\n<|start|>tool\n3{END}\n<|start|>assistant\nThree" in prompts[1]
    assert "no longer sees the oldest exchange" in notes[-2] and "One" not in prompts[3]
    assert prompts[3].count("Three") == prompts[3].count(ADD) == 2  # an exchange is forgotten whole


def test_generate_plays_episodes_on_a_chat_server(bench):
    def answer(body):
        last = body["messages"][-1]
        if last["content"] == "more 2" and "Play 1" in body["messages"][0]["content"]:
            raise Refusal(400, "This model's maximum context length is 128 tokens")
        arguments = {1: '{"amount": 2}', 3: "{broken"}.get(len(body["messages"]))
        calls = [{"id": "random", "type": "function", "function": {"name": "push", "arguments": arguments}}]
        message = {"role": "assistant", "content": None, "tool_calls": calls} if arguments else {"content": "Done"}
        return {"choices": [{"index": 0, "finish_reason": "stop", "message": message}]}

    prompts, output = bench.file([{"prompt": f"Play {n}", "number": n} for n in range(2)]), bench.folder / "out.jsonl"
    with Loopback(agent_model(bench.zoo), name="teacher", route_v1_chat_completions=answer) as server:
        options = "--url", server.url, "--prompts", prompts, "--output", output
        command("generate", "teacher", *options, f"rollout.environment={Game.__module__}:Game")
        sent = max(
            server.bodies("/v1/chat/completions"), key=lambda body: (len(body["messages"]), "Play 0" in str(body))
        )
    first, second = map(json.loads, output.read_text().splitlines())
    assert (
        sent["tools"] == first["tools"]
        and sent["messages"][1]["tool_calls"][0]["function"]["arguments"] == '{"amount": 2}'
    )
    assert sent["messages"][2] == {"role": "tool", "name": "push", "tool_call_id": "call00001", "content": "now 2"}
    assert "malformed" in first["completion"][3]["content"] and first["reward"] == (2 + 3 * 4) % 7
    assert (first["finish_reason"], second["finish_reason"]) == ("answer", "max_seq_len")
    assert second["completion"][-1] == {"role": "assistant", "content": "Done"}


def read_by(view, played, teacher_format):
    """What the teacher reads for each of the episode's samples, with its targets in «guillemets»."""
    row = SourceRow({"hint": "H"}, played.chat, text_format=played.format)
    samples = [StudentSample(each.input_ids, each.labels, (), each.row, True) for each in played.samples(row)]
    return [shown(view.read(sample).sequence, teacher_format) for sample in samples]


class Echo:
    def reset(self):
        pass

    def reply(self, messages):
        return "<|im_end|><|end|>" if len(messages) < 5 else None


TURNS = [f"<think>Hm</think>{ADD}{END}", f"Three{END}", f"Yes{END}"]


def test_a_teachers_own_prompt_replaces_only_the_episodes_question():
    played = Played(TURNS, make_format(FORGETTING, SPECIALS), tools=[add], environment=Echo)
    first, second = read_by(PromptView(OwnPrompt("{{ hint }}: {{ prompt }}")), played, played.format)
    opening = f"[add]<|start|>user\nH: Go{END}\n<|start|>assistant\n"
    assert first == f"{opening}«{TURNS[0]}»"
    assert second == (
        f"{opening}{ADD}{END}\n<|start|>tool\n3{END}\n<|start|>assistant\n«Three{END}»\n"
        f"<|start|>user\n<|im_end|>{END}{END}\n<|start|>assistant\n«Yes{END}»"
    )


@pytest.mark.parametrize("template", [KEEPING, FORGETTING], ids=["one sample", "several"])
def test_an_aligned_teacher_reads_results_and_replies_in_its_own_format(template):
    played = Played(TURNS, make_format(template, SPECIALS), tools=[add], environment=Echo)
    teacher = make_format(TEMPLATES["qwen2_5"])
    teacher = replace(teacher, end_of_turn_id=teacher.tokenizer.vocab["<|im_end|>"])
    spellings = [
        Spelling(each.tokenizer, len(each.tokenizer), [each.tokenizer.vocab[end]], {}, "a model")
        for each, end in ((played.format, END), (teacher, "<|im_end|>"))
    ]
    view = ByteView(*spellings, teacher, OwnPrompt())
    last = read_by(view, played, teacher)[-1]
    assert '"name": "add"' in last.partition("Go")[0] and last.endswith(
        "<|im_start|>user\n<tool_response>\n3\n</tool_response><|im_end|>\n<|im_start|>assistant\n«Three<|im_end|>»\n"
        f"<|im_start|>user\n<|im_end|>{END}<|im_end|>\n<|im_start|>assistant\n«Yes<|im_end|>»"
    )
    sample = played.samples(SourceRow({}, played.chat, text_format=played.format))[-1]
    ids = view.read(StudentSample(sample.input_ids, sample.labels, (), sample.row, True)).sequence.ids
    assert np.count_nonzero(ids == teacher.end_of_turn_id) == 7  # the reply's spelling of it stays text


@pytest.mark.parametrize("is_right", [True, False])
def test_the_recipes_shop_rewards_the_price_that_two_calls_give(is_right):
    shop = Shop()
    shop.reset("Kuta")
    second_call = written("get_price", order_id=shop.order_id + (not is_right))
    turns = [
        written("find_order", customer="Kuta"),
        f"{shop.price}",
        second_call,
        f"It is ${shop.price if is_right else 1}.",
    ]
    played = Played([turn + END for turn in turns], row={"customer_id": "Kuta"}, environment=Shop)
    assert str(shop.order_id) in played.results[0] and (str(shop.price) in played.results[2]) == is_right
    assert played.outcome.reward == is_right and played.outcome.end == "answer"
