"""A run as a list of stages, all checked before the first one starts. Steps are counted through all of them."""

import hashlib
from dataclasses import dataclass, replace
from itertools import zip_longest

from stillhouse.core.config.loading import stage_configs
from stillhouse.core.config.schema import Config
from stillhouse.core.data.order import SampleOrder
from stillhouse.core.errors import UserError
from stillhouse.core.model.freezing import trainable_names
from stillhouse.core.training.evaluation import groups_of
from stillhouse.core.training.inputs import Inputs, read_inputs
from stillhouse.core.training.optimizer import Rates, assign_rates
from stillhouse.core.training.schedules import lr_factor


@dataclass(frozen=True)
class Stage:
    name: str | None  # None in a run without stages
    run: Config  # the whole run's, as the user wrote it; `inputs` has the stage's own
    inputs: Inputs
    rates: dict[str, Rates]  # of the trainable weights
    order: SampleOrder
    steps: range
    schedule: range  # the steps of one optimizer and one learning-rate schedule

    @property
    def fingerprint(self) -> str:
        return self.inputs.datasets["train"].fingerprint(self.inputs.config.rollout.mode != "none")

    def lr_factor(self, step: int) -> float:
        return lr_factor(self.inputs.config.optim, step - self.schedule.start + 1, len(self.schedule))


def _check_best_metric(inputs: Inputs) -> None:
    if (wanted := inputs.config.eval.best_metric) is None:
        return
    if (val := inputs.datasets.get("val")) is None:
        raise UserError("eval.best_metric needs data.val or data.val_fraction")
    names = inputs.scoring.names if inputs.generates_on("val") else []
    if val.target_counts.any():
        names += ["loss", "ce_loss", "kd_loss", "perplexity", "token_accuracy"]
        names += ["kl", "topk_overlap", "top1_agreement"] * inputs.runs_teacher
    if wanted not in (known := [f"val_{name}{suffix}" for suffix in groups_of(val) for name in names]):
        raise UserError(f"eval.best_metric cannot be {wanted!r}. Evaluation gives: {', '.join(known)}")


def _plan_stage(name: str | None, run: Config, config: Config, role: str, before: Stage | None) -> Stage:
    if config.data.train is None:
        raise UserError("data.train is not set. Add it to the config, or pass data.train=FILE")
    inputs = read_inputs(config, ["train", "val", "test"] if role == "train" else ["train"], role)
    if role == "train":
        _check_best_metric(inputs)
    spec, done = inputs.student.spec, before.steps[-1] if before else 0
    rates = assign_rates(spec, trainable_names(spec, config.model.freeze), config.optim)
    order = replace(SampleOrder.for_run(config, inputs.datasets["train"]), steps_before=done)
    steps = range(done + 1, order.steps + 1)
    stage = Stage(name, run, inputs, rates, order, steps, steps)
    if before and (before.fingerprint, before.order.batch_size) == (stage.fingerprint, order.batch_size):
        total = before.order.total_samples + order.total_samples  # the same data goes on where it was
        return replace(stage, order=replace(order, steps_before=before.order.steps_before, total_samples=total))
    return stage


def plan_stages(config: Config, role: str = "train") -> list[Stage]:
    stages: list[Stage] = []
    for name, own in zip_longest((stage.name for stage in config.stages), stage_configs(config)):
        stages.append(_plan_stage(name, config, own, role, stages[-1] if stages else None))
    if config.train.stage_mode == "continuous":
        return [replace(stage, schedule=range(1, stages[-1].steps.stop)) for stage in stages]
    return stages


def data_fingerprint(stages: list[Stage]) -> str:
    fingerprints = [stage.fingerprint for stage in stages]
    return fingerprints[0] if len(stages) == 1 else hashlib.sha256(" ".join(fingerprints).encode()).hexdigest()
