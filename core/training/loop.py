"""The training loop."""

import threading
import time
from collections.abc import Callable

import torch
from torch import Tensor

from stillhouse.core.checkpoint.saver import Saver
from stillhouse.core.data.order import SampleOrder
from stillhouse.core.device import peak_memory
from stillhouse.core.logs import log
from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.model.passes import forward_backward
from stillhouse.core.training.job import Job
from stillhouse.core.training.metrics import Row
from stillhouse.core.training.schedules import lr_factor
from stillhouse.core.training.state import TrainState
from stillhouse.parallel.collectives import all_reduce


def train_step(job: Job, state: TrainState, order: SampleOrder, wants_stop: Callable[[], bool]) -> tuple[Row, bool]:
    """Runs the next step. Returns its metrics, and whether any rank wants to stop."""
    began, step = time.perf_counter(), state.step + 1
    optim, mesh, dataset = job.inputs.config.optim, job.model.mesh, job.inputs.datasets["train"]
    samples = order.samples(step)
    tokens, targets = int(dataset.lengths[samples].sum()), int(dataset.target_counts[samples].sum())
    loss_scale, sums = state.guard.loss_scale, job.objective.empty_sums()

    def head(batch: MicroBatch, hidden: Tensor, grad_hidden: Tensor | None) -> None:
        # Dividing by the whole step's count is what makes the result independent of the layout.
        sums.add_(job.objective.backward(batch, hidden, grad_hidden, loss_scale / max(targets, 1)))

    forward_backward(job.model, state.optimizer.buffers, job.micro_batches(order, step), head)

    # One reduction and one host sync carry everything. Tensor-parallel ranks hold the same sums.
    shared = [sums * (mesh.tp.index == 0), state.optimizer.squared_norm()[None], sums.new_full((1,), wants_stop())]
    *totals, squared_norm, stops = all_reduce(torch.cat(shared), mesh.world).tolist()
    row: Row = {"step": step, **job.objective.metrics(totals, targets)}
    grad_norm, factor = squared_norm**0.5 / loss_scale, lr_factor(optim, step, order.steps)
    if targets == 0:
        log.warning("step %d has no target tokens and was skipped", step)
    applied = targets > 0 and state.guard.accepts(step, row["loss"], grad_norm)
    if applied:
        clip = min(1.0, optim.max_grad_norm / (grad_norm + 1e-6)) if optim.max_grad_norm else 1.0
        state.optimizer.update(factor, clip / loss_scale)
    state.step = step

    seconds = time.perf_counter() - began
    row |= {"grad_norm": grad_norm, "lr": optim.lr * factor, "tokens": tokens, "target_tokens": targets}
    row |= {"step_seconds": seconds, "tokens_per_second": tokens / seconds}
    row |= {"peak_memory_bytes": peak_memory(mesh.device), "skipped": not applied}
    if state.guard.dynamic:
        row["loss_scale"] = loss_scale
    return row, stops > 0


def run_loop(
    job: Job, state: TrainState, order: SampleOrder, saver: Saver, record: Callable[[Row], None], stop: threading.Event
) -> None:
    """Trains to the last step or until `stop` is set, and leaves a checkpoint of the step that it reached."""
    train, splits = job.inputs.config.train, job.inputs.datasets

    def due(every: int) -> bool:
        return state.step == order.steps or (every > 0 and state.step % every == 0)

    if state.step == 0 and train.eval_first and "val" in splits:
        record({"step": 0, **job.evaluate("val")})
    stopping = False
    while state.step < order.steps and not stopping:
        row, stopping = train_step(job, state, order, lambda: stop.is_set() or saver.error is not None)
        record(row)
        state.guard.raise_if_diverged(state.step, state.step == order.steps and state.optimizer.updates == 0)
        evaluation = job.evaluate("val") if "val" in splits and due(train.eval_every) else {}
        if "test" in splits and state.step == order.steps:
            evaluation |= job.evaluate("test")
        if evaluation:
            record({"step": state.step, **evaluation})
        # Saved last, so that a checkpoint implies that its step's rows have been written.
        if stopping or due(train.save_every):
            saver.save(state.step, state.views(), state.scalars())
    saver.wait()
