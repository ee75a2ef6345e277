import json
import math
import shutil

import pytest
import torch
from safetensors.torch import save_file

from stillhouse.core.utils.errors import DivergedError
from tests.support.oracle import load_reference, reference_loss
from tests.support.runs import assert_same_weights, metric_rows, stored, train_file
from tests.support.tiny import token_rows

NO_TARGETS = {"input_ids": [5, 6, 7, 8], "labels": [-100] * 4}


@pytest.mark.parametrize("split", [{"data.packing": False}, *({"train.micro_batch_tokens": n} for n in (5, 40, 999))])
def test_the_split_into_micro_batches_changes_nothing(bench, split):
    bench.check_parity(split, rows=[*token_rows(), NO_TARGETS])


def with_weights(source, target, change):
    shutil.copytree(source, target)
    tensors = stored(target)
    change(tensors)
    save_file(tensors, target / "model.safetensors")
    return target


@pytest.mark.parametrize("tokens", [2, 100])
def test_loss_is_a_mean_over_tokens_not_over_samples(bench, tokens):
    """One token of loss 4 and nine of loss 1."""

    def predict_fixed_odds(tensors):
        odds = torch.full((61,), (1 - math.exp(-4) - math.exp(-1)) / 59)
        odds[10], odds[11] = math.exp(-4), math.exp(-1)
        tensors["transformer.ln_f.weight"].zero_()
        tensors["transformer.ln_f.bias"] = torch.eye(24)[0]
        tensors["transformer.wte.weight"][:, 0] = odds.log()

    model = with_weights(bench.zoo("gpt2"), bench.folder / "fixed", predict_fixed_odds)
    rows = bench.file([{"input_ids": [5, 10]}, {"input_ids": [5] + [11] * 9}])
    run = bench.train({"model.path": model, "data.train": rows, "train.micro_batch_tokens": tokens})
    assert metric_rows(run)[0]["loss"] == pytest.approx(1.3, abs=1e-5)


def test_a_step_without_targets_changes_nothing(bench):
    settings = {"train.batch_size": 1, "optim.lr": 0.01, "optim.schedule": "constant"}
    row = token_rows(1)
    runs = [bench.train(settings | {"data.train": bench.file(rows)}) for rows in (row, [*row, NO_TARGETS])]
    assert_same_weights(runs[0] / "final", runs[1] / "final")
    assert [row["skipped"] for row in metric_rows(runs[1])] == [False, True]


def test_data_without_targets_is_refused(bench):
    assert "no target tokens" in bench.refused({"data.train": bench.file([NO_TARGETS])})


@pytest.mark.parametrize("distilling", [False, True])
def test_evaluation_equals_training_loss_at_rate_zero(bench, distilling):
    rows, teacher = bench.file(token_rows()), {"teacher.path": bench.zoo(seed=1), "teacher.top_k": 5}
    run = bench.train({"data.train": rows, "data.val": rows, "optim.lr": 0} | (teacher if distilling else {}))
    assert metric_rows(run, "val_loss")[0]["val_loss"] == pytest.approx(metric_rows(run)[0]["loss"], rel=1e-6)


def test_metrics_rows_and_the_reloaded_export(bench, caplog):
    held_out = token_rows(5, seed=9)
    data = {"data.val": bench.file(held_out), "data.test": bench.file(held_out[:2])}
    run = bench.train(
        data | {"train": {"steps": 5, "batch_size": 7, "eval_every": 2, "eval_first": True}, "optim.lr": 0.01}
    )
    steps, evaluations = metric_rows(run), metric_rows(run, "val_loss")
    assert [row["step"] for row in steps] == [1, 2, 3, 4, 5] and [row["step"] for row in evaluations] == [0, 2, 4, 5]
    promised = "loss ce_loss kd_loss grad_norm lr tokens target_tokens step_seconds tokens_per_second peak_memory_bytes"
    assert set(promised.split()) <= set(steps[0]) and steps[-1]["loss"] < steps[0]["loss"]
    assert steps[0]["tokens"] == sum(len(row["input_ids"]) for row in token_rows())
    exported = load_reference(run / "final")
    assert evaluations[-1]["val_loss"] == pytest.approx(reference_loss(exported, held_out).item(), rel=1e-5)
    assert evaluations[-1]["test_loss"] == pytest.approx(reference_loss(exported, held_out[:2]).item(), rel=1e-5)
    assert bench.evaluate(data | {"model.path": run / "final"})["val_loss"] == pytest.approx(
        evaluations[-1]["val_loss"]
    )
    for shown in ("parameters", "trainable", "peak memory", "attention: blocked", "[[", "tokens/s", "left", "before"):
        assert shown in caplog.text


@pytest.mark.parametrize(
    ("precision", "export", "dtype"),
    [("fp32", "auto", "float32"), ("bf16", "auto", "bfloat16"), ("fp32", "fp16", "float16")],
)
def test_export_dtype(bench, precision, export, dtype):
    final = bench.train({"run.precision": precision, "run.export_dtype": export}) / "final"
    assert {value.dtype for value in stored(final).values()} == {getattr(torch, dtype)}
    assert json.loads((final / "config.json").read_text())["dtype"] == dtype


@pytest.fixture
def poisoned(bench):
    """A model that gives NaN for token 59 alone."""
    model = with_weights(
        bench.zoo("mistral"), bench.folder / "nan", lambda t: t["model.embed_tokens.weight"][59].fill_(math.nan)
    )
    return {
        "model.path": model,
        "train.batch_size": 1,
        "optim.lr": 0.01,
        "optim.schedule": "constant",
        "model.freeze.vocab": True,
    }


def test_a_non_finite_step_changes_nothing_and_is_reported(bench, poisoned, caplog):
    good, bad = token_rows(2, vocab=59), {"input_ids": [59, 6, 7]}
    clean, hit = (
        bench.train(poisoned | {"data.train": bench.file(rows)}) for rows in (good, [good[0], bad, bad, good[1]])
    )
    assert [(row["skipped"], row["loss"] is None) for row in metric_rows(hit)] == [
        (False,) * 2,
        (True,) * 2,
        (True,) * 2,
        (False,) * 2,
    ]
    assert "step 2 is non-finite" in caplog.text
    torch.testing.assert_close(stored(hit / "final"), stored(clean / "final"), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("steps", "last"), [(9, 3), (2, 2)])
def test_non_finite_steps_in_a_row_stop_the_run(bench, poisoned, steps, last):
    settings = {
        "data.train": bench.file([{"input_ids": [59, 6, 7]}]),
        "train.steps": steps,
        "run.dir": bench.folder / "run",
    }
    with pytest.raises(DivergedError, match=f"step {last}"):
        train_file(bench.config(poisoned | settings))
    assert not (bench.folder / "run/final").exists()


def test_fp16_loss_scale_backs_off_and_grows(bench, monkeypatch):
    monkeypatch.setattr("stillhouse.core.optim.loss_scaler.INITIAL_FP16_SCALE", 2.0**26)
    monkeypatch.setattr("stillhouse.core.optim.loss_scaler.GROWTH_INTERVAL", 3)
    rows = metric_rows(bench.train({"run.precision": "fp16", "train.steps": 18, "optim.lr": 1e-3}))
    first = next(index for index, row in enumerate(rows) if not row["skipped"])
    assert first > 3 and rows[first]["loss"] == rows[0]["loss"]
    assert [row["loss_scale"] for row in rows[: first + 1]] == [2.0 ** (26 - index) for index in range(first + 1)]
    assert rows[first + 3]["loss_scale"] == 2 * rows[first]["loss_scale"]
