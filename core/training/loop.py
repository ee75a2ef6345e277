"""The training loop. docs/walkthrough.md follows one step of it through the code."""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from stillhouse.core.evaluation.evaluator import BestMetric
from stillhouse.core.inference.served.client import ServerError
from stillhouse.core.model.passes import forward_backward
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.monitoring.callbacks import Callbacks, Event
from stillhouse.core.monitoring.metrics import Metrics
from stillhouse.core.objectives.step_loss import TrainingLoss
from stillhouse.core.training.batch_source import BatchSource
from stillhouse.core.training.out_of_memory import MemoryRetry
from stillhouse.core.training.state import Best, TrainState
from stillhouse.core.utils.device import Stopwatch, peak_memory
from stillhouse.core.utils.logging import log
from stillhouse.parallel.collectives import all_reduce
from stillhouse.parallel.mesh import Group

# Every rank calls it after an update that was applied. It gets `StepLoss.local_sums`, added up over all ranks.
AfterUpdate = Callable[[Mapping[str, list[float]]], None]


@dataclass(frozen=True)
class Trainer:
    """What stays the same from step to step."""

    model: Transformer
    loss: TrainingLoss
    lr: float
    lr_scale: Callable[[int], float]  # the schedule, by step
    max_grad_norm: float  # 0: no clipping
    stopwatch: Stopwatch
    peak_flops: float  # of all ranks together
    after_update: Sequence[AfterUpdate] = ()


class StepResult(NamedTuple):
    metrics: Metrics | None  # None if the source had no step
    stop: bool  # some rank was asked to


def clip_coefficient(grad_norm: float, max_grad_norm: float) -> float:
    if not max_grad_norm:
        return 1.0
    return min(1.0, max_grad_norm / (grad_norm + 1e-6))


def _sum_over_ranks(vectors: Mapping[str, Tensor], ranks: Group) -> dict[str, list[float]]:
    """One all-reduce and one host sync, which is a step's only one."""
    totals = iter(all_reduce(torch.cat(list(vectors.values())), ranks).tolist())
    return {name: [next(totals) for _ in range(len(vector))] for name, vector in vectors.items()}


def train_step(trainer: Trainer, state: TrainState, source: BatchSource, wants_stop: Callable[[], bool]) -> StepResult:
    """Runs the next step, on every rank."""
    began = time.perf_counter()
    step = state.step + 1
    mesh = trainer.model.mesh
    stopwatch = trainer.stopwatch
    stopwatch.lap("other")

    try:
        data = source.take(step, wants_stop)
    except ServerError as error:  # every rank gets it, and the weights are sound, so the run is saved before it ends
        source.fault = error
        data = None
    if data is None:
        return StepResult(metrics=None, stop=True)

    loss_scale = state.loss_scaler.loss_scale
    loss = trainer.loss.begin_step(data.batches, data.counts, loss_scale)
    forward_backward(trainer.model, state.optimizer.buffers, loss.micro_batches, loss.backward)
    stopwatch.lap("forward_backward")

    squared_norm = state.optimizer.squared_norm()[None]  # of this rank's slices
    stop_requests = torch.full_like(squared_norm, wants_stop())
    totals = _sum_over_ranks(loss.local_sums() | {"squared_norm": squared_norm, "stop": stop_requests}, mesh.world)
    loss_metrics = loss.metrics(totals)
    grad_norm = math.sqrt(totals["squared_norm"][0]) / loss_scale

    # Every rank has the same totals, so all take the same branch.
    lr_scale = trainer.lr_scale(step)
    if data.counts.targets == 0:
        log.warning("step %d has no target tokens and was skipped", step)
    is_applied = data.counts.targets > 0 and state.loss_scaler.accepts(step, loss_metrics["loss"], grad_norm)
    if is_applied:
        clip = clip_coefficient(grad_norm, trainer.max_grad_norm)
        state.optimizer.step(lr_scale=lr_scale, grad_scale=clip / loss_scale)
        for follow_update in trainer.after_update:
            follow_update(totals)
    state.step = step
    stopwatch.lap("optimizer")

    seconds = time.perf_counter() - began
    metrics = {
        "step": step,
        **loss_metrics,
        **data.metrics,
        "grad_norm": grad_norm,
        "lr": trainer.lr * lr_scale,
        "tokens": data.tokens,
        "target_tokens": data.counts.targets,
        "step_seconds": seconds,
        "tokens_per_second": data.tokens / seconds,
        "mfu": data.flops / seconds / trainer.peak_flops,
        "peak_memory_bytes": peak_memory(mesh.device),
        "skipped": not is_applied,
        **{f"{name}_seconds": spent for name, spent in stopwatch.read().items()},
    }
    if state.loss_scaler.dynamic:
        metrics["loss_scale"] = loss_scale
    return StepResult(metrics, stop=totals["stop"][0] > 0)


@dataclass(frozen=True)
class Cadence:
    """When the loop does what. An interval of 0 means only at the end."""

    last_step: int
    splits: Collection[str]  # those that the loop evaluates: `val`, and at the end `test`
    eval_first: bool
    eval_every: int
    save_every: int
    best_metric: BestMetric | None
    evaluated: Collection[str] = ()  # the splits that have their row at the step that the loop sets out from


@dataclass(frozen=True)
class Hooks:
    """What the loop does between steps."""

    evaluate: Callable[[str, int], Metrics]  # a split, at a step
    save: Callable[[], Path]
    record: Callable[[Metrics], None]
    callbacks: Callbacks
    wants_stop: Callable[[], bool]  # may differ between ranks
    profile: Callable[[int], AbstractContextManager[None]]  # around a step
    memory_retry: MemoryRetry


class Outcome(Enum):
    REACHED_LAST_STEP = auto()
    ENDED_EARLY = auto()  # the source ran dry, or a callback ended the run
    INTERRUPTED = auto()  # the same command goes on from here


class Loop:
    """Trains to a stage's end, and leaves a checkpoint of the step that it reached."""

    def __init__(
        self, trainer: Trainer, state: TrainState, source: BatchSource, cadence: Cadence, hooks: Hooks
    ) -> None:
        self.trainer = trainer
        self.state = state
        self.source = source
        self.cadence = cadence
        self.hooks = hooks
        self._saved_at = state.step
        self._evaluated_at = dict.fromkeys(cadence.evaluated, state.step)

    def run(self) -> Outcome:
        state = self.state
        hooks = self.hooks
        if state.step == 0 and self.cadence.eval_first:
            self._evaluate(["val"])

        interrupted = False
        while not (self._is_ending() or interrupted or hooks.callbacks.fault):
            with hooks.profile(state.step + 1):
                result = hooks.memory_retry.run(partial(train_step, self.trainer, state, self.source, hooks.wants_stop))
            interrupted = result.stop
            if result.metrics is not None:
                self._record("step", result.metrics)
                never_updated = state.step == self.cadence.last_step and state.optimizer.updates == 0
                state.loss_scaler.raise_if_diverged(state.step, never_updated)
                self.source.after_step(state.step)
            self._evaluate_and_save(interrupted)
            if hooks.callbacks.end_run or hooks.callbacks.fault:  # that may have come with the evaluation or the save
                self._evaluate_and_save(interrupted=True)
            self.trainer.stopwatch.lap("saving")
        self._evaluate_and_save(interrupted)  # for a loop that had no step left to take

        if self.source.exhausted or hooks.callbacks.end_run:
            return Outcome.ENDED_EARLY
        return Outcome.INTERRUPTED if interrupted else Outcome.REACHED_LAST_STEP

    def _is_ending(self) -> bool:
        return self.state.step >= self.cadence.last_step or self.source.exhausted or self.hooks.callbacks.end_run

    def _is_due(self, interval: int) -> bool:
        return interval > 0 and self.state.step % interval == 0

    def _evaluate_and_save(self, interrupted: bool) -> None:
        """Does nothing twice at one step."""
        step = self.state.step
        if step == 0:
            return
        is_ending = self._is_ending()
        splits = []
        if is_ending or self._is_due(self.cadence.eval_every):
            splits.append("val")
        if is_ending:
            splits.append("test")
        is_best = self._note_if_best(self._evaluate(splits))
        # Saved last, so that a checkpoint implies that its step's rows have been written.
        if step != self._saved_at and (is_ending or interrupted or is_best or self._is_due(self.cadence.save_every)):
            checkpoint = self.hooks.save()
            self._saved_at = step
            added = self.hooks.callbacks.after("save", step, {"step": step}, checkpoint)
            if added:
                self.hooks.record({"step": step, **added})

    def _evaluate(self, splits: list[str]) -> Metrics:
        step = self.state.step
        metrics: Metrics = {}
        for split in splits:
            if split in self.cadence.splits and self._evaluated_at.get(split) != step:
                metrics |= self.hooks.memory_retry.run(partial(self.hooks.evaluate, split, step))
                self._evaluated_at[split] = step
        if metrics:
            self._record("evaluation", {"step": step, **metrics})
            self.trainer.stopwatch.lap("evaluation")
        return metrics

    def _note_if_best(self, metrics: Metrics) -> bool:
        best_metric = self.cadence.best_metric
        best = self.state.best
        if best_metric is None or not best_metric.improves(metrics, best.value if best else None):
            return False
        self.state.best = Best(self.state.step, metrics[best_metric.name])
        return True

    def _record(self, event: Event, metrics: Metrics) -> None:
        self.hooks.record(metrics | self.hooks.callbacks.after(event, self.state.step, metrics))
