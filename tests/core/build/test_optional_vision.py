"""Qwen3.5 builds its vision encoder only in a run that has images."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from stillhouse.core.api import evaluate_run
from tests.core.model.test_vision import chat, pictured
from tests.support.commands import command
from tests.support.families import IMAGE_TOKEN
from tests.support.runs import metric_rows, stored
from tests.support.tiny import token_rows

LORA = {"model.lora.rank": 2}


def visual(folder):
    return {name: tensor for name, tensor in stored(folder).items() if "visual." in name}


def test_on_text_the_encoder_takes_no_adapter_and_the_image_token_is_text(bench, caplog):
    rows = [{"input_ids": [3, IMAGE_TOKEN, 5]}]
    settings = {"model.path": bench.zoo("qwen3_5"), "data.train": bench.file(rows), "optim.visual_lr": 0.1}
    assert not visual(bench.train(settings | LORA) / "final")
    assert "optim.visual_lr has no effect: the data has no images" in caplog.text
    assert "0 images, but 1 image" in bench.refused(settings | {"data.train": bench.file([{"messages": chat(1)}])})


def test_an_adapter_of_a_run_with_images_is_evaluated_on_text(bench):
    settings, _ = pictured(bench, family="qwen3_5")
    run = bench.train(settings | LORA | {"data.val": bench.file(token_rows()), "optim.lr": 0.01})
    assert visual(run / "final")
    assert evaluate_run(run)["val_loss"] == pytest.approx(metric_rows(run, "val_loss")[-1]["val_loss"], rel=1e-5)


def test_all_stages_have_the_encoder_if_one_has_images(bench):
    settings, _ = pictured(bench, family="qwen3_5")
    on_text = {"name": "text", "steps": 1, "overrides": {"data": {"train": bench.file(token_rows())}}}
    run = bench.train(settings | {"stages": [{"name": "images", "steps": 1}, on_text], "optim.lr": 0.01})
    start = visual(settings["model.path"])
    trained = visual(run / "stages/images")
    final = visual(run / "final")
    name = "model.visual.merger.linear_fc2.bias"
    assert torch.equal(final[name], trained[name]) and not torch.equal(final[name], start[name])


def test_a_run_can_go_on_from_text_to_images_but_not_back(bench):
    settings, _ = pictured(bench, family="qwen3_5")
    settings |= {"run.dir": bench.folder / "run", "run.accept_changed": ["data"], "optim.lr": 0.01}
    text = {"data.train": bench.file(token_rows())}
    bench.train(settings | text | {"train.steps": 1})
    run = bench.train(settings | {"train.steps": 2})
    start = visual(settings["model.path"])
    assert not any(torch.equal(tensor, start[name]) for name, tensor in visual(run / "final").items())
    assert "the data now has no images" in bench.refused(settings | text | {"train.steps": 3})


def test_a_checkpoint_without_the_encoder_is_refused_only_for_images(bench):
    settings, _ = pictured(bench, family="qwen3_5")
    folder = shutil.copytree(settings["model.path"], bench.folder / "stripped")
    language = {name: tensor for name, tensor in stored(folder).items() if "visual." not in name}
    save_file(language, folder / "model.safetensors")
    assert stored(bench.train({"model.path": folder}) / "final").keys() == language.keys()
    assert "Images need the vision encoder" in bench.refused(settings | {"model.path": folder})


def test_pruning_on_images_keeps_the_encoder(bench):
    settings, _ = pictured(bench, family="qwen3_5")
    out = bench.folder / "pruned"
    command("prune", settings["model.path"], out, "--data", settings["data.train"], "--mlp-width=9", "run.device=cpu")
    torch.testing.assert_close(visual(out), visual(settings["model.path"]), atol=0, rtol=0)
