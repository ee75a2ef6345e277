"""LoRA on routed experts and routers, against PEFT."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from stillhouse.core.api import Engine, Model, load_config, open_mesh
from stillhouse.core.build.student import open_student
from stillhouse.core.checkpoint.hf.models import open_model
from stillhouse.core.optim.matrices import expert_parts
from tests.core.build.test_from_scratch import rounded_to_nf4
from tests.core.model.test_peft_variants import assert_same_logits
from tests.support.commands import command
from tests.support.draws import WITH_EXPERTS
from tests.support.engines import as_samples
from tests.support.families import steadying
from tests.support.oracle import load_reference, reference_loss
from tests.support.runs import ON_GPU, assert_same_weights, metric_rows, stored
from tests.support.tiny import token_rows

NEW = {"model.lora.rank": 2, "optim.lr": 0.01, "optim.eps": 1e-4, "train.steps": 2, "optim.schedule": "constant"}
BOTH_STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def adapter_config(folder):
    return json.loads((folder / "adapter_config.json").read_text())


@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_all_linear_trains_every_expert_and_peft_loads_saves_and_merges_it(bench, family):
    settings = NEW | {"model.path": bench.zoo(family), "data.val": bench.file(token_rows()), "model.lora.dropout": 0.1}
    run = bench.train(settings)
    trained = load_reference(run / "final")
    assert metric_rows(run, "val_loss")[0]["val_loss"] == pytest.approx(
        reference_loss(trained, token_rows()).item(), rel=1e-5
    )
    ups = {name: tensor for name, tensor in trained.named_parameters() if ".experts." in name and "lora_B" in name}
    stacks = [name for name, tensor in load_reference(bench.zoo(family)).named_parameters() if tensor.ndim == 3]
    assert len(ups) == len([name for name in stacks if ".experts." in name]) and all(up.any() for up in ups.values())

    trained.save_pretrained(bench.folder / "again")
    assert_same_logits(load_reference(bench.folder / "again"), trained)
    command("convert", "to-hf", bench.folder / "again", bench.folder / "merged", "--merge")
    assert_same_logits(load_reference(bench.folder / "merged"), trained)


@pytest.mark.parametrize(
    ("family", "world", "settings"),
    [
        ("qwen3_moe", 4, {"parallel": {"tp": 2, "ep": 2}, "model.recompute": ["dispatch", "mlp_act"]}),
        ("qwen3_5_moe_text", 4, {"parallel": {"ep": 2, "zero": 3, "token_dispatch": "allgather"}}),
        ("gpt_oss", 4, {"parallel": {"tp": 2, "ep": 2, "zero": 3}, "model.activation_offloading": True}),
        ("gemma4", 4, {"parallel": {"ep": 4, "cp": 2}}),
        ("granite4_experts", 4, {"parallel": {"tp": 2, "zero": 3}, "model.recompute": ["mlp"]}),
    ],
)
def test_gradients_equal_pefts_on_any_layout(bench, family, world, settings):
    base = bench.zoo(family, **steadying(family))
    bench.check_parity(
        settings | {"model.path": base, "model.lora.path": bench.zoo.full_adapter(base)}, world, tolerance=1e-4
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
        (
            "gpt_oss",
            {"target_modules": ["q_proj"], "target_parameters": ["1.mlp.experts.gate_up_proj", "router.weight"]},
        ),
        ("glm4_moe", {"rank_pattern": {"gate.weight": 1, "down_proj": 4}, "use_rslora": True}),
        ("qwen3_5_moe_text", {"target_modules": ["shared_expert_gate"], "use_dora": True}),
    ],
)
def test_some_stacks_routers_and_gates(bench, family, options):
    base = bench.zoo(family, **steadying(family))
    adapter = bench.zoo.adapter(base, **options)
    run = bench.check_parity({"model.path": base, "model.lora.path": adapter, "optim.lr": 0.1}, tolerance=1e-4)
    command("convert", "to-hf", run, bench.folder / "merged", "--merge")
    assert_same_logits(load_reference(bench.folder / "merged"), load_reference(run / "final"))


@pytest.mark.parametrize(
    ("family", "projections"),
    [("qwen3_moe", ["gate_proj", "up_proj", "down_proj"]), ("mixtral", ["w1", "w2", "w3"]), ("mixtral", ["w3"])],
)
def test_an_adapter_of_transformers_4_with_a_module_for_each_expert(bench, family, projections):
    base = bench.zoo(family)
    weights = stored(base)
    factors = {}
    torch.manual_seed(0)
    for name in [name for name in weights if name.split(".")[-2] in projections]:
        down, up = torch.randn(2, weights[name].shape[1]) / 10, torch.randn(len(weights[name]), 2) / 10
        module = f"base_model.model.{name.removesuffix('.weight')}"
        factors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
        weights[name] = weights[name] + 3 * up @ down
    adapter, merged = bench.folder / "adapter", shutil.copytree(base, bench.folder / "merged")
    adapter.mkdir()
    save_file(factors, adapter / "adapter_model.safetensors")
    save_file(weights, merged / "model.safetensors", {"format": "pt"})
    config = {
        "peft_type": "LORA",
        "r": 2,
        "lora_alpha": 6,
        "target_modules": projections,
        "base_model_name_or_path": str(base),
    }
    (adapter / "adapter_config.json").write_text(json.dumps(config))

    run = bench.train({"model.path": adapter, "optim.name": "none"})
    assert metric_rows(run)[0]["loss"] == pytest.approx(
        reference_loss(load_reference(merged), token_rows()).item(), rel=1e-5
    )
    assert_same_logits(load_reference(run / "final"), load_reference(merged))


@pytest.mark.parametrize(
    ("lora", "parameters"),
    [
        ({"targets": ["w1"]}, ["experts.gate_up_proj"]),
        ({"targets": ["mlp"]}, BOTH_STACKS),
        ({"targets": ["gate", "w2"]}, ["experts.down_proj", "gate.weight"]),
        ({"experts": False}, []),
    ],
)
def test_what_the_targets_select(bench, lora, parameters):
    run = bench.train({"model.path": bench.zoo("mixtral"), "model.lora": {"rank": 2} | lora})
    found = [name for name in adapter_config(run / "final").get("target_parameters", []) if ".layers.0." in name]
    assert found == [f"model.layers.0.mlp.{name}" for name in parameters]
    assert len(stored(run / "final")) == len(
        [name for name in load_reference(run / "final").state_dict() if "lora_" in name]
    )


@pytest.mark.parametrize(
    "settings", [{"model.quantize": "nf4"}, {"optim.name": "muon"}, {"teacher.path": "self", "loss.ce_weight": 1.0}]
)
def test_a_run_resumes_on_another_layout_as_if_it_had_not_stopped(bench, settings):
    settings = NEW | settings | {"model.path": bench.zoo("qwen3_moe"), "train.steps": 3}
    whole = bench.train(settings)
    half = bench.train(settings | {"train.steps": 2, "parallel": {"ep": 2, "zero": 3}}, world=4)
    bench.train(settings | {"run.dir": half, "parallel.ep": 2}, world=2)
    assert_same_weights(half / "final", whole / "final", atol=2e-4 if "optim.name" in settings else 2e-5)
    assert all(tensor.any() for tensor in stored(whole / "final").values())


def test_muon_takes_each_experts_factors_as_matrices_of_their_own(zoo):
    with open_mesh(device="cpu") as mesh:
        student = Model.from_pretrained(zoo.full_adapter(zoo("mixtral")), mesh)
        engine = Engine(student, optim={"name": "muon"})
        name = "model.layers.0.mlp.experts.lora_B.weight"
        before = engine.weight(name)
        engine.forward_backward(as_samples(token_rows()))
        engine.optim_step(lr=0.1)
        by_expert = (engine.weight(name) - before).unflatten(1, (3, 4)).permute(2, 0, 1)
    singular_values = torch.linalg.svdvals(by_expert)  # [experts, rank]. Muon brings each matrix's near to one size
    assert singular_values.min() > 0.5 * singular_values.max()


@pytest.mark.parametrize("family", ["gemma4", "granite4_experts"])
def test_muon_splits_stacks_that_lie_outside_an_mlp_module(zoo, family):
    spec = open_model(str(zoo(family)), None, "model.path").spec
    assert [len(parts) for parts in expert_parts(spec).values()] == [8, 4] * 4


def test_experts_stay_out_of_an_adapter_that_a_server_must_load(bench, caplog):
    settings = {"model.path": bench.zoo("mixtral"), "model.lora.rank": 2}
    settings |= {"rollout.mode": "colocated", "rollout.url": "http://127.0.0.1:1", "teacher.path": bench.zoo()}
    assert "target_parameters" not in open_student(load_config(bench.config(settings))).model.adapter_config
    assert "set model.lora.experts=true" in caplog.text
    asked = load_config(bench.config(settings | {"model.lora.experts": True}))
    assert open_student(asked).model.adapter_config["target_parameters"]


def test_a_run_keeps_the_targets_that_it_began_with(bench):
    settings = NEW | {"model.path": bench.zoo("qwen3_moe")}
    without = bench.train(settings | {"model.lora.experts": False})
    begun = bench.train(settings | {"model.lora.experts": False, "train.steps": 1})
    assert "model.lora.experts=False" in bench.refused(settings | {"run.dir": begun, "model.lora.experts": True})
    assert_same_weights(bench.train(settings | {"run.branch_from": begun}) / "final", without / "final")
    assert_same_weights(bench.train(settings | {"run.dir": begun}) / "final", without / "final")


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"targets": ["experts"], "experts": False}, "Set model.lora.experts=true"),
        ({"targets": ["experts"], "dropout": 0.1}, "does not reach routed experts"),
    ],
)
def test_settings_that_would_do_nothing(bench, lora, message):
    assert message in bench.refused({"model.path": bench.zoo("qwen3_moe"), "model.lora": {"rank": 2} | lora})


def test_a_step_under_nf4_equals_one_on_the_rounded_experts(bench):
    base = bench.zoo("qwen3_moe", moe_intermediate_size=16, intermediate_size=16)  # each matrix is whole blocks
    rounded = rounded_to_nf4(base, bench.folder / "rounded")
    settings = {"model.lora.path": bench.zoo.full_adapter(base), "optim.name": "sgd", "optim.lr": 0.1}
    quantized = bench.train(settings | {"model.path": base, "model.quantize": "nf4"})
    plain = bench.train(settings | {"model.path": rounded})
    assert_same_weights(quantized / "final", plain / "final", 1e-5)


@pytest.mark.parametrize(("settings", "gap"), [({"model.quantize": "nf4"}, 1e-4), ({"run.precision": "fp16"}, 0.02)])
def test_the_sampler_follows_the_experts_adapters_and_the_rows_as_they_learn(bench, settings, gap):
    model = {"model.path": bench.zoo("lfm2_moe"), "model.lora": {"rank": 2, "tokens": [5, 6, 7]}, "optim.lr": 0.05}
    rollouts = {"teacher.path": bench.zoo(seed=1), "rollout.mode": "colocated", "rollout.max_new_tokens": 4}
    rows = metric_rows(bench.train(model | rollouts | settings | {"train.steps": 3}))
    assert len(rows) == 3 and all(row["logprob_gap"] < gap for row in rows)


@pytest.mark.parametrize(("device", "tolerance"), [({}, 1e-4), pytest.param(ON_GPU, 1e-3, marks=pytest.mark.cuda)])
def test_experts_rows_and_short_convolutions_together_equal_peft(bench, device, tolerance):
    base = bench.zoo("lfm2_moe", **steadying("lfm2_moe"))
    adapter = bench.zoo.full_adapter(base, trainable_token_indices=[5, 6, 7])
    bench.check_parity(device | {"model.path": base, "model.lora.path": adapter}, tolerance=tolerance)
