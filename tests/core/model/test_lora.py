import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stillhouse.core.checkpoint.index import open_checkpoint
from stillhouse.parallel.dropout import ForwardMode
from tests.support.commands import command
from tests.support.models import build_model
from tests.support.oracle import load_reference, reference_loss, target_logits
from tests.support.runs import PROBE, assert_same_weights, assert_step_matches, metric_rows, stored
from tests.support.tiny import token_rows

NEW = {"model.lora.rank": 4, "optim.lr": 0.01, "optim.eps": 1e-4, "train.steps": 4}


def adapted(bench, family="llama", model=(), **options):
    base = bench.zoo(family, **dict(model))
    return {"model.path": base, "model.lora.path": bench.zoo.adapter(base, **options)}


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(("world", "parallel"), [(1, {}), (8, {"tp": 2, "pp": 2})])
def test_gradients_equal_pefts(bench, family, world, parallel):
    bench.check_parity(adapted(bench, family) | {"parallel": parallel}, world)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["k_proj", "down_proj"], "layers_to_transform": [2, 3], "use_rslora": True},
        {"target_modules": r".*\.(v|up)_proj", "rank_pattern": {"1.mlp.up_proj": 5}, "alpha_pattern": {"v_proj": 20}},
    ],
)
def test_any_plain_peft_adapter_with_shared_kv_heads_a_teacher_and_recompute(bench, options):
    settings = adapted(bench, "qwen2", {"num_key_value_heads": 1}, **options) | {"teacher.path": bench.zoo(seed=1)}
    settings |= {"parallel": {"tp": 2, "pp": 2, "sequence_parallel": False}, "model.recompute": ["attn_up_proj", "mlp"]}
    bench.check_parity(settings, 4)


def test_a_fused_projection_goes_down_once_and_up_in_place_with_no_copy_of_the_input(zoo):
    model = build_model(zoo.adapter(zoo("mistral")), is_trainable=lambda name: ".lora_" in name)
    x, calls = torch.randn(5, 24, requires_grad=True), []

    class HeartbeatWatcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if not function.is_view:
                calls.append((function.overloadpacket.__name__, *result.shape))
            return result

    with HeartbeatWatcher():
        model.chunks[0].layers[0].mixer.qkv(x, ForwardMode())
    passes = [call for call in calls if call[0] not in ("clone", "_unsafe_view")]  # a few rows come out transposed
    assert passes == [("mm", 96, 5), ("mm", 3 * 3, 5), ("addmm_", 5, 48), ("addmm_", 5, 24), ("addmm_", 5, 24)]
    assert ("clone", 5, 24) not in calls


def test_a_frozen_a_between_two_that_train(bench):
    settings = adapted(bench, "qwen2") | {"model.freeze.patterns": ["k_proj.lora_A", "up_proj.lora_B"]}
    bench.check_parity(settings | {"parallel.tp": 2}, 2, frozen="k_proj.lora_A|up_proj.lora_B")


def test_a_new_adapter_starts_as_the_base_on_any_layout(bench):
    settings = NEW | {"model.lora.targets": ["q_proj", "layers.1.mlp.down_proj"], "model.lora.alpha": 8}
    run, sharded = bench.train(settings), bench.train(settings | {"parallel.tp": 2}, 4)
    assert_same_weights(run / "final", sharded / "final", atol=1e-5)
    losses = [row["loss"] for row in metric_rows(run)]
    assert losses[0] == pytest.approx(reference_loss(load_reference(bench.zoo()), token_rows()).item())
    assert losses[-1] < losses[0] and len(stored(run / "final")) == 2 * (4 + 1)
    assert all("lora_" in name for name in open_checkpoint(run / "checkpoints/step-4").weights)


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_the_export_loads_in_peft_and_merges(bench, family):
    rows, data = token_rows(), {"data.val": bench.file(token_rows())}
    run = bench.train(NEW | data | {"model.path": bench.zoo(family)})
    expected = reference_loss(load_reference(run / "final"), rows).item()
    assert metric_rows(run, "val_loss")[0]["val_loss"] == pytest.approx(expected, rel=1e-5)
    assert bench.evaluate(data | {"model.path": run / "final"})["val_loss"] == pytest.approx(expected, rel=1e-5)
    switched_off = bench.evaluate(data | {"model.path": run / "final", "eval.adapters": False})["val_loss"]
    assert switched_off == pytest.approx(metric_rows(run)[0]["loss"]) and switched_off > expected + 0.01
    command("convert", "to-hf", run, bench.folder / "adapter")
    assert_same_weights(bench.folder / "adapter", run / "final")
    for name, source in (("a", run), ("b", run / "final")):
        command("convert", "to-hf", source, bench.folder / name, "--merge")
        assert not (bench.folder / name / "adapter_config.json").exists()
        logits = (target_logits(load_reference(folder), rows)[0] for folder in (bench.folder / name, run / "final"))
        torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)


def test_a_lora_run_resumes_bit_for_bit_with_dropout(bench):
    settings = NEW | {
        "optim.schedule": "constant",
        "model.lora.dropout": 0.3,
        "model.freeze.patterns": ["q_proj.lora_A"],
    }
    run = bench.train(settings | {"train.steps": 2})
    assert_same_weights(bench.train(settings | {"run.dir": run}) / "final", bench.train(settings) / "final")


@pytest.mark.parametrize("recompute", [[], ["layer"]])
def test_dropout_gradients_equal_pefts_under_the_same_masks(bench, recompute):
    rows, settings = token_rows(1), adapted(bench) | {"model.lora.dropout": 0.4, "model.recompute": recompute}
    run = bench.train(
        settings | PROBE | {"data.train": bench.file(rows), "data.val": bench.file(rows), "train.eval_first": True}
    )
    model, mode = load_reference(settings["model.lora.path"]), ForwardMode((0, 1, 0, 0))
    undropped = reference_loss(model, rows).item()
    for name, module in model.base_model.model.named_modules():
        if hasattr(module, "lora_A"):
            site = f"{name} {range(module.in_features)}" if name.endswith(("o_proj", "down_proj")) else name
            module.lora_A.default.register_forward_pre_hook(lambda _, x, site=site: mode.drop(x[0], 0.4, site))
    assert_step_matches(run, model, reference_loss(model, rows))
    assert metric_rows(run, "val_loss")[0]["val_loss"] == pytest.approx(undropped) != metric_rows(run)[0]["loss"]
    assert json.loads((run / "final/adapter_config.json").read_text())["lora_dropout"] == 0.4


def test_dropout_keeps_the_mean():
    dropped = ForwardMode((1,)).drop(torch.ones(100_000), 0.25, "a")
    assert (dropped == 0).float().mean().item() == pytest.approx(0.25, abs=0.01) and abs(dropped.mean() - 1) < 0.01


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.lora.rank": 2, "model.lora.targets": ["qproj"]}, "self_attn.q_proj"),
        ({"model.lora.dropout": 0.1}, "its rank is 0"),
        ({"model.lora.path": {}, "model.lora.rank": 7}, "model.lora.rank is 7"),
        ({"model.lora.path": {"use_dora": True}, "model.lora.dropout": 0.1}, "without dropout"),
        ({"model.lora.path": {"use_dora": True, "target_modules": ["lm_head"]}}, "lm_head.lora_magnitude_vector"),
        ({"model.lora.path": {"layer_replication": [[0, 4]]}}, "layer_replication"),
    ],
)
def test_bad_adapters(bench, settings, message):
    if "model.lora.path" in settings:
        settings = settings | adapted(bench, "mistral", **settings["model.lora.path"])
    assert message in bench.refused(settings)


def test_an_adapter_for_another_model(bench):
    assert "calls for floating-point" in bench.refused(adapted(bench, "mistral") | {"model.path": bench.zoo()})
