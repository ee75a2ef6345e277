"""Samples that share prefixes are computed as trees, and give the gradients of the separate samples."""

import random

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from stillhouse.core.api import Engine, Model, Teacher, open_mesh
from stillhouse.core.model.flops import Flops
from stillhouse.kernels import matmul
from stillhouse.kernels.gather import Gather
from stillhouse.tools.benchmarks.measure import peak_bytes
from tests.support.engines import as_samples, gradients_of, on_ranks
from tests.support.families import cases
from tests.support.gradients import their_gradients
from tests.support.oracle import grpo_terms, load_reference, reference_loss, target_logits
from tests.support.runs import ON_GPU, PROBE, assert_close_tensors, metric_rows, stored
from tests.support.tiny import token_rows, tree_rows

FAMILIES = sorted(name for name, case in cases().items() if case.shipped)
# Several micro-batches, in each of which the branches are gathered in several groups.
SMALL = {"train.micro_batch_tokens": 36}
HYBRID = "qwen3_5_moe_text"


@pytest.fixture
def mesh():
    with open_mesh(device="cpu") as mesh:
        yield mesh


def needed_prefixes(rows):
    """Each token that some target depends on, with all that comes before it."""
    ends = [max((place for place, label in enumerate(row["labels"]) if label != -100), default=0) for row in rows]
    return {tuple(row["input_ids"][: place + 1]) for row, end in zip(rows, ends, strict=True) for place in range(end)}


def answers_to_one_prompt(count, prompt, answer):
    rng = random.Random(0)
    shared = rng.choices(range(60), k=prompt)
    answers = [[number, *rng.choices(range(60), k=answer - 1)] for number in range(count)]
    return [{"input_ids": shared + ids, "labels": [-100] * prompt + ids} for ids in answers]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(bench, family):
    run = bench.check_parity(SMALL | {"model.path": bench.zoo(family)}, rows=tree_rows(), tolerance=1e-4)
    (row,) = metric_rows(run)
    assert row["computed_tokens"] < 0.6 * row["tokens"]


@pytest.mark.parametrize(
    ("family", "world", "settings"),
    [
        ("llama", 1, {"model.attention": "sdpa", "model.recompute": ["attn_up_proj", "attn_down_proj"]}),
        ("gpt_oss", 1, {"model.attention": "sdpa", "model.recompute": ["attn"]}),
        ("gemma2", 1, {"model.attention": "maths", "model.recompute": ["layer"], "model.activation_offloading": True}),
        (HYBRID, 1, {"model.recompute": ["attn", "attn_up_proj"], "model.activation_offloading": True}),
        ("llama", 2, {"parallel.zero": 3, "teacher.top_k": 8}),
        ("gemma4_text", 2, {"parallel.tp": 2}),
        ("lfm2", 2, {"parallel.cp": 2, "model.recompute": ["layer"]}),
        ("deepseek_v3", 2, {"parallel.pp": 2, "parallel.last_stage_layers": 0}),
        ("qwen3_5_text", 4, {"parallel": {"tp": 2, "cp": 2}, "model.recompute": ["attn_up_proj"], "teacher.top_k": 0}),
    ],
)
def test_layouts_and_memory_settings(bench, family, world, settings):
    teacher = {"teacher.path": bench.zoo("qwen3_moe")} if "teacher.top_k" in settings else {}
    settings = SMALL | {"model.path": bench.zoo(family)} | teacher | settings
    bench.check_parity(settings, world, tree_rows(1), tolerance=1e-4)


@pytest.mark.parametrize("top_k", [0, 8])
def test_a_teacher_that_transformers_runs(bench, top_k):
    teacher = {"teacher.path": bench.zoo("qwen3", 1), "teacher.engine": "transformers", "teacher.top_k": top_k}
    bench.check_parity(SMALL | teacher, rows=tree_rows(), tolerance=1e-4)


def test_evaluation(bench):
    metrics = bench.evaluate(SMALL | {"model.path": bench.zoo(), "data.val": bench.file(tree_rows())})
    expected = reference_loss(load_reference(bench.zoo()), tree_rows())
    assert metrics["val_loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_an_adapter(bench):
    adapter = bench.zoo.adapter(bench.zoo("qwen3"), use_dora=True)
    bench.check_parity(SMALL | {"model.path": bench.zoo("qwen3"), "model.lora.path": adapter}, rows=tree_rows())


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3", "gemma4_text", "lfm2", HYBRID])
def test_trees_on_the_gpu(bench, family):
    bench.check_parity(SMALL | ON_GPU | {"model.path": bench.zoo(family)}, rows=tree_rows(), tolerance=1e-3)


@pytest.mark.cuda
def test_a_step_on_trees_repeats_bit_for_bit_on_the_gpu(bench):
    settings = {"data.train": bench.file(answers_to_one_prompt(40, 100, 9)), "train.batch_size": 40}
    settings |= {"run.device": "cuda", "run.precision": "bf16", "model.attention": "triton"}
    first, second = (stored(bench.train(settings | PROBE | {"train.micro_batch_tokens": 999}) / "final") for _ in "ab")
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_gradients_of_many_copies_are_summed_in_fp32(device):
    """In bf16, a running sum of ones stops at 256."""
    x = torch.zeros(3, 2, 8, dtype=torch.bfloat16, device=device, requires_grad=True)
    Gather(torch.tensor([2, 0] + [2] * 1023, device=device), source_rows=3)(x).sum().backward()
    assert x.grad[:, 0, 0].tolist() == [1, 0, 1024]


def _hidden_and_router_losses(student, teacher, layout, shares):
    loss = {"hidden_weight": 0.5, "router_balance_weight": 0.3, "router_z_weight": 0.1}
    loss["terms"] = [{"name": "tests.support.terms:squared_mean", "weight": 0.1}]
    with open_mesh(device="cpu", **layout) as mesh:
        models = Model.from_pretrained(student, mesh), Teacher.from_pretrained(teacher, mesh, top_k=0)
        engine = Engine(*models, loss=loss, data={"share_prefixes": shares}, train={"micro_batch_tokens": 60})
        result = engine.forward_backward(as_samples(tree_rows()))
        return gradients_of(engine), result.metrics, engine.forward(as_samples(tree_rows())).logprobs


def test_the_terms_inside_the_model_count_a_shared_token_for_each_sample(zoo):
    folders = zoo("qwen3_moe"), zoo("qwen3_moe", seed=1)
    expected, separate, logprobs = _hidden_and_router_losses(*folders, {}, shares=False)
    found, metrics, shared_logprobs = on_ranks(4, _hidden_and_router_losses, *folders, {"tp": 2, "cp": 2}, True)[0]
    assert_close_tensors(found, expected, 1e-4)
    torch.testing.assert_close(shared_logprobs, logprobs)
    assert metrics.pop("computed_tokens") < 0.5 * separate.pop("computed_tokens")
    assert metrics == pytest.approx(separate, rel=1e-4)


def test_each_needed_token_is_computed_once(zoo, mesh):
    rows = tree_rows()
    metrics = Engine(Model.from_pretrained(zoo(), mesh)).forward_backward(as_samples(rows)).metrics
    assert metrics["tokens"] == sum(len(row["input_ids"]) for row in rows)
    assert metrics["computed_tokens"] == len(needed_prefixes(rows))

    separate = Engine(Model.from_pretrained(zoo(), mesh), data={"share_prefixes": False}).forward(as_samples(rows))
    assert separate.metrics["computed_tokens"] == sum(len(needed_prefixes([row])) for row in rows)


def test_the_cpus_automatic_size_lets_a_long_prefix_be_shared(zoo, mesh):
    engine = Engine(Model.from_pretrained(zoo(), mesh, max_seq_len=1200))
    assert engine.forward(as_samples(answers_to_one_prompt(6, 900, 101))).metrics["computed_tokens"] == 900 + 6 * 100


@pytest.mark.parametrize("rows", [answers_to_one_prompt(count, 40, 6) for count in (5, 1)], ids=["tree", "one sample"])
def test_mfu_counts_the_matmuls_that_ran(zoo, mesh, monkeypatch, rows):
    """The last layer's output projection and MLP run only on the tokens that predict a target."""
    monkeypatch.setattr(matmul, "PREFERS_ONEDNN", False)
    engine = Engine(Model.from_pretrained(zoo(), mesh))
    with FlopCounterMode(display=False) as counter:
        engine.forward(as_samples(rows))
    ((work, _, _),) = engine.last_work
    plan = work.plan
    rates = Flops.of(engine.model.spec)
    matrices = Flops(rates.per_token, rates.per_target, {}, rates.per_output, {})
    counted = matrices.count(plan.lengths, plan.target_counts.sum(), plan.shared, work.first_queries)
    assert counter.get_flop_counts()["Global"][torch.ops.aten.mm] == pytest.approx(counted, rel=0.02)
    assert counted < 0.97 * matrices.count(plan.lengths, plan.target_counts.sum(), plan.shared)


@pytest.mark.parametrize(
    ("family", "model"),
    [
        ("llama", {}),
        ("llama", {"recompute": ["layer"]}),
        ("llama", {"attention": "sdpa"}),
        ("qwen3_5_text", {}),
        ("qwen3_5_text", {"recompute": ["layer"]}),
    ],
)
def test_a_full_tree_needs_the_memory_of_a_full_pack_of_separate_samples(zoo, mesh, family, model):
    """Both have 400 tokens, most of which predict a target. The tree's branches have 5,000."""
    rows = answers_to_one_prompt(50, 96, 7)

    def peak(rows, shares):
        student = Model.from_pretrained(zoo(family, hidden_size=96), mesh, **model)
        engine = Engine(student, data={"share_prefixes": shares}, train={"micro_batch_tokens": 408})
        return peak_bytes(lambda: engine.forward_backward(as_samples(rows)), torch.device("cpu"))

    assert peak(rows, True) < 1.05 * peak([row | {"labels": row["input_ids"]} for row in rows], False)


def test_a_recompute_draws_the_same_dropout_masks_on_a_tree(bench):
    settings = SMALL | PROBE | {"data.train": bench.file(tree_rows()), "train.batch_size": 10}
    settings["model.dropout"] = {"attention": 0.2, "residual": 0.1}
    runs = [bench.train(settings | {"model.recompute": recompute}) for recompute in ([], ["layer"])]
    torch.testing.assert_close(*(stored(run / "final") for run in runs), atol=0, rtol=0)


def _grpo(folder, layout, advantages, loss):
    rows = answers_to_one_prompt(2, 9, 4) + token_rows(3)
    by_token = [[advantage] * len(row["input_ids"]) for row, advantage in zip(rows, advantages, strict=True)]
    sampler = [[-4.0] * len(row["input_ids"]) for row in rows]
    with open_mesh(device="cpu", **layout) as mesh:
        engine = Engine(Model.from_pretrained(folder, mesh), loss={"policy_weight": 1.0} | loss)
        engine.forward_backward(as_samples(rows, advantages=sampler, sampler_logprobs=sampler))
        engine.zero_grad()  # nothing of that call may stay in the buffers
        result = engine.forward_backward(as_samples(rows, advantages=by_token, sampler_logprobs=sampler))
        return rows, gradients_of(engine), result.metrics, engine.optim_step().skipped


def test_rollouts_without_an_advantage_are_left_out_and_still_count(zoo):
    advantages = [1.0, -1.0, 0.0, 0.0, 0.0]
    rows, gradients, metrics, _ = _grpo(zoo(), {}, advantages, {})
    model = load_reference(zoo())
    logits, labels = target_logits(model, rows)
    log_q = logits.log_softmax(1)[range(len(labels)), labels]
    counts = torch.tensor([sum(label != -100 for label in row["labels"]) for row in rows])
    surrogate, _ = grpo_terms(log_q, -4.0, torch.tensor(advantages).repeat_interleave(counts), log_q)
    surrogate.mean().backward()
    assert_close_tensors(gradients, their_gradients(model), 1e-4)
    assert (metrics["computed_tokens"], metrics["target_tokens"]) == (len(needed_prefixes(rows[:2])), len(labels))
    assert metrics["ce_loss"] == pytest.approx(reference_loss(model, rows[:2]).item(), rel=1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        {"grpo": {"kl_weight": 0.1}},
        {"ce_weight": 0.1},
        {"router_z_weight": 0.1},
        {"terms": [{"name": "tests.support.terms:squared_mean", "weight": 0.0}]},
    ],
    ids=str,
)
def test_they_are_computed_if_another_term_needs_them(zoo, loss):
    _, _, metrics, _ = _grpo(zoo("qwen3_moe"), {}, [0.0] * 5, loss)
    assert metrics["computed_tokens"] == metrics["tokens"] - 9


@pytest.mark.parametrize(("world", "layout"), [(1, {}), (4, {"pp": 2, "zero": 3})])
def test_a_step_without_any_advantage_computes_nothing_and_is_still_taken(zoo, world, layout):
    _, gradients, metrics, skipped = on_ranks(world, _grpo, zoo("qwen3_moe"), layout, [0.0] * 5, {})[0]
    assert not any(gradient.any() for gradient in gradients.values())
    assert (metrics["computed_tokens"], metrics["loss"], skipped) == (0, 0, False)
