"""A whole run: check, resume or start, train each stage, export."""

from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from stillhouse.core.checkpoint.convert import to_hugging_face
from stillhouse.core.checkpoint.folders import find_folder
from stillhouse.core.checkpoint.index import CARRIED, Checkpoint, open_checkpoint
from stillhouse.core.checkpoint.pretrained import load_weights
from stillhouse.core.checkpoint.saver import Saver, remove_old, step_folder
from stillhouse.core.checkpoint.tensors import Tensors, load_boxes
from stillhouse.core.config.schema import Config
from stillhouse.core.device import DTYPES, release_memory
from stillhouse.core.errors import DivergedError, UserError, on_main_rank
from stillhouse.core.logs import log, log_to_console
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.training.console import ProgressDisplay, show_memory, show_sample
from stillhouse.core.training.exchange import Exchange
from stillhouse.core.training.guard import StepGuard
from stillhouse.core.training.inputs import read_inputs
from stillhouse.core.training.job import Job, build_job, build_model, join_mesh, stop_on_sigterm
from stillhouse.core.training.learner import Learner
from stillhouse.core.training.loop import run_loop
from stillhouse.core.training.metrics import Row, Tracker, check_trackers, open_trackers
from stillhouse.core.training.on_policy import OnPolicySource
from stillhouse.core.training.optimizer import MappedOptimizer
from stillhouse.core.training.out_of_memory import out_of_memory_advice, within_memory
from stillhouse.core.training.run_folder import RunFolder, claim_folder
from stillhouse.core.training.sources import Source
from stillhouse.core.training.stages import Stage, data_fingerprint, plan_stages
from stillhouse.core.training.state import TrainState
from stillhouse.core.training.summaries import last_figures, stage_summary
from stillhouse.parallel.mesh import Mesh


def load_state(job: Job, stage: Stage, weights: Tensors, fingerprint: str = "") -> TrainState:
    config, mesh = job.inputs.config, job.model.mesh
    torch.manual_seed(config.run.seed + mesh.rank)
    optimizer = MappedOptimizer(job.model, config.optim, stage.rates)
    load_weights(job.model, weights)
    show_memory(mesh, "loading")
    optimizer.allocate_state()
    # From the files, which may hold more digits than the training precision does.
    load_boxes(weights, optimizer.views(masters=True, moments=False))
    show_memory(mesh, "making the optimizer")
    return TrainState(optimizer, StepGuard.for_precision(config.run.precision), fingerprint)


class _Run:
    def __init__(self, config: Config, stages: list[Stage], weights: Tensors, folder: RunFolder, mesh: Mesh) -> None:
        self.config, self.stages, self.weights, self.folder, self.mesh = config, stages, weights, folder, mesh
        self.trackers: list[Tracker] | None = None

    def _begin(self, step: int) -> None:
        """Writes to the folder, so it comes once nothing else can refuse the run."""

        def begin() -> None:
            self.folder.begin(self.config, step)
            self.trackers = open_trackers(self.config, self.folder.path, step)
            self.trackers.append(ProgressDisplay("step", step, self.stages[-1].steps[-1]))

        if self.trackers is None:
            self.trackers = []
            on_main_rank(self.mesh.host, begin)

    def _record(self, row: Row) -> None:
        for tracker in self.trackers or ():
            tracker.write(row)

    def _reference(self, job: Job, stage: Stage) -> Transformer | None:
        """Under LoRA, the base. Otherwise the weights from which this stage's optimizer set out."""
        loss = job.inputs.config.loss
        if not (loss.policy_weight and loss.grpo.kl_weight):
            return None
        if job.model.spec.switches_to_base:
            return job.model
        if base := job.inputs.student.base:
            reference = build_model(replace(job.inputs, student=base), self.mesh, role="reference")
            load_weights(reference, base.weights())
            return reference
        before = [
            self.folder.stage(str(other.name)) for other in self.stages if other.steps.stop == stage.schedule.start
        ]
        reference = build_model(job.inputs, self.mesh, role="reference")
        load_weights(reference, find_folder(str(before[0]), None, "run.dir").tensors() if before else self.weights)
        return reference

    def _source(self, job: Job, stage: Stage, saver: Saver, step: int) -> Source:
        mode = job.inputs.config.rollout.mode
        if mode == "async":
            return Learner(job, stage, self._reference(job, stage), saver, step)
        return Source(job, stage) if mode == "none" else OnPolicySource(job, stage, self._reference(job, stage))

    def _train_stage(self, stage: Stage, checkpoint: Checkpoint | None) -> tuple[int, bool]:
        """The step that was reached and saved, and whether the run may go on."""
        inputs, dataset, root = stage.inputs, stage.inputs.datasets["train"], self.folder.checkpoints
        job = build_job(inputs, self.mesh, inputs.teacher_weights(), stage.rates)
        weights = self.weights | (checkpoint.weights if checkpoint else {})
        carried = {
            n: tensor for n, tensor in self.weights.items() if n.startswith(CARRIED) and not job.model.spec.adapters
        }
        state = load_state(job, stage, weights, data_fingerprint(self.stages))
        saver = Saver(self.mesh, inputs.describe_model, carried)
        if checkpoint is not None:
            log.info("Resuming from %s", checkpoint.folder)
            state.restore(checkpoint, stage)
        sizes = (f"{count:,}" for count in (len(dataset), dataset.lengths.sum(), dataset.target_counts.sum()))
        log.info("data: %s samples, %s tokens, %s targets; %d steps", *sizes, len(stage.steps))
        if self.mesh.is_main:
            show_sample(dataset, inputs.text_format.tokenizer)

        def save() -> None:
            keep = inputs.config.train.keep_last, state.best[0] if state.best else None
            tidy = (lambda: remove_old(root, *keep)) if self.mesh.is_main else (lambda: None)
            saver.save(step_folder(root, state.step), state.step, state.views(), state.scalars(), tidy)

        with stop_on_sigterm() as stop:
            self._begin(state.step)
            with closing(self._source(job, stage, saver, state.step)) as source:
                try:
                    stopped = run_loop(
                        job, state, source, save, self._record, lambda: stop.is_set() or saver.error is not None
                    )
                except DivergedError:
                    with suppress(UserError):
                        saver.wait()
                    raise
                saver.wait()
        if job.decoder is not None:
            job.decoder.release()
        if source.fault is not None or (source.exhausted and state.step == 0):
            raise source.fault or UserError("Every actor is done, and none of them left a usable record")
        return state.step, not stopped or state.step == self.stages[-1].steps[-1]

    def _export(self, checkpoint: Checkpoint, target: Path, notes: Row | None = None) -> None:
        dtype = DTYPES[self.config.run.export_dtype]
        to_hugging_face(checkpoint, target, dtype, ranks=self.mesh.host, notes=notes)
        log.info("Wrote %s", target)

    def _best(self, checkpoint: Checkpoint) -> Checkpoint:
        """Also scores it on the test split."""
        inputs, step = self.stages[-1].inputs, (checkpoint.state.get("best") or [checkpoint.step])[0]
        best = open_checkpoint(step_folder(self.folder.checkpoints, step))
        on_main_rank(self.mesh.host, lambda: best.verify(best.files))
        log.info("The best %s was at step %d", self.config.eval.best_metric, step)
        if "test" in inputs.datasets:
            release_memory(self.mesh.device)
            job = build_job(inputs, self.mesh, inputs.teacher_weights())
            load_weights(job.model, self.weights | best.weights)
            self._begin(checkpoint.step)
            self._record(
                {"step": checkpoint.step, "best_step": step, **within_memory(job, partial(job.evaluate, "test", step))}
            )
        return best

    def _train(self, checkpoint: Checkpoint | None) -> None:
        for stage in self.stages:
            if checkpoint is None or checkpoint.step < stage.steps[-1]:
                if stage.name:
                    release_memory(self.mesh.device)
                    log.info("Stage %s: steps %d to %d", stage.name, stage.steps[0], stage.steps[-1])
                step, goes_on = self._train_stage(stage, checkpoint)
                if not goes_on:
                    log.info(
                        "Stopped and saved at step %d of %d. The same command resumes", step, self.stages[-1].steps[-1]
                    )
                    return
                checkpoint = open_checkpoint(step_folder(self.folder.checkpoints, step))
            target = self.folder.stage(stage.name or "")
            if stage.name and checkpoint.step in stage.steps and not on_main_rank(self.mesh.host, target.exists):
                self._export(checkpoint, target, {"summary.json": stage_summary(self.folder.path, stage, checkpoint)})
            if checkpoint.step < stage.steps[-1]:  # its actors are done
                break
        assert checkpoint is not None
        if self.mesh.is_main and (exchange := Exchange.of(self.config)).root.exists():
            exchange.store.acknowledge(checkpoint.step)
            exchange.finished.touch()
        self._export(self._best(checkpoint) if self.config.eval.export_best else checkpoint, self.folder.final)

    def train(self, checkpoint: Checkpoint | None) -> None:
        failed = True
        try:
            self._train(checkpoint)
            failed = False
        except torch.OutOfMemoryError as error:
            raise UserError(out_of_memory_advice(self.config, self.mesh, error)) from None
        finally:
            for tracker in self.trackers or ():
                tracker.close(failed)


def train(config: Config) -> Row:
    """Trains, resuming if `run.dir` holds a checkpoint. Returns the metrics of the last step that it reached."""
    log_to_console()
    check_trackers(config)
    stages = plan_stages(config)
    first = stages[0].inputs
    # What a stage resolves may follow from its own overrides, so with stages only the run's section is.
    config = replace(config, run=first.config.run) if config.stages else first.config
    # Downloads come before the ranks meet, so that they cannot run into a collective's timeout.
    weights = first.student.weights()
    for stage in stages:
        stage.inputs.teacher_weights()

    folder = RunFolder(Path(config.run.dir).expanduser())
    with join_mesh(first) as mesh, claim_folder(folder.path, mesh, "run.dir"):
        checkpoint, finished = folder.resume_point(config, stages[-1].steps[-1], data_fingerprint(stages), mesh)
        if finished:
            log.info("This run has already finished: its model is in %s", folder.final)
        else:
            _Run(config, stages, weights, folder, mesh).train(checkpoint)
        return on_main_rank(mesh.host, lambda: last_figures(folder.path))


def evaluate(config: Config) -> Row:
    """Evaluates `model.path` on `data.val` and `data.test`. Writes nothing."""
    log_to_console()
    inputs = read_inputs(config, ["val", "test"], "eval")
    weights, teacher_weights = inputs.student.weights(), inputs.teacher_weights()
    with join_mesh(inputs) as mesh:
        job = build_job(inputs, mesh, teacher_weights)
        load_weights(job.model, weights)
        rows = (within_memory(job, partial(job.evaluate, split)) for split in inputs.datasets)
        return {key: value for row in rows for key, value in row.items()}
