"""`stillhouse train`: checks a run, starts or resumes it, trains each stage, and exports the result."""

import time
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from stillhouse.core.build.engine import Engine
from stillhouse.core.build.fingerprints import check_ranks_agree, check_ranks_share, fingerprint_stages
from stillhouse.core.build.mesh import meet_ranks
from stillhouse.core.build.model_files import model_files, run_card
from stillhouse.core.build.models import join_mesh
from stillhouse.core.build.parts import StartingWeights
from stillhouse.core.build.teacher_models import evaluated_teacher_weights
from stillhouse.core.checkpoint.index import Checkpoint, open_checkpoint
from stillhouse.core.config.schema import Config
from stillhouse.core.config.trees import as_plain_data
from stillhouse.core.monitoring.callbacks import Callbacks
from stillhouse.core.monitoring.console import ProgressDisplay, show_sample
from stillhouse.core.monitoring.episode_log import drop_episodes_after
from stillhouse.core.monitoring.metrics import Metrics, evaluated_splits, last_metrics
from stillhouse.core.monitoring.speed import tracing
from stillhouse.core.monitoring.trackers import Tracker, open_trackers
from stillhouse.core.rollout.actors.folder import RolloutDir
from stillhouse.core.rollout.actors.heartbeat import Heartbeat
from stillhouse.core.run.actors import learner_heartbeat
from stillhouse.core.run.checks import warn_about_steps
from stillhouse.core.run.folder import RunFolder
from stillhouse.core.run.history import RunState
from stillhouse.core.run.resume import resume_run
from stillhouse.core.run.saved_settings import decides_results, settings_of
from stillhouse.core.run.stages import Stage, plan_stages, resolved_run_config
from stillhouse.core.run.training import build_loop_config, build_source, build_trainer, start_engine
from stillhouse.core.teacher.served import PROBES_FILE, check_stored_probes
from stillhouse.core.training.batch_source import NoSteps
from stillhouse.core.training.loop import Hooks, Loop, Outcome
from stillhouse.core.training.out_of_memory import out_of_memory_advice
from stillhouse.core.utils.errors import DivergedError, MachineError, UserError, on_main_rank
from stillhouse.core.utils.files import claim_folder, writing
from stillhouse.core.utils.logging import log
from stillhouse.core.utils.run_log import open_log, recording
from stillhouse.core.utils.signals import stop_on_sigterm
from stillhouse.parallel.mesh import Mesh


def _show_data(stage: Stage, mesh: Mesh) -> None:
    dataset = stage.dataset
    sizes = f"{len(dataset):,} samples, {dataset.lengths.sum():,} tokens, {dataset.target_counts.sum():,} targets"
    log.info("data: %s; %d steps", sizes, len(stage.steps))
    if mesh.is_main:
        show_sample(dataset, stage.inputs.text_format.tokenizer)


class _StageRunner:
    """Takes a run through the stages that it has left."""

    def __init__(self, run: RunState, heartbeat: Heartbeat, began: float) -> None:
        self.run = run
        self.began = began  # when the present stage's start-up did, by `time.monotonic`
        self.heartbeat = heartbeat
        self.card = run_card([stage.inputs for stage in run.stages], run.stages[0].run_config)
        self.has_begun = False
        self.trackers: list[Tracker] = []  # only the first rank has any

    def train(self) -> None:
        failed = True
        try:
            self._train_stages()
            failed = False
        except torch.OutOfMemoryError as error:
            teachers = [teacher for stage in self.run.stages for teacher in stage.inputs.teachers]
            fixes = [fix for teacher in teachers for fix in teacher.memory_fixes(self.run.mesh)]
            raise MachineError(out_of_memory_advice(self.run.config, self.run.mesh, error, fixes)) from None
        finally:
            for tracker in self.trackers:
                tracker.close(failed)

    def _train_stages(self) -> None:
        run = self.run
        for stage in run.stages:
            if stage.steps[-1] < run.step:
                continue
            if self._has_steps_left(stage) or run.is_branching or self._lacks_evaluation(stage):
                outcome = self._train_stage(stage)
                if run.step == 0 and outcome is Outcome.ENDED_EARLY:
                    log.info("The run ended before its first step, so there is nothing to export")
                    return
                if outcome is Outcome.INTERRUPTED and run.step < run.last_step:
                    log.info("Stopped and saved at step %d of %d. The same command resumes", run.step, run.last_step)
                    return
            self._begin()
            run.export_stage(stage)
            self.began = time.monotonic()
            if run.has_ended:
                break
        self._finish(run.stage_of(run.step))

    def _has_steps_left(self, stage: Stage) -> bool:
        return self.run.step < stage.steps[-1] and not self.run.has_ended

    def _lacks_evaluation(self, stage: Stage) -> bool:
        """Returns whether the last evaluation is missing, as it is if a run now ends at a periodic checkpoint."""
        return not evaluated_splits(self.run.rows_of_step()).issuperset(build_loop_config(stage).splits)

    def _train_stage(self, stage: Stage) -> Outcome:
        """Trains a stage, or only makes its last evaluation if it has no step left."""
        run = self.run
        if stage.name:
            log.info("Stage %s: steps %d to %d", stage.name, stage.steps[0], stage.steps[-1])
        if run.checkpoint is not None:
            log.info("%s from %s", "Branching" if run.is_branching else "Resuming", run.checkpoint.folder)
        run.reference = None
        reference = partial(run.reference_weights, stage)
        weights = StartingWeights(run.starting_weights, stage.inputs.teacher_weights(), reference)
        with start_engine(stage, run.mesh, weights, run.checkpoint) as engine:
            self._check_servers(stage, engine)
            outcome = self._run_loop(stage, engine)
            if engine.step > 0:
                run.checkpoint = open_checkpoint(run.folder.checkpoint(engine.step))
        return outcome

    def _check_servers(self, stage: Stage, engine: Engine) -> None:
        """Refuses a served teacher that has other weights than in the run's earlier steps."""
        run = self.run
        loaded = engine.parts.batches.teachers
        probes = {
            str(each.settings.path): probe for each in stage.inputs.teachers if (probe := loaded[each.name].probe)
        }
        may_change = run.own_step == 0 or "teacher" in run.config.run.accept_changed
        fix = None if may_change else "Restore them, or resume with run.accept_changed=[teacher]"
        if probes:
            on_main_rank(run.mesh.host, partial(check_stored_probes, run.folder.path / PROBES_FILE, probes, fix))

    def _run_loop(self, stage: Stage, engine: Engine) -> Outcome:
        run = self.run
        inputs = stage.inputs
        state = engine.parts.state
        state.best = run.best_for(stage)
        saver = engine.saver(model_files(inputs, self.card))
        on_end = partial(run.amend_checkpoint, state, ends_run=True)
        callbacks = Callbacks(inputs.callbacks, run.folder.path, engine, on_end)
        has_steps = self._has_steps_left(stage)
        loop_config = replace(build_loop_config(stage), evaluated=evaluated_splits(run.rows_of_step()))
        if not has_steps:
            loop_config = replace(loop_config, last_step=state.step)
        _show_data(stage, run.mesh)

        with stop_on_sigterm() as sigterm:
            self._begin()
            if run.is_branching:  # from here on the run needs nothing of its source
                run.save(stage, state, saver, wait=True)
            source = build_source(engine, stage, saver, self.heartbeat) if has_steps else NoSteps()
            with closing(source):

                def save() -> Path:
                    run.has_ended |= source.exhausted
                    if state.step == loop_config.last_step:  # nothing else shows progress while that is waited for
                        log.info("Saving %s", run.folder.checkpoint(state.step))
                    # A callback is told of a checkpoint only when it is whole.
                    return run.save(stage, state, saver, wait=bool(callbacks))

                hooks = Hooks(
                    evaluate=engine.evaluate,
                    save=save,
                    record=self._record,
                    callbacks=callbacks,
                    wants_stop=lambda: sigterm.is_set() or saver.error is not None,
                    profile=lambda step: tracing(inputs.config.run, step, run.mesh, state.optimizer.buffers),
                )
                loop = Loop(build_trainer(engine, stage, source), loop_config, hooks)
                engine.parts.stopwatch.restart(startup=time.monotonic() - self.began)
                try:
                    outcome = loop.run()
                except BaseException as error:
                    # The checkpoint in flight is finished, unless that needs other ranks, which may be gone.
                    if isinstance(error, DivergedError) or run.mesh.world.size == 1:
                        with suppress(UserError):
                            saver.wait()
                    raise
                saver.wait()
        if outcome is Outcome.ENDED_EARLY or not has_steps:
            run.amend_checkpoint(state, ends_run=outcome is Outcome.ENDED_EARLY)
        for fault in (source.fault, callbacks.fault):
            if fault is not None:
                raise fault
        if source.exhausted and state.step == 0:
            raise UserError("Every actor is done, and none of them left a usable record")
        run.best = state.best
        return outcome

    def _begin(self) -> None:
        """Prepares the run's folder, trackers and log, once. It writes, so it comes after every check."""
        run = self.run
        folder = run.folder.path

        def begin() -> None:
            with writing(folder):
                run.prepare_folder()
            drop_episodes_after(folder, run.own_step)
            for tracker in open_trackers(run.config, folder, run.own_step):
                self.trackers.append(tracker)  # at once, so that it is closed if the next fails to start
            self.trackers.append(ProgressDisplay("step", run.step, run.last_step))

        if self.has_begun:
            return
        self.has_begun = True
        on_main_rank(run.mesh.host, begin)
        open_log(folder, run.mesh)
        warn_about_steps(run.stages, run.step)

    def _record(self, metrics: Metrics) -> None:
        for tracker in self.trackers:
            tracker.write(metrics)

    def _finish(self, stage: Stage) -> None:
        """Removes old checkpoints, releases the actors and exports. After a kill, each part can be done again."""
        run = self.run
        checkpoint = run.checkpoint
        assert checkpoint is not None
        best_step = run.best.step if run.best else None
        on_main_rank(run.mesh.host, partial(run.remove_old_checkpoints, stage, best_step))
        if run.mesh.is_main:
            RolloutDir(run.folder.path).finish(checkpoint.step)
        if run.config.eval.export_best:
            checkpoint = run.open_best()
            self._test_best(stage, checkpoint)
        run.export_final(checkpoint)

    def _test_best(self, stage: Stage, best: Checkpoint) -> None:
        """Scores the best checkpoint on `data.test`. The loop has skipped that split, since it describes the export."""
        run = self.run
        inputs = stage.inputs
        if "test" not in inputs.datasets or any(row.get("best_step") == best.step for row in run.rows_of_step()):
            return
        weights = run.starting_weights | best.weights
        teachers = evaluated_teacher_weights(inputs, weights, best.folder)
        reference = partial(run.reference_weights, stage)
        with Engine.from_inputs(inputs, run.mesh, StartingWeights(weights, teachers, reference)) as engine:
            metrics = {"step": run.step, "best_step": best.step} | engine.evaluate("test", best.step)
            callbacks = Callbacks(inputs.callbacks, run.folder.path, engine)
            self._record(metrics | callbacks.after("evaluation", run.step, metrics))
        if callbacks.fault is not None:
            raise callbacks.fault


def _check_ranks(run: RunState) -> None:
    """Refuses ranks that do not share the run's folder, or that differ in their settings or inputs."""
    host = run.mesh.host
    check_ranks_share(run.folder.path, host, "run.dir")
    stages = []
    for settings, fingerprints in zip(settings_of(run.config), run.inputs, strict=True):
        stages.append({key: value for key, value in settings.items() if decides_results(key)} | fingerprints.digests)
    check_ranks_agree(stages, host)


def train(config: Config) -> Metrics:
    """Trains, resuming if `run.dir` holds a checkpoint. Returns the metrics of the last step that it reached."""
    began = time.monotonic()
    config = as_plain_data(config)  # the caller may have put callables in it
    with recording(), learner_heartbeat(config) as heartbeat, meet_ranks(config):
        folder = RunFolder(Path(config.run.dir).expanduser())
        stages = plan_stages(config)
        first_inputs = stages[0].inputs
        config = resolved_run_config(stages)
        # Downloads come before the mesh, so that they cannot run into a collective's timeout.
        weights = first_inputs.student.weights()
        fingerprints = fingerprint_stages([stage.inputs for stage in stages])

        with join_mesh(first_inputs) as mesh, claim_folder(folder.path, mesh, "run.dir"):
            requested = RunState(config, folder, mesh, stages, fingerprints, weights)
            _check_ranks(requested)
            if run := resume_run(requested):
                on_main_rank(mesh.host, RolloutDir(folder.path).reopen)
                _StageRunner(run, heartbeat, began).train()
            else:
                log.info("This run has already finished: its model is in %s", folder.final)
            return on_main_rank(mesh.host, lambda: last_metrics(folder.path))
