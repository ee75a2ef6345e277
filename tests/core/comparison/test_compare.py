"""`stillhouse compare`: its figures against transformers, its files, and what it refuses."""

import json
import tempfile
from html.parser import HTMLParser

import gguf
import numpy as np
import pytest
import sacrebleu
import torch

from stillhouse.core.api import compare
from stillhouse.core.evaluation.row_metrics import RowMetric
from tests.support.commands import command
from tests.support.engines import on_ranks
from tests.support.int4 import fitting, through_q4_0
from tests.support.oracle import load_reference, target_logits
from tests.support.runs import refusal
from tests.support.tiny import make_tokenizer, token_rows

FAST = ["run.device=cpu", "eval.max_new_tokens=4"]
NAMES = ("kl", "top1_agreement", "acceptance")


def exact_figures(teacher, model, rows):
    p, q = (target_logits(each, rows)[0].detach().double().softmax(1) for each in (teacher, model))
    by_target = ((p * (p / q).log()).sum(1), (p.argmax(1) == q.argmax(1)).double(), torch.minimum(p, q).sum(1))
    return pytest.approx({name: values.mean().item() for name, values in zip(NAMES, by_target, strict=True)}, rel=2e-4)


def figures(entry):
    return {name: entry[name] for name in NAMES}


def lines_of(page):
    return [json.loads(line) for line in page.with_suffix(".rows.jsonl").read_text().splitlines()]


def weight_bytes(*folders):
    return sum(path.stat().st_size for folder in folders for path in folder.glob("*.safetensors"))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_every_kind_of_folder_equals_transformers(bench, tmp_path, caplog):
    teacher, other, rows = fitting(bench.zoo, num_hidden_layers=2), bench.zoo("qwen3", 1), token_rows(12)
    adapter = bench.zoo.adapter(other)
    run = bench.train({"model.path": teacher, "model.quantize_aware": "int4", "run.dir": tmp_path / "lr=1"})
    page = tmp_path / "new/page.html"
    command("compare", teacher, other, adapter, "--data", bench.file(rows), run, teacher, "--output", page, *FAST)
    summary = json.loads(caplog.messages[-1])

    *models, itself = summary["models"]
    assert [model["path"] for model in models] == list(map(str, (other, adapter, run)))
    sizes = [weight_bytes(other), weight_bytes(other, adapter), weight_bytes(run / "final")]
    assert [model["bytes"] for model in models] == sizes and summary["teacher"]["bytes"] == weight_bytes(teacher)
    for model, folder in zip(models, (other, adapter, run / "final"), strict=True):
        assert figures(model) == exact_figures(load_reference(teacher), load_reference(folder), rows)
        assert model["kl_interval"][0] < model["kl"] < model["kl_interval"][1]
    assert figures(itself) == pytest.approx({"kl": 0, "top1_agreement": 1, "acceptance": 1}, abs=1e-5)

    lines = lines_of(page)
    assert len(lines) == 4 * len(rows)
    for line, row in zip(lines, rows, strict=False):
        assert figures(line) == exact_figures(load_reference(teacher), load_reference(other), [row])
        assert line["data"] == row
    furthest = max(lines[: len(rows)], key=lambda line: line["kl"])
    assert Page(page).text.partition("Row ")[2].startswith(f"{furthest['row']}, KL")


def test_a_teacher_that_transformers_runs(bench, tmp_path, caplog):
    teacher, model, rows = bench.zoo(), bench.zoo(seed=1), token_rows()
    settings = [*FAST, "teacher.engine=transformers"]
    (found,) = compare(teacher, [model], bench.file(rows), tmp_path / "page.html", settings)["models"]
    assert figures(found) == exact_figures(load_reference(teacher), load_reference(model), rows)
    assert "its own answers are left out" in caplog.text


def test_hovering_shows_both_models_likeliest_tokens(bench, tmp_path):
    teacher, model, rows = bench.zoo(), bench.zoo(seed=1), token_rows(1)
    summary = compare(teacher, [model], bench.file(rows * 3), tmp_path / "page.html", [*FAST, "data.max_samples=1"])
    assert summary["models"][0]["kl_interval"] is None  # one row tells nothing of the spread
    tokens = [attributes for _, attributes in Page(tmp_path / "page.html").tags if "data-details" in attributes]
    p, q = (target_logits(load_reference(folder), rows)[0].softmax(1) for folder in (teacher, model))
    assert len(tokens) == len(p)
    for token, *sides in zip(tokens, p, q, strict=True):
        kl, _, first, *_ = token["data-details"].splitlines()
        assert float(kl[3:]) == pytest.approx((sides[0] * (sides[0] / sides[1]).log()).sum().item(), abs=1e-3)
        texts = (json.dumps(make_tokenizer().decode(side.argmax()), ensure_ascii=False) for side in sides)
        expected = " ".join(f"{side.max():.1%} {text}" for side, text in zip(sides, texts, strict=True))
        assert first.split() == expected.split()


def test_answers_are_scored_and_their_text_stays_text(bench, tmp_path):
    hostile = '</div><script>x</script><img src="y">{{ 1 }}'
    rows = [{"prompt": f"{n} {hostile}", "completion": f"a b {hostile} {n} c d"} for n in range(5)]
    model = tmp_path / "<i>model"
    model.symlink_to(bench.zoo(seed=1))
    page = tmp_path / "page.html"
    settings = [*FAST, "eval.metrics=[bleu,rouge,exact_match]", "eval.max_samples=4", "eval.show_samples=2"]
    summary = compare(bench.zoo(), [model], bench.file(rows), page, settings)

    lines = lines_of(page)
    assert [("answer" in line, line["exact_match"]) for line in lines] == [(True, 0)] * 4 + [(False, None)]
    for entry in (summary["teacher"], *summary["models"]):
        assert {"bleu", "rougeL_interval", "exact_match_interval"} <= entry.keys()
    parsed = Page(page)
    assert not {tag for tag, _ in parsed.tags} & {"script", "img", "i", "link"}
    assert sum(attributes.get("class") == "prompt" for _, attributes in parsed.tags) == 2
    assert all(
        text in parsed.text for text in (rows[1]["prompt"], rows[1]["completion"], lines[1]["answer"], str(model))
    )


def test_plain_text_and_a_model_with_another_template(bench, tmp_path):
    (tmp_path / "play.txt").write_text("to be or not to be.\n" * 9)
    settings = [*FAST, "model.max_seq_len=40"]
    compare(bench.zoo(), [bench.zoo(seed=1)], tmp_path / "play.txt", tmp_path / "page.html", settings)
    assert "".join(line["data"]["text"] for line in lines_of(tmp_path / "page.html")) == "to be or not to be.\n" * 9

    other = bench.zoo(tokenizer={"template": "{% for m in messages %}{{ m.content }}</s>{% endfor %}"})
    data = bench.file([{"prompt": "a", "completion": "b c"}])
    summary = compare(bench.zoo(), [bench.zoo(seed=1), other], data, tmp_path / "page.html", FAST)
    assert summary["targets"] == 4 and summary["models"][1]["kl"] < 1e-6


@pytest.mark.parametrize(("world", "layout"), [(4, ["parallel.tp=2", "parallel.pp=2"]), (4, ["parallel.cp=2"])])
def test_any_layout_gives_the_same_figures(bench, tmp_path, world, layout):
    given = (bench.zoo(), [bench.zoo("qwen3", 1)], bench.file(token_rows(6, longest=9)))
    alone = compare(*given, tmp_path / "alone.html", FAST)
    results = on_ranks(world, compare, *given, tmp_path / "split.html", FAST + layout)
    assert all(result == results[0] for result in results)
    assert results[0]["models"][0]["kl_interval"] == pytest.approx(alone["models"][0]["kl_interval"], rel=1e-4)
    for ours, theirs in zip(lines_of(tmp_path / "split.html"), lines_of(tmp_path / "alone.html"), strict=True):
        assert figures(ours) == pytest.approx(figures(theirs), rel=1e-4) and ours.get("answer") == theirs.get("answer")


def write_gguf(folder, path):
    """A Qwen2 with Q4_0 projections. Returns transformers' model with the same values."""
    model = load_reference(folder)
    config = model.config
    writer = gguf.GGUFWriter(path, "qwen2")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    vocab = make_tokenizer().get_vocab()
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([*sorted(vocab, key=vocab.get), "ab"])  # transformers wants at least one merge
    writer.add_token_types([1] * (len(vocab) + 1))
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(2)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        kind = gguf.GGMLQuantizationType["Q4_0" if name.endswith("proj.weight") else "F32"]
        values = gguf.quantize(weight.numpy().copy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), values, raw_dtype=kind)
        if name.endswith("proj.weight"):
            weight.copy_(through_q4_0(weight))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model


def test_a_gguf_file(bench, tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    teacher, rows = fitting(bench.zoo, "qwen2", use_sliding_window=False), token_rows()
    rounded = write_gguf(teacher, tmp_path / "q4.gguf")
    (model,) = compare(teacher, [tmp_path / "q4.gguf"], bench.file(rows), tmp_path / "page.html", FAST)["models"]
    assert figures(model) == exact_figures(load_reference(teacher), rounded, rows)
    assert model["bytes"] == (tmp_path / "q4.gguf").stat().st_size

    (tmp_path / "cut.gguf").write_bytes((tmp_path / "q4.gguf").read_bytes()[:9000])
    assert "cannot read" in refusal(compare, teacher, [tmp_path / "cut.gguf"], bench.file(rows), tmp_path / "page.html")
    assert not list((tmp_path / "temporary").glob("stillhouse-*"))


def test_refusals_come_before_anything_is_written(bench, tmp_path):
    teacher, data, page = bench.zoo(), bench.file(token_rows()), tmp_path / "page.html"

    def refused(models=(teacher,), data=data, page=page, settings=()):
        return refusal(compare, teacher, list(models), data, page, [*FAST, *settings])

    assert "another vocabulary" in refused([teacher, bench.zoo(tokenizer={"swap": ["c", "k"]})])
    assert "MODEL: /no/model is not a folder" in refused([teacher, "/no/model"])
    assert "there is no file" in refused([tmp_path / "none.gguf"])
    assert "does not read optim.lr" in refused(settings=["optim.lr=1"])
    assert "does not read teacher.top_k" in refused(settings=["teacher.top_k=8"])
    assert "no target tokens" in refused(data=bench.file([{"input_ids": [3, 4], "labels": [-100, -100]}]))
    assert "must end in .html" in refused(page=data)
    assert not page.exists()
    page.write_text("my notes")
    assert "would be replaced" in refused() and page.read_text() == "my notes"


def test_an_interval_is_as_wide_as_the_spread_of_the_mean():
    values = np.random.default_rng(0).normal(3, 2, 400)
    low, high = RowMetric.mean_of(np.append(values, [np.nan] * 400)).interval(seed=0)
    margin = 1.96 * values.std() / 20
    assert (low, high) == pytest.approx((values.mean() - margin, values.mean() + margin), abs=0.15 * margin)


def test_bleu_of_any_rows_is_that_of_their_corpus():
    from stillhouse.core.evaluation.scoring import TEXT_METRICS

    answers = ["the cat sat on the mat", "", "a dog ran far away from home", "no"]
    references = ["the cat sat on a mat", "some text", "a dog ran far from home", "yes it is"]
    (metric,) = TEXT_METRICS["bleu"](None).score(answers, references)
    for rows in ([0, 1, 2, 3], [2, 2, 1], [0]):
        expected = sacrebleu.corpus_bleu([answers[row] for row in rows], [[references[row] for row in rows]]).score
        assert metric.of_sums(metric.by_row[rows].sum(0)) == pytest.approx(expected)
