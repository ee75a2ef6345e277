"""`loss.terms`, through the config, against the same functions on transformers' logits."""

import logging

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stillhouse.core.api import load_config
from stillhouse.core.commands.cache import fill_cache
from stillhouse.kernels.head import vocabulary
from stillhouse.tools.benchmarks.jobs import start_job
from tests.support import terms
from tests.support.oracle import load_reference, outcomes, reference_loss, relative_error, target_logits
from tests.support.ranks import run_ranks
from tests.support.runs import ON_GPU, assert_same_weights, metric_rows, stored, train_file
from tests.support.tiny import token_rows

SGD = {"optim.name": "sgd", "optim.lr": 0.02, "optim.schedule": "constant", "optim.max_grad_norm": 0}
WEIGHTS = {"focal": 0.5, "total_variation": 2.0, "squared_mean": 0.01, "drift": 0.3}
BATCH = 4


def named(weights):
    return [{"name": f"tests.support.terms:{name}", "weight": weight} for name, weight in weights.items()]


def label_logprobs(model, rows):
    logits, labels = target_logits(model, rows)
    return logits.double().log_softmax(1)[range(len(labels)), labels]


def plain_terms(model, start, teacher, rows):
    """Each term's mean, and the focal term's metric."""
    logprobs = label_logprobs(model, rows)
    p = (target_logits(teacher, rows)[0].detach().double() / 2).softmax(1)
    q = (target_logits(model, rows)[0].double() / 2).softmax(1)
    student_topk, teacher_topk = (outcomes(side, p.topk(5).indices, "bucket").log() for side in (q, p))
    counts = torch.tensor([sum(label != -100 for label in row["labels"][1:]) for row in rows])
    focal, metrics = terms.focal(logprobs)
    losses = {
        "focal": focal,
        "total_variation": terms.total_variation(student_topk, teacher_topk),
        "squared_mean": terms.squared_mean(logprobs, torch.arange(len(rows)).repeat_interleave(counts)),
        "drift": terms.drift(logprobs, label_logprobs(start, rows).detach()),
    }
    return {name: loss.mean() for name, loss in losses.items()}, metrics["label_probability"].mean()


def _train_with_chunks_of(rows, path):
    vocabulary.CHUNK_ROWS.update(cpu=rows, cuda=rows)
    train_file(path)


@pytest.mark.parametrize(
    ("world", "layout", "chunk_rows"),
    [
        (1, {}, 512),
        (1, {"train.micro_batch_tokens": 100}, 6),  # some samples share a chunk, and some exceed one
        (8, {"parallel.tp": 2, "parallel.pp": 2, "teacher.parallel.tp": 1}, 6),
        pytest.param(1, ON_GPU, 6, marks=pytest.mark.cuda),
    ],
)
def test_three_steps_of_four_terms_beside_the_built_in_ones(bench, world, layout, chunk_rows):
    rows = token_rows(3 * BATCH)
    built_in = {"kd_weight": 0.4, "ce_weight": 0.2, "temperature": 2.0}
    settings = {"data.train": bench.file(rows), "data.val": bench.file(rows[:BATCH]), "train.batch_size": BATCH}
    settings |= {"teacher.path": bench.zoo(seed=1), "teacher.top_k": 5, "loss": built_in | {"terms": named(WEIGHTS)}}
    path = bench.config(settings | SGD | layout | {"run.dir": bench.folder / "run"})
    run_ranks(world, _train_with_chunks_of, chunk_rows, path)

    model, start, teacher = (load_reference(folder) for folder in (bench.zoo(), bench.zoo(), bench.zoo(seed=1)))
    optimizer = torch.optim.SGD(model.parameters(), SGD["optim.lr"])
    tolerance = 1e-3 if "run.device" in layout else 1e-4
    logged = metric_rows(bench.folder / "run") + metric_rows(bench.folder / "run", "val_loss")
    steps = [("", rows[first : first + BATCH]) for first in range(0, len(rows), BATCH)] + [("val_", rows[:BATCH])]
    for row, (prefix, batch) in zip(logged, steps, strict=True):
        means, probability = plain_terms(model, start, teacher, batch)
        loss = reference_loss(model, batch, teacher, 5, **built_in) + sum(WEIGHTS[n] * means[n] for n in WEIGHTS)
        expected = {f"{name}_loss": mean.item() for name, mean in means.items()}
        expected |= {"loss": loss.item(), "label_probability": probability.item(), "one": 1.0}
        assert {name: row[prefix + name] for name in expected} == pytest.approx(expected, rel=tolerance, abs=1e-9)
        if not prefix:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert logged[2]["drift_loss"] > 1e-3
    trained, before = stored(bench.folder / "run/final"), start.state_dict()
    for name, parameter in model.named_parameters():
        assert relative_error(trained[name] - before[name], parameter - before[name]) < tolerance, name


def test_a_term_beside_the_exact_loss(bench):
    settings = SGD | {"teacher.path": bench.zoo(seed=1), "teacher.top_k": 0, "loss.temperature": 2.0}
    (bench.folder / "mine.py").write_text("def nll(logprobs):\n    return -logprobs\n")
    run = bench.train(settings | {"loss.terms": [{"name": f"{bench.folder}/mine.py:nll", "weight": 0.3}]})
    assert_same_weights(run / "final", bench.train(settings | {"loss.ce_weight": 0.3}) / "final", atol=1e-7)


def test_a_cache_gives_a_term_what_the_live_teacher_does_in_fewer_slots(bench):
    settings = SGD | {"teacher.path": bench.zoo(seed=1), "teacher.top_k": 64, "loss.kd_weight": 0}
    settings |= {"loss.terms": named({"total_variation": 1.0}), "data.train": bench.file(token_rows())}
    cached = settings | {"teacher.cache": bench.folder / "cache", "teacher.min_prob": 0.002}
    fill_cache(load_config(bench.config(cached)))
    runs = [bench.train(cached | {"train.micro_batch_tokens": tokens}) for tokens in (1, 200)]
    assert_same_weights(runs[0] / "final", runs[1] / "final", atol=1e-7)  # though their widths differ
    live = metric_rows(bench.train(settings))[0]
    assert metric_rows(runs[0])[0]["loss"] == pytest.approx(live["loss"], rel=0.03)


@pytest.mark.parametrize(("world", "layout"), [(1, {}), (4, {"parallel.pp": 2})])
def test_a_policy_gradient_of_ones_own_equals_grpo_on_fresh_samples(bench, world, layout):
    rollout = {"mode": "colocated", "max_new_tokens": 5, "samples_per_prompt": 4, "temperature": 0.7}
    settings = SGD | {"rollout": rollout | {"rewards": ["tests.support.rewards:low_ids"]}, "train.batch_size": 8}
    settings |= {"train.steps": 2}
    built_in = bench.train(settings)
    run = bench.train(settings | layout | {"loss.policy_weight": 0, "loss.terms": named({"reinforce": 1})}, world)
    assert metric_rows(built_in)[0]["grad_norm"] > 0.1
    assert_same_weights(run / "final", built_in / "final", atol=1e-6)


class HeadWork(TorchDispatchMode):
    """The rows of the matmuls that have the vocabulary as one of their sizes, and the largest tensor that has it."""

    def __init__(self, vocab, hidden):
        super().__init__()
        self.vocab, self.hidden, self.rows, self.most_logit_rows = vocab, hidden, 0, 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if function.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            left, right = [argument for argument in arguments if isinstance(argument, torch.Tensor)][-2:]
            if self.vocab in (*left.shape, *right.shape):
                self.rows += left.numel() * right.shape[1] // (self.vocab * self.hidden)
        if isinstance(result, torch.Tensor) and result.ndim == 2 and self.vocab <= result.shape[1] < 2 * self.vocab:
            self.most_logit_rows = max(self.most_logit_rows, len(result) * (len(result) != self.hidden))
        return result


@pytest.mark.parametrize(
    ("term", "chunk_rows", "matmuls"),
    [("focal", 4, 3), ("squared_mean", 20, 3), ("squared_mean", 4, 4), ("z_loss", 8, 3)],
)
def test_three_matmuls_unless_a_sample_that_must_be_seen_whole_exceeds_a_chunk(
    bench, monkeypatch, term, chunk_rows, matmuls
):
    monkeypatch.setitem(vocabulary.CHUNK_ROWS, "cpu", chunk_rows)
    settings = {"model.path": bench.zoo(vocab_size=1000), "data.train": bench.file([{"input_ids": [5] * 10}] * 7)}
    started = start_job(load_config(bench.config(settings | {"loss.terms": named({term: 1})})))
    with HeadWork(1000, started.engine.model.spec.hidden) as work:
        started.step()
    assert work.rows == matmuls * 63 and 0 < work.most_logit_rows <= chunk_rows


def test_fp16_holds_a_gradient_thousands_of_times_the_usual(bench, monkeypatch):
    monkeypatch.setattr("stillhouse.core.optim.loss_scaler.INITIAL_FP16_SCALE", 0.25)
    (plain,) = metric_rows(bench.train())
    (row,) = metric_rows(bench.train({"run.precision": "fp16", "loss.ce_weight": 0, "loss.terms": named({"huge": 1})}))
    assert not row["skipped"] and row["grad_norm"] == pytest.approx(3000 * plain["grad_norm"], rel=0.005)


@pytest.mark.parametrize(
    ("arguments", "body", "message"),
    [
        (
            "logprobs",
            "return -logprobs.mean()",
            "a loss per token, of shape [T], but for T = 7 it returned a tensor of",
        ),
        ("logprobs", "return logprobs[:, None]", "a tensor of shape [7, 1]"),
        ("logprobs", "return None", "it returned a NoneType"),
        ("logprobs", "return logprobs.detach()", "has no gradient"),
        ("logprobs", "return logprobs.detach().requires_grad_()", "has no gradient"),
        ("logprobs", "return logprobs.exp().add_(1)", "gradient of mine cannot be taken"),
        ("logits", "return logits", "takes logits, which no run provides. This one has logprobs"),
        ("teacher_topk", "return teacher_topk", "needs a teacher with teacher.top_k above 0"),
        ("logprobs, advantages", "return logprobs", "takes advantages, which needs rollout.rewards"),
        ("", "return 0", "takes none of the tensors"),
        ("**given", "return given['sample_indices']", "raised KeyError: 'sample_indices'. It was given logprobs [7]"),
        ("logprobs", "return logprobs, logprobs", "its metrics as a dict"),
        ("logprobs", "return logprobs, {'few': logprobs[:2]}", "as the metric few"),
        ("logprobs", "return logprobs, {'grad_norm': logprobs}", "grad_norm, and that name is taken"),
        ("logprobs", "return logprobs +", "cannot import"),
    ],
)
def test_a_mistake_is_named_before_step_1(bench, arguments, body, message):
    (bench.folder / "mine.py").write_text(f"def mine({arguments}):\n    {body}\n")
    refusal = bench.refused({"loss.terms": [f"{bench.folder}/mine.py:mine"], "run.dir": bench.folder / "run"})
    assert refusal.startswith("loss.terms: ") and message in refusal
    assert not (bench.folder / "run").exists()


def test_metrics_that_change_between_calls_are_refused(bench):
    (bench.folder / "mine.py").write_text(
        "def mine(logprobs):\n    return -logprobs, {'a' * (len(logprobs) % 7 + 1): 1}"
    )
    assert "the same metrics on every call" in bench.refused({"loss.terms": [f"{bench.folder}/mine.py:mine"]})


@pytest.mark.parametrize(("body", "warns"), [("logprobs - logprobs.mean()", True), ("logprobs.mul_(-1)", False)])
def test_a_term_that_would_depend_on_the_layout_is_warned_of(bench, caplog, body, warns):
    (bench.folder / "mine.py").write_text(f"def mine(logprobs):\n    return {body}\n")
    with caplog.at_level(logging.WARNING):
        (row,) = metric_rows(bench.train({"loss.terms": [f"{bench.folder}/mine.py:mine"]}))
    assert ("depends on which others" in caplog.text) == warns
    assert warns or row["mine_loss"] == row["ce_loss"]  # what it does to its inputs reaches no other term


def test_a_term_of_weight_0_is_only_reported_and_can_choose_the_best_checkpoint(bench):
    (bench.folder / "mine.py").write_text("def sure(logprobs):\n    return (logprobs > -3).float()\n")
    settings = {"data.val": bench.file(token_rows(3, seed=1))}
    mine = {"loss.terms": [{"name": f"{bench.folder}/mine.py:sure", "weight": 0}], "eval.best_metric": "val_sure_loss"}
    run = bench.train(settings | mine)
    assert_same_weights(run / "final", bench.train(settings) / "final")
    expected = (label_logprobs(load_reference(bench.zoo()), token_rows()) > -3).double().mean()
    assert metric_rows(run)[0]["sure_loss"] == pytest.approx(expected.item())
