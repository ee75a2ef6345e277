"""`loss.hidden_weight`, against transformers' hidden states."""

import pytest
import torch
import torch.nn.functional as F

from stillhouse.core.api import load_config
from stillhouse.core.build.inputs import read_inputs
from stillhouse.core.pruning.record import read_record
from tests.support.commands import command
from tests.support.oracle import load_reference, reference_loss
from tests.support.ranks import run_ranks
from tests.support.runs import (
    PROBE,
    PROBE_LR,
    assert_same_weights,
    metric_rows,
    refusal,
    stored,
    train_file,
    whole_tensors,
)
from tests.support.tiny import token_rows

ROWS = token_rows()
WEIGHT = 3.0
PAIRS = [[0, 4], [1, 0], [3, 5]]  # across pipeline stages in both directions, and within one


@pytest.fixture
def settings(zoo, bench):
    return {
        "teacher.path": zoo("qwen3", 1, hidden_size=32, num_hidden_layers=6),
        "teacher.top_k": 0,
        "loss.hidden_weight": WEIGHT,
        "loss.hidden_layers": PAIRS,
        "data.train": bench.file(ROWS),
    }


def layer_outputs(model):
    """`[layers, targets, hidden]`. transformers' own last entry has passed the final norm, so it is taken by a hook."""
    last = []
    hook = model.get_decoder().layers[-1].register_forward_hook(lambda _, args, out: last.append(out))
    by_row = []
    for row in ROWS:
        states = model(torch.tensor([row["input_ids"]]), output_hidden_states=True).hidden_states
        by_row.append(torch.cat([*states[1:-1], last.pop()])[:, :-1][:, torch.tensor(row["labels"][1:]) != -100])
    hook.remove()
    return torch.cat(by_row, 1)


def hidden_loss(student, teacher, pairs, projections):
    ours = layer_outputs(student)
    theirs = layer_outputs(teacher).detach()
    projected = [ours[layer] @ projections[layer].T if projections else ours[layer] for layer, _ in pairs]
    return 1 - F.cosine_similarity(torch.cat(projected), torch.cat([theirs[layer] for _, layer in pairs])).mean()


def plan_of(path):
    return read_inputs(load_config(path), ["train"]).hidden_loss


def assert_gradients_match(run, path, student, teacher, pairs):
    """`run` took one step under `PROBE`."""
    before = {name: tensor.read_rows().requires_grad_() for name, tensor in plan_of(path).projections(None).items()}
    student.zero_grad()
    hidden = hidden_loss(student, teacher, pairs, dict(zip(dict(pairs), before.values(), strict=False)))
    loss = reference_loss(student, ROWS, teacher) + WEIGHT * hidden
    loss.backward()
    (row,) = metric_rows(run)
    assert (row["hidden_loss"], row["loss"]) == pytest.approx((hidden.item(), loss.item()), rel=2e-5)

    after = whole_tensors(run / "checkpoints/step-1") | dict(load_reference(run / "final").named_parameters())
    for name, weight in [*before.items(), *student.named_parameters()]:
        if weight.grad is not None:
            assert ((weight - after[name]) / PROBE_LR - weight.grad).norm() <= 5e-5 * weight.grad.norm(), name
    assert not [name for name in stored(run / "final") if "hidden_loss" in name]


def train_all(*paths):
    for path in paths:
        train_file(path)


def test_gradients_are_transformers_on_every_layout(zoo, bench, settings):
    layouts = [
        {"parallel.tp": 2, "parallel.pp": 2, "teacher.parallel.tp": 1, "model.recompute": ["layer"]},
        {"parallel.pp": 2, "parallel.virtual_stages": 2, "parallel.zero": 3, "teacher.parallel.tp": 2},
        {"parallel.tp": 2, "parallel.sequence_parallel": False, "model.recompute": ["norm", "attn_down_proj", "mlp"]},
    ]
    paths = [bench.config(settings | PROBE | layout) for layout in layouts]
    run_ranks(4, train_all, *paths)
    student = load_reference(zoo())
    teacher = load_reference(settings["teacher.path"])
    alone = bench.config(settings | PROBE)
    train_file(alone)
    for path in [alone, *paths]:
        assert_gradients_match(bench.folder / load_config(path).run.dir, alone, student, teacher, PAIRS)


def test_the_projections_train_beside_an_adapter(zoo, bench, settings):
    adapter = zoo.adapter(zoo())
    settings |= PROBE | {"model.lora.path": adapter}
    teacher = load_reference(settings["teacher.path"])
    assert_gradients_match(bench.train(settings), bench.config(settings), load_reference(adapter), teacher, PAIRS)


def test_equal_widths_need_no_projection_and_layers_pair_by_depth(zoo, bench, settings):
    settings |= PROBE | {"teacher.path": zoo("qwen3", 1, num_hidden_layers=6), "loss.hidden_layers": []}
    path = bench.config(settings)
    assert not plan_of(path).projections(None)
    pairs = [[0, 1], [1, 2], [2, 4], [3, 5]]
    teacher = load_reference(settings["teacher.path"])
    assert_gradients_match(bench.train(settings), path, load_reference(zoo()), teacher, pairs)


def test_a_run_goes_on_with_its_projections_on_another_layout(bench, settings):
    settings |= {"optim.lr": 0.01, "optim.eps": 1e-3, "train.steps": 3, "train.save_every": 1, "train.keep_last": 3}
    whole = bench.train(settings)
    layout = {"parallel.pp": 2, "run.branch_from": whole / "checkpoints/step-1"}
    branch = bench.train(settings | layout, world=2)
    assert_same_weights(whole / "final", branch / "final", atol=1e-5)
    first, second = (whole_tensors(run / "checkpoints/step-3") for run in (whole, branch))
    names = [name for name in first if "hidden_loss/" in name]
    assert len(names) == 3 * len(PAIRS)  # with both moments
    for name in names:
        torch.testing.assert_close(second[name], first[name], atol=1e-5, rtol=1e-4)


def test_a_pruned_student_is_compared_with_what_it_was_cut_from(zoo, bench, settings, tmp_path):
    teacher = settings["teacher.path"]
    pruned = tmp_path / "pruned"
    command("prune", teacher, pruned, "--data", settings["data.train"], "--layers", 3, "--hidden", 20, "run.device=cpu")
    record = read_record(pruned)
    plan = plan_of(bench.config(settings | {"model.path": pruned, "loss.hidden_layers": [0, -1]}))
    assert plan.pairs == [(0, record.kept_layers[1] - 1), (2, 5)]
    for projection in plan.projections(None).values():
        assert torch.equal(projection.read_rows(), torch.eye(32)[:, record.kept_hidden])


def test_rollouts_have_it_too(bench, settings):
    rollouts = {"rollout.mode": "colocated", "rollout.max_new_tokens": 3, "loss.gold_ce_weight": 1.0, "train.steps": 1}
    (row,) = metric_rows(bench.train(settings | rollouts))
    assert 0 < row["hidden_loss"] < 2
    assert row["loss"] == pytest.approx(row["kd_loss"] + row["gold_ce_loss"] + WEIGHT * row["hidden_loss"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher.path": None, "teacher.top_k": None}, "there is no teacher"),
        ({"teacher.cache": "cache", "teacher.top_k": None}, "teacher.cache holds only"),
        ({"teacher.url": "http://127.0.0.1:1", "teacher.top_k": None}, "teacher.url"),
        ({"teacher.engine": "transformers"}, "teacher.engine=transformers"),
        ({"teacher.system": "Be brief."}, "teacher.system"),
        ({"rollout.mode": "async", "teacher.top_k": None}, "the actors have the teacher"),
        ({"loss.hidden_weight": 0}, "loss.hidden_layers needs loss.hidden_weight"),
        ({"loss.hidden_layers": [[1, 2, 3]]}, "neither a student's layer"),
    ],
)
def test_configs_without_meaning_are_refused(bench, settings, changes, message):
    assert message in refusal(load_config, bench.config(settings | changes))


@pytest.mark.parametrize(("layers", "message"), [([[0, 6]], "the teacher has no layer 6"), ([3, -1], "layer 3 twice")])
def test_layers_that_cannot_be_paired_are_refused(bench, settings, layers, message):
    assert message in bench.refused(settings | {"loss.hidden_layers": layers})
