"""A step or an evaluation that runs out of memory, and is tried again, leaves nothing behind."""

import pytest
import torch

from stillhouse.core.api import load_config
from stillhouse.core.commands.cache import fill_cache
from stillhouse.core.objectives.objective import Objective
from tests.support.runs import assert_same_weights, metric_rows
from tests.support.tiny import token_rows

SETTINGS = {"train.steps": 3, "train.micro_batch_tokens": "auto", "optim.lr": 0.01, "optim.eps": 1e-3}
SETTINGS |= {"train.eval_every": 1, "model.max_seq_len": 20, "run.export_dtype": "fp32"}


def run_out_of_memory(monkeypatch, in_evaluation):
    """From the second step or the first evaluation on, the head has room for only one sample of a pack."""
    run = Objective.run
    calls = {"training": 0, "evaluation": 0}

    def run_if_small(self, batch, hidden, counts, gradients=None):
        sums = run(self, batch, hidden, counts, gradients)  # so the head's gradient has been added already
        calls["evaluation" if gradients is None else "training"] += 1
        is_full = calls["evaluation"] > 0 and (in_evaluation or calls["training"] > 1)
        if is_full and len(batch.batch.samples) > 1 and batch.batch.tokens > 30:
            raise torch.OutOfMemoryError("out of memory")
        return sums

    monkeypatch.setattr(Objective, "run", run_if_small)


@pytest.mark.parametrize("in_evaluation", [False, True])
@pytest.mark.parametrize("is_cached", [False, True])
def test_smaller_micro_batches_give_the_same_run(bench, monkeypatch, caplog, is_cached, in_evaluation):
    """The next step's micro-batches and scores have been prefetched by then, at the old size."""
    settings = SETTINGS | {"model.path": bench.zoo("mixtral"), "loss.router_z_weight": 0.1}
    settings |= {"data.val": bench.file(token_rows(seed=1)), "teacher.path": bench.zoo(seed=1), "teacher.top_k": 4}
    if is_cached:
        settings["teacher.cache"] = bench.folder / "cache"
        fill_cache(load_config(bench.config(settings)))
    expected = bench.train(settings)
    run_out_of_memory(monkeypatch, in_evaluation)
    retried = bench.train(settings)
    assert "Trying again" in caplog.text
    assert_same_weights(retried / "final", expected / "final", atol=1e-5)
    for key in ("loss", "router_z_loss", "val_loss"):
        found, wanted = ([row[key] for row in metric_rows(run, key)] for run in (retried, expected))
        assert found == pytest.approx(wanted, rel=1e-5)
