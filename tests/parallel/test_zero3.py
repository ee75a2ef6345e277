"""ZeRO-3 changes no result, cannot deadlock, and keeps only two units whole. `test_draws.py` has the longer runs."""

import gc
import json
import shutil
import weakref
from pathlib import Path
from unittest.mock import Mock

import pytest

from stillhouse.core.api import load_config, train
from stillhouse.core.optim import loss_scaler
from stillhouse.parallel.zero import buckets
from tests.core.model.test_vision import pictured
from tests.support.oracle import load_reference, reference_loss
from tests.support.ranks import run_ranks
from tests.support.replaying_bench import ReplayingWorkbench
from tests.support.runs import PROBE, assert_same_weights, assert_step_matches, metric_rows
from tests.support.tiny import token_rows

ZERO_3 = {"parallel.zero": 3}
FORMAT_1 = Path(__file__).parents[1] / "core/checkpoint/format-1"


@pytest.fixture
def bench(bench):
    """Its runs on several ranks are also replayed under NCCL's rules, and must have gathered weights."""
    return ReplayingWorkbench(bench.folder, bench.zoo, expected=("dp", "all_gather"))


def test_tensor_parallel_replicas_a_sharded_teacher_recompute_and_offload(bench):
    models = {"model.path": bench.zoo("gemma2", num_key_value_heads=1), "teacher.path": bench.zoo(seed=1)}
    teacher = {"teacher.parallel.zero": 3, "teacher.top_k": 0, "teacher.parallel.micro_batch_tokens": 20}
    memory = {"model.recompute": ["norm", "attn_up_proj", "mlp"], "model.activation_offloading": True}
    bench.check_parity(models | teacher | memory | ZERO_3 | {"parallel.tp": 2}, 4)


def test_an_interleaved_pipeline_with_a_tied_head_and_unequal_numbers_of_micro_batches(bench):
    layout = {"parallel.pp": 2, "parallel.virtual_stages": 2, "data.packing": False}
    bench.check_parity(ZERO_3 | layout | {"model.recompute": ["layer"]}, 4, token_rows(5))


def test_experts_are_sharded_over_the_ranks_that_hold_them(bench):
    bench.check_parity(ZERO_3 | {"model.path": bench.zoo("qwen3_moe"), "parallel.ep": 2}, 4, token_rows(3))


def test_frozen_layers_and_ranks_with_no_samples_or_no_targets(bench):
    rows = [*token_rows(1), {"input_ids": [5, 6, 7], "labels": [-100] * 3}]
    freeze = {"model.freeze": {"vocab": True, "all_but_last_n_layers": 2, "patterns": ["k_proj"]}}
    bench.check_parity(ZERO_3 | freeze, 3, rows, frozen=r"embed_tokens|layers\.[01]\.|k_proj")


def test_ranks_without_images_gather_and_reduce_the_vision_encoder_in_step(bench):
    settings, rows = pictured(bench)
    run = bench.train(settings | PROBE | ZERO_3 | {"parallel.tp": 2, "train.batch_size": len(rows)}, 4)
    model = load_reference(settings["model.path"])
    assert_step_matches(run, model, reference_loss(model, rows))


def test_a_quantized_base_samples_and_trains_as_in_one_process(bench):
    """Three prompts for two ranks, whose answers end at different times."""
    settings = {"model.lora.path": bench.zoo.adapter(bench.zoo()), "model.quantize": "nf4"}
    settings |= {"teacher.path": bench.zoo(seed=1), "train.steps": 2, "train.batch_size": 3, "optim.name": "sgd"}
    settings |= {"rollout.mode": "colocated", "rollout.max_new_tokens": 5, "rollout.stop_tokens": list(range(7, 20))}
    settings |= {"optim.lr": 0.1, "run.export_dtype": "fp32"}
    alone = bench.train(settings)
    sharded = bench.train(settings | ZERO_3 | {"teacher.parallel.zero": 3}, 2)
    assert_same_weights(sharded / "final", alone / "final", atol=1e-6)


def test_each_stage_shards_what_it_trains_and_what_it_freezes(bench):
    last_layer_only = {"name": "top", "steps": 1, "overrides": {"model.freeze.all_but_last_n_layers": 1}}
    settings = {"stages": [last_layer_only, {"name": "all", "steps": 1}], "run.export_dtype": "fp32"}
    settings |= {"optim.name": "sgd", "optim.lr": 0.1}
    assert_same_weights(bench.train(settings | ZERO_3, 2) / "final", bench.train(settings) / "final", atol=1e-6)


def _train_from_an_overflowing_scale(configs):
    loss_scaler.INITIAL_FP16_SCALE = 2.0**18
    for config in configs:
        train(config)


def test_fp16_skips_and_scales_as_under_zero_1(bench):
    """With two ranks and one micro-batch each, both stages add the same numbers in the same order."""
    settings = {"run.precision": "fp16", "train.steps": 5, "train.batch_size": 2, "optim.lr": 1e-3}
    configs = [load_config(bench.config(settings | {"parallel.zero": zero})) for zero in (1, 3)]
    run_ranks(2, _train_from_an_overflowing_scale, configs)
    whole, sharded = (Path(config.run.dir) for config in configs)
    steps = [[(row["loss"], row["skipped"], row["loss_scale"]) for row in metric_rows(run)] for run in (whole, sharded)]
    assert steps[0] == steps[1]
    assert {skipped for _, skipped, _ in steps[0]} == {True, False}
    assert_same_weights(sharded / "final", whole / "final")


def test_a_format_1_checkpoint_resumes(tmp_path, monkeypatch):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    run_ranks(2, train, load_config("resume.yaml", ["parallel.zero=3"]))
    expected = json.loads(Path("expected-losses.json").read_text())
    assert [row["loss"] for row in metric_rows("run")] == pytest.approx(expected, rel=1e-5)


def _most_whole_buckets(config):
    """For gathered weights, and for gradients that have set out: the most buckets that were in memory at once."""
    gc.disable()  # so that a reference cycle would count
    most = {}

    def watch(name):
        collective = getattr(buckets, name)
        alive = weakref.WeakSet()

        def watched(output, given, **options):
            alive.add(output.untyped_storage())
            most[name] = max(most.get(name, 0), len(alive))
            # On copies, since gloo's threads let go of their tensors when they please.
            result = output.clone()
            transfer = collective(result, given.clone(), **options)
            transfer.wait()
            output.copy_(result)
            return Mock()

        setattr(buckets, name, watched)

    watch("all_gather_into")
    watch("reduce_scatter_into")
    train(config)
    return most


def test_only_two_units_are_whole_through_training_sampling_saving_and_export(bench):
    settings = {"model.path": bench.zoo("mistral"), "data.val": bench.file(token_rows(3))}
    settings |= {"eval.show_samples": 1, "eval.max_new_tokens": 2, "train.steps": 2}
    for most in run_ranks(2, _most_whole_buckets, load_config(bench.config(settings | ZERO_3))):
        assert most == {"all_gather_into": 2, "reduce_scatter_into": 1}
