"""Terms that take whole rows of logits, labels and the samples' tensors, against transformers' logits in float64."""

from unittest import mock

import numpy as np
import pytest
import torch

from stillhouse.core.api import Engine, Model, Sample, Teacher, load_config, open_mesh
from stillhouse.core.commands.cache import fill_cache
from stillhouse.core.utils.user_code import accepted_arguments
from stillhouse.kernels.head import vocabulary
from tests.support.engines import as_samples, assert_same_everywhere, gradients_of, on_ranks
from tests.support.gradients import their_gradients
from tests.support.oracle import load_reference, target_logits, token_losses
from tests.support.runs import assert_close_tensors, assert_same_weights, metric_rows, refusal
from tests.support.terms import squared_mean
from tests.support.tiny import token_rows

STEPS = [token_rows(5, 1), token_rows(1, 2), token_rows(4, 3)]
CHUNK_ROWS = 12  # and so 3 of whole logits
SGD = {"name": "sgd", "lr": 0.002, "max_grad_norm": 0}
BUILT_IN = {"ce_weight": 0.2, "kd_weight": 0.4, "temperature": 2.0}


def logit_error(student_logits, teacher_logits, importance):
    """Unlike a divergence, it changes if a row is shifted or scaled."""
    return (student_logits - teacher_logits).square().mean(1) * importance, {"top": student_logits.amax(1)}


def margin(student_logits, labels, rivals):
    return (student_logits.gather(1, rivals).mean(1) - student_logits.gather(1, labels[:, None])[:, 0]).sigmoid()


def on_teachers_ids(student_logits, teacher_ids):
    return -student_logits.gather(1, teacher_ids[:, :2]).diff(dim=1)[:, 0].tanh()


def where_sure(logprobs, teacher_logits):
    return -logprobs * teacher_logits.softmax(1).amax(1)


def mean_normalizer(student_logits, sample_indices):
    return 0.01 * squared_mean(student_logits.logsumexp(1), sample_indices)


def own_tensors(rows):
    draws = np.random.default_rng(len(rows))
    lengths = [len(row["labels"]) for row in rows]
    importance = [draws.random(length, np.float32) for length in lengths]
    return {"importance": importance, "rivals": [draws.integers(60, size=(length, 2)) for length in lengths]}


def weighted(terms):
    return [{"name": term, "weight": 0.5 + index} for index, term in enumerate(terms)]


def plain_loss(model, teacher, rows, terms, top_k):
    logits, labels = target_logits(model, rows)
    teacher_logits = target_logits(teacher, rows)[0].detach().double()[:, : logits.shape[1]]
    logits = logits.double()
    is_target = [np.array(row["labels"]) != -100 for row in rows]
    tensors = {
        name: torch.tensor(np.concatenate([each[mask] for each, mask in zip(values, is_target, strict=True)]))
        for name, values in own_tensors(rows).items()
    }
    tensors |= {"student_logits": logits, "teacher_logits": teacher_logits, "labels": labels}
    tensors["logprobs"] = logits.log_softmax(1)[range(len(labels)), labels]
    tensors["teacher_ids"] = teacher_logits.topk(top_k).indices if top_k else None
    tensors["sample_indices"] = torch.tensor(np.repeat(range(len(rows)), [mask.sum() for mask in is_target]))
    kd, ce = token_losses(logits, teacher_logits, labels, tensors["teacher_ids"], temperature=BUILT_IN["temperature"])
    loss = BUILT_IN["kd_weight"] * kd + BUILT_IN["ce_weight"] * ce
    for entry in weighted(terms):
        result = entry["name"](**{name: tensors[name] for name in accepted_arguments(entry["name"], tensors)})
        loss = loss + entry["weight"] * (result[0] if isinstance(result, tuple) else result)
    return loss.mean()


def _three_steps(student, teacher, terms, top_k, layout):
    found = []
    with mock.patch.dict(vocabulary.CHUNK_ROWS, cpu=CHUNK_ROWS), open_mesh(device="cpu", **layout) as mesh:
        own_layout = {"parallel": {"tp": 1}} if "pp" in layout else {}  # so that the loss needs a copy of its head
        engine = Engine(
            Model.from_pretrained(student, mesh),
            Teacher.from_pretrained(teacher, mesh, top_k=top_k, **own_layout),
            loss=BUILT_IN | {"terms": weighted(terms)},
            optim=SGD,
            train={"micro_batch_tokens": 30},
        )
        for rows in STEPS:
            samples = as_samples(rows, **own_tensors(rows))
            metrics = engine.forward_backward(samples).metrics
            assert engine.forward(samples).metrics == pytest.approx(metrics, rel=1e-5)
            found.append([metrics["loss"], gradients_of(engine)])
            engine.optim_step()
    return found


BY_CHUNK = [logit_error, margin, on_teachers_ids, where_sure]


@pytest.mark.parametrize(
    ("family", "terms", "top_k", "world", "layout"),
    [
        ("gemma2", BY_CHUNK, 5, 1, {}),  # which has a soft cap
        ("granite", [logit_error, margin], 0, 1, {}),  # which scales its logits
        ("llama", [where_sure], 5, 1, {}),
        ("llama", [margin, mean_normalizer], 5, 1, {}),
        ("gemma2", [*BY_CHUNK, squared_mean], 5, 4, {"tp": 2, "pp": 2}),
        ("llama", [logit_error, squared_mean], 0, 2, {"cp": 2, "zero": 3}),
        ("llama", [logit_error, mean_normalizer], 5, 2, {"cp": 2}),
        ("lora", BY_CHUNK, 5, 2, {"tp": 2}),
    ],
)
def test_gradients_beside_the_built_in_terms(zoo, family, terms, top_k, world, layout):
    student = zoo.adapter(zoo(), target_modules=["lm_head", "q_proj"]) if family == "lora" else zoo(family)
    teacher = zoo("llama" if family == "lora" else family, seed=1, vocab_size=70)  # with rows that the student lacks
    by_rank = on_ranks(world, _three_steps, student, teacher, terms, top_k, layout)
    assert_same_everywhere(by_rank)
    model, teacher = load_reference(student), load_reference(teacher)
    optimizer = torch.optim.SGD(model.parameters(), SGD["lr"])
    for rows, (loss, gradients) in zip(STEPS, by_rank[0], strict=True):
        expected = plain_loss(model, teacher, rows, terms, top_k)
        optimizer.zero_grad()
        expected.backward()
        assert loss == pytest.approx(expected.item(), rel=2e-5)
        assert_close_tensors(gradients, their_gradients(model), 1e-4)
        optimizer.step()


@pytest.fixture
def engine_of(zoo):
    with open_mesh(device="cpu") as mesh:
        yield lambda *terms, **loss: Engine(Model.from_pretrained(zoo(), mesh), loss={"terms": terms, **loss})


@pytest.mark.parametrize("size", [1, 3000])
def test_in_fp16_the_gradient_is_unscaled_and_holds_a_large_one(zoo, size):
    def mine(student_logits, labels):
        return size * torch.nn.functional.cross_entropy(student_logits, labels, reduction="none")

    model, rows = load_reference(zoo()), token_rows()
    mine(*target_logits(model, rows)).mean().mul((size + 1) / size).backward()
    scale = mock.patch("stillhouse.core.optim.loss_scaler.INITIAL_FP16_SCALE", 256 / size)
    with scale, open_mesh(device="cpu", precision="fp16") as mesh:
        engine = Engine(Model.from_pretrained(zoo(), mesh), loss={"terms": [mine]})
        engine.forward_backward(as_samples(rows))
        assert_close_tensors(gradients_of(engine), their_gradients(model), 0.02)


def test_beside_dpo_which_sees_whole_pairs_the_logits_still_come_by_chunk(engine_of, monkeypatch):
    sizes = []

    def by_logits(student_logits, labels):
        sizes.append(len(labels))
        return torch.nn.functional.cross_entropy(student_logits, labels, reduction="none")

    monkeypatch.setitem(vocabulary.CHUNK_ROWS, "cpu", CHUNK_ROWS)
    engines = [engine_of(term, dpo_weight=1) for term in (by_logits, lambda logprobs: -logprobs)]
    sizes.clear()  # of the trial
    for engine in engines:
        engine.forward_backward(as_samples(token_rows(4)))
    assert_close_tensors(*map(gradients_of, engines))
    assert max(sizes) == CHUNK_ROWS // 4


def reverse_kl(student_logits, teacher_logits):
    log_q, log_p = student_logits.log_softmax(1), teacher_logits.log_softmax(1)
    return (log_q.exp() * (log_q - log_p)).sum(1)


@pytest.mark.parametrize(
    "teacher",
    [{"teacher.engine": "transformers"}, {"teacher.system": "hi"}, {"teacher.path": "self", "teacher.ema": 0.5}],
    ids=str,
)
def test_the_command_trains_on_rollouts_and_evaluates_as_with_the_exact_loss(bench, teacher):
    chats = bench.file([{"prompt": "two and two?", "response": "four"}, {"prompt": "why", "response": "so"}])
    settings = {"teacher.path": bench.zoo(seed=1), "optim": SGD, "data.train": chats, "train.batch_size": 2} | teacher
    settings["loss.ce_weight"] = 1  # which moves the student away from its own average
    settings |= {"rollout": {"mode": "colocated", "max_new_tokens": 4, "temperature": 0.7}, "train.steps": 2}
    settings |= {"data.val": chats} if "teacher.system" in teacher else {}
    built_in = bench.train(settings | {"loss.divergence": "reverse_kl", "teacher.top_k": 0})
    run = bench.train(settings | {"loss.kd_weight": 0, "teacher.top_k": 3, "loss.terms": [f"{__name__}:reverse_kl"]})
    assert_same_weights(run / "final", built_in / "final", atol=1e-6)
    for key in ("loss", "val_loss"):
        expected = [row[key] for row in metric_rows(built_in, key)]
        assert [row[key] for row in metric_rows(run, key)] == pytest.approx(expected, rel=1e-4)
    assert bool(expected) == ("data.val" in settings)


def test_a_teacher_that_has_no_logits_is_refused_by_name(bench):
    settings = {"loss.terms": [f"{__name__}:reverse_kl"], "data.train": bench.file(token_rows())}
    assert bench.refused(settings).endswith("reverse_kl takes teacher_logits, which needs a teacher")
    settings["teacher.path"] = bench.zoo(seed=1)
    assert "actors send only the top k" in bench.refused(settings | {"rollout.mode": "async"})
    settings["teacher.cache"] = bench.folder / "cache"
    fill_cache(load_config(bench.config(settings)))
    assert "teacher_logits, which needs a live teacher" in bench.refused(settings)


def test_kwargs_and_defaults_get_the_tensors_that_the_samples_bring_and_demand_none(engine_of):
    def everything(**given):
        return -given["logprobs"] * given.get("teacher_logprobs", 1), {f"has_{name}": 1 for name in given}

    def optional(logprobs, label_is_argmax=None):  # the head has a tensor of this name, too
        return -logprobs * (1 if label_is_argmax is None else label_is_argmax)

    engine = engine_of(everything, optional)
    plain = engine.forward([Sample([5, 6], [5, 6])]).metrics
    assert {name for name in plain if name.startswith("has_")} == {"has_logprobs", "has_labels", "has_policy_logprobs"}
    own = engine.forward([Sample([5, 6], [5, 6], {"teacher_logprobs": [9, 2], "label_is_argmax": [9, 3]})]).metrics
    for metrics, factors in ((plain, [1, 1]), (own, [2, 3])):
        losses = [metrics["everything_loss"], metrics["optional_loss"]]
        assert losses == pytest.approx([factor * plain["ce_loss"] for factor in factors])
    assert own["token_accuracy"] == plain["token_accuracy"]


@pytest.mark.parametrize(
    ("term", "tensors", "message"),
    [
        (lambda logits: logits, {}, "lacks 'logits', which lambda_loss takes. The trainer itself gives logprobs"),
        (lambda logprobs: -logprobs, {"labels": [1, 1]}, "tensors['labels'] has a name that the trainer gives"),
        (lambda logprobs, mine: mine, {"mine": [1.0, 1.0]}, "the result of lambda has no gradient"),
        (lambda logprobs, mine: logprobs * mine, {"mine": np.ones((2, 3))}, "It was given logprobs [7], mine [7, 3]"),
        (lambda logprobs, mine: (logprobs, {"loss": mine}), {"mine": [1, 1]}, "loss, and that name is taken"),
    ],
)
def test_a_mistake_with_a_samples_tensors_is_named_at_the_first_call(engine_of, term, tensors, message):
    engine = engine_of(term)
    assert message in refusal(engine.forward_backward, [Sample([5, 6], [5, 6], tensors)])
    assert not any(gradient.any() for gradient in gradients_of(engine).values())
