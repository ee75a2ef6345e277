"""Quantization-aware training: calibration, the straight-through step, checkpoints and exports."""

import json
import shutil

import pytest
import torch

from stillhouse.core.api import Engine, Model, Teacher, evaluate_run, open_mesh
from stillhouse.core.quantization import calibration
from tests.core.model.test_vision import pictured
from tests.support.commands import command
from tests.support.engines import as_samples, assert_same_everywhere, gradients_of, on_ranks, weights_of
from tests.support.gradients import their_gradients
from tests.support.int4 import fitting, is_on_grid, through_q4_0
from tests.support.oracle import load_reference, reference_loss
from tests.support.runs import assert_close_tensors, assert_same_weights, metric_rows, refusal, stored, whole_tensors
from tests.support.tiny import token_rows

UP = "model.layers.1.mlp.up_proj.weight"
SHALLOW = {"num_hidden_layers": 2}


def int4(bench, family="llama", **changes):
    model = {"model.path": fitting(bench.zoo, family, **SHALLOW | changes), "model.quantize_aware": "int4"}
    return model | {"teacher.path": "self", "optim.lr": 3e-3}


def open_engine(folder, mesh, optim=None, **model):
    student = Model.from_pretrained(folder, mesh, quantize_aware="int4", **model)
    return Engine(student, Teacher.from_pretrained("self", mesh, top_k=0), optim=optim)


def test_calibration_comes_nearer_to_the_model_than_plain_rounding(zoo):
    folder, held_out = fitting(zoo, **SHALLOW), token_rows(30, seed=1)
    with open_mesh(device="cpu") as mesh:
        engine = open_engine(folder, mesh)
        engine.calibrate(as_samples(token_rows(128)))
        ours = engine.forward(as_samples(held_out)).metrics["kd_loss"]
    plain = load_reference(folder)
    for name, weight in plain.named_parameters():
        if name.endswith("proj.weight"):
            weight.data = through_q4_0(weight.data)
    assert 0 < ours < 0.5 * reference_loss(plain, held_out, load_reference(folder))


def test_steps_go_straight_through_the_rounding(zoo, tmp_path):
    """transformers runs the rounded weights, and torch's AdamW applies their gradients to the masters."""
    folder = fitting(zoo, **SHALLOW)
    model, teacher = load_reference(folder), load_reference(folder)
    with open_mesh(device="cpu") as mesh:
        engine = open_engine(folder, mesh, {"lr": 4e-3, "max_grad_norm": 0, "weight_decay": 0.1, "eps": 1e-4})
        engine.calibrate(as_samples(token_rows(20)))
        engine.save(tmp_path / "start")
        start = whole_tensors(tmp_path / "start")
        master, scale = start[f"master/{UP}"].clone(), start[f"scale/{UP}"].float()
        theirs = torch.optim.AdamW([master], 4e-3, engine.parts.optim.betas, 1e-4, 0.1)
        for step in range(3):
            rows = token_rows(4 + step, seed=step + 1)
            model.load_state_dict(weights_of(engine), strict=False)
            model.zero_grad()
            reference_loss(model, rows, teacher).backward()
            engine.forward_backward(as_samples(rows))
            assert_close_tensors(gradients_of(engine), their_gradients(model), 2e-4)
            master.grad = model.get_parameter(UP).grad
            theirs.step()
            engine.optim_step()
        engine.save(tmp_path / "end")
    end = whole_tensors(tmp_path / "end")
    torch.testing.assert_close(end[f"master/{UP}"], master, atol=2e-5, rtol=0)
    nearest = (end[f"master/{UP}"] / scale).round().clamp(-8, 7) * scale
    assert torch.equal(end[UP], torch.where(scale == 0, start[UP], nearest))
    assert is_on_grid(end[UP]) and 0.02 < (end[UP] != start[UP]).float().mean() < 0.5


def calibrated_and_stepped(folder, layout, export):
    calibration.MICRO_BATCH_TOKENS, tokens = 40, calibration.MICRO_BATCH_TOKENS
    calibration.HESSIAN_ELEMENTS, elements = 96**2, calibration.HESSIAN_ELEMENTS
    try:
        with open_mesh(device="cpu", **layout) as mesh:
            engine = open_engine(folder, mesh, {"name": "sgd", "lr": 0.3}, freeze={"patterns": ["*k_proj*"]})
            engine.calibrate(as_samples(token_rows(12)))
            calibrated = weights_of(engine)
            engine.export(export)
            engine.forward_backward(as_samples(token_rows(seed=1)))
            gradients = gradients_of(engine)
            engine.optim_step()
            return calibrated, gradients, weights_of(engine)
    finally:
        calibration.MICRO_BATCH_TOKENS, calibration.HESSIAN_ELEMENTS = tokens, elements


@pytest.mark.parametrize(
    ("family", "changes", "world", "layout"),
    [
        ("llama", {}, 3, {"zero": 3}),
        ("llama", {}, 4, {"tp": 2, "pp": 2}),
        ("qwen3_moe", {}, 4, {"ep": 2, "cp": 2}),
        ("qwen3_moe", {"moe_intermediate_size": 13}, 2, {"ep": 2}),
    ],
)
def test_any_layout_gives_the_same_weights(zoo, tmp_path, family, changes, world, layout):
    folder = fitting(zoo, family, **SHALLOW | changes)
    calibrated, gradients, stepped = calibrated_and_stepped(folder, {}, tmp_path / "alone")
    results = on_ranks(world, calibrated_and_stepped, folder, layout, tmp_path / "split")
    assert_same_everywhere([calibrated, *(result[0] for result in results)])
    assert_same_weights(tmp_path / "alone", tmp_path / "split")
    assert_close_tensors(results[0][1], gradients, 2e-4)
    assert is_on_grid(stepped["model.layers.0.self_attn.k_proj.weight"])  # frozen, and rounded all the same
    assert (stepped[UP] != calibrated[UP]).any()
    for name, weight in stepped.items():  # a master at the edge between two codes may fall either way
        assert ((results[0][2][name] - weight).abs() > 1e-4).sum() <= 2, name


@pytest.mark.parametrize(("optimizer", "precision"), [("adamw", "bf16"), ("muon", "fp32")])
def test_a_resumed_run_ends_with_the_same_masters(bench, caplog, optimizer, precision):
    settings = int4(bench) | {
        "optim.name": optimizer,
        "run.precision": precision,
        "data.train": bench.file(token_rows()),
    }
    settings |= {"train.steps": 4, "train.batch_size": 3, "train.save_every": 2, "train.keep_last": 2}
    run = bench.train(settings)
    expected = whole_tensors(run / "checkpoints/step-4")
    shutil.rmtree(run / "checkpoints/step-4")
    shutil.rmtree(run / "final")
    caplog.clear()
    bench.train(settings | {"run.dir": run})
    assert "Calibrating" not in caplog.text
    torch.testing.assert_close(whole_tensors(run / "checkpoints/step-4"), expected, atol=0, rtol=0)


def loaded_and_saved(folder, layout, source, target):
    with open_mesh(device="cpu", **layout) as mesh:
        engine = open_engine(folder, mesh)
        engine.load(source)
        engine.save(target)


def test_a_checkpoint_keeps_its_masters_on_another_layout(bench, tmp_path):
    settings = int4(bench)
    source = bench.train(settings) / "checkpoints/step-1"
    on_ranks(4, loaded_and_saved, settings["model.path"], {"tp": 2, "zero": 3}, source, tmp_path / "again")
    assert f"master/{UP}" in whole_tensors(source)
    torch.testing.assert_close(whole_tensors(tmp_path / "again"), whole_tensors(source), atol=0, rtol=0)


def test_a_run_calibrates_on_its_first_samples_and_evaluates_what_it_exports(bench, caplog):
    rows, val = token_rows(9), token_rows(5, seed=2)
    settings = int4(bench) | {"model.calibration_samples": 4, "train.eval_first": True, "data.val": bench.file(val)}
    run = bench.train(settings | {"data.train": bench.file(rows)})
    first, last = metric_rows(run, "val_kl")
    with open_mesh(device="cpu") as mesh:
        engine = open_engine(settings["model.path"], mesh)
        engine.calibrate(as_samples(rows[:4]))
        assert first["val_kl"] == pytest.approx(engine.forward(as_samples(val)).metrics["kd_loss"], rel=1e-4)
    exported = reference_loss(load_reference(run / "final"), val, load_reference(settings["model.path"]))
    assert last["val_kl"] == pytest.approx(exported.item(), rel=1e-4)
    assert evaluate_run(run)["val_kl"] == pytest.approx(exported.item(), rel=1e-4)


def test_dequantized_folders_have_the_trained_weights(bench, tmp_path):
    run = bench.train(int4(bench) | {"run.export_dtype": "bf16"})
    packed = stored(run / "final")
    assert (
        UP not in packed and packed[f"{UP}_packed"].shape == (64, 12) and packed[f"{UP}_scale"].dtype == torch.bfloat16
    )
    trained = whole_tensors(run / "checkpoints/step-1")[UP]
    for name, source in {"of-run": run, "of-final": run / "final"}.items():
        command("convert", "to-hf", source, tmp_path / name, "--dequantize")
        assert "quantization_config" not in json.loads((tmp_path / name / "config.json").read_text())
        assert torch.equal(through_q4_0(load_reference(tmp_path / name).get_parameter(UP).data), trained)
    command("convert", "to-hf", run, tmp_path / "packed")
    assert torch.equal(stored(tmp_path / "packed")[f"{UP}_packed"], packed[f"{UP}_packed"])


@pytest.mark.parametrize("mode", [{"rollout.mode": "colocated"}, {"rollout.mode": "async", "rollout.actors": 1}])
def test_on_policy_samples_come_from_the_rounded_weights(bench, mode):
    rollouts = {"rollout.max_new_tokens": 5, "train.steps": 2, "train.batch_size": 4}
    rows = metric_rows(bench.train(int4(bench) | rollouts | mode))
    fresh = [row for row in rows if not row.get("staleness")]  # an actor may sample from the step before
    assert fresh and all(row["kd_loss"] > 1e-3 and row["logprob_gap"] < 1e-4 for row in fresh)


def test_stages_may_round_later_and_unfreeze(bench, caplog):
    rounded = {"model.quantize_aware": "int4", "optim.lr": 0.0}
    stages = [
        {"name": "plain", "steps": 1},
        {"name": "frozen", "steps": 1, "overrides": rounded | {"model.freeze.all_but_last_n_layers": 1}},
        {"name": "whole", "steps": 1, "overrides": rounded},
    ]
    run = bench.train(int4(bench) | {"model.quantize_aware": None, "stages": stages})
    assert UP in stored(run / "stages/plain") and UP not in stored(run / "final")
    assert_same_weights(run / "stages/frozen", run / "final")  # calibrating rounded weights leaves them as they are


def test_images_reach_calibration_and_the_encoder_stays_unrounded(bench):
    settings, _ = pictured(bench, family="qwen3_vl")
    run = bench.train(settings | {"model.path": fitting(bench.zoo, "qwen3_vl"), "model.quantize_aware": "int4"})
    packed = [name for name in stored(run / "final") if name.endswith("_packed")]
    assert len(packed) == 4 * 7 and not any("visual" in name for name in packed)


def test_a_script_is_told_to_calibrate_first(zoo, tmp_path):
    samples = as_samples(token_rows())
    with open_mesh(device="cpu") as mesh:
        engine = open_engine(fitting(zoo, **SHALLOW), mesh)
        calls = [(engine.forward, samples), (engine.generate, [[3, 4]]), (engine.export, tmp_path / "a")]
        for call, argument in [*calls, (engine.save, tmp_path / "b")]:
            assert "engine.calibrate" in refusal(call, argument)
        engine.forward_backward(samples)
        assert is_on_grid(engine.weight(UP)) and "calibrated already" in refusal(engine.calibrate, samples)

        plain = Engine(Model.from_pretrained(fitting(zoo, **SHALLOW), mesh))
        assert "quantize_aware" in refusal(plain.calibrate, samples)
        plain.save(tmp_path / "plain")
        engine.load(tmp_path / "plain")
        assert "engine.calibrate" in refusal(engine.forward, samples)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.lora.rank": 2}, "cannot go with an adapter"),
        ({"model.quantize": "nf4"}, "Remove one"),
        ({"model.quantize_aware": "int8"}, "int4"),
        ({"model.calibration_samples": 0}, "model.calibration_samples"),
        ({}, "prune --multiple-of 32"),
    ],
)
def test_refusals(bench, settings, message):
    assert message in bench.refused({"model.quantize_aware": "int4"} | settings)


def test_keys_without_effect_are_reported(bench, caplog):
    bench.train({"model.calibration_samples": 3})
    assert "model.calibration_samples has no effect without model.quantize_aware" in caplog.text
    bench.evaluate({"model.quantize_aware": "int4", "data.val": bench.file(token_rows())})
    assert "model.quantize_aware has no effect without training" in caplog.text
