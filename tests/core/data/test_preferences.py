"""Preference rows: their forms, their tokens, and that a pair is always handled whole."""

from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from stillhouse.core.api import load_config
from stillhouse.core.data.dataset import load_datasets
from stillhouse.core.data.order import SampleOrder
from tests.core.model.test_vision import draw_noise
from tests.support.data import marked, read_splits, texts
from tests.support.families import IMAGE_TOKEN
from tests.support.runs import refusal


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def read_pairs(bench, source, settings=(), splits=("train",), **data):
    """The inputs of a run whose datasets are read as pairs."""
    source = bench.file(source) if isinstance(source, list) and "path" not in source[0] else source
    settings = dict(settings) | {f"data.{key}": value for key, value in data.items()}
    plain = {key: value for key, value in settings.items() if key.startswith(("model.", "data.chat_template"))}
    inputs = read_splits(bench, plain)
    config = load_config(bench.config(settings | {"data.train": source}))
    config.model.max_seq_len = inputs.config.model.max_seq_len
    datasets = load_datasets(config, list(splits), inputs.text_format, inputs.student.spec.vocab, False, pairs=True)
    return replace(inputs, config=config, datasets=datasets)


def pair_texts(bench, source, settings=(), **data):
    return marked(read_pairs(bench, source, settings, **data))


def numbered(count, start=0):
    return [{"prompt": f"q{n}", "chosen": f"c{n}", "rejected": f"r{n}"} for n in range(start, start + count)]


PAIR = {"prompt": "hi", "chosen": "yo", "rejected": "no"}
CHATS = {"chosen": [user("hi"), assistant("yo")], "rejected": [user("hi"), assistant("no")]}
EXPECTED = [f"<|start|>user\nhi<|end|>\n<|start|>assistant\n«{answer}<|end|>»\n" for answer in ("yo", "no")]


@pytest.mark.parametrize(
    "row",
    [
        PAIR,
        {"Prompt": "hi", "CHOSEN": "yo", "Rejected": "no"},
        {"prompt": [user("hi")], "chosen": [assistant("yo")], "rejected": [assistant("no")]},
        {"prompt": [user("hi")], "chosen": "yo", "rejected": "no"},
        {"prompt": "hi", "chosen": [assistant("yo")], "rejected": [assistant("no")]},
        CHATS,
        CHATS | {"prompt": "hi", "messages": CHATS["chosen"], "score_chosen": 9},
        CHATS | {"prompt": [user("hi")]},
        CHATS | {"messages": CHATS["chosen"]},
        {"system": "", "question": "hi", "chosen": "yo", "rejected": "no"},
        {"instruction": "hi", "input": "", "chosen": "yo", "rejected": "no"},
        {"input": "hi", "chosen": "yo", "rejected": "no"},
        {
            "conversations": [{"from": "human", "value": "hi"}],
            "chosen": {"from": "gpt", "value": "yo"},
            "rejected": {"from": "gpt", "value": "no"},
        },
    ],
)
def test_every_form_of_one_pair(bench, row):
    assert pair_texts(bench, [row]) == EXPECTED


@pytest.mark.parametrize("form", ["explicit", "implicit", "first turn repeated", "first turns repeated", "named"])
def test_tokens_are_transformers_and_only_the_last_answer_is_target(bench, form):
    prompt = [{"role": "system", "content": "be"}, user("a"), assistant("b"), user("c")]
    answers = {"chosen": [assistant("d e")], "rejected": [assistant("d f g")]}
    chats = {side: prompt + answer for side, answer in answers.items()}
    rows = {
        "explicit": answers | {"prompt": prompt},
        "implicit": chats,
        "first turn repeated": chats | {"prompt": "a"},
        "first turns repeated": chats | {"prompt": prompt[:2]},
        "named": chats | {"start": prompt[:3]},
    }
    inputs = read_pairs(bench, [rows[form]], prompt_key="start" if form == "named" else None)
    dataset, tokenizer = inputs.datasets["train"], AutoTokenizer.from_pretrained(inputs.config.model.path)
    start = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])
    assert (len(dataset), dataset.samples_per_row) == (2, 2)
    for index, answer in enumerate(answers.values()):
        ids = tokenizer.apply_chat_template(prompt + answer)["input_ids"]
        assert dataset.ids(index).tolist() == ids
        assert dataset.labels(index).tolist() == [-100] * start + ids[start:-1] + [-100]


@pytest.mark.parametrize("template", ["auto", "none"])
def test_each_side_is_the_sample_of_its_prompt_and_completion(bench, template):
    shared = {"instruction": "add", "input": "1 2"} | ({"system": "be"} if template == "auto" else {})
    expected = texts(bench, [shared | {"output": "3"}, shared | {"output": "4"}], chat_template=template)
    assert pair_texts(bench, [shared | {"chosen": "3", "rejected": "4"}], chat_template=template) == expected


def test_an_explicit_prompt_leaves_turns_that_both_answers_share_as_targets(bench, tmp_path):
    template = tmp_path / "tools.jinja"
    template.write_text(
        "{{ tools[0].name if tools }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    call = [assistant("f[]"), {"role": "tool", "content": "1"}]
    row = {"prompt": [user("q")], "chosen": [*call, assistant("1")], "rejected": [*call, assistant("2")]}
    assert pair_texts(bench, [row | {"tools": [{"name": "f"}]}], chat_template=template) == [
        f"fu:q<|end|>a:«f[]<|end|>»t:1<|end|>a:«{answer}<|end|>»" for answer in "12"
    ]


def test_whole_texts_are_split_after_the_words_that_they_share(bench):
    rows = [{"chosen": "h: hi\n\na: yes sir", "rejected": "h: hi\n\na: yo"}]
    assert pair_texts(bench, rows, chat_template="none") == ["<s>h: hi\n\na:« yes sir</s>»", "<s>h: hi\n\na:« yo</s>»"]
    assert "data.chat_template=none" in refusal(pair_texts, bench, rows)


def test_ids_are_used_as_they_are(bench):
    dataset = read_pairs(bench, [{"prompt_ids": [7, 8], "chosen_ids": [9], "rejected_ids": [10, 11]}]).datasets["train"]
    assert [dataset.ids(i).tolist() for i in range(2)] == [[7, 8, 9], [7, 8, 10, 11]]
    assert [dataset.labels(i).tolist() for i in range(2)] == [[-100, -100, 9], [-100, -100, 10, 11]]


def test_a_named_prompt_and_a_filter(bench):
    rows = [{"q": text, "chosen": "yo", "rejected": "no", "gap": gap} for text, gap in (("ho", 0), ("hi", 2))]
    assert pair_texts(bench, rows, prompt_key="q", filter="gap > 1") == EXPECTED
    assert pair_texts(bench, [CHATS | {"q": "hi"}], prompt_key="q") == EXPECTED
    reworded = [text.replace("hi", "hi?") for text in EXPECTED]
    assert pair_texts(bench, [CHATS | {"q": "hi"}], prompt_template="{{ q }}?") == reworded


def test_a_table_of_pairs(bench):
    path = bench.folder / "pairs.csv"
    path.write_text("Ask\nask;chosen;rejected\nhi;yo;no\n")
    assert pair_texts(bench, path, prompt_key="ask") == EXPECTED
    path.write_text("prompt,chosen,rejected\nhi,yo,no\n")
    assert pair_texts(bench, path) == EXPECTED
    assert "set loss.dpo_weight" in refusal(texts, bench, path)


@pytest.mark.parametrize("shot", [{"prompt": "a", "chosen": "b", "rejected": "c"}, {"prompt": "a", "completion": "b"}])
def test_shots_come_before_both_sides(bench, shot):
    example = "<|start|>user\na<|end|>\n<|start|>assistant\nb<|end|>\n"
    found = pair_texts(bench, [PAIR], shots=1, shots_from={"path": str(bench.file([shot]))})
    assert found == [example + text for text in EXPECTED]


def test_both_sides_have_the_images(bench):
    row = PAIR | {"images": [draw_noise(bench.folder / "a.png", (8, 8))]}
    dataset = read_pairs(bench, [row], {"model.path": bench.zoo("qwen2_5_vl")}).datasets["train"]
    assert dataset.images(0) == dataset.images(1) and len(dataset.images(0)) == 1
    assert IMAGE_TOKEN in dataset.ids(0) and IMAGE_TOKEN in dataset.ids(1)


def test_a_pair_with_a_side_that_lost_its_targets_is_left_out(bench, caplog):
    rows = [{"prompt_ids": [7] * length, "chosen_ids": [8], "rejected_ids": [9] * 4} for length in (2, 6, 5)]
    dataset = read_pairs(bench, rows, {"model.max_seq_len": 6}).datasets["train"]
    assert dataset.target_counts.tolist() == [1, 4, 1, 1]
    assert "gives 2 pairs" in caplog.text and "1 pairs were left out" in caplog.text
    assert dataset.describe(3).startswith("the rejected answer of pair 3 of")
    assert "Raise model.max_seq_len" in refusal(read_pairs, bench, rows, {"model.max_seq_len": 2})
    unanswered = {"prompt": "hi", "chosen": "yo", "rejected": [{"role": "tool", "content": "1"}]}
    assert pair_texts(bench, [unanswered, PAIR]) == EXPECTED


def test_a_broken_side_takes_its_whole_row_with_it(bench):
    rows = [{"prompt_ids": [7], "chosen_ids": [8], "rejected_ids": [10**6]}, PAIR]
    assert pair_texts(bench, rows, skip_bad_rows=True) == EXPECTED


def test_the_order_counts_pairs(bench):
    sources = [
        {"path": bench.file(numbered(9)), "max_samples": 5, "weight": 3},
        {"path": bench.file(numbered(3, start=9)), "weight": 1},
    ]
    inputs = read_pairs(bench, sources, {"train.batch_size": 4, "train.steps": None, "train.epochs": 2.25})
    dataset = inputs.datasets["train"]
    order = SampleOrder.for_run(inputs.config, dataset)
    assert dataset.spans == [range(10), range(10, 16)]
    assert (order.steps, order.positions(2), len(order.samples(5))) == (5, range(4, 8), 4)
    for step in range(1, 5):
        chosen, rejected = order.samples(step)[::2], order.samples(step)[1::2]
        assert all(sample % 2 == 0 for sample in chosen) and rejected == [sample + 1 for sample in chosen]
        assert sorted(sample < 10 for sample in chosen) == [False, True, True, True]


def test_a_held_out_fraction_keeps_the_pairs_of_a_prompt_together(bench):
    rows = [row | {"prompt": f"q{n % 10}"} for n, row in enumerate(numbered(30))]
    inputs = read_pairs(bench, rows, splits=["train", "val"], val_fraction=0.2, chat_template="none")
    train, val = marked(inputs), marked(inputs, "val")
    assert (len(train), len(val), inputs.datasets["val"].samples_per_row) == (48, 12, 2)
    assert not {text.split("«")[0] for text in train} & {text.split("«")[0] for text in val}
    for split in (train, val):
        assert [text.replace("«c", "«r") for text in split[::2]] == split[1::2]


def test_generation_gets_the_prompt_and_the_chosen_answer(bench):
    settings = {"data.val": bench.file([PAIR | {"prompt": "ho"}, CHATS]), "eval.metrics": ["exact_match"]}
    inputs = read_pairs(bench, [PAIR], settings, ["val"])
    prompt = inputs.datasets["val"].prompt(2)
    assert inputs.text_format.tokenizer.decode(prompt.ids) == EXPECTED[0].split("«")[0]
    assert prompt.reference == "yo"


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"prompt": "a", "completion": "b"}, {}, ":1: loss.dpo_weight needs preference pairs"),
        ({"text": "a"}, {}, "no chosen or rejected"),
        ({"prompt": "a", "chosen": "b"}, {}, "no rejected"),
        ({"chosen_ids": [7], "rejected_ids": [8]}, {}, "no prompt_ids"),
        ({"query": "a", "chosen": "b", "rejected": "c"}, {}, "Set data.prompt_key"),
        ({"chosen": [assistant("b")], "rejected": [assistant("c")]}, {}, "share no first turn"),
        (CHATS | {"rejected": [user("ho"), assistant("no")]}, {}, "must share their prompt"),
        (CHATS | {"prompt": "hi", "rejected": "no"}, {}, "must share their prompt"),
        (PAIR, {"train_on": "all"}, "train_on='all' has no meaning"),
        (PAIR, {"cut": "random"}, "cut='random' has no meaning"),
        (PAIR, {"prompt_key": "prompt", "response_key": "chosen"}, "response_key='chosen' has no meaning"),
        (PAIR, {"text_key": "chosen"}, "text_key='chosen' has no meaning"),
    ],
)
def test_what_a_pair_run_refuses(bench, row, options, message):
    assert message in refusal(lambda: pair_texts(bench, [row], **options))


def test_plain_text_is_no_pair_and_a_pair_is_no_sample(bench):
    (bench.folder / "a.txt").write_text("abc")
    assert "is plain text" in refusal(pair_texts, bench, bench.folder / "a.txt")
    assert "set loss.dpo_weight" in refusal(texts, bench, [PAIR])
