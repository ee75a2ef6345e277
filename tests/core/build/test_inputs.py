import shutil

import pytest
from safetensors.torch import load_file, save_file

from stillhouse.core.api import load_config
from stillhouse.core.build.inputs import read_inputs
from tests.support.oracle import load_reference, reference_loss
from tests.support.runs import refusal
from tests.support.tiny import token_rows

CHAT = [{"prompt": "hi", "completion": "hello"}]


def read(bench, settings, command="train", splits=("train",)):
    return read_inputs(load_config(bench.config(settings)), list(splits), command)


def test_a_dry_run_needs_no_gpu_no_other_process_and_no_weights(bench):
    model = shutil.copytree(bench.zoo(), bench.folder / "model")
    (model / "model.safetensors").unlink()
    settings = {"model.path": model, "run.device": "cuda", "parallel": {"tp": 3, "pp": 2}, "model.lora.rank": 2}
    inputs = read(bench, settings | {"run.dir": bench.folder / "run"}, "inspect")
    assert len(inputs.datasets["train"]) == 7
    assert not (bench.folder / "run").exists()
    assert "has only 6" in refusal(read, bench, settings | {"parallel": {"tp": 7}}, "inspect")


@pytest.mark.parametrize(
    ("command", "imported"),
    [
        ("cache", set()),
        ("actor", {"reward"}),
        ("eval", {"reward", "metric", "term"}),
        ("inspect", {"reward", "metric", "term", "callback"}),
    ],
)
def test_a_command_imports_only_the_code_that_it_may_call(bench, command, imported):
    for name in ("reward", "metric", "term", "callback"):
        marker = str(bench.folder / f"{name}.imported")
        function = (
            "logprobs): return -logprobs" if name == "term" else "completions, **_): return [0.0] * len(completions)"
        )
        function = "step): pass" if name == "callback" else function
        (bench.folder / f"{name}.py").write_text(f"open({marker!r}, 'w').close()\ndef run({function}\n")
    settings = {
        "data.train": bench.file(CHAT),
        "data.val": bench.file(CHAT),
        "teacher.path": bench.zoo(),
        "rollout.mode": "async",
        "rollout.samples_per_prompt": 7,
        "rollout.rewards": [f"{bench.folder}/reward.py:run"],
        "eval.metrics": [f"{bench.folder}/metric.py:run"],
        "loss.terms": [f"{bench.folder}/term.py:run"],
        "train.callbacks": [f"{bench.folder}/callback.py:run"],
    }
    read(bench, settings, command, ["val"] if command == "eval" else ["train"])
    assert {path.stem for path in bench.folder.glob("*.imported")} == imported


def test_stored_weights_win_over_a_random_start_outside_training(bench):
    rows = token_rows()
    settings = {"model.init": "random", "model.config": {"width": 24}, "data.val": bench.file(rows)}
    expected = reference_loss(load_reference(bench.zoo()), rows).item()
    assert bench.evaluate(settings)["val_loss"] == pytest.approx(expected, rel=1e-5)
    assert read(bench, settings, "generate").config.model.init == "pretrained"
    assert read(bench, settings).config.model.init == "random"
    assert "model.config.width=48" in refusal(bench.evaluate, settings | {"model.config": {"width": 48}})


def test_an_alignment_with_nothing_to_map_leaves_the_exact_default(bench):
    settings = {"teacher.path": bench.zoo(), "teacher.align": "bytes", "loss.divergence": "jsd"}
    assert read(bench, settings).config.teacher.top_k == 0


def test_settings_for_parts_that_the_model_lacks_get_a_warning(bench, caplog):
    read(bench, {"loss.router_z_weight": 0.1, "model.recompute": ["visual"]})
    assert f"loss.router_z_weight has no effect: {bench.zoo()} is not trained with experts" in caplog.text
    assert "model.recompute=visual has no effect" in caplog.text


def test_a_teacher_with_stored_weights_is_never_random(bench, caplog):
    settings = {"teacher.path": bench.zoo(), "teacher.init": "random", "data.val": bench.file(token_rows())}
    assert bench.evaluate(settings)["val_kl"] == pytest.approx(0, abs=1e-6)
    assert "teacher.init=random has no effect" in caplog.text


@pytest.mark.parametrize("command", ["train", "inspect"])
def test_an_untrained_end_token_gets_a_row_or_else_a_warning(bench, caplog, command):
    model = shutil.copytree(bench.zoo(), bench.folder / "model")
    settings = {"model.path": model, "data.train": bench.file(CHAT), "model.lora.rank": 2}
    read(bench, settings, command)
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    embedding = tensors["model.embed_tokens.weight"]
    embedding[[3, 60]] = embedding[4] * 1.001  # 4 is the end token
    save_file(tensors, model / "model.safetensors")
    read(bench, settings | {"model.lora.targets": ["all-linear", "lm_head"]}, command)
    read(bench, settings | {"model.lora.rank": 0}, command)
    assert "end token" not in caplog.text
    assert read(bench, settings, command).student.spec.token_rows == {"model.embed_tokens": (4,)}
    assert "cannot learn to stop" not in caplog.text
    read(bench, settings | {"model.lora.tokens": []}, command)
    assert "'<|end|>' is the same as those of 2 other tokens" in caplog.text
