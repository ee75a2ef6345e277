"""The training loop."""

import math
import re
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from stillhouse.core.config.schema import EvalConfig
from stillhouse.core.device import peak_memory
from stillhouse.core.logs import log
from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.model.passes import forward_backward
from stillhouse.core.training.job import Job
from stillhouse.core.training.metrics import Row
from stillhouse.core.training.out_of_memory import within_memory
from stillhouse.core.training.routing import RouterLosses
from stillhouse.core.training.sources import Source
from stillhouse.core.training.speed import tracing
from stillhouse.core.training.state import TrainState
from stillhouse.parallel.collectives import all_reduce
from stillhouse.parallel.dropout import Mode


def train_step(job: Job, state: TrainState, source: Source, wants_stop: Callable[[], bool]) -> tuple[Row | None, bool]:
    """Runs the next step. Returns its metrics, if the source had one, and whether to stop."""
    began, step = time.perf_counter(), state.step + 1
    config, mesh, watch = job.inputs.config, job.model.mesh, job.stopwatch
    watch.lap("other")
    if (data := source.take(step, wants_stop)) is None:
        return None, True
    loss_scale, sums, targets = state.guard.loss_scale, job.objective.empty_sums(), data.counts.targets
    for number, batch in enumerate(data.batches):
        batch.pack.mode = Mode((config.run.seed, step, mesh.dp.index, number))
    routers = RouterLosses(job.model, config.loss, data.batches, targets + data.counts.gold, loss_scale)

    def head(batch: MicroBatch, hidden: Tensor, grad_hidden: Tensor | None) -> None:
        sums.add_(job.objective.backward(batch, hidden, grad_hidden, data.counts, loss_scale))

    forward_backward(job.model, state.optimizer.buffers, data.batches, head)
    watch.lap("forward_backward")

    # One reduction and one host sync carry everything. Tensor-parallel ranks hold the same sums.
    own = torch.cat([sums, routers.sums()]) * (mesh.tp.index == 0)
    shared = [own, state.optimizer.squared_norm()[None], sums.new_full((1,), wants_stop())]
    *totals, squared_norm, stops = all_reduce(torch.cat(shared), mesh.world).tolist()
    row: Row = {"step": step, **job.objective.metrics(totals[: len(sums)], data.counts), **data.metrics}
    routers.add_to(row, totals[len(sums) :])
    grad_norm, factor, most = squared_norm**0.5 / loss_scale, source.stage.lr_factor(step), config.optim.max_grad_norm
    if targets == 0:
        log.warning("step %d has no target tokens and was skipped", step)
    applied = targets > 0 and state.guard.accepts(step, row["loss"], grad_norm)
    if applied:
        state.optimizer.update(factor, (min(1.0, most / (grad_norm + 1e-6)) if most else 1.0) / loss_scale)
    state.step = step
    watch.lap("optimizer")

    seconds = time.perf_counter() - began
    row |= {"grad_norm": grad_norm, "lr": config.optim.lr * factor, "tokens": data.tokens, "target_tokens": targets}
    row |= {
        "step_seconds": seconds,
        "tokens_per_second": data.tokens / seconds,
        "mfu": data.flops / seconds / job.peak_flops,
    }
    row |= {"peak_memory_bytes": peak_memory(mesh.device), "skipped": not applied}
    row |= {f"{name}_seconds": spent for name, spent in watch.read().items()}
    return row | ({"loss_scale": loss_scale} if state.guard.dynamic else {}), stops > 0


def _is_best(settings: EvalConfig, row: Row, state: TrainState) -> bool:
    value = row.get(settings.best_metric or "", math.nan)
    falls = re.match(r"val_(\w*loss|kl|perplexity)(/|$)", settings.best_metric or "")
    sign = -1 if settings.best_mode == "min" or (settings.best_mode == "auto" and falls) else 1
    return math.isfinite(value) and (state.best is None or sign * value > sign * state.best[1])


def run_loop(
    job: Job,
    state: TrainState,
    source: Source,
    save: Callable[[], None],
    record: Callable[[Row], None],
    wants_stop: Callable[[], bool],
) -> bool:
    """Trains to the stage's end, and leaves a checkpoint of the step that it reached. Says whether it was stopped."""
    config, last, resumed = job.inputs.config, source.stage.steps[-1], state.step
    done = {"val": resumed or -1, "test": -1, "save": resumed}  # the step at which each last happened

    def evaluate(*splits: str) -> bool:
        """Whether that was the best so far."""
        splits = tuple(split for split in splits if split in job.inputs.datasets and done[split] != state.step)
        row: Row = {}
        for split in splits:
            row |= within_memory(job, partial(job.evaluate, split, state.step))
        done.update(dict.fromkeys(splits, state.step))
        if row:
            record({"step": state.step, **row})
            job.stopwatch.lap("evaluation")
        if is_best := state.step > 0 and _is_best(config.eval, row, state):
            state.best = state.step, row[str(config.eval.best_metric)]
        return is_best

    def due(every: int) -> bool:
        return every > 0 and state.step % every == 0

    if state.step == 0 and config.train.eval_first:
        evaluate("val")
    stopping = False
    while state.step < last and not stopping:
        with tracing(config.run, state.step + 1, job.model.mesh, state.optimizer.buffers):
            row, stopping = within_memory(job, partial(train_step, job, state, source, wants_stop))
        if row is not None:
            record(row)
            state.guard.raise_if_diverged(state.step, state.step == last and state.optimizer.updates == 0)
            source.after_step(state.step)
        ends = state.step == last or source.exhausted
        # The test split describes the export, so where that is the best checkpoint it is scored later.
        splits = ["val"] * (ends or due(config.train.eval_every)) + ["test"] * (ends and not config.eval.export_best)
        is_best = state.step > 0 and evaluate(*splits)
        # Saved last, so that a checkpoint implies that its step's rows have been written.
        if state.step != done["save"] and (ends or stopping or is_best or due(config.train.save_every)):
            save()
            done["save"] = state.step
        job.stopwatch.lap("saving")
    return stopping and not source.exhausted
