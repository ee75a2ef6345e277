"""The training loop of `stillhouse train`: a step on the engine, and the evaluations and checkpoints between steps."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import NamedTuple

from stillhouse.core.data.packing import StepWork
from stillhouse.core.evaluation.evaluator import BestMetric
from stillhouse.core.inference.served.client import ServerError
from stillhouse.core.model.flops import Flops
from stillhouse.core.monitoring.callbacks import Callbacks, Event
from stillhouse.core.monitoring.metrics import Metrics
from stillhouse.core.training.batch_source import BatchSource
from stillhouse.core.training.batches import PartWork
from stillhouse.core.training.engine import BaseEngine
from stillhouse.core.training.state import Best
from stillhouse.core.utils.device import peak_memory
from stillhouse.parallel.collectives import gather_objects


@dataclass(frozen=True)
class StepFlops:
    """Counts the arithmetic that a step has done, for MFU."""

    student: Flops
    teachers: Mapping[str | None, Flops | None]  # by name; None for one that does not run in Stillhouse's layers here
    peak: float  # per second, of all ranks together

    def count(self, parts: Sequence[PartWork]) -> float:
        def of_model(flops: Flops | None, work: StepWork | None) -> float:
            if flops is None or work is None:
                return 0.0
            plan = work.plan
            return flops.count(plan.lengths, int(plan.target_counts.sum()), plan.shared, work.first_queries)

        of_student = sum(of_model(self.student, part.student) for part in parts)
        of_teachers = sum(of_model(self.teachers.get(part.teacher_name), part.teacher) for part in parts)
        return of_student + of_teachers


@dataclass(frozen=True)
class Trainer:
    """What stays the same from step to step."""

    engine: BaseEngine
    source: BatchSource
    lr_factor: Callable[[int], float]  # the schedule, by step
    flops: StepFlops
    keeps_gradient: bool = False  # until the next step, for a callback that may look at it


class StepResult(NamedTuple):
    metrics: Metrics | None  # None if the source had no step
    stop: bool  # whether some rank was asked to stop


def train_step(trainer: Trainer, wants_stop: Callable[[], bool]) -> StepResult:
    """Runs the next step, on every rank."""
    began = time.perf_counter()
    engine = trainer.engine
    parts = engine.parts
    step = engine.step + 1
    lr_factor = trainer.lr_factor(step)
    loss_scaler = parts.state.loss_scaler
    scale_metrics = {"loss_scale": loss_scaler.loss_scale} if loss_scaler.dynamic else {}
    parts.stopwatch.lap("other")

    try:
        data = parts.memory_retry.run(partial(trainer.source.take, step, wants_stop))
        if data is None:
            return StepResult(metrics=None, stop=True)
        engine.zero_grad()
        result = engine.forward_backward(data.samples)
    except ServerError as error:  # every rank gets it, and the weights are sound, so the run is saved before it ends
        trainer.source.fault = error
        return StepResult(metrics=None, stop=True)
    update = engine.optim_step(lr_factor=lr_factor, clear=not trainer.keeps_gradient)
    stop = any(gather_objects(wants_stop(), engine.mesh.host))

    seconds = time.perf_counter() - began
    metrics = {
        "step": step,
        **result.metrics,
        **data.metrics,
        "grad_norm": update.grad_norm,
        "lr": parts.optim.lr * lr_factor,
        "step_seconds": seconds,
        "tokens_per_second": result.metrics["tokens"] / seconds,
        "mfu": trainer.flops.count(engine.last_work) / seconds / trainer.flops.peak,
        "peak_memory_bytes": peak_memory(engine.mesh.device),
        "skipped": update.skipped,
        **{f"{name}_seconds": spent for name, spent in parts.stopwatch.read().items()},
        **scale_metrics,
    }
    return StepResult(metrics, stop)


@dataclass(frozen=True)
class LoopConfig:
    """Says when the loop does what. An interval of 0 means only at the end."""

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


class Outcome(Enum):
    REACHED_LAST_STEP = auto()
    ENDED_EARLY = auto()  # the source ran dry, or a callback ended the run
    INTERRUPTED = auto()  # the same command resumes from here


class Loop:
    """Trains to a stage's end, and leaves a checkpoint of the step that it reached."""

    def __init__(self, trainer: Trainer, config: LoopConfig, hooks: Hooks) -> None:
        self.trainer = trainer
        self.state = state = trainer.engine.parts.state
        self.source = trainer.source
        self.stopwatch = trainer.engine.parts.stopwatch
        self.config = config
        self.hooks = hooks
        self._saved_at = state.step
        self._evaluated_at = dict.fromkeys(config.evaluated, state.step)

    def run(self) -> Outcome:
        state = self.state
        hooks = self.hooks
        if state.step == 0 and self.config.eval_first:
            self._evaluate(["val"])

        interrupted = False
        while not (self._is_ending() or interrupted or hooks.callbacks.fault):
            with hooks.profile(state.step + 1):
                result = train_step(self.trainer, hooks.wants_stop)
            interrupted = result.stop
            if result.metrics is not None:
                self._record("step", result.metrics)
                never_updated = state.step == self.config.last_step and state.optimizer.updates == 0
                state.loss_scaler.raise_if_diverged(state.step, never_updated)
                self.source.after_step(state.step)
            self._evaluate_and_save(interrupted)
            if hooks.callbacks.end_run or hooks.callbacks.fault:  # that may have come with the evaluation or the save
                self._evaluate_and_save(interrupted=True)
            self.stopwatch.lap("saving")
        self._evaluate_and_save(interrupted)  # for a loop that had no step left to take

        if self.source.exhausted or hooks.callbacks.end_run:
            return Outcome.ENDED_EARLY
        return Outcome.INTERRUPTED if interrupted else Outcome.REACHED_LAST_STEP

    def _is_ending(self) -> bool:
        return self.state.step >= self.config.last_step or self.source.exhausted or self.hooks.callbacks.end_run

    def _is_due(self, interval: int) -> bool:
        return interval > 0 and self.state.step % interval == 0

    def _evaluate_and_save(self, interrupted: bool) -> None:
        """Evaluates and saves if that is due. It does neither twice at one step."""
        step = self.state.step
        if step == 0:
            return
        is_ending = self._is_ending()
        splits = []
        if is_ending or self._is_due(self.config.eval_every):
            splits.append("val")
        if is_ending:
            splits.append("test")
        is_best = self._note_if_best(self._evaluate(splits))
        # Saved last, so that a checkpoint implies that its step's rows have been written.
        if step != self._saved_at and (is_ending or interrupted or is_best or self._is_due(self.config.save_every)):
            checkpoint = self.hooks.save()
            self._saved_at = step
            added = self.hooks.callbacks.after("save", step, {"step": step}, checkpoint)
            if added:
                self.hooks.record({"step": step, **added})

    def _evaluate(self, splits: list[str]) -> Metrics:
        step = self.state.step
        metrics: Metrics = {}
        for split in splits:
            if split in self.config.splits and self._evaluated_at.get(split) != step:
                metrics |= self.hooks.evaluate(split, step)
                self._evaluated_at[split] = step
        if metrics:
            self._record("evaluation", {"step": step, **metrics})
            self.stopwatch.lap("evaluation")
        return metrics

    def _note_if_best(self, metrics: Metrics) -> bool:
        best_metric = self.config.best_metric
        best = self.state.best
        if best_metric is None or not best_metric.improves(metrics, best.value if best else None):
            return False
        self.state.best = Best(self.state.step, metrics[best_metric.name])
        return True

    def _record(self, event: Event, metrics: Metrics) -> None:
        self.hooks.record(metrics | self.hooks.callbacks.after(event, self.state.step, metrics))
