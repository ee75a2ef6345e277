"""A run as a list of stages, all checked before the first one starts. Steps are counted through all of them."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stillhouse.core.build.inputs import Inputs, read_inputs
from stillhouse.core.build.kind import Command
from stillhouse.core.build.opening import image_check
from stillhouse.core.config.data_sources import sources_of
from stillhouse.core.config.loading import stage_configs
from stillhouse.core.config.schema import SPLITS, Config
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.order import SampleOrder, Start
from stillhouse.core.model.freezing import trainable_names
from stillhouse.core.monitoring.trackers import check_trackers
from stillhouse.core.optim.lr_schedule import lr_factor
from stillhouse.core.optim.param_groups import ParamGroup, assign_groups
from stillhouse.core.run.adapter import as_begun, shared_by_stages
from stillhouse.core.run.record import DataPosition
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import silenced


@dataclass(frozen=True)
class Stage:
    """One stage of a run, with its inputs, its steps and its place in the data."""

    name: str | None  # None in a run without stages
    run_config: Config  # the whole run's, as the user wrote it; `inputs` has the stage's own
    inputs: Inputs
    groups: dict[str, ParamGroup]  # of the trainable weights
    order: SampleOrder
    steps: range
    optimizer_steps: range  # those of one optimizer and one learning-rate schedule
    is_reordered: bool = False  # it resumes in data whose samples, or their order, are not as they were

    @property
    def dataset(self) -> Dataset:
        return self.inputs.datasets["train"]

    @property
    def fingerprint(self) -> str:
        return self.dataset.fingerprint(self.inputs.kind.has_rollouts)

    def lr_scale(self, step: int) -> float:
        step_in_schedule = step - self.optimizer_steps.start + 1
        return lr_factor(self.inputs.config.optim, step_in_schedule, len(self.optimizer_steps))

    def lr(self, step: int) -> float:
        return self.inputs.config.optim.lr * self.lr_scale(step)

    def position_after(self, step: int) -> DataPosition:
        return data_position(self.order, self.dataset, self.order.rows_read(step))


def _row_ends(order: SampleOrder, dataset: Dataset) -> np.ndarray:
    """Returns the share of an epoch that has been read after each row: [rows in an epoch].

    In file order that is a share of the tokens, so plain text is found again under windows of another length.
    """
    sizes = np.ones(sum(order.sizes))
    if order.seed is None and order.weights is None:
        sizes = dataset.by_row(dataset.lengths)
    return np.cumsum(sizes) / sizes.sum()


def _order_digest(order: SampleOrder, dataset: Dataset) -> str:
    digest = hashlib.sha256(repr((order.sizes, order.weights, order.seed)).encode())
    for part in dataset.parts:
        digest.update(part.store_indices.astype(np.int64).tobytes())
    return digest.hexdigest()[:32]


def data_position(order: SampleOrder, dataset: Dataset, rows: int) -> DataPosition:
    epoch_rows = sum(order.sizes)
    offset = rows % epoch_rows
    share = float(_row_ends(order, dataset)[offset - 1]) if offset else 0.0
    return DataPosition(rows, epoch_rows, share, _order_digest(order, dataset))


def _rows_before(position: DataPosition, stage: Stage) -> int:
    """Returns how many of the stage's rows lie before a position, which may be from when its data was cut otherwise."""
    epoch_rows = sum(stage.order.sizes)
    if epoch_rows == position.epoch_rows:
        return position.rows
    # The row that holds the place is read again, so that nothing is skipped.
    offset = np.searchsorted(_row_ends(stage.order, stage.dataset), position.epoch_share + 1e-12, side="right")
    return position.rows // position.epoch_rows * epoch_rows + int(offset)


def _placed(stage: Stage, first_step: int, step: int, position: DataPosition | None, steps_before: int) -> Stage:
    """Returns `stage`, begun at `first_step`. After `step` it reads from `position`, or else from the data's start."""
    rows = _rows_before(position, stage) if position else 0
    order = replace(stage.order, steps_before=steps_before, start=Start(step, rows))
    if length := stage.inputs.config.train.steps:
        steps_left = first_step + length - 1 - step
        order = replace(order, total_rows=rows + steps_left * order.batch_size)
    steps = range(first_step, order.steps + 1)
    is_reordered = position is not None and rows > 0 and position.order != _order_digest(order, stage.dataset)
    return replace(stage, order=order, steps=steps, optimizer_steps=steps, is_reordered=is_reordered)


def _rows_of(stage: Stage) -> object:
    """Returns all that decides a stage's rows, but for the lengths that they are cut to."""
    data = stage.inputs.config.data
    sources = [replace(source, window=None) for source in sources_of(data, "train")]
    return sources, data.val_fraction, stage.inputs.kind.has_rollouts, stage.dataset.samples_per_row


def _after(previous: Stage, stage: Stage) -> Stage:
    """Returns `stage` as it follows `previous`. On the same data, it continues from the next unread sample."""
    step = previous.steps[-1]
    if stage.fingerprint != previous.fingerprint and _rows_of(stage) != _rows_of(previous):
        return _placed(stage, step + 1, step, position=None, steps_before=step)
    return _placed(stage, step + 1, step, previous.position_after(step), previous.order.steps_before)


def _followed_by(placed: list[Stage], later: Sequence[Stage]) -> list[Stage]:
    stages = list(placed)
    for stage in later:
        stages.append(_after(stages[-1], stage))
    for stage in stages:
        stage.inputs.scoring.set_run_length(stages[-1].steps[-1])
    if stages[0].run_config.train.stage_mode == "continuous":
        all_steps = range(1, stages[-1].steps.stop)
        return [replace(stage, optimizer_steps=all_steps) for stage in stages]
    return stages


def _read_stage(
    name: str | None,
    run_config: Config,
    config: Config,
    command: Command,
    run_has_images: Callable[[], bool],
    scan_limit: int | None,
) -> Stage:
    """Reads and checks one stage's inputs, and numbers its steps as if it were the first."""
    if config.data.train is None:
        raise UserError("data.train is not set. Add it to the config, or pass data.train=FILE")
    splits = ["train"] if command == "actor" else list(SPLITS)
    inputs = read_inputs(config, splits, command, scan_limit, run_has_images)
    spec = inputs.student.spec
    groups = assign_groups(spec, trainable_names(spec, config.model.freeze), config.optim)
    order = SampleOrder.for_run(config, inputs.datasets["train"])
    steps = range(1, order.steps + 1)
    return Stage(name, run_config, inputs, groups, order, steps, optimizer_steps=steps)


def read_stages(
    config: Config,
    command: Command,
    scan_limit: int | None = None,
    adjust: Callable[[Config], Config] = lambda config: config,
) -> Iterator[Stage]:
    """Reads and checks each stage in turn, with its config as `adjust` returns it."""
    if command != "actor":
        check_trackers(config)
    names: Sequence[str | None] = [stage.name for stage in config.stages] if config.stages else [None]
    run_has_images = image_check(config, command, scan_limit)
    for name, stage_config in zip(names, stage_configs(as_begun(config)), strict=True):
        yield _read_stage(name, config, adjust(stage_config), command, run_has_images, scan_limit)


def plan_stages(config: Config, command: Command = "train") -> list[Stage]:
    """Returns the stages of a run that starts at its first step."""
    stages = list(read_stages(config, command))
    shared = shared_by_stages(config, [stage.inputs.student.adapter_config for stage in stages])
    if shared is not config:
        with silenced():
            stages = [replace(stage, run_config=config) for stage in read_stages(shared, command)]
    first, *later = stages
    return _followed_by([first], later)


def resolved_run_config(stages: Sequence[Stage]) -> Config:
    """What a stage resolves may follow from its own overrides, so with stages only the run's section is resolved."""
    config = stages[0].run_config
    resolved = stages[0].inputs.config
    return replace(config, run=resolved.run) if config.stages else resolved


def resume_from(stages: list[Stage], index: int, step: int, position: DataPosition | None) -> list[Stage]:
    """Returns `stages` after the one at `index` has taken `step` and read to `position`. None restarts its data."""
    stages = _followed_by(stages[:1], stages[1:])
    stage = stages[index]
    stage = _placed(stage, stage.steps.start, step, position, stage.order.steps_before)
    return _followed_by([*stages[:index], stage], stages[index + 1 :])
