"""The planner's memory against what runs really hold."""

import shlex
from dataclasses import replace

import pytest

from stillhouse.core.api import load_config
from stillhouse.core.build.models import join_mesh
from stillhouse.core.commands.plan import estimator_of, plan
from stillhouse.core.planning.layout import Layout
from stillhouse.core.run.stages import plan_stages
from stillhouse.core.utils.gpu_specs import DEVICES
from stillhouse.tools.benchmarks.jobs import start_stage
from stillhouse.tools.benchmarks.measure import peak_bytes
from tests.support.commands import command
from tests.support.ranks import run_ranks
from tests.support.runs import refusal

SMALL = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 8, "head_dim": 16, "vocab_size": 500}
SMALL |= {"num_key_value_heads": 2}
LARGE = {"model.path": "llama-3-8b", "teacher.path": "llama-3-70b", "model.init": "random", "teacher.init": "random"}


def _peak_of_a_real_step(path):
    (stage,) = plan_stages(load_config(path))

    def work():
        started = start_stage(stage, mesh)
        started.step()
        if stage.inputs.config.optim.name == "muon":  # its momentum is made at the end of the first step
            started.step()
        started.engine.optimizer.buffers.wait()  # a transfer that ends after the profiler has can crash it

    with join_mesh(stage.inputs) as mesh:
        return peak_bytes(work, mesh.device)


@pytest.mark.parametrize(
    ("family", "world", "parallel", "more"),
    [
        ("llama", 1, {}, {}),
        ("qwen3", 1, {}, {"model.recompute": ["layer"], "teacher.top_k": 0}),
        ("llama", 1, {}, {"model.recompute": ["norm", "mlp"], "model.lora.rank": 4}),
        ("qwen3", 8, {"tp": 2, "pp": 2}, {"model.recompute": ["norm", "mlp_act"], "teacher.top_k": 16}),
        ("llama", 1, {}, {"optim.name": "muon", "train.micro_batch_tokens": 128, "train.batch_size": 2}),
        (
            "llama",
            1,
            {},
            {
                "model.quantize_aware": "int4",
                "model.calibration_samples": 1,
                "train.micro_batch_tokens": 128,
                "train.batch_size": 2,
            },
        ),
        ("mixtral", 2, {"ep": 2}, {}),
        ("mixtral", 4, {"ep": 2, "cp": 2, "zero": 3}, {"train.batch_size": 8}),
    ],
)
def test_within_a_tenth_of_a_real_runs_peak(bench, family, world, parallel, more):
    rows = [{"input_ids": [(7 * n + i * i) % 500 for i in range(128)]} for n in range(16)]
    settings = {"model.path": bench.zoo(family, **SMALL), "model.max_seq_len": 128, "data.train": bench.file(rows)}
    settings |= {"train.batch_size": 16, "train.micro_batch_tokens": 512}
    settings |= {"parallel": parallel, "run.peak_tflops": 1} | more
    path = bench.config(settings | ({"teacher.path": bench.zoo("mistral", **SMALL)} if "teacher.top_k" in more else {}))
    config = load_config(path)
    planned = sum(estimator_of(config).fullest_stage(Layout.of(config, world)).values())
    assert planned == pytest.approx(max(run_ranks(world, _peak_of_a_real_step, path)), rel=0.1)


def test_a_mapped_optimizer_is_planned_with_its_owners_copies(bench):
    def planned(name):
        config = load_config(bench.config({"model.path": bench.zoo(**SMALL), "optim.name": name}))
        return estimator_of(config).resident_bytes(Layout.of(config, 2), 0)["optimizer"]

    adamw = planned("adamw")
    assert planned("muon") == pytest.approx(adamw)  # one moment, and the copy
    assert planned("my.py:function") == pytest.approx(1.5 * adamw)


def test_the_printed_command_is_a_layout_that_trains(bench, capsys):
    path = bench.config({"model.path": bench.zoo("mixtral"), "teacher.path": bench.zoo(), "model.max_seq_len": 20})
    command("plan", path, "--gpus", 4, "--memory", 0.0004)
    lines = capsys.readouterr().out.splitlines()
    assert "bubble" in lines[2] and lines[-1].startswith(
        f"torchrun --nproc-per-node 4 -m stillhouse.tools.train {path} "
    )
    run_ranks(4, command, "train", *shlex.split(lines[-1])[5:])


def test_when_nothing_fits_it_says_what_would():
    overrides = [f"{key}={value}" for key, value in LARGE.items()] + ["model.tokenizer=null"]
    *_, cures = refusal(plan, "quickstart", overrides, 2, 8, 80).partition("would: ")
    assert "--gpus 4" in cures.split("; ") and plan("quickstart", overrides, 4, 8, 80)[0]
    assert plan("quickstart", overrides, 2, 8, float(cures.split("; ")[0].removeprefix("--memory ")))[0]


def test_offloading_is_planned_only_where_the_host_has_room():
    overrides = ["model.path=qwen3-1.7b", "model.init=random", "model.tokenizer=null", "teacher.path=null"]
    overrides += ["model.max_seq_len=131072"]
    (row,) = plan("quickstart", overrides, 1, 8, 55).rows
    assert row["recompute"] == "layer offload"
    assert float(row["pinned"]) == 28 * 131072 * 2048 * 2 / 2**30  # each layer's input, in bf16
    small_host = replace(DEVICES["h100"], host_memory=10)
    assert "; --host-memory 20;" in refusal(plan, "quickstart", overrides, 1, 8, 55, small_host)


def test_the_moe_teacher_recipe_is_what_the_planner_chooses():
    shapes = ["model.path=qwen3-1.7b", "teacher.path=qwen3-30b-a3b", "model.init=random", "teacher.init=random"]
    chosen = shlex.split(plan("moe-teacher", shapes, 8, 8, 79)[1])[6:]
    assert load_config("moe-teacher", chosen) == load_config("moe-teacher", shapes)
