import pytest
import torch

from tests.support.oracle import load_reference, reference_loss, target_logits
from tests.support.runs import metric_rows
from tests.support.tiny import token_rows


@pytest.mark.parametrize(("student", "teacher", "top_k"), [("gpt2", "gemma2", 0), ("gemma2", "qwen3", 8)])
def test_a_teacher_of_another_family(bench, student, teacher, top_k):
    models = {"model.path": bench.zoo(student), "teacher.path": bench.zoo(teacher, 1)}
    bench.check_parity(models | {"teacher.top_k": top_k})


@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl", "jsd", "total_variation"])
@pytest.mark.parametrize(
    "sparsity", [{"teacher.top_k": 0}, {"teacher.top_k": 8}, {"teacher.top_k": 8, "loss.tail": "renormalize"}]
)
def test_temperature_and_soft_caps_reach_the_kernel(bench, divergence, sparsity):
    models = {"model.path": bench.zoo("gemma2"), "teacher.path": bench.zoo("gemma2", 1, final_logit_softcapping=3.0)}
    loss = {"loss.divergence": divergence, "loss.temperature": 2.0, "loss.ce_weight": 0.3, "loss.kd_weight": 0.6}
    bench.check_parity(models | loss | sparsity | ({"loss.jsd_beta": 0.2} if divergence == "jsd" else {}))


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("top_k", [0, 4])
def test_a_model_does_not_diverge_from_itself(bench, packing, top_k):
    rows = [
        {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]},
        {"input_ids": list(range(10, 19)), "labels": [-100] * 5 + [15, 16, 17, 18]},
    ]
    data = {"data.train": bench.file(rows), "data.packing": packing}
    (row,) = metric_rows(bench.train({"teacher.path": bench.zoo(), "teacher.top_k": top_k} | data))
    assert row["target_tokens"] == 5 and row["top1_agreement"] == 1
    assert row["kd_loss"] == pytest.approx(0, abs=1e-6) and row["grad_norm"] < 1e-5


@pytest.mark.parametrize(("student", "teacher"), [(64, 72), (72, 64)])
@pytest.mark.parametrize("top_k", [0, 8])
def test_heads_of_different_sizes(bench, student, teacher, top_k):
    models = {"model.path": bench.zoo(vocab_size=student), "teacher.path": bench.zoo(seed=1, vocab_size=teacher)}
    bench.check_parity(models | {"teacher.top_k": top_k, "loss.ce_weight": 0.5})


def test_default_top_k_larger_than_the_vocabulary(bench):
    bench.check_parity({"teacher.path": bench.zoo(seed=1)})


def test_swapped_tokens_are_refused_by_name(bench):
    message = bench.refused({"teacher.path": bench.zoo(tokenizer={"swap": ["c", "k"]})})
    assert "another vocabulary" in message and "'c'" in message


def test_different_stop_tokens_warn_before_the_first_step(bench, caplog):
    bench.train({"teacher.path": bench.zoo(eos_token_id=3)})
    assert caplog.text.index("stops on token id 2 and the teacher on 3") < caplog.text.index("step 1/1")


@pytest.mark.parametrize(("top_k", "warned"), [(8, True), (None, False)])
def test_sparse_reverse_kl_warns_and_is_not_the_default(bench, caplog, top_k, warned):
    bench.train({"teacher.path": bench.zoo(seed=1), "loss.divergence": "reverse_kl", "teacher.top_k": top_k})
    assert ("biased" in caplog.text) == warned


def test_evaluation_gives_exact_kl_acceptance_and_overlap(bench):
    rows, folder = token_rows(9, seed=3), bench.zoo("qwen3", 1)
    loss = {"teacher.top_k": 6, "loss.temperature": 2.0, "loss.divergence": "jsd", "train.batch_size": 4}
    result = bench.evaluate({"teacher.path": folder, "data.val": bench.file(rows)} | loss)
    student, teacher = load_reference(bench.zoo()), load_reference(folder)
    expected = reference_loss(student, rows, teacher, 6, temperature=2.0, divergence="jsd")
    assert result["val_loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert result["val_kl"] == pytest.approx(reference_loss(student, rows, teacher).item(), rel=1e-5)
    q, p = (target_logits(model, rows)[0].double().softmax(1) for model in (student, teacher))
    assert result["val_acceptance"] == pytest.approx(torch.minimum(p, q).sum(1).mean().item(), rel=1e-5)
    ours, theirs = (target_logits(model, rows)[0].topk(6).indices.tolist() for model in (student, teacher))
    shared = sum(len(set(a) & set(b)) for a, b in zip(ours, theirs, strict=True))
    assert result["val_topk_overlap"] == pytest.approx(shared / 6 / len(ours))


@pytest.mark.parametrize("top_k", [0, 8])
@pytest.mark.parametrize(
    ("world", "student", "teacher_tp"), [(4, {}, 2), (4, {"tp": 2}, 1), (6, {"tp": 2}, 3), (4, {"pp": 2}, 2)]
)
def test_a_teacher_on_a_layout_of_its_own(bench, top_k, world, student, teacher_tp):
    teacher = {"path": bench.zoo("gemma2", 1, vocab_size=72), "top_k": top_k}
    teacher |= {"parallel": {"tp": teacher_tp, "micro_batch_tokens": 70}}
    bench.check_parity({f"teacher.{key}": value for key, value in teacher.items()} | {"parallel": student}, world)


def test_a_teacher_on_its_own_layout_evaluates_and_serves_idle_ranks(bench):
    settings = {"teacher.path": bench.zoo(seed=1), "data.val": bench.file(token_rows(5)), "train.batch_size": 4}
    moved = bench.evaluate(settings | {"teacher.parallel.tp": 2}, 4)
    assert moved == pytest.approx(bench.evaluate(settings), rel=1e-5)


def test_a_teacher_layout_that_does_not_fit(bench):
    assert "teacher.parallel.tp=2" in bench.refused({"teacher.path": bench.zoo(), "teacher.parallel.tp": 2})
