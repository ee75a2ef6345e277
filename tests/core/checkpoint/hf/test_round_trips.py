"""Checkpoints that have been through someone's hands: each loads, trains, and exports what transformers then runs."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from stillhouse.core.checkpoint.hf.models import open_model
from stillhouse.core.checkpoint.hf.names import TransformersNames
from stillhouse.core.model.transformer import weight_shapes
from tests.core.model.test_families import every_family
from tests.support.commands import command
from tests.support.models import assert_same_logits, edited
from tests.support.oracle import load_reference, reference_loss
from tests.support.runs import metric_rows, refusal, stored
from tests.support.tiny import token_rows

STEP = {"optim.name": "sgd", "optim.lr": 0.05}
CE = {"loss.ce_weight": 1.0}
AS_TEACHER = [{"teacher.engine": "native"}, {"teacher.engine": "transformers"}]


def without_weights(source, target):
    return shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))


def saved_by(auto_class, **options):
    def save(source, target):
        kind = getattr(transformers, auto_class)
        if type(transformers.AutoConfig.from_pretrained(source)) not in kind._model_mapping:
            return None
        kind.from_pretrained(source).save_pretrained(without_weights(source, target), **options)
        return target

    return save


def as_state_dict(source, target):
    """With both names of a tied weight, and with the names of the modules, as FSDP's full state dict has them."""
    tensors = {name: tensor.clone() for name, tensor in load_reference(source).state_dict().items()}
    save_file(tensors, without_weights(source, target) / "model.safetensors", {"format": "pt"})
    return target


def as_pickled_shards(source, target):
    tensors = load_reference(source).state_dict()
    files = {name: f"pytorch_model-{number % 2 + 1:05}-of-00002.bin" for number, name in enumerate(tensors)}
    without_weights(source, target)
    for file in set(files.values()):
        torch.save({name: tensor for name, tensor in tensors.items() if files[name] == file}, target / file)
    (target / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return target


TRIPS = {
    "causal": saved_by("AutoModelForCausalLM", max_shard_size="20KB"),
    "multimodal": saved_by("AutoModelForImageTextToText"),
    "headless": saved_by("AutoModel"),
    "module-names": saved_by("AutoModelForCausalLM", save_original_format=False),
    "state-dict": as_state_dict,
    "pickled": as_pickled_shards,
}


def weights_of(folder):
    return open_model(str(folder), None, "model.path").weights()


def assert_export_is_the_trained_model(bench, folder):
    run = bench.train(STEP | {"model.path": folder, "data.val": bench.file(token_rows())})
    before, after = (reference_loss(load_reference(each), token_rows()).item() for each in (folder, run / "final"))
    assert metric_rows(run)[0]["loss"] == pytest.approx(before, rel=2e-5)
    assert metric_rows(run, "val_loss")[0]["val_loss"] == pytest.approx(after, rel=2e-5) != before
    kind = type(load_reference(run / "final"))
    _, report = kind.from_pretrained(run / "final", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert json.loads((run / "final/config.json").read_text())["architectures"] == [kind.__name__]


@every_family
def test_each_way_to_save_a_model_gives_the_same_weights_and_trains(bench, family):
    source = bench.zoo(family)
    is_tied = open_model(str(source), None, "model.path").spec.tied
    trained = {frozenset(stored(source))}  # the other tests train that form
    for name, save in TRIPS.items():
        folder = save(source, bench.folder / name)
        if folder is None:
            continue
        if name == "headless" and not is_tied:
            assert "save the model from AutoModelForCausalLM" in refusal(weights_of, folder)
            continue
        assert_same_logits(folder, source)
        if name != "pickled" and (form := frozenset(stored(folder))) not in trained:
            trained.add(form)
            assert_export_is_the_trained_model(bench, folder)


@every_family
def test_a_family_calls_its_modules_what_transformers_calls_them(zoo, family):
    """An adapter's tensors are named by `renames`, before transformers has been asked anything."""
    model = open_model(str(zoo(family)), None, "model.path")
    names = TransformersNames(model.config)
    spec = model.spec.with_vision()
    stacks = [stack for layer in spec.expert_specs for stack in spec.names.stacks_of(layer)]
    for name in [*(name for name in weight_shapes(spec) if not spec.names.is_expert(name)), *stacks]:
        assert spec.names.module_name(name) == names.target(name) and names.is_loaded(name)


def with_tensors(source, target, added, **config):
    folder = edited(source, target, **config)
    save_file(stored(source) | added, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_a_mistral_with_layer_types_is_the_ministral_that_transformers_makes_of_it(zoo, tmp_path):
    assert_same_logits(edited(zoo("ministral"), tmp_path / "model", model_type="mistral"), zoo("ministral"))


def test_a_config_may_name_its_file_of_weights(bench):
    folder = edited(bench.zoo(), bench.folder / "model", transformers_weights="other.safetensors")
    (folder / "model.safetensors").rename(folder / "other.safetensors")
    assert_export_is_the_trained_model(bench, folder)


@pytest.mark.parametrize("family", ["glm4_moe", "glm4_moe_lite", "qwen3_next"])
def test_layers_for_multi_token_prediction_are_carried_unchanged(bench, family, caplog):
    source = bench.zoo(family)
    prefix = "mtp.layers.0." if family == "qwen3_next" else "model.layers.4."
    last = {name: tensor.bfloat16() for name, tensor in stored(source).items() if "layers.3." in name}
    drafts = {name.replace("model.layers.3.", prefix): tensor for name, tensor in last.items()}
    folder = with_tensors(source, bench.folder / "model", drafts, num_nextn_predict_layers=1)
    run = bench.train(STEP | {"model.path": folder})
    command("convert", "to-hf", run, bench.folder / "converted")
    command(
        "convert", "to-hf", bench.zoo.adapter(folder, target_modules=["o_proj"]), bench.folder / "merged", "--merge"
    )
    for export in (run / "final", bench.folder / "converted", bench.folder / "merged"):
        tensors = stored(export)
        assert tensors.keys() == stored(folder).keys()
        torch.testing.assert_close({name: tensors[name] for name in drafts}, drafts, atol=0, rtol=0)
        assert json.loads((export / "config.json").read_text())["num_nextn_predict_layers"] == 1
    assert "does not use" not in caplog.text

    command("prune", folder, bench.folder / "pruned", "--data", bench.file(token_rows()), "--layers", 3)
    assert json.loads((bench.folder / "pruned/config.json").read_text())["num_nextn_predict_layers"] == 0
    assert not drafts.keys() & stored(bench.folder / "pruned").keys()


def test_another_trainers_head_is_carried_and_a_stored_buffer_is_made_anew(bench, caplog):
    added = {"v_head.summary.weight": torch.randn(1, 24), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}
    folder = with_tensors(bench.zoo(), bench.folder / "model", added)
    run = bench.check_parity({"model.path": folder, "teacher.path": folder, "teacher.engine": "transformers"} | CE)
    assert stored(run / "final").keys() - stored(bench.zoo()).keys() == {"v_head.summary.weight"}
    assert torch.equal(stored(run / "final")["v_head.summary.weight"], added["v_head.summary.weight"])
    assert "1 tensors that its model does not use, such as v_head" in caplog.text


@pytest.mark.parametrize(
    "name",
    ["model.layers.1.self_attn.q_proj.bias", "model.layers.0.mlp.up_proj.weight_scale", "lm_head.bias"],
)
def test_a_tensor_that_an_engine_would_ignore_is_an_error_with_a_way_on(bench, name):
    folder = with_tensors(bench.zoo(), bench.folder / "model", {name: torch.ones(24)})
    for settings in [{"model.path": folder}, *({"teacher.path": folder} | engine for engine in AS_TEACHER)]:
        message = bench.refused(settings)
        assert name in message and "load and save the model with transformers" in message
    assert_same_logits(saved_by("AutoModelForCausalLM")(folder, bench.folder / "again"), folder)


def test_a_family_that_forgets_a_tensor_is_refused(zoo):
    model = open_model(str(zoo("qwen3")), None, "model.path", family="stillhouse.core.api:read_llama")
    assert "has no place for model.layers.0.self_attn.k_norm.weight" in refusal(model.weights)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_tied_head_with_values_of_its_own_is_refused_with_a_way_on(zoo, tmp_path, family):
    folder = with_tensors(zoo(family), tmp_path / "model", {"lm_head.weight": torch.randn(61, 24)})
    assert "Set tie_word_embeddings to false" in refusal(weights_of, folder)
    config = json.loads((folder / "config.json").read_text())
    untied = shutil.copytree(folder, tmp_path / "untied")
    (untied / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    assert_same_logits(untied, folder)


@pytest.mark.parametrize(
    ("rename", "advice"),
    [
        (lambda name: f"_orig_mod.{name}", "without the wrapper"),
        (lambda name: name.replace("q_proj.weight", "q_proj.lora_A.default.weight"), "merge_and_unload"),
    ],
)
def test_names_that_a_wrapper_gave_are_explained(zoo, tmp_path, rename, advice):
    folder = without_weights(zoo(), tmp_path / "model")
    save_file({rename(name): tensor for name, tensor in stored(zoo()).items()}, folder / "model.safetensors")
    assert advice in refusal(weights_of, folder)


def test_a_classifier_is_refused_with_a_way_on(zoo, tmp_path):
    folder = saved_by("AutoModelForSequenceClassification")(zoo(), tmp_path / "classifier")
    assert "remove `architectures`" in refusal(weights_of, folder)
    assert_same_logits(edited(folder, tmp_path / "model", drop=["architectures"]), zoo())
