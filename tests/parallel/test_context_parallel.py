"""Context parallelism changes no result and cannot deadlock. `test_draws.py` has the longer runs."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from stillhouse.core.model.batch import TargetShare
from stillhouse.parallel.groups import Group
from tests.core.model.test_vision import pictured
from tests.support.oracle import load_reference, reference_loss
from tests.support.replaying_bench import ReplayingWorkbench
from tests.support.runs import PROBE, assert_same_weights, assert_step_matches, metric_rows
from tests.support.tiny import token_rows

SGD = {"optim.name": "sgd", "optim.lr": 0.1, "run.export_dtype": "fp32"}
TIMED = ("seconds", "per_second", "mfu", "memory", "per_pass")
SHORT_ROW = {"input_ids": [5, 6], "labels": [-100, 6]}  # fewer tokens, and fewer targets, than there are ranks


@pytest.fixture
def bench(bench):
    """Its runs on several ranks are also replayed under NCCL's rules, and must have exchanged heads."""
    return ReplayingWorkbench(bench.folder, bench.zoo, expected=("cp", "all_to_all"))


def assert_equals_one_process(bench, settings, layout, world):
    alone = bench.train(SGD | settings)
    split = bench.train(SGD | settings | layout, world)
    assert_same_weights(split / "final", alone / "final", atol=2e-6)
    for found, expected in zip(metric_rows(split, "step"), metric_rows(alone, "step"), strict=True):
        expected = {name: value for name, value in expected.items() if not any(part in name for part in TIMED)}
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_a_rank_without_a_head_sinks_windows_and_a_recomputed_exchange(bench):
    model = bench.zoo("gpt_oss", num_attention_heads=2, num_key_value_heads=1)
    settings = {"model.path": model, "model.recompute": ["attn_up_proj", "mlp"]}
    bench.check_parity(settings | {"parallel.cp": 3, "data.packing": False}, 3, [*token_rows(2), SHORT_ROW])


def test_the_delta_rule_when_its_convolution_reaches_over_several_ranks(bench):
    settings = {"model.path": bench.zoo("qwen3_5_text"), "parallel.cp": 3, "data.packing": False}
    five_tokens = {"input_ids": [5, 6, 7, 8, 9], "labels": [-100, 6, 7, 8, 9]}
    bench.check_parity(settings, 3, [*token_rows(1), five_tokens], tolerance=5e-5)


def test_sequence_parallelism_zero_3_and_an_exact_teacher_on_a_layout_of_its_own(bench):
    teacher = {"teacher.path": bench.zoo(seed=1), "teacher.top_k": 0, "teacher.parallel.tp": 1}
    bench.check_parity(teacher | {"parallel.cp": 2, "parallel.tp": 2, "parallel.zero": 3}, 4, token_rows(3))


def test_images_that_lie_on_two_ranks(bench):
    settings, rows = pictured(bench, family="qwen3_vl")
    run = bench.train(settings | PROBE | {"parallel.cp": 2, "train.batch_size": len(rows)}, 2)
    model = load_reference(settings["model.path"])
    assert_step_matches(run, model, reference_loss(model, rows))


def test_router_losses_and_the_selection_bias_go_by_whole_documents(bench):
    settings = {"model.path": bench.zoo("deepseek_v3"), "train.steps": 2, "train.batch_size": 3}
    settings |= {"loss.router_balance_weight": 0.5, "loss.router_z_weight": 0.1, "loss.router_bias_rate": 0.01}
    assert_equals_one_process(bench, settings, {"parallel.cp": 2, "parallel.ep": 2}, 2)


def test_dropout_draws_the_masks_of_one_process(bench):
    settings = {"model.path": bench.zoo("gpt2"), "model.dropout": {"embedding": 0.2, "attention": 0.2, "residual": 0.2}}
    settings |= {"model.lora.rank": 2, "model.lora.dropout": 0.2, "model.recompute": ["attn"]}
    assert_equals_one_process(bench, settings | {"train.steps": 2, "train.batch_size": 3}, {"parallel.cp": 2}, 2)


def test_a_term_that_sees_whole_samples_the_hidden_state_loss_and_evaluation(bench):
    rows = bench.file([*token_rows(2), SHORT_ROW])
    settings = {"data.train": rows, "data.val": rows, "data.packing": False, "train.batch_size": 3}
    settings |= {"teacher.path": bench.zoo(seed=1), "teacher.top_k": 8, "loss.hidden_weight": 1.0}
    settings |= {"loss.terms": [{"name": "tests.support.terms:squared_mean", "weight": 0.01}]}
    assert_equals_one_process(bench, settings, {"parallel.cp": 2}, 2)


def test_targets_after_a_long_prompt_are_spread_over_all_ranks():
    share = TargetShare.of(np.full(10, 3), SimpleNamespace(cp=Group((0, 1, 2, 3)), device=torch.device("cpu")))
    assert (share.sent, share.received) == ([0, 0, 0, 0], [0, 0, 0, 3])
    assert [len(targets) for targets in share.scored] == [3, 3, 2, 2]


def test_a_degree_that_does_not_divide_the_world_is_refused(bench):
    message = bench.refused({"parallel.cp": 2})
    assert "tp × pp × cp = 2 does not divide the world size of 1" in message
    assert "--nproc-per-node 2" in message
