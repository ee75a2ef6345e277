"""A chat whose template drops earlier reasoning is a sample for each turn, and still one row."""

from pathlib import Path

import pytest

from stillhouse.core.config.schema import SourceConfig
from stillhouse.core.data.chat.marks import PartKind
from stillhouse.core.data.chat.template_warnings import LOST
from stillhouse.core.data.order import SampleOrder
from stillhouse.core.data.rows.parsing import RowParser
from stillhouse.core.data.tokens.encoding import SampleBuilder
from tests.support.chats import CHATS, TEMPLATES, TOOLS, answer, ask, call, make_format, result, thinking_answer
from tests.support.commands import command
from tests.support.data import marked, read_splits
from tests.support.runs import metric_rows

CHAT = [ask(1), thinking_answer(1), ask(2), call(1, reasoning_content="Thought2x"), result(1), thinking_answer(3)]
CHAT += [ask(3), answer(4, reasoning_content="Thought4x")]
TURNS = [1, 3, 5, 7]
PLAIN = [ask(7), answer(7), ask(8), answer(8)]


@pytest.fixture
def settings(bench):
    """Qwen3's template, and three rows of which the middle one has no reasoning."""
    tokenizer = make_format(TEMPLATES["qwen3"]).tokenizer
    tokenizer.save_pretrained(bench.folder / "tokenizer")
    rows = [{"messages": CHAT, "tools": TOOLS}, {"messages": PLAIN}, {"messages": CHAT[:2] + PLAIN}]
    model = {"model.path": bench.zoo(vocab_size=len(tokenizer)), "model.tokenizer": bench.folder / "tokenizer"}
    return model | {"data.train": bench.file(rows), "train.batch_size": 2, "train.micro_batch_tokens": 4096}


def test_each_turn_is_trained_as_the_model_would_have_written_it(bench, settings, capsys):
    inputs = read_splits(bench, settings)
    render = inputs.text_format.tokenizer.apply_chat_template
    for turn, text in zip(TURNS, marked(inputs), strict=False):
        prompt = render(CHAT[:turn], tools=TOOLS, tokenize=False, add_generation_prompt=True)
        written = render(CHAT[: turn + 1], tools=TOOLS, tokenize=False).removeprefix(prompt)
        assert text == f"{prompt}«{written.rstrip()}»\n" and "Thought" in written
    dataset = inputs.datasets["train"]
    assert dataset.row_starts.tolist() == [0, 4, 5, 8] and dataset.describe(6).startswith("answer 2 of sample 3 of")
    assert "reasoning" not in capsys.readouterr().err


def test_it_counts_as_one_row(bench, settings):
    inputs = read_splits(bench, settings)
    order = SampleOrder.for_run(inputs.config, inputs.datasets["train"])
    assert [order.samples(step) for step in range(1, order.steps + 1)] == [[0, 1, 2, 3, 4], [5, 6, 7]]
    assert len(read_splits(bench, settings | {"data.max_samples": 2}).datasets["train"]) == 5
    split = read_splits(bench, settings | {"data.val_fraction": 0.3}, ["train", "val"]).datasets
    assert sum(part.rows for dataset in split.values() for part in dataset.parts) == 3


def test_a_run_trains_the_turns_as_a_tree_and_answers_each_row_once(bench, settings):
    settings |= {"data.val": settings["data.train"], "eval.show_samples": 9, "eval.max_new_tokens": 1}
    run = bench.train(settings)
    first, _ = metric_rows(run)
    assert first["computed_tokens"] < 0.5 * first["tokens"]
    (shown,) = metric_rows(run, "val_samples")
    assert [sample["prompt"] for sample in shown["val_samples"]] == ["Question3x", "Question8x", "Question8x"]


def test_inspect_counts_rows_and_shows_the_ratio(bench, settings, capsys):
    command("inspect", bench.config(settings | {"train.batch_size": 3}))
    lengths = read_splits(bench, settings).datasets["train"].lengths
    shown = capsys.readouterr().out
    assert "1 steps of 3 rows" in shown
    assert f"about {lengths.sum():,} tokens and" in shown and "a ratio of 2." in shown


def test_turns_beyond_the_length_are_left_out(bench, settings):
    lengths = read_splits(bench, settings).datasets["train"].lengths
    dataset = read_splits(bench, settings | {"model.max_seq_len": int(lengths[1])}).datasets["train"]
    assert dataset.row_starts[1] == 2 and dataset.parts[0].store.stats.counts["truncated"] == 1


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"data.train_on": "last"}, None),
        ({"data.train_on": "all"}, "must stay one sample"),
        ({"data.chat_template": "{% for m in messages %}{{ m.content.split('</think>')[-1] }}</s>{% endfor %}"}, None),
    ],
)
def test_where_a_chat_stays_one_sample(bench, settings, changes, warning):
    if "data.chat_template" in changes:
        (bench.folder / "t.jinja").write_text(changes["data.chat_template"].replace("</think>", "</' + 'think>"))
        changes, warning = {"data.chat_template": bench.folder / "t.jinja"}, "have reasoning that the chat template"
    (part,) = read_splits(bench, settings | changes).datasets["train"].parts
    about_reasoning = [line for line in part.store.stats.warnings(()) if "reasoning" in line]
    assert len(part.store_indices) == 3 and [warning in line for line in about_reasoning] == [True] * bool(warning)


def test_under_every_template_each_thought_is_trained_or_its_loss_is_named():
    split = []
    for name, template in TEMPLATES.items():
        text_format = make_format(template)
        source = SourceConfig(path="rows")
        builder = SampleBuilder(source, RowParser(source), text_format, 9999, len(text_format.tokenizer))
        samples, notices = builder.row_samples({"messages": CHATS["earlier reasoning"]}, Path())
        targets = "".join(text_format.tokenizer.decode(sample.labels[sample.labels >= 0]) for sample in samples)
        assert [targets.count(f"Answer{number}x") for number in (1, 2)] == [1, 1], name
        is_named = any(notice.what == LOST[PartKind.REASONING].what for notice in notices)
        assert [targets.count(f"Thought{number}x") for number in (1, 2)] == [1, 1] or is_named, name
        split += [name] * (len(samples) == 2)
    assert {"qwen3", "deepseekv3"} <= set(split)
