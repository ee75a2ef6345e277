"""Families that we do not ship, which `model.family` loads from a user's file.

EXAONE 4 is the example in the docs. It has norms only after its blocks, and QK norm in layers without rope.
"""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from stillhouse.core.api import Engine, Model, evaluate_run, open_mesh
from stillhouse.core.checkpoint.hf.models import open_model
from stillhouse.core.model.families import common, read_spec
from stillhouse.core.model.layout import layout_error
from stillhouse.core.model.spec import AttentionSpec, Rope
from tests.support.commands import command
from tests.support.oracle import load_reference
from tests.support.runs import assert_same_weights, metric_rows, refusal
from tests.support.tiny import token_rows

DOCS = Path(__file__).parents[3] / "docs"
UNEVEN = f"{__name__}:read_uneven"


@pytest.fixture
def example(tmp_path):
    """The first Python block under the heading "A family", on whichever page that is, as a file."""
    (page,) = [text for path in DOCS.glob("*.md") if re.search(r"^##+ A family$", text := path.read_text(), re.M)]
    file = tmp_path / "exaone4.py"
    file.write_text(re.search(r"^##+ A family$.*?^```python\n(.*?)^```", page, re.M | re.S)[1])
    return f"{file}:read"


def test_the_example_in_the_docs_has_transformers_gradients(bench, example):
    settings = {"model.path": bench.zoo("exaone4"), "parallel.tp": 4}
    bench.check_parity(settings | {"model.family": example}, world=4, tolerance=5e-5)
    assert "model.family=" in bench.refused({"model.path": bench.zoo("exaone4")})


def test_a_family_serves_teachers_resumes_and_commands(bench, example, tmp_path, capsys):
    student, teacher = bench.zoo("exaone4"), bench.zoo("exaone4", seed=1)
    rows = bench.file(token_rows())
    settings = {"model.path": student, "model.family": example, "teacher.path": teacher, "teacher.family": example}
    bench.check_parity(settings | {"teacher.engine": "native", "teacher.top_k": 0}, tolerance=5e-5)

    settings |= {"data.train": rows, "data.val": rows, "optim.schedule": "constant", "run.dir": tmp_path / "resumed"}
    settings["run.export_dtype"] = "fp32"
    whole = bench.train(settings | {"train.steps": 2, "run.dir": tmp_path / "whole"})
    for steps in (1, 2):
        resumed = bench.train(settings | {"train.steps": steps})
    assert_same_weights(whole / "final", resumed / "final")
    assert evaluate_run(resumed)["val_loss"] == pytest.approx(metric_rows(whole, "val_loss")[-1]["val_loss"], rel=1e-4)

    command("convert", "to-hf", resumed, tmp_path / "converted", "--family", example)
    assert_same_weights(resumed / "final", tmp_path / "converted")
    command("plan", bench.config(settings), "--gpus", 2, "--memory", 80)
    capsys.readouterr()
    command("generate", resumed / "final", f"model.family={example}", "--prompt", "a b", "--max-new-tokens", 3)
    assert capsys.readouterr().out
    command("prune", student, tmp_path / "pruned", f"model.family={example}", "--data", rows, "--mlp-width", 8)
    assert load_reference(tmp_path / "pruned").config.intermediate_size == 8


def test_an_engine_takes_a_family_as_a_callable(zoo):
    with open_mesh(device="cpu") as mesh:
        engine = Engine(Model.from_pretrained(zoo(), mesh, init="random", family=lambda config: read_uneven(config)))
        assert len(engine.weight("model.layers.1.mlp.up_proj.weight")) == 11


def read_uneven(config):
    """No published model: every layer has other heads and another MLP, and q, k and v are stored as one matrix."""
    norm = common.read_norm(config)
    layers = []
    for heads, kv_heads, head_dim, width in [(6, 3, 4, 37), (4, 1, 8, 11), (4, 4, 6, 20), (8, 2, 2, 5)]:
        turns = Rope(common.rope_frequencies(100.0, head_dim))
        attention = AttentionSpec(heads=heads, kv_heads=kv_heads, head_dim=head_dim, scale=0.5, rope=turns)
        layers.append(common.pre_norm_layer(attention, replace(common.read_mlp(config), width=width), norm))
    return common.read_decoder(config, layers, norm, replace(common.DECODER_NAMES, qkv=("self_attn.qkv_proj",)))


def test_layers_of_different_shapes_take_the_same_step_on_any_layout(bench):
    settings = {"model.init": "random", "model.config": {"initializer_range": 0.2}, "optim.name": "sgd", "optim.lr": 1}
    runs = [bench.train(settings | {"model.family": UNEVEN, "parallel.tp": world}, world) for world in (1, 4)]
    assert_same_weights(runs[0] / "final", runs[1] / "final", atol=1e-6)


def test_a_layout_must_fit_the_smallest_layer(zoo):
    spec = open_model(str(zoo()), None, "model.path", family=UNEVEN).spec
    assert layout_error(4, 4, 1, 1, 1, {"model": spec}) is None
    assert "only 4 attention heads" in layout_error(5, 5, 1, 1, 1, {"model": spec})


@pytest.mark.parametrize(
    ("body", "model_type", "message"),
    [
        ("return config.no_such_key", "llama", "failed on a llama: AttributeError"),
        ("return {}", "llama", "must return a ModelSpec, not a dict"),
        ("common.require(config, 'hidden_act', 'relu')", "llama", "hidden_act='silu' is not supported"),
        ("pass", "unheard_of", "AutoConfig.register"),
        ("not Python at all", "llama", "cannot import"),
    ],
)
def test_a_faulty_family_is_refused_by_name(tmp_path, zoo, body, model_type, message):
    file = tmp_path / "family.py"
    file.write_text(f"from stillhouse.core.model.families import common\n\ndef read(config):\n    {body}\n")
    config = json.loads((zoo() / "config.json").read_text()) | {"model_type": model_type}
    assert message in refusal(read_spec, config, "config.json", f"{file}:read")
