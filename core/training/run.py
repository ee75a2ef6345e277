"""A whole run: check, resume or start, train, export."""

from contextlib import suppress
from pathlib import Path

import torch

from stillhouse.core.checkpoint.convert import to_hugging_face
from stillhouse.core.checkpoint.index import Checkpoint, open_checkpoint
from stillhouse.core.checkpoint.pretrained import load_weights
from stillhouse.core.checkpoint.saver import Saver, step_folder
from stillhouse.core.checkpoint.tensors import Tensors, load_boxes
from stillhouse.core.config.schema import Config
from stillhouse.core.data.order import SampleOrder
from stillhouse.core.device import DTYPES
from stillhouse.core.errors import DivergedError, UserError, on_every_rank
from stillhouse.core.logs import log, log_to_console
from stillhouse.core.model.freezing import trainable_names
from stillhouse.core.training.console import ProgressDisplay, show_memory, show_sample
from stillhouse.core.training.guard import StepGuard
from stillhouse.core.training.inputs import read_inputs
from stillhouse.core.training.job import Job, build_job, join_mesh, stop_on_sigterm
from stillhouse.core.training.loop import run_loop
from stillhouse.core.training.metrics import Row, Tracker, check_trackers, open_trackers, read_rows
from stillhouse.core.training.optimizer import MappedOptimizer, Rates, assign_rates
from stillhouse.core.training.run_folder import RunFolder, claim_folder
from stillhouse.core.training.state import TrainState
from stillhouse.parallel.collectives import gather_objects


def load_state(job: Job, rates: dict[str, Rates], weights: Tensors, checkpoint: Checkpoint | None) -> TrainState:
    config, mesh = job.inputs.config, job.model.mesh
    torch.manual_seed(config.run.seed + mesh.rank)
    optimizer = MappedOptimizer(job.model, config.optim, rates)
    load_weights(job.model, weights)
    show_memory(mesh, "loading")
    optimizer.allocate_state()
    # From the files, which may hold more digits than the training precision does.
    load_boxes(weights, optimizer.views(masters=True, moments=False))
    guard = StepGuard.for_precision(config.run.precision)
    state = TrainState(optimizer, guard, job.inputs.datasets["train"].fingerprint)
    if checkpoint is not None:
        log.info("Resuming from %s", checkpoint.folder)
        state.restore(checkpoint)
    show_memory(mesh, "making the optimizer")
    return state


def _train_and_export(job: Job, state: TrainState, order: SampleOrder, folder: RunFolder) -> None:
    config, mesh = job.inputs.config, job.model.mesh
    trackers: list[Tracker] = []

    def begin() -> None:
        if mesh.is_main:
            folder.begin(config, state.step)
            trackers.extend(open_trackers(config, folder.path, state.step))
            trackers.append(ProgressDisplay("step", state.step, order.steps))

    def record(row: Row) -> None:
        for tracker in trackers:
            tracker.write(row)

    saver = Saver(folder.checkpoints, mesh, config.train.keep_last, job.inputs.describe_model)
    failed = True
    with stop_on_sigterm() as stop:
        try:
            on_every_rank(mesh.host, begin)
            run_loop(job, state, order, saver, record, stop)
            failed = False
        except DivergedError:
            with suppress(UserError):
                saver.wait()
            raise
        finally:
            for tracker in trackers:
                tracker.close(failed)
        if state.step < order.steps:
            log.info("Stopped and saved at step %d of %d. The same command resumes", state.step, order.steps)
            return
        checkpoint = open_checkpoint(step_folder(folder.checkpoints, state.step))
        to_hugging_face(checkpoint, folder.final, DTYPES[config.run.export_dtype], ranks=mesh.host)
    log.info("Wrote %s", folder.final)


def _summarize(rows: list[Row]) -> Row:
    evaluations = [row for row in rows if "val_loss" in row]
    if len(evaluations) > 1 and evaluations[0]["step"] == 0:
        for key in ("val_loss", "val_kl"):
            if None not in (values := (evaluations[0].get(key), evaluations[-1].get(key))):
                log.info("%s: %.4f before, %.4f after", key, *values)
    return {key: value for row in rows if row["step"] == rows[-1]["step"] for key, value in row.items()}


def train(config: Config) -> Row:
    """Trains, resuming if `run.dir` holds a checkpoint. Returns the metrics of the last step that it reached."""
    log_to_console()
    if config.data.train is None:
        raise UserError("data.train is not set. Add it to the config, or pass data.train=FILE")
    check_trackers(config)
    inputs = read_inputs(config, ["train", "val", "test"])
    config, dataset = inputs.config, inputs.datasets["train"]
    trainable = trainable_names(inputs.student.spec, config.model.freeze)
    rates = assign_rates(inputs.student.spec, trainable, config.optim)
    order = SampleOrder.for_run(config, dataset)
    # Downloads come before the ranks meet, so that they cannot run into a collective's timeout.
    weights, teacher_weights = inputs.student.weights(), inputs.teacher.weights() if inputs.teacher else None

    folder = RunFolder(Path(config.run.dir).expanduser())
    with join_mesh(inputs) as mesh, claim_folder(folder.path, mesh, "run.dir"):
        checkpoint, finished = folder.resume_point(config, order.steps, dataset.fingerprint, mesh)
        if finished:
            log.info("This run has already finished: its model is in %s", folder.final)
        else:
            job = build_job(inputs, mesh, teacher_weights, trainable)
            state = load_state(job, rates, weights if checkpoint is None else checkpoint.weights, checkpoint)
            sizes = (f"{count:,}" for count in (len(dataset), dataset.lengths.sum(), dataset.target_counts.sum()))
            log.info("data: %s samples, %s tokens, %s targets; %d steps", *sizes, order.steps)
            if mesh.is_main:
                show_sample(dataset, inputs.text_format.tokenizer)
            _train_and_export(job, state, order, folder)
        return gather_objects(_summarize(read_rows(folder.path)) if mesh.is_main else {}, mesh.host)[0]


def evaluate(config: Config) -> Row:
    """Evaluates `model.path` on `data.val` and `data.test`. Writes nothing."""
    log_to_console()
    inputs = read_inputs(config, ["val", "test"])
    weights, teacher_weights = inputs.student.weights(), inputs.teacher.weights() if inputs.teacher else None
    with join_mesh(inputs) as mesh:
        job = build_job(inputs, mesh, teacher_weights)
        load_weights(job.model, weights)
        return {key: value for split in inputs.datasets for key, value in job.evaluate(split).items()}
