"""Which tokens each form of row trains on."""

import json

import pytest
from transformers import AutoTokenizer, GenerationConfig

from stillhouse.core.commands.train import train
from stillhouse.core.model import passes
from tests.support.data import marked, read_splits, samples, texts
from tests.support.ranks import run_ranks
from tests.support.runs import load_config, metric_rows, refusal
from tests.support.tiny import TEMPLATE, make_tokenizer

CHAT = "<|start|>user\nhi<|end|>\n<|start|>assistant\n«yo<|end|>»\n"
# Like Qwen3's: only the turns after the last question keep their thinking, and tools go in a system turn.
THINKING = (
    "{% if tools %}<|start|>system\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% set ns = namespace(last=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}"
    "{% set thought = m.reasoning_content or (m.content.split('</t>')[0][3:] if '</t>' in m.content else '') %}"
    "{% if loop.index0 > ns.last and (loop.last or thought) %}<t>{{ thought }}</t>{% endif %}"
    "{{ m.content.split('</t>')[-1] }}"
    "{% for call in m.tool_calls or [] %}[{{ call.function.name }}]{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if enable_thinking is false %}<t></t>{% endif %}{% endif %}"
)


def turns(*contents, roles=("user", "assistant")):
    return [{"role": roles[index % len(roles)], "content": text} for index, text in enumerate(contents)]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": turns("hi", "yo")},
        {"Messages": [{"Role": "USER", "Content": "hi"}, {"ROLE": "Assistant", "content": "yo"}]},
        {"messages": turns([{"type": "text", "text": "hi"}], "yo")},
        {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]},
        {"prompt": "hi", "completion": "yo"},
        {"prompt": turns("hi"), "completion": turns("yo", roles=["assistant"])},
        {"instruction": "hi", "input": "", "output": "yo"},
        {"question": "hi", "answer": "yo"},
    ],
)
def test_every_form_of_one_exchange(bench, row):
    assert texts(bench, [row]) == [CHAT]


def test_an_alpaca_input_follows_the_instruction(bench):
    assert texts(bench, [{"instruction": "hi", "input": "1", "output": "yo"}]) == [CHAT.replace("hi", "hi\n\n1")]


def test_text_and_rows_without_a_template_end_on_eos(bench):
    rows = [{"text": "abc"}, {"prompt": "hi", "completion": "yo"}]
    assert texts(bench, rows, chat_template="none") == ["<s>«abc</s>»", "<s>hi«yo</s>»"]


def test_a_tokenizer_that_adds_eos_does_not_end_the_prompt(bench):
    model = {"model.path": bench.zoo(tokenizer={"template": None, "added": "<s> $A </s>"})}
    assert texts(bench, [{"text": "a"}, {"prompt": "hi", "completion": "yo"}], model) == [
        "<s>«a</s>»",
        "<s>hi«yo</s>»",
    ]


def test_train_on_all(bench):
    (text,) = texts(bench, [{"prompt": "hi", "completion": "yo"}], train_on="all")
    assert text == "<|start|>«user\nhi<|end|>\n<|start|>assistant\nyo<|end|>\n»"


def test_a_pad_token_that_is_also_eos_is_still_a_target(bench):
    rows = [{"input_ids": [5, 2, 6, 7, 2], "labels": [-100, -100, -100, 7, 2]}]
    assert metric_rows(bench.check_parity(rows=rows))[0]["target_tokens"] == 2
    text = bench.file([{"prompt": "a</s>b", "completion": "c"}])
    assert samples(bench, text, chat_template="none") == [([1, 5, 2, 6, 7, 2], [-100] * 4 + [7, 2])]


def test_padding_is_dropped(bench):
    row = {"input_ids": [2, 5, 6, 2], "attention_mask": [0, 1, 1, 1]}
    assert samples(bench, bench.file([row])) == [([5, 6, 2], [-100, 6, 2])]


def test_two_answers_and_a_tool_turn_without_generation_tags(bench):
    # The user says the answer's words first, which misleads a search for them.
    messages = turns("s", "yo", "yo", "4", "ok", roles=("system", "user", "assistant", "tool", "assistant"))
    (text,) = texts(bench, [{"messages": messages}])
    assert text == (
        "<|start|>system\ns<|end|>\n<|start|>user\nyo<|end|>\n<|start|>assistant\n«yo<|end|>»\n"
        "<|start|>tool\n4<|end|>\n<|start|>assistant\n«ok<|end|>»\n"
    )
    expected = make_tokenizer().apply_chat_template(messages, return_dict=True)["input_ids"]
    assert samples(bench, bench.file([{"messages": messages}]))[0][0] == expected


def test_answers_inside_a_prompt_are_not_targets(bench):
    (text,) = texts(bench, [{"prompt": turns("a", "b", "hi"), "completion": "yo"}])
    assert text == "<|start|>user\na<|end|>\n<|start|>assistant\nb<|end|>\n" + CHAT


def test_a_cut_in_the_middle_of_an_answer_adds_no_end_marker(bench, caplog):
    rows = [{"prompt": "hi", "completion": "abcdef"}, {"prompt": "a long question", "completion": "x"}]
    first, second = texts(bench, rows, {"model.max_seq_len": 24})
    assert first.endswith("assistant\n«abc»") and "«" not in second
    assert "2 samples were truncated" in caplog.text and "1 samples have no targets" in caplog.text


@pytest.mark.parametrize(
    ("messages", "options", "answers"),
    [
        (turns("a", "<t>old</t>b", "c", "<t>new</t>d"), {}, ["«b<|end|>»", "«<t>new</t>d<|end|>»"]),
        ([*turns("a"), {"role": "assistant", "content": "b", "reasoning_content": "r"}], {}, ["«<t>r</t>b<|end|>»"]),
        (turns("a", "b"), {"enable_thinking": False}, ["<t></t>«b<|end|>»"]),
        (turns("a", "b", "c", "d"), {"enable_thinking": False}, ["«b<|end|>»", "<t></t>«d<|end|>»"]),
    ],
)
def test_a_template_that_rewrites_earlier_turns(bench, messages, options, answers):
    model = {"model.path": bench.zoo(tokenizer={"template": THINKING})}
    (text,) = texts(bench, [{"messages": messages}], model, chat_template_kwargs=options)
    assert [turn.split("\n")[1] for turn in text.split("<|start|>") if turn.startswith("assistant")] == answers
    assert text.count("«") == len(answers)


def test_tools_are_prompt_and_calls_are_targets(bench):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}
    messages = [*turns("a"), call, *turns("4", "ok", roles=("tool", "assistant"))]
    model = {"model.path": bench.zoo(tokenizer={"template": THINKING})}
    assert texts(bench, [{"messages": messages, "tools": [{"name": "add"}]}], model) == [
        '<|start|>system\n[{"name": "add"}]<|end|>\n<|start|>user\na<|end|>\n<|start|>assistant\n«[add]<|end|>»\n'
        "<|start|>tool\n4<|end|>\n<|start|>assistant\n«<t></t>ok<|end|>»\n"
    ]


def test_a_template_from_a_file(bench):
    path = bench.folder / "chat.jinja"
    path.write_text("{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}")
    assert texts(bench, [{"prompt": "hi", "completion": "yo"}], chat_template=path) == ["u:hi</s>a:«yo</s>»"]


def test_a_student_without_a_template_takes_the_teachers_and_exports_it(bench):
    settings = {"model.path": bench.zoo(tokenizer={"template": None})}
    settings |= {"teacher.path": bench.zoo(seed=1, eos_token_id=4, tokenizer={"eos": "<|end|>"})}
    settings |= {"data.train": bench.file([{"prompt": "hi", "completion": "yo"}])}
    assert marked(read_splits(bench, settings)) == [CHAT]
    final = bench.train(settings) / "final"
    tokenizer = AutoTokenizer.from_pretrained(final)
    assert (tokenizer.chat_template, tokenizer.eos_token) == (TEMPLATE, "<|end|>")
    assert GenerationConfig.from_pretrained(final).eos_token_id == [4, 2]


def test_a_tokenizers_own_code_runs_only_on_request(bench, monkeypatch):
    folder, witness = bench.folder / "tokenizer", bench.folder / "it-ran"
    make_tokenizer().save_pretrained(folder)
    (folder / "own.py").write_text(
        f"from transformers import PreTrainedTokenizerFast\nopen({str(witness)!r}, 'w').close()\n"
        "class Own(PreTrainedTokenizerFast):\n    pass\n"
    )
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(bench.folder / "modules"))
    rows = [{"prompt": "hi", "completion": "yo"}]
    assert "trust_remote_code" in refusal(texts, bench, rows, {"model.tokenizer": folder})
    assert not witness.exists()
    assert texts(bench, rows, {"model.tokenizer": folder, "model.trust_remote_code": True}) == [CHAT]
    assert witness.exists()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": turns("hi", "yo", roles=("user", "narrator"))}, "the role 'narrator'"),
        ({"messages": [{"role": "user"}]}, "has no content"),
        ({"messages": []}, "at least one message"),
        ({"prompt": {"a": 1}, "completion": "b"}, "must be text"),
        ({"input_ids": [1, 2], "labels": [1]}, "they must match"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, "loss_mask has 1 entries"),
        ({"input_ids": [1, 61]}, "token id 61 is outside"),
        ({"input_ids": [1, 2], "labels": [1, -1]}, "token id -1 is outside"),
        ({"title": "a"}, "the row has title"),
        ({"text": "a", "TEXT": "b"}, "letter case"),
        ({"text": "\ud83d"}, "surrogate"),
        ([1, 2], "must be an object"),
    ],
)
def test_a_broken_row_is_named_before_any_weight_is_read(bench, monkeypatch, row, message):
    monkeypatch.setattr("stillhouse.core.checkpoint.hf.folders.Folder.tensors", None)
    path = bench.file([{"text": "fine"}, row])
    refused = bench.refused({"data.train": path})
    assert refused.startswith(f"{path}:2: ") and message in refused


def test_data_without_targets_is_refused(bench):
    assert "no target tokens" in bench.refused({"data.train": bench.file([{"messages": turns("hi")}])})


def _reads(path):
    read = set()
    run_passes = passes.forward_backward

    def note(model, buffers, batches, loss):
        read.update(name for name in ("ids", "labels") for batch in batches if getattr(batch, name) is not None)
        run_passes(model, buffers, batches, loss)

    passes.forward_backward = note
    train(load_config(path))
    return read


@pytest.mark.parametrize(("by_stage", "expected"), [(True, [set(), {"labels"}]), (False, [{"ids", "labels"}] * 2)])
def test_each_pipeline_stage_gets_only_what_it_needs(bench, by_stage, expected):
    path = bench.config({"parallel.pp": 3, "parallel.distributed_dataloading": by_stage})
    assert run_ranks(3, _reads, path)[1:] == expected


def test_a_row_without_any_token_is_refused(bench):
    """It would have one label and no id, and put the labels of all later samples out of step."""
    model = {"model.path": bench.zoo(tokenizer={"template": None, "added": "$A"})}
    rows = [{"messages": turns("")}, {"prompt": "hi", "completion": "yo"}]
    assert texts(bench, rows, model, skip_bad_rows=True) == ["hi«yo</s>»"]
    assert ":1: the row has no tokens" in refusal(texts, bench, rows, model)
