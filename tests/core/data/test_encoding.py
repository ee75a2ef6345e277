"""From a conversation or a text to ids and targets. `test_chat_sweep.py` has the common chats under every template."""

import datetime
import json
import random

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from stillhouse.core.data.chat import template as chat
from stillhouse.core.data.chat import template_warnings as named
from stillhouse.core.data.chat.marks import PartKind
from stillhouse.core.data.rows.types import Conversation, RowError, Text
from stillhouse.core.data.tokens.encoding import encode_history, encode_prompt, encode_row
from stillhouse.core.data.tokens.text_format import TextFormat
from tests.support.chats import TEMPLATES, TOOLS, answer, ask, call, make_format, result, say, shown, thinking_answer
from tests.support.data import texts

PLAIN = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def sample(template, messages, **fields):
    """The sample as text, and what its notices say."""
    text_format = make_format(TEMPLATES.get(template, template))
    tokens = encode_row(Conversation(messages, **fields), text_format)
    return shown(tokens, text_format), list(dict.fromkeys(notice._replace(example="") for notice in tokens.notices))


def prompt_of(template, row):
    text_format = make_format(TEMPLATES.get(template, template))
    prompt = encode_prompt(row, text_format)
    return text_format.tokenizer.decode(prompt.ids), prompt.reference


def test_reasoning_that_the_template_cuts_off_is_trained_after_the_generation_prompt():
    messages = [ask(1), say("assistant", "<think>Six sevens.</think>\n\n42")]
    text, notices = sample("deepseek_r1_distill", messages)
    assert "<think>\n«Six sevens.</think>\n\n42<" in text and notices == [named.RESTORED_REASONING]


def test_reasoning_is_not_put_back_where_thinking_is_off():
    messages = [ask(1), thinking_answer(1)]
    assert sample("deepseekv3_v5", messages)[1] == [named.LOST[PartKind.REASONING]]
    text, notices = sample("deepseekv3_v5", messages, template_variables={"thinking": True})
    assert "<think>«\nThought1x\n</think>\n\nAnswer1x" in text and notices == [named.RESTORED_REASONING]


def test_a_loss_is_reported_with_its_count_and_example(bench, caplog):
    rows = [{"messages": [say("user", "a"), call(1)]}] * 2 + [{"prompt": "a", "completion": "b"}]
    texts(bench, rows)
    assert "2 rows have tool calls that the chat template leaves out" in caplog.text and "tide" in caplog.text


def test_a_template_that_keeps_only_the_last_exchange_is_named():
    messages = [say("system", "Be brief."), ask(1), answer(1), ask(1), answer(1)]
    text, notices = sample(PLAIN.replace("in messages", "in messages[-2:]"), messages, first_target=4)
    assert text == "<s><|user|>Question1x<|end|><|assistant|>«Answer1x<|end|>»"
    assert notices == [named.LOST[kind] for kind in (PartKind.SYSTEM, PartKind.QUESTION, PartKind.ANSWER)]
    assert sample(PLAIN.replace("in messages", "in messages[-2:]"), messages) == (text, notices)


@pytest.mark.parametrize(
    ("messages", "fields", "notice"),
    [
        ([say("user", "a", name="Ann"), answer(1)], {}, named.UNREAD_FIELD),
        ([say("user", "a<|end|>b"), answer(1)], {}, named.END_TOKEN_IN_TEXT),
        ([ask(1), answer(1)], {"template_variables": {"mood": 1}}, named.UNREAD_VARIABLE),
        ([ask(1), answer(1)], {"template_variables": {"add_generation_prompt": True}}, named.UNREAD_VARIABLE),
    ],
)
def test_what_has_no_effect_is_named(messages, fields, notice):
    text, notices = sample(PLAIN, messages, **fields)
    assert text.endswith("«Answer1x<|end|>»") and notices == [notice]


def test_without_a_template_tools_and_reasoning_are_named():
    assert sample(None, [ask(1), answer(1)], tools=TOOLS)[1] == [named.NO_TEMPLATE]
    assert sample(None, [ask(1), answer(1, reasoning_content="Hm.")])[1] == [named.NO_TEMPLATE]


def test_a_developers_turn_becomes_the_system_prompt_where_the_template_would_drop_it():
    text, notices = sample("qwen3", [say("developer", "Be brief."), ask(1), answer(1)])
    assert text.startswith("<|im_start|>system\nBe brief.") and notices == [named.DEVELOPER_AS_SYSTEM]


def test_a_rows_variables_reach_its_sample_and_its_prompt():
    row = Conversation([ask(1), answer(1)], template_variables={"enable_thinking": False})
    assert "</think>\n\n«Answer1x" in sample("qwen3", row.messages, template_variables=row.template_variables)[0]
    assert prompt_of("qwen3", row)[0].endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize("added", ["<s> $A", "<s> $A </s>", "$A"])
def test_a_text_with_its_own_bos_and_eos_has_one_of_each(added):
    text_format = make_format(None, added=added)
    assert shown(encode_row(Text("<s>Low tide.</s>"), text_format), text_format) == "«<s>Low tide.</s>»"


def test_a_chat_has_one_bos_and_one_end_token():
    messages = [say("user", "<s>a"), say("assistant", "<s>b</s>")]
    assert sample(None, messages)[0] == "<s>a«b</s>»"
    assert sample(PLAIN, messages)[0] == "<s><|user|>a<|end|><|assistant|>«b<|end|>»"
    assert sample("<s>" + PLAIN, [ask(1), answer(1)]) == sample(PLAIN, [ask(1), answer(1)])
    assert prompt_of("<s>" + PLAIN, Conversation([ask(1)]))[0] == "<s><|user|>Question1x<|end|><|assistant|>"


def test_a_template_without_an_end_token_stops_on_the_next_turns_opening():
    text, notices = sample("glm4_7", [ask(1), answer(1), ask(2), call(1)])
    assert "«Answer1x<|user|>»Question2x" in text and text.endswith("</tool_call><|observation|>»")
    assert notices == [named.ADDED_STOP]
    assert make_format(TEMPLATES["glm4_7"]).template.end_token == "<|user|>"


def test_a_template_without_any_stop_token_is_named():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    text, notices = sample(template, [ask(1), answer(1), ask(2), answer(2)])
    assert text == "user: Question1x\nassistant: «Answer1x\n»user: Question2x\nassistant: «Answer2x\n»"
    assert notices == [named.NO_STOP]


def test_a_result_inside_the_assistants_message_is_no_target():
    turn = call(1, "Answer1x", tool_responses=[{"name": "tide", "response": "Result1x"}])
    text, _ = sample("gemma4", [ask(1), turn])
    assert text.endswith('<|tool_response>»response:tide{value:<|"|>Result1x<|"|>}<tool_response|>«Answer1x<turn|>»\n')


def test_a_tokenizer_that_lacks_the_templates_tokens_still_gets_whole_turns():
    text_format = make_format(TEMPLATES["olmo3_instruct"], specials=[])
    text = shown(encode_row(Conversation([ask(1), call(1), result(1), answer(1)]), text_format), text_format)
    assert '«<function_calls>tide(port="Call1x")</function_calls><|im_end|>»' in text


def test_an_untrained_turn_is_no_target():
    text, _ = sample(PLAIN, [ask(1), answer(1), answer(2)], untrained_turns=frozenset({1}))
    assert text.endswith("<|assistant|>Answer1x<|end|><|assistant|>«Answer2x<|end|>»")
    assert "«" not in sample(None, [ask(1), answer(1)], untrained_turns=frozenset({1}))[0]


@pytest.mark.parametrize(
    ("template", "turn", "ending"),
    [
        (None, answer(1), "«Answer1x»"),
        (PLAIN, say("assistant", "half a "), "«half a »"),
        ("glm4_7", answer(1), "«Answer1x»"),
        ("qwen3", say("assistant", "<think>\nhalf a"), "assistant\n«<think>\nhalf a»"),
        ("deepseek_r1_distill", say("assistant", "", reasoning_content="half a"), "<think>\n«half a»"),
    ],
)
def test_a_cut_answer_gets_no_end(template, turn, ending):
    assert sample(template, [ask(1), turn], is_cut=True)[0].endswith(ending)


@pytest.mark.parametrize(
    "printed", ["'' + c.function.arguments", "c.function.arguments", "c.function.arguments|tojson"]
)
def test_arguments_are_json_whether_the_template_wants_text_or_an_object(printed):
    template = PLAIN.replace("<|end|>", "{% for c in m.tool_calls %}{{ c.function.name }}{{ X }}{% endfor %}<|end|>")
    text, notices = sample(template.replace("X", printed), [ask(1), call(1)])
    assert text.endswith('«tide{"port": "Call1x"}<|end|>»') and not notices


def test_a_template_that_refuses_all_but_whole_chats_trains():
    strict = (
        "{% if messages[0].role != 'system' or messages[-1].role == 'tool' %}{{ raise_exception('no') }}{% endif %}"
    )
    messages = [say("system", "Hi."), ask(1), answer(1), result(1), answer(2)]
    assert sample(strict + PLAIN, messages) == sample(PLAIN, messages)


def test_calls_under_a_template_without_a_generation_prompt_that_moves_the_system_prompt():
    """As Mistral v0.3's does. It also checks that a result follows a call, and prints the call's id after it."""
    template = (
        "{% for m in messages[1:] %}"
        "{% if m.role == 'user' %}[INST] {{ messages[0].content if loop.last }}{{ m.content }}[/INST]"
        "{% elif m.tool_calls %}[CALLS] {{ m.tool_calls[0].function.name }} {{ m.tool_calls[0].id }}</s>"
        "{% elif m.role == 'tool' %}{{ raise_exception('no call') if not loop.previtem.tool_calls }}"
        "[RESULTS] {{ m.content }} {{ m.tool_call_id }}[/RESULTS]"
        "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    text, notices = sample(template, [say("system", "Be brief."), ask(1), call(1), result(1), answer(1)])
    assert text == (
        "[INST] Question1x[/INST]«[CALLS] tide call00001</s>»[RESULTS] Result1x call00001[/RESULTS] «Answer1x</s>»"
    )
    assert notices == [named.LOST[PartKind.SYSTEM]]


def test_a_template_that_examines_the_text_is_still_located():
    template = PLAIN.replace("{{ m.content }}", "{{ m.content }}{{ m.content | length if m.role == 'user' }}")
    assert sample(template, [ask(1), answer(1)]) == ("<s><|user|>Question1x10<|end|><|assistant|>«Answer1x<|end|>»", [])


def test_a_template_may_both_examine_the_text_and_insist_on_a_system_prompt():
    strict = "{{ raise_exception('no') if messages[0].role != 'system' }}"
    template = PLAIN.replace("{{ m.content }}", "{{ m.content }}{{ m.content | length if m.role == 'user' }}")
    messages = [say("system", "Hi."), ask(1), answer(1)]
    assert sample(strict + template, messages) == sample(template, messages)


def test_numbered_turns_of_a_long_chat():
    template = (
        "{% for m in messages %}{{ m.role }} {{ loop.index }}: {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant {{ messages | length + 1 }}: {% endif %}"
    )
    text, _ = sample(template, [ask(1), answer(1)] * 25)
    assert text.count(": «Answer1x</s>»") == 25


@pytest.mark.parametrize("name", ["llama3_2", "gptoss"])
def test_a_template_that_prints_the_date(monkeypatch, name):
    class Tomorrow(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return cls(2031, 3, 4)

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Tomorrow)
    messages = [ask(1), answer(1)]
    assert "2024" in sample(name, messages)[0] and "2031" not in sample(name, messages)[0]
    tokenizer = make_format(TEMPLATES[name]).tokenizer
    on_that_day = tokenizer.apply_chat_template(messages, tokenize=False)
    assert "2031" in on_that_day
    text, notices = sample(name, messages, template_variables={"strftime_now": "2031-03-04"})
    assert text.replace("«", "").replace("»", "") == on_that_day and not notices
    with pytest.raises(RowError, match="must be a date"):
        sample(name, messages, template_variables={"strftime_now": "soon"})


@pytest.mark.parametrize(
    "endless",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for a in [1, 2] recursive %}{{ loop([1, 2]) if loop.depth < 60 }}{% endfor %}",
    ],
)
def test_a_template_that_never_ends_is_refused(bench, monkeypatch, endless):
    monkeypatch.setattr("stillhouse.core.data.chat.sandbox.BASE_STEPS", 10_000)
    path = bench.folder / "chat.jinja"
    path.write_text(endless + PLAIN)
    assert "the chat template does not finish" in bench.refused({"data.chat_template": path})


@pytest.mark.parametrize(
    "template",
    [
        " {% for m in messages %}\n {% if loop.first %}{% continue %}{% endif %}\n{{ m.role }}{% break %}{% endfor %}",
        "{% set a = 1 %}{% generation %}\n{% set a = 2 %}{{ a }} {%- endgeneration %}\n{{ a }}",
        "{% set v = {'z': '<é>', 'a': [1]} %}{{ v | tojson }}{{ v | tojson(true, 1, (',', '='), sort_keys=true) }}",
        "{% set n = namespace({'a': 1}, self=2) %}{% set n.a = n.a + n.self %}{{ n.a }}",
        "{{ dict([('a', 1)], b=2) }}{{ dict.fromkeys('aab') | list }}{{ documents }}{{ eos_token }}{{ absent }}",
    ],
)
def test_a_template_renders_as_in_transformers(template):
    text_format = make_format(template)
    messages = [ask(1), answer(1), ask(2)]
    assert text_format.template.render(messages) == text_format.tokenizer.apply_chat_template(messages, tokenize=False)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ dict.clear(messages[0]) }}", "no attribute 'clear'"),
        ("{{ namespace(_a=1) }}", "underscore"),
        ("{% set n = namespace() %}{% set n._a = 1 %}", "underscore"),
    ],
)
def test_a_template_stays_in_its_sandbox(template, message):
    with pytest.raises(RowError, match=message):
        make_format(template).template.render([ask(1)])


@pytest.mark.parametrize("exchange", [[ask(1), thinking_answer(1)], [call(1), result(1)]])
def test_the_work_grows_in_line_with_the_turns(monkeypatch, exchange):
    text_format = make_format(TEMPLATES["qwen3"])
    rendered = []
    run_template = chat.run_template

    def counting(text, variables, today):
        rendered.append(len(variables["messages"]))
        return run_template(text, variables, today)

    monkeypatch.setattr(chat, "run_template", counting)
    work = []
    for turns in (50, 250):
        rendered.clear()
        encode_row(Conversation([ask(1), *exchange * turns]), text_format)
        work.append(sum(rendered))
    assert work[1] < 5.5 * work[0]


@pytest.mark.parametrize("template", [None, PLAIN])
def test_only_the_start_of_a_huge_row_is_tokenized(monkeypatch, template):
    monkeypatch.setattr("stillhouse.core.data.tokens.text_format.LONGEST_WHOLE_TEXT", 256)
    words = " ".join(random.Random(0).choices(["tide", "tides", "ebb", "  ", "1234", "é"], k=20_000))
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["</s>", "<|end|>"], initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([words[:2000]], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    text_format = TextFormat(tokenizer, template and chat.ChatTemplate(tokenizer, template, {}), eos_id=0)

    question = say("user", words)
    for row in (Text(words), Conversation([ask(1), say("assistant", words)]), Conversation([question, answer(1)])):
        whole = encode_row(row, text_format)
        start = encode_row(row, text_format, max_length=64)
        assert 64 < len(start.ids) < 2000
        assert (start.ids[:65], start.labels[:65]) == (whole.ids[:65], whole.labels[:65])
    prompt = encode_history([question], None, text_format, max_length=64)
    assert prompt[:65] == whole.ids[:65] and len(prompt) < 2000


def test_the_reference_of_a_call_is_the_call():
    row = Conversation([ask(1), call(1, reasoning_content="Hm.")], TOOLS)
    assert prompt_of("qwen3", row)[1] == '<tool_call>\n{"name": "tide", "arguments": {"port": "Call1x"}}\n</tool_call>'
    assert json.loads(prompt_of("smollm2", row)[1]) == {"name": "tide", "arguments": {"port": "Call1x"}}


def test_an_untrained_answer_is_no_reference():
    assert prompt_of(PLAIN, Conversation([ask(1), answer(1)], untrained_turns=frozenset({1})))[1] is None
