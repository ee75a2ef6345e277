import random
from collections import Counter
from functools import cache

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from stillhouse.core.build.teacher_views import ModelVocabulary, aligns, check_view, open_view
from stillhouse.core.config.schema import DataConfig, RowConfig, TeacherConfig
from stillhouse.core.data.rows.types import AnswerSpan, Conversation
from stillhouse.core.data.tokens.prompts import SourceRow
from stillhouse.core.data.tokens.text_format import format_for
from stillhouse.core.teacher.view import SequenceScores, StudentSample
from stillhouse.kernels.head.topk import TopK
from tests.support.byte_alignment import STOP, TAIL, reference_rows
from tests.support.rows import RowLoader, assistant, user
from tests.support.runs import refusal
from tests.support.vocabularies import (
    INSTRUCT,
    RARE,
    WORDS,
    byte_level,
    random_text,
    sentencepiece,
    shown,
    token_bytes,
)

TOKENIZERS = {
    "bytes": byte_level,
    "long bytes": lambda: byte_level(seed=1, merges=90),
    "base": lambda: byte_level(seed=2, template=None),
    "pieces": sentencepiece,
    "legacy pieces": lambda: sentencepiece(seed=1, merges=70, is_legacy=True),
    "instruct": lambda: sentencepiece(template=INSTRUCT),
    "no fallback": lambda: sentencepiece(has_fallback=False),
}
END_OF_TURN = {"bytes": "<|im_end|>", "long bytes": "<|im_end|>", "pieces": "</turn>", "legacy pieces": "</turn>"}
PADDING = 3  # rows of the head beyond the tokenizer


@cache
def tokenizer(name):
    return TOKENIZERS[name]()


@cache
def view_of(student, teacher, **settings):
    sides = [ModelVocabulary(tokenizer(name), [], len(tokenizer(name)) + PADDING) for name in (student, teacher)]
    return open_view(TeacherConfig(align="bytes", **settings), *sides, is_aligned=True)


def rollout(student, completion):
    text_format = format_for(tokenizer(student), tokenizer(student).eos_token_id, RowConfig())
    prompt = [1, 1]  # the teacher reads the row's chat, and not these
    row = SourceRow({}, Conversation([user("a")]), sampled=AnswerSpan(1, 2, 2), text_format=text_format)
    return StudentSample(np.array(prompt + completion), np.array([-100] * 2 + completion), row=row, is_rollout=True)


def scored(sequence, rows, k, seed=0, real_bonus=0.0):
    """A random teacher's whole distribution `[targets, rows]`, and its scores."""
    real = torch.from_numpy(sequence.labels[sequence.targets])[:, None]
    logits = 2 * torch.randn(len(real), rows, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    logprobs = logits.scatter_add(1, real, torch.full_like(logits[:, :1], real_bonus)).log_softmax(1)
    values, ids = logprobs.sort(1, descending=True)
    top = TopK(ids[:, :k], values[:, :k].float(), values[:, k:].logsumexp(1).float())
    return logprobs, SequenceScores(top, logprobs.gather(1, real)[:, 0].float())


def random_tokens(rng, spelled, text):
    """Any tokens that spell `text`, as a student may sample them."""
    ids = []
    while text:
        fitting = [index for index, token in spelled.items() if text.startswith(token)]
        ids.append(rng.choices(fitting, [len(spelled[index]) ** 2 for index in fitting])[0])
        text = text[len(spelled[ids[-1]]) :]
    return ids


def symbols(name):
    spelled = {index: tuple(token) for index, token in token_bytes(tokenizer(name)).items()}
    return spelled | {tokenizer(name).convert_tokens_to_ids(END_OF_TURN[name]): STOP}


@pytest.mark.parametrize(
    ("student", "teacher"),
    [("bytes", "long bytes"), ("long bytes", "pieces"), ("pieces", "bytes"), ("pieces", "legacy pieces")],
)
def test_any_sampled_bytes_are_mapped_as_the_reference_maps_them(student, teacher):
    student_tokens = symbols(student)
    teacher_tokens = symbols(teacher) | {tokenizer(teacher).eos_token_id: STOP}
    if "pieces" in student and "pieces" in teacher:  # special tokens of one name stand for each other
        shared = {
            index: (300 + index,) for index in tokenizer(student).convert_tokens_to_ids(["<unk>", "<s>", "<turn>"])
        }
    elif "bytes" in student and "bytes" in teacher:
        shared = {tokenizer(student).convert_tokens_to_ids("<|im_start|>"): (300,)}
    else:
        shared = {}
    student_tokens |= shared
    teacher_tokens |= shared
    rows = len(tokenizer(teacher)) + PADDING
    for seed in range(12):
        rng = random.Random(seed)
        text = random_text(rng, 9, WORDS + RARE).encode()
        if seed % 3 == 0:  # a stray byte, and half a character at the end
            text = text[:5] + b"\xa9" + text[5:] + "日".encode()[:2]
        completion = random_tokens(rng, token_bytes(tokenizer(student)), text)
        if seed % 2:
            completion.append(tokenizer(student).convert_tokens_to_ids(END_OF_TURN[student]))
        reading = view_of(student, teacher).read(rollout(student, completion))
        teacher_ids = reading.sequence.labels[reading.sequence.targets].tolist()
        assert sum((teacher_tokens[index] for index in teacher_ids), ()) == tuple(text) + STOP * (seed % 2)

        k = rng.choice([1, 5, 40, rows])
        logprobs, scores = scored(reading.sequence, rows, k, seed, real_bonus=rng.choice([0, 8]))
        mapped = reading.to_student(scores)
        expected = reference_rows(student_tokens, completion, teacher_tokens, teacher_ids, logprobs.tolist(), k)
        assert mapped.top.ids.shape == (len(completion), k)
        assert (mapped.top.logprobs[:, :-1] >= mapped.top.logprobs[:, 1:]).all()
        assert mapped.metrics["aligned_positions"].all()
        for position, row in enumerate(expected):
            ids, probs = mapped.top.ids[position].tolist(), mapped.top.logprobs[position].exp().tolist()
            found = {index: p for index, p in zip(ids, probs, strict=True) if index >= 0}
            assert len(found) == sum(index >= 0 for index in ids), "an id is listed twice"
            found[TAIL] = float(mapped.top.tail_logprob[position].exp())
            for index in found.keys() | row.keys():
                assert found.get(index, 0) == pytest.approx(row[index], rel=1e-5, abs=2e-7), (seed, position, index)
            if k == rows:  # the tail is then what found no place
                assert float(mapped.metrics["aligned_mass"][position]) == pytest.approx(1 - row[TAIL], abs=1e-6)
            label_prob = float(mapped.label_logprobs[position].exp())
            if completion[position] in found:
                assert label_prob == pytest.approx(found[completion[position]], rel=1e-5)
            else:
                assert label_prob <= found[TAIL] * (1 + 1e-5)
        assert mapped.label_logprobs.isfinite().all()


def test_the_teacher_reads_sampled_text_in_its_usual_tokens():
    text = "there and 120 日本語 café"
    completion = random_tokens(random.Random(0), token_bytes(tokenizer("pieces")), text.encode())
    sequence = view_of("pieces", "long bytes").read(rollout("pieces", completion)).sequence
    prompt = tokenizer("long bytes").apply_chat_template([user("a")], add_generation_prompt=True, tokenize=False)
    assert sequence.ids.tolist() == tokenizer("long bytes").encode(prompt + text)


@pytest.fixture
def read(tmp_path, caplog):
    def read(student, teacher, row, data=(), is_rollout=False, **settings):
        """The sample that `row` gives, and the teacher's reading of it. A rollout writes the token of `the`."""
        loader = RowLoader(tmp_path, caplog)
        loader.tokenizer = tokenizer(student)
        dataset = loader.load([row], data, prompt_only=is_rollout, keeps_rows=True)["train"]
        ids, labels = dataset.ids(0), dataset.labels(0)
        if is_rollout:
            completion = tokenizer(student).encode("the", add_special_tokens=False)
            ids = np.array(dataset.prompt(0).ids + completion)
            labels = np.array([-100] * len(dataset.prompt(0).ids) + completion)
        sample = StudentSample(ids, labels, row=dataset.row(0), is_rollout=is_rollout)
        return sample, view_of(student, teacher, **settings).read(sample)

    return read


CHAT = {"messages": [user("a"), assistant("the ant"), user("and"), assistant("12 🙂")]}
EXCHANGE = {"prompt": "a", "completion": "the ant", "hint": "{{ 7 * 7 }}"}
IN_CHATML = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
AGAIN = "\n<|im_start|>user\nand<|im_end|>\n<|im_start|>assistant\n"
SEEN = [
    ("pieces", "bytes", CHAT, {}, f"{IN_CHATML}«the ant<|im_end|>»{AGAIN}«12 🙂<|im_end|>»"),
    ("instruct", "bytes", EXCHANGE, {}, f"{IN_CHATML}«the ant <|im_end|>»"),
    ("bytes", "instruct", CHAT, {}, "<s>[user] a [/]« the ant </s>»<s>[user] and [/]« 12 🙂 </s>»"),
    ("base", "bytes", EXCHANGE, {}, f"{IN_CHATML}«the ant<|im_end|>»"),
    ("pieces", "base", EXCHANGE, {}, "a«the ant<|endoftext|>»"),
    ("pieces", "base", CHAT, {}, "user\na\nassistant\n«the ant»\nuser\nand\nassistant\n«12 🙂»"),
    ("pieces", "bytes", {"text": "the ant"}, {}, "<|endoftext|>«the ant<|endoftext|>»"),
    ("base", "pieces", {"text": "a hand 2"}, {}, "<s> a« hand 2</s>»"),
    ("pieces", "bytes", CHAT, {"data": {"train_on": "last"}}, f"{IN_CHATML}the ant<|im_end|>{AGAIN}«12 🙂<|im_end|>»"),
    (
        "pieces",
        "bytes",
        CHAT,
        {"is_rollout": True, "data": {"train_on": "last"}},
        f"{IN_CHATML}the ant<|im_end|>{AGAIN}« the»",
    ),
    ("base", "instruct", EXCHANGE, {"is_rollout": True}, "<s>[user] a [/]« the»"),
    (
        "base",
        "bytes",
        EXCHANGE,
        {"prompt_template": "{{ prompt }} {{ hint }}", "system": "{{ hint }}"},
        "<|im_start|>system\n{{ hint }}<|im_end|>\n<|im_start|>user\na {{ 7 * 7 }}<|im_end|>\n"
        "<|im_start|>assistant\n«the ant<|im_end|>»",
    ),
]


@pytest.mark.parametrize(("student", "teacher", "row", "options", "expected"), SEEN)
def test_each_model_sees_the_chat_in_its_own_format(read, student, teacher, row, options, expected):
    _, reading = read(student, teacher, row, **options)
    assert shown(tokenizer(teacher), reading.sequence) == expected


@pytest.mark.parametrize("row", [EXCHANGE, {"text": "the ant"}, {"prompt": "a", "completion": "12 ant"}])
@pytest.mark.parametrize("student", ["base", "bytes", "pieces", "instruct"])
@pytest.mark.parametrize("teacher", ["base", "long bytes", "legacy pieces", "instruct"])
def test_a_certain_teacher_teaches_the_same_words_and_then_the_students_stop_token(read, student, teacher, row):
    sample, reading = read(student, teacher, row)
    _, scores = scored(reading.sequence, len(tokenizer(teacher)), k=4, real_bonus=40.0)
    mapped = reading.to_student(scores)
    labels = sample.labels[sample.labels != -100].tolist()
    assert mapped.metrics["aligned_positions"].all()
    assert float(mapped.metrics["aligned_mass"].min()) == pytest.approx(1)
    assert float(mapped.top.logprobs[:, 0].min()) == pytest.approx(0, abs=1e-6)
    best = mapped.top.ids[:, 0].tolist()
    assert best[-1] == labels[-1]
    # Where the student's tokenizer does not take the longest token, the teacher's choice is that longer one.
    spelled = token_bytes(tokenizer(student))
    assert all(spelled[found].startswith(spelled[label]) for found, label in zip(best[:-1], labels, strict=False))


def test_equal_vocabularies_keep_the_scores(read):
    _, reading = read("long bytes", "long bytes", CHAT)
    spelled = token_bytes(tokenizer("long bytes"))
    _, scores = scored(reading.sequence, len(tokenizer("long bytes")), k=6, real_bonus=5.0)
    is_text = torch.tensor([[index in spelled for index in ids] for ids in scores.top.ids.tolist()]).all(1)
    mapped = reading.to_student(scores)
    assert is_text.sum() >= 3
    for found, expected in zip((*mapped.top, mapped.label_logprobs), (*scores.top, scores.label_logprobs), strict=True):
        torch.testing.assert_close(found[is_text], expected[is_text])


def test_what_the_teacher_cannot_spell_is_learned_from_data_but_not_from_a_rollout(read):
    _, reading = read("bytes", "no fallback", {"prompt": "a", "completion": "the ß ant"})
    assert shown(tokenizer("no fallback"), reading.sequence).endswith("«the  ant</turn>»")
    mapped = reading.to_student(scored(reading.sequence, len(tokenizer("no fallback")), k=4)[1])
    is_unmapped = mapped.metrics["aligned_positions"] == 0
    assert tokenizer("bytes").decode(mapped.top.ids[is_unmapped, 0]) == "ß"
    assert float(mapped.top.logprobs[is_unmapped, 0].min()) == pytest.approx(0, abs=1e-6)

    padding_row = len(tokenizer("bytes"))
    reading = view_of("bytes", "pieces").read(rollout("bytes", [padding_row]))
    mapped = reading.to_student(scored(reading.sequence, len(tokenizer("pieces")), k=4)[1])
    assert Counter(mapped.top.ids.flatten().tolist()) == {-1: 4}
    assert mapped.top.tail_logprob.tolist() == [0]


def test_an_added_token_keeps_its_meaning_where_only_one_side_calls_it_special():
    student, teacher = byte_level(), byte_level(seed=1, merges=50)
    student.add_tokens(["<think>"], special_tokens=True)
    teacher.add_tokens(["<think>"])
    view = open_view(
        TeacherConfig(),
        ModelVocabulary(student, [], len(student)),
        ModelVocabulary(teacher, [], len(teacher)),
        is_aligned=True,
    )
    reading = view.read(rollout("bytes", student.encode("<think>")))
    assert reading.sequence.ids[-1:].tolist() == teacher.encode("<think>")
    mapped = reading.to_student(scored(reading.sequence, len(teacher), k=1, real_bonus=40.0)[1])
    assert mapped.top.ids[0].tolist() == student.encode("<think>")


def test_a_short_chat_that_the_teachers_template_refuses_is_found_before_the_first_step(tmp_path, caplog):
    loader = RowLoader(tmp_path, caplog)
    loader.tokenizer = tokenizer("bytes")
    short = {"messages": [{"role": "system", "content": "a"}, user("a"), assistant("a")]}
    dataset = loader.load([{"prompt": "a", "completion": "12 " * 40}] * 40 + [short], keeps_rows=True)["train"]
    teacher = sentencepiece(template="{{ raise_exception('no') if messages[0].role == 'system' else '' }}" + INSTRUCT)
    sides = [ModelVocabulary(each, [], len(each)) for each in (loader.tokenizer, teacher)]
    view = open_view(TeacherConfig(), *sides, is_aligned=True)
    assert "cannot be shown sample 41 of" in refusal(check_view, view, dataset, range(41), False)


def test_only_another_vocabulary_or_template_is_aligned():
    settings = TeacherConfig(align="bytes")
    assert not aligns(settings, DataConfig(), byte_level(), byte_level())
    assert not aligns(settings, DataConfig(), byte_level(template=None), byte_level())
    assert aligns(settings, DataConfig(), tokenizer("pieces"), tokenizer("instruct"))
    assert "needs both models' tokenizers" in refusal(aligns, settings, DataConfig(), None, byte_level())


def test_a_vocabulary_that_drops_spaces_is_refused():
    backend = Tokenizer(models.WordLevel({"1": 0, "</s>": 1}, unk_token="</s>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    words = ModelVocabulary(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"), [], rows=2)
    teacher = ModelVocabulary(tokenizer("bytes"), [], len(tokenizer("bytes")))
    assert "those of the student leave out its spaces" in refusal(open_view, TeacherConfig(), words, teacher, True)
