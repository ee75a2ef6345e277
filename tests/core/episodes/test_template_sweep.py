"""Episodes under every chat template in TRL's package that prints tool calls, against the template's own text."""

import re
from dataclasses import replace
from functools import cache, partial

import pytest

from stillhouse.core.data.chat.rendering import render_chat, render_prompt
from stillhouse.core.data.chat.responses import ResponseReader
from stillhouse.core.data.rows.types import Conversation, RowError
from tests.support.agents import Played, toolbox_of
from tests.support.chats import TEMPLATES, make_format, say

# These write a turn after a result in another way once it is history, for no reason that a model could rely on:
# DeepSeek's open only a chat's first results, and Gemma's adds a header that its generation prompt lacked.
STATEFUL = ("deepseekv3", "deepseekv3_v2", "deepseekv3_v4", "diffusion_gemma", "diffusion_gemma_training")
EMPTY_THOUGHT = re.compile(r"<think>\s*</think>")  # the model chooses the space in it
ARGUMENTS = {"port": "Le Havre, (Nord)", "code": "007", "days": 3, "exact": True, "depths": [1.5, 2], "by": {"a": "b"}}


def tide(port: str, code: str, days: int, exact: bool, depths: list[float], by: dict[str, str]) -> str:
    """Gives the tide.

    Args:
        port: Where.
        code: Its code.
        days: How long.
        exact: Whether exactly.
        depths: How deep.
        by: From whom.
    """
    return "High water"


class Asker:
    def reset(self):
        self.has_asked = False

    def reply(self, messages):
        self.has_asked, has_asked = True, self.has_asked
        return None if has_asked else [say("user", "And then?")]


def call(count=1, **fields):
    function = {"name": "tide", "arguments": ARGUMENTS}
    return say("assistant", "", tool_calls=[{"type": "function", "function": function}] * count) | fields


@cache
def format_of(name):
    return make_format(TEMPLATES[name])


def prints_calls(name):
    """This is TRL's own test of a template."""
    from trl.chat_template_utils import supports_tool_calling

    return supports_tool_calling(format_of(name).tokenizer)


def written_turn(text_format, history, turn, tools):
    """What the template writes for a last turn."""
    results = [say("tool", "High water", name="tide")] * len(turn.get("tool_calls", ()))
    chat = render_chat(Conversation([*history, turn, *results], tools), text_format.template)
    span = chat.turns[len(history)].spans[0]
    return chat.text[span.start : span.end]


def after_prompt(text, prompt):
    """A model closes the thought that its prompt has opened, as the template would."""
    if not prompt.rstrip().endswith("<think>"):
        return text
    text = text.lstrip().removeprefix("<think>")
    return text if "</think>" in text else f"</think>{text}"


def play(name, turns, opening):
    text_format, tools = format_of(name), toolbox_of(tools=[tide]).schemas
    # Each is written as a first turn, since templates differ in how they show a later one.
    script = [partial(after_prompt, written_turn(text_format, opening, turn, tools)) for turn in turns]
    return Played(script, text_format, opening, tools=[tide], environment=Asker)


@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_are_read_back_and_each_turn_follows_the_templates_own_prompt(name):
    text_format = format_of(name)
    try:
        reader = ResponseReader.for_tools(text_format.template)
    except RowError:
        assert not prints_calls(name)
        return
    count = 1 if name.startswith(("llama3", "gptoss")) else 2  # these take one call a turn
    turns = [call(count), call(), say("assistant", "Soon."), call(), say("assistant", "Late.")]
    played = play(name, turns, [say("system", "Be brief."), say("user", "When?")])
    messages = played.outcome.messages
    answers = [message for message in messages if message["role"] == "assistant"]
    assert [[each["function"] for each in turn.get("tool_calls", ())] for turn in answers] == [
        [each["function"] for each in turn.get("tool_calls", ())] for turn in turns
    ]
    assert [turn["content"] for turn in answers] == [turn["content"] for turn in turns]
    assert (played.outcome.calls, played.outcome.failed_calls, played.outcome.end) == (count + 2, 0, "answer")
    assert text_format.tokenizer.convert_tokens_to_ids(reader.call_end_token) in played.engine.stop_ids

    places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    for place, request in list(zip(places, played.engine.requests, strict=True))[: 2 if name in STATEFUL else None]:
        expected = render_prompt(replace(played.chat, messages=messages[:place]), text_format.template)
        assert EMPTY_THOUGHT.sub("<think></think>", played.decode(request.prompt)) == EMPTY_THOUGHT.sub(
            "<think></think>", expected
        )
    sampled = [int(label) for sample in played.samples() for label in sample.labels if label != -100]
    assert sampled == played.episode.ids


THINKING = ["qwen3", "qwen3_6", "glm4moe", "glm5", "gptoss", "gemma4_v10", "nemotron_3_nano", "deepseekv4_1_flash"]


@pytest.mark.parametrize("name", [*THINKING, "mistral_large_4", "muse_glimmer", "lfm2_2_5", "laguna_v4", "inkling"])
def test_reasoning_stays_for_as_long_as_the_template_keeps_it(name):
    turns = [call(reasoning_content="First"), call(reasoning_content="Second")]
    turns += [say("assistant", "Soon.", reasoning_content="Third"), say("assistant", "Late.", reasoning_content="Last")]
    played = play(name, turns, [say("user", "When?")])
    messages = played.outcome.messages
    places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    assert [messages[place]["reasoning_content"] for place in places] == ["First", "Second", "Third", "Last"]
    for place, request in zip(places, played.engine.requests, strict=True):
        expected = render_prompt(replace(played.chat, messages=messages[:place]), played.format.template)
        found = played.decode(request.prompt)
        assert all((word in found) == (word in expected) for word in ("First", "Second", "Third"))
    if name == "qwen3":  # it keeps reasoning until the user's next message
        assert [int((sample.labels != -100).sum()) for sample in played.samples()] == [
            sum(turn.length for turn in played.episode.turns[:3]),
            played.episode.turns[3].length,
        ]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "glm5", "gptoss", "gemma4", "mistral_nemo", "lfm2_2_5"])
def test_a_broken_call_goes_back_to_the_model(name):
    text_format, opening = format_of(name), [say("user", "When?")]
    tools = toolbox_of(tools=[tide]).schemas
    whole, answer = (written_turn(text_format, opening, turn, tools) for turn in (call(), say("assistant", "Soon.")))
    end_token = ResponseReader.for_tools(text_format.template).call_end_token
    script = [partial(after_prompt, text) for text in (whole[: whole.index("Havre")] + end_token, answer)]
    played = Played(script, text_format, opening, tools=[tide])
    assert (played.outcome.calls, played.outcome.failed_calls) == (1, 1)
    assert "error" in played.decode(played.engine.requests[1].prompt).rpartition("When?")[2]


def test_a_tokenizers_own_response_template_comes_first():
    from trl.chat_template_utils import add_response_schema

    text_format = make_format(TEMPLATES["qwen3"].replace("tool_call>", "use>"))
    with pytest.raises(RowError, match="no syntax that Stillhouse knows"):
        ResponseReader.for_tools(text_format.template)
    own = add_response_schema(make_format(TEMPLATES["qwen3"]).tokenizer).response_template
    calls = own["fields"]["tool_calls"] | {"open_pattern": "<use>", "close_pattern": "</use>"}
    text_format.tokenizer.response_template = own | {"fields": own["fields"] | {"tool_calls": calls}}
    opening, tools = [say("user", "When?")], toolbox_of(tools=[tide]).schemas
    script = [written_turn(text_format, opening, turn, tools) for turn in (call(), say("assistant", "Soon."))]
    played = Played(script, text_format, opening, tools=[tide])
    assert played.results == ["High water"] and played.outcome.messages[-1] == say("assistant", "Soon.")
