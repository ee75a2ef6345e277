"""An adapter's own rows for tokens that its base never learned, against PEFT's `trainable_token_indices`."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel

from stillhouse.core.api import Engine, Model, evaluate_run, open_mesh, read_samples
from tests.core.checkpoint.hf.test_round_trips import with_tensors
from tests.core.model.test_expert_lora import adapter_config
from tests.core.model.test_families import assert_samples_are_the_models, sampled
from tests.core.model.test_peft_variants import assert_same_logits
from tests.support.commands import command
from tests.support.engines import as_samples
from tests.support.models import build_model
from tests.support.oracle import load_reference, reference_loss
from tests.support.runs import assert_same_weights, metric_rows, stored
from tests.support.tiny import TEMPLATE, token_rows

TOKENS = [55, 2, 17, 31]  # on both tensor-parallel ranks. The second is the tiny Llama's padding
END = 4  # <|end|>
CHATS = [{"messages": [{"role": "user", "content": word}, {"role": "assistant", "content": "a"}]} for word in "bcdefgh"]
FAST = {"model.lora.rank": 2, "optim.lr": 0.05, "optim.schedule": "constant"}


@pytest.mark.parametrize(
    ("family", "indices", "world", "parallel"),
    [
        ("llama", TOKENS, 1, {}),
        ("llama", TOKENS, 4, {"tp": 2, "pp": 2}),
        ("llama", TOKENS, 4, {"tp": 2, "zero": 3, "sequence_parallel": False}),
        ("gemma2", TOKENS, 4, {"pp": 2, "cp": 2, "zero": 3}),
        ("llama", {"lm_head": TOKENS}, 2, {"tp": 2}),
        ("llama", {"embed_tokens": TOKENS, "lm_head": [17, 9]}, 2, {"pp": 2}),
        ("qwen3", {"embed_tokens": TOKENS, "lm_head": TOKENS}, 4, {"tp": 2, "pp": 2, "sequence_parallel": False}),
        ("gemma4_text", {"embed_tokens": TOKENS, "embed_tokens_per_layer": TOKENS}, 2, {"tp": 2}),
    ],
)
def test_gradients_samples_and_the_merge_equal_pefts(bench, family, indices, world, parallel):
    base = bench.zoo(family)
    adapter = bench.zoo.adapter(base, target_modules=["q_proj"], trainable_token_indices=indices)
    settings = {"model.path": base, "model.lora.path": adapter, "parallel": parallel, "optim.lr": 0.1}
    run = bench.check_parity(settings, world, tolerance=5e-5)
    assert stored(run / "final").keys() == stored(adapter).keys()
    assert_samples_are_the_models(sampled(build_model(adapter), 5), adapter, 5)
    command("convert", "to-hf", run, bench.folder / "merged", "--merge")
    assert_same_logits(load_reference(bench.folder / "merged"), load_reference(run / "final"))


def test_what_peft_saves_of_a_resized_model_loads_and_teaches(bench):
    adapter = bench.zoo.adapter(bench.zoo(), 64, trainable_token_indices=[62, 63], ensure_weight_tying=True)
    model = load_reference(bench.zoo())
    model.resize_token_embeddings(64)
    teacher = PeftModel.from_pretrained(model, adapter)
    run = bench.train({"model.path": adapter, "teacher.path": adapter, "teacher.top_k": 0, "loss.ce_weight": 1.0})
    assert metric_rows(run)[0]["loss"] == pytest.approx(reference_loss(teacher, token_rows()).item(), rel=1e-5)
    assert metric_rows(run)[0]["kd_loss"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(("family", "vocab"), [("llama", 61), ("qwen3", 61), ("qwen3", 70), ("gemma4_text", 61)])
def test_new_tokens_are_learned_and_peft_loads_them(bench, family, vocab):
    """The tokenizer has 60 tokens. So of three new ones, one or all fit in spare rows."""
    rows = [{"input_ids": [5, 60, 61, 62], "labels": [-100, 60, 61, 62]}]
    settings = FAST | {"model.path": bench.zoo(family, vocab_size=vocab), "model.add_tokens": ["<a>", "<b>", "<c>"]}
    settings |= {"data.train": bench.file(rows), "data.val": bench.file(rows), "train.batch_size": 1, "train.steps": 25}
    run = bench.train(settings)
    loss = metric_rows(run, "val_loss")[0]["val_loss"]
    assert loss < 0.1 * metric_rows(run)[0]["loss"]
    assert reference_loss(AutoPeftModelForCausalLM.from_pretrained(run / "final"), rows).item() == pytest.approx(
        loss, abs=1e-5
    )
    assert bench.evaluate({"model.path": run / "final", "data.val": bench.file(rows)})["val_loss"] == pytest.approx(
        loss, abs=1e-5
    )
    command("convert", "to-hf", run, bench.folder / "merged", "--merge")
    assert reference_loss(load_reference(bench.folder / "merged"), rows).item() == pytest.approx(loss, abs=1e-5)


def test_a_stored_adapter_gains_rows_and_keeps_those_that_it_has(bench):
    adapter = bench.zoo.adapter(bench.zoo(), trainable_token_indices=[9, 7])
    run = bench.train({"model.path": adapter, "model.add_tokens": ["<a>", "<b>"], "optim.name": "none"})
    assert adapter_config(run / "final")["trainable_token_indices"] == {"model.embed_tokens": [9, 7, 60, 61]}
    (name,) = [name for name in stored(adapter) if "trainable_tokens" in name]
    assert torch.equal(stored(run / "final")[name][:2], stored(adapter)[name])


@pytest.fixture
def base_model(bench):
    """It has never seen the end of a turn, nor seven other tokens."""
    head = stored(bench.zoo("qwen3"))["lm_head.weight"]
    head[[END, *range(53, 60)]] = head[END].clone()
    return with_tensors(bench.zoo("qwen3"), bench.folder / "base", {"lm_head.weight": head})


def test_an_untrained_end_token_is_learned_by_default_and_through_a_resume(bench, base_model, caplog):
    settings = FAST | {"model.path": base_model, "data.train": bench.file(CHATS), "data.val": bench.file(CHATS)}
    frozen = bench.train(settings | {"train.steps": 15, "model.lora.tokens": []})
    assert metric_rows(frozen)[-1]["loss"] > torch.tensor(8.0).log() / 2 and "cannot learn to stop" in caplog.text
    caplog.clear()
    run = bench.train(settings | {"train.steps": 15})
    assert metric_rows(run)[-1]["loss"] < 0.7 and "cannot learn to stop" not in caplog.text
    assert adapter_config(run / "final")["trainable_token_indices"] == {"model.embed_tokens": [END], "lm_head": [END]}
    assert evaluate_run(run)["val_loss"] == pytest.approx(metric_rows(run, "val_loss")[-1]["val_loss"], rel=1e-4)

    half = bench.train(settings | {"train.steps": 3})
    assert "model.lora.tokens=[4]" in bench.refused(settings | {"run.dir": half, "model.lora.tokens": ["a"]})
    assert_same_weights(bench.train(settings | {"train.steps": 15, "run.dir": half}) / "final", run / "final")


def test_a_trained_end_token_gets_no_row(bench):
    run = bench.train(FAST | {"model.path": bench.zoo("qwen3"), "data.train": bench.file(CHATS)})
    assert "trainable_token_indices" not in adapter_config(run / "final")


def test_all_stages_train_the_row_that_one_of_them_needs(bench, base_model):
    template = bench.folder / "plain.jinja"
    template.write_text(TEMPLATE.replace("<|end|>", "</s>"))
    stages = [{"name": "a", "steps": 1, "overrides": {"data": {"chat_template": template}}}, {"name": "b", "steps": 1}]
    run = bench.train(FAST | {"model.path": base_model, "data.train": bench.file(CHATS), "stages": stages})
    assert adapter_config(run / "stages/a")["trainable_token_indices"]["lm_head"] == [END]


def test_the_reference_has_the_rows_as_they_were(bench, base_model):
    settings = FAST | {"model.path": base_model, "model.lora.tokens": ["a", 17], "data.val": bench.file(token_rows())}
    run = bench.train(settings | {"teacher.path": "self", "loss.ce_weight": 1.0, "teacher.top_k": 0, "train.steps": 2})
    expected = reference_loss(load_reference(run / "final"), token_rows(), load_reference(base_model))
    assert metric_rows(run, "val_loss")[0]["val_kd_loss"] == pytest.approx(expected.item(), rel=1e-4)
    off = bench.evaluate({"model.path": run / "final", "eval.adapters": False, "data.val": bench.file(token_rows())})
    assert off["val_loss"] == pytest.approx(reference_loss(load_reference(base_model), token_rows()).item(), rel=1e-5)


def test_a_script_trains_the_row_in_each_of_its_engines(base_model):
    name = "lm_head.token_adapter.trainable_tokens_delta"
    with open_mesh(device="cpu") as mesh:
        student = Model.from_pretrained(base_model, mesh, lora={"rank": 2})
        samples = read_samples(CHATS, student)
        engine = Engine(student)
        engine.forward_backward(samples)
        engine.optim_step(lr=0.1)
        row = engine.weight(name)
        assert not torch.equal(row[0], stored(base_model)["lm_head.weight"][END])
        engine = Engine(student)
        assert torch.equal(engine.weight(name), row) and engine.forward(as_samples(token_rows())).metrics["loss"] > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.lora.tokens": [61]}, "no token 61"),
        ({"model.lora.tokens": ["two words"]}, "is not one token"),
        ({"model.lora.tokens": [5], "model.lora.targets": ["lm_head"]}, "beside the adapter on the head"),
        ({"model.add_tokens": ["<a>", "<b>"], "model.lora.targets": ["embed_tokens"]}, "out of model.lora.targets"),
    ],
)
def test_rows_that_cannot_be_trained(bench, settings, message):
    assert message in bench.refused(FAST | settings)
