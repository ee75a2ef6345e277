"""The planner's memory against dry runs of real steps, at the widths of large models."""

import json

import pytest

from stillhouse.core.api import load_config
from stillhouse.core.commands.plan import plan
from stillhouse.core.config.loading import make_config
from stillhouse.tools.benchmarks.fit import compare
from tests.support.ranks import run_ranks
from tests.support.runs import refusal

LLAMA = {"model_type": "llama", "vocab_size": 128_256, "num_key_value_heads": 8, "max_position_embeddings": 131_072}
LLAMA_8B = LLAMA | {"hidden_size": 4096, "intermediate_size": 14_336, "num_attention_heads": 32}
LLAMA_70B = LLAMA | {"hidden_size": 8192, "intermediate_size": 28_672, "num_attention_heads": 64}
ZERO_3 = {"parallel.zero": 3, "teacher.parallel.zero": 3}


@pytest.fixture
def shapes(tmp_path):
    """Settings for both models, with two layers each: the time of a dry run goes by the layers."""
    settings = {"model.init": "random", "teacher.init": "random"}
    for section, sizes in (("model", LLAMA_8B), ("teacher", LLAMA_70B)):
        (tmp_path / section).mkdir()
        (tmp_path / section / "config.json").write_text(json.dumps(sizes | {"num_hidden_layers": 2}))
        settings[f"{section}.path"] = str(tmp_path / section)
    return settings


def _rows(config, gpus):
    return list(compare(config, gpus))


@pytest.mark.parametrize(
    ("length", "settings"),
    [
        (32_768, ZERO_3 | {"parallel.cp": 4}),
        (512, ZERO_3 | {"teacher.top_k": 0}),
        (16_384, {"parallel.cp": 2, "parallel.tp": 2, "parallel.pp": 2, "teacher.parallel.tp": 8}),
        (4096, {"teacher.path": "self", "teacher.init": "pretrained", "teacher.ema": 0.9, "parallel.zero": 3}),
        (16_384, ZERO_3 | {"parallel.cp": 2, "loss.hidden_weight": 1.0, "model.recompute": ["layer"]}),
        (16_384, ZERO_3 | {"model.lora.rank": 16}),
    ],
    ids=["activations", "gathered weights", "pipeline", "average", "layer states", "teacher's pass"],
)
def test_the_planner_is_within_a_tenth_of_a_dry_run(shapes, length, settings):
    config = make_config(shapes | {"model.max_seq_len": length, "train.batch_size": 2, "data.train": "-"} | settings)
    (rows,) = run_ranks(1, _rows, config, 16)
    assert [row["ratio"] for row in rows] == pytest.approx([1] * config.parallel.pp, rel=0.1)


def test_every_teacher_is_counted(shapes):
    teachers = {"large": {"path": shapes["teacher.path"], "init": "random", "parallel": {"zero": 3}}}
    teachers["small"] = {"path": shapes["model.path"], "init": "random"}
    settings = {"model.path": shapes["model.path"], "model.init": "random", "model.max_seq_len": 512}
    config = make_config(settings | {"teachers": teachers, "train.batch_size": 2, "data.train": "-"})
    ((row,),) = run_ranks(1, _rows, config, 16)
    assert row["ratio"] == pytest.approx(1, rel=0.1)


def test_the_long_traces_recipe_is_among_the_planners_fastest():
    sizes = ["model.path=llama-3-8b", "teacher.path=llama-3-70b", "model.init=random", "teacher.init=random"]
    parallel = load_config("long-traces", sizes).parallel
    layout = {"tp": parallel.tp, "cp": parallel.cp, "pp": str(parallel.pp), "zero": parallel.zero}
    (row,) = [row for row in plan("long-traces", sizes, 16, 8, 79).rows if row.items() >= layout.items()]
    assert (row["teacher tp, ep"], row["teacher zero"], row["recompute"]) == ("1, 1", 3, "")
    assert float(row["cost"]) <= 1.02


def test_a_job_that_needs_values_is_refused():
    assert "no stages, rollouts" in refusal(_rows, load_config("on-policy"), 2)
