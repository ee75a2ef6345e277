"""Adapters that are more than low-rank terms on the layers' projections."""

import json
import shutil

import peft
import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file

from stillhouse.core.checkpoint.hf.models import open_model
from stillhouse.core.checkpoint.hf.pretrained import load_weights
from stillhouse.core.checkpoint.initial import constant
from stillhouse.core.model.transformer import Transformer
from stillhouse.parallel.mesh import Mesh
from tests.core.model.test_families import every_family
from tests.support.commands import command
from tests.support.families import steadying
from tests.support.oracle import load_reference, reference_loss, target_logits
from tests.support.runs import assert_same_weights, metric_rows, stored
from tests.support.tiny import token_rows

TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
VARIANTS = {
    "dora": ("qwen2", {"num_key_value_heads": 1}, {"use_dora": True}),
    "dora on some of a fused product": ("qwen3", {}, {"use_dora": True, "target_modules": ["k_proj", "down_proj"]}),
    "dora on gpt2": ("gpt2", {}, {"use_dora": True}),
    "biases": ("gpt2", {}, {"bias": "all", "target_modules": ["c_attn"]}),
    "the targets' biases": ("qwen2", {}, {"bias": "lora_only", "target_modules": ["k_proj"]}),
    "copies of tied modules": ("llama", TIED, {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
    "a copy of a projection": ("llama", UNTIED, {"modules_to_save": ["up_proj"], "target_modules": ["q_proj"]}),
    "tied vocabulary": ("gemma2", {}, {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
    "the head alone": ("gpt2", {}, {"target_modules": ["lm_head"]}),
    "one of each": ("llama", TIED, {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}),
}


def settings_of(bench, variant):
    family, model, options = VARIANTS[variant]
    base = bench.zoo(family, **model)
    return {"model.path": base, "model.lora.path": bench.zoo.adapter(base, **options)}


def assert_same_logits(first, second):
    torch.testing.assert_close(*(target_logits(m, token_rows())[0] for m in (first, second)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_gradients_equal_pefts_and_the_merge_has_its_logits(bench, variant):
    settings = settings_of(bench, variant)
    bench.check_parity(settings | {"model.recompute": ["attn_up_proj", "mlp"]})
    bench.check_parity(settings | {"parallel": {"tp": 2, "pp": 2, "sequence_parallel": len(variant) % 2 == 0}}, 4)
    command("convert", "to-hf", settings["model.lora.path"], bench.folder / "merged", "--merge")
    assert_same_logits(load_reference(bench.folder / "merged"), load_reference(settings["model.lora.path"]))


@pytest.mark.parametrize("rows", [60, 70])
def test_a_resized_vocabulary(bench, rows):
    base = bench.zoo()
    adapter = bench.zoo.adapter(base, rows, modules_to_save=["embed_tokens", "lm_head"])
    run = bench.train({"model.lora.path": adapter, "optim.lr": 0.01})
    command("convert", "to-hf", run, bench.folder / "merged", "--merge")
    before, after = (load_reference(base) for _ in range(2))
    for model in (before, after):
        model.resize_token_embeddings(rows, mean_resizing=False)
    expected = reference_loss(PeftModel.from_pretrained(before, adapter), token_rows())
    assert metric_rows(run)[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert_same_logits(load_reference(bench.folder / "merged"), PeftModel.from_pretrained(after, run / "final"))


def test_as_a_teacher(bench):
    teacher = settings_of(bench, "one of each")["model.lora.path"]
    bench.check_parity({"teacher.path": teacher, "teacher.top_k": 0, "teacher.parallel.tp": 2}, 2)


def test_a_new_adapter_on_the_vocabulary_starts_as_the_base_trains_and_resumes(bench):
    settings = {"model.lora": {"rank": 2, "targets": ["all-linear", "embed_tokens", "lm_head"], "dropout": 0.1}}
    settings |= {"optim.lr": 0.01, "optim.schedule": "constant", "data.val": bench.file(token_rows())}
    run = bench.train(settings | {"train.steps": 3, "eval.adapters": False})
    base_loss = reference_loss(load_reference(bench.zoo()), token_rows()).item()
    assert metric_rows(run)[0]["loss"] == pytest.approx(base_loss) == metric_rows(run, "val_loss")[0]["val_loss"]
    trained = load_reference(run / "final")
    assert reference_loss(trained, token_rows()) < base_loss
    assert all(parameter.any() for name, parameter in trained.named_parameters() if "lora_" in name)
    half = bench.train(settings | {"train.steps": 1})
    assert_same_weights(bench.train(settings | {"train.steps": 3, "run.dir": half}) / "final", run / "final")


@pytest.mark.parametrize("variant", ["dora", "one of each", "tied vocabulary"])
def test_the_sampler_follows_it_and_the_reference_is_its_start(bench, variant):
    settings = settings_of(bench, variant)
    prompt = {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, -100, 8]}
    rollout = {"mode": "colocated", "max_new_tokens": 1, "samples_per_prompt": 2, "top_k": 1}
    rollout |= {"rewards": ["tests.support.rewards:low_ids"]}
    more = {"data.train": bench.file([prompt]), "train.batch_size": 2, "loss.grpo.kl_weight": 0.1, "rollout": rollout}
    more |= {"loss.ce_weight": 1, "optim.lr": 0.02, "optim.schedule": "constant", "run.dir": bench.folder / "run"}
    run = bench.train(settings | more | {"train.steps": 1})
    ours, theirs = (
        load_reference(folder)(torch.tensor([[5, 6, 7]])).logits[0, -1].log_softmax(0)
        for folder in (run / "final", settings["model.lora.path"])
    )
    first, row = metric_rows(bench.train(settings | more | {"train.steps": 2}))
    assert first["reference_kl"] == 0 and row["reference_kl"] > 1e-3
    gap = (theirs - ours)[ours.argmax()].detach()
    assert row["logprob_gap"] < 1e-5 and row["reference_kl"] == pytest.approx(float(gap.exp() - gap - 1), rel=1e-3)


def test_whole_tensors_cannot_be_switched_off(bench):
    settings = settings_of(bench, "biases") | {"eval.adapters": False, "data.val": bench.file(token_rows())}
    assert "Evaluate its base" in bench.refused(settings)


@pytest.mark.parametrize("variant", ["the targets' biases", "a copy of a projection"])
def test_an_actor_on_a_four_bit_base_takes_every_tensor_of_a_new_version(bench, variant):
    """An actor trains nothing, so freezing does not part the adapter's tensors from their fused neighbours."""
    source = open_model(str(settings_of(bench, variant)["model.lora.path"]), None, "model.path")
    model, weights = Transformer(source.spec, Mesh(), torch.float32, quantized=True), source.weights()
    load_weights(model, weights)
    version = {name: constant(weights[name].shape, 0.3) for name in source.spec.replaced.values()}
    load_weights(model, version)
    views = {box.name: view for weight in model.weights for box, view in weight.views(weight.read())}
    assert version and all((views[name] == 0.3).all() for name in version)
    assert not any(weight.unpack for weight in model.weights if weight.boxes[0].name in version)


@every_family
def test_pefts_usual_targets_train_export_and_merge(bench, family):
    """On a multimodal model they also match the encoders, whose adapters pass through and are merged."""
    base = bench.zoo(family, **steadying(family))
    usual = ["q_proj", "v_proj", "qkv_proj", "c_attn", "q_b_proj"] if family != "gemma4" else "all-linear"
    adapter = bench.zoo.adapter(base, target_modules=usual)
    run = bench.check_parity({"model.path": adapter, "optim.lr": 0.1}, tolerance=1.5e-4)
    exported, source = stored(run / "final"), stored(adapter)
    assert source.keys() <= exported.keys()
    assert all(torch.equal(exported[name], source[name]) for name in source if "vision_tower" in name)
    command("convert", "to-hf", run, bench.folder / "merged", "--merge")
    expected = load_reference(run / "final").merge_and_unload().state_dict()
    torch.testing.assert_close(load_reference(bench.folder / "merged").state_dict(), expected, atol=1e-5, rtol=1e-5)


def test_a_convolution_and_a_trained_copy_in_a_carried_encoder_are_merged(bench):
    options = {"target_modules": ["q_proj", "patch_embedding"], "modules_to_save": ["multi_modal_projector"]}
    adapter = bench.zoo.adapter(bench.zoo("gemma3"), **options)
    run = bench.train({"model.path": adapter, "optim.name": "none"})
    command("convert", "to-hf", run / "final", bench.folder / "merged", "--merge")
    expected = load_reference(adapter).merge_and_unload().state_dict()
    torch.testing.assert_close(load_reference(bench.folder / "merged").state_dict(), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "present", "earlier"),
    [
        ("gemma3", "model.language_model.", "language_model.model."),
        ("qwen2_5_vl", "model.language_model.", "model."),
        ("llama", "model.layers.", "layers."),  # as on AutoModel
    ],
)
def test_an_adapter_with_the_names_that_its_modules_once_had(bench, family, present, earlier):
    adapter = bench.zoo.adapter(bench.zoo(family), target_modules=["q_proj"])
    old = shutil.copytree(adapter, bench.folder / "old")
    tensors = {
        name.replace(f"base_model.model.{present}", f"base_model.model.{earlier}"): tensor
        for name, tensor in stored(old).items()
    }
    save_file(tensors, old / "adapter_model.safetensors")
    run = bench.train({"model.path": old, "optim.name": "none"})
    assert_same_weights(run / "final", adapter)
    assert_same_logits(load_reference(run / "final"), load_reference(adapter))


def test_an_adapters_tensor_for_no_module_is_an_error(bench):
    adapter = shutil.copytree(bench.zoo.adapter(bench.zoo("gemma3")), bench.folder / "adapter")
    name = "model.vision_tower.no_such_layer.lora_A.weight"
    save_file(stored(adapter) | {f"base_model.model.{name}": torch.ones(3, 8)}, adapter / "adapter_model.safetensors")
    assert name in bench.refused({"model.path": adapter})


def saved_by_peft(bench, config):
    model = peft.get_peft_model(load_reference(bench.zoo()), config)
    model.save_pretrained(bench.folder / "adapter")
    return model, bench.folder / "adapter"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (peft.IA3Config(init_ia3_weights=False), "peft_type='IA3'"),
        (peft.LoraConfig(r=2, init_lora_weights="pissa"), "init_lora_weights='pissa'"),
    ],
    ids=["ia3", "pissa"],
)
def test_another_method_is_refused_and_trains_once_merged(bench, config, cause):
    model, adapter = saved_by_peft(bench, config)
    message = bench.refused({"model.path": adapter})
    assert cause in message and "merge_and_unload" in message
    expected = reference_loss(model, token_rows()).item()
    merged = shutil.copytree(bench.zoo(), bench.folder / "merged")
    model.merge_and_unload().save_pretrained(merged)
    assert metric_rows(bench.train({"model.path": merged}))[0]["loss"] == pytest.approx(expected, rel=3e-5)


def test_a_method_that_cannot_be_merged_is_not_sent_to_be_merged(bench):
    _, adapter = saved_by_peft(bench, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    message = bench.refused({"model.path": adapter})
    assert "PROMPT_TUNING" in message and "Use its base model" in message and "merge_and_unload" not in message


@pytest.mark.parametrize(
    ("key", "value"), [("r", 4.0), ("r", "4"), ("lora_alpha", "8"), ("rank_pattern", {"q_proj": 0})]
)
def test_a_rank_or_alpha_of_the_wrong_kind_is_named(bench, key, value):
    adapter = shutil.copytree(bench.zoo.adapter(bench.zoo()), bench.folder / "adapter")
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    assert f"`{key}`" in bench.refused({"model.path": adapter})
