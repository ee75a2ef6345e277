"""Starts training jobs on the engine as `stillhouse train` does, and times their steps."""

import argparse
import statistics
import time
import zlib
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stillhouse.core.build.engine import Engine
from stillhouse.core.build.parts import StartingWeights
from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.checkpoint.tensors import StoredTensor
from stillhouse.core.config.loading import make_config
from stillhouse.core.config.schema import Config
from stillhouse.core.monitoring.metrics import Metrics
from stillhouse.core.run.stages import Stage, plan_stages
from stillhouse.core.run.training import build_source, build_trainer, start_engine
from stillhouse.core.training import loop
from stillhouse.core.utils.device import peak_memory, synchronize
from stillhouse.parallel.mesh import Mesh
from stillhouse.tools.benchmarks.measure import Profile, profile
from stillhouse.tools.benchmarks.turns import Pause


class StartedRun(NamedTuple):
    """Holds a run before its first step. It has no folder, and writes nothing."""

    stage: Stage
    engine: Engine
    trainer: loop.Trainer

    def step(self) -> Metrics:
        metrics = loop.train_step(self.trainer, wants_stop=lambda: False).metrics
        assert metrics is not None
        return metrics


def quickstart_with(settings: dict[str, Any]) -> Config:
    return make_config(settings, base="quickstart")


def add_quickstart_arguments(parser: argparse.ArgumentParser, has_teacher: bool = True) -> None:
    parser.add_argument("--model", help="default: the quickstart's student")
    if has_teacher:
        parser.add_argument("--teacher", help="default: the quickstart's teacher")
    parser.add_argument("--data", help="default: the quickstart's sample")


def quickstart_settings(arguments: argparse.Namespace, device: torch.device, samples: int) -> dict[str, Any]:
    """Returns the settings of a run without evaluation, on the first `samples`, of a warm-up and the timed steps."""
    options = {"model.path": "model", "teacher.path": "teacher", "data.train": "data"}
    given = {key: getattr(arguments, option) for key, option in options.items() if getattr(arguments, option, None)}
    return given | {
        "run.device": device.type,
        "data.val": None,
        "data.max_samples": samples,
        "train.eval_first": False,
        "train.steps": arguments.repeats + 1,
    }


def start_job(config: Config) -> StartedRun:
    return start_stage(plan_stages(config)[0])


def start_stage(stage: Stage, mesh: Mesh | None = None, weights: StartingWeights | None = None) -> StartedRun:
    inputs = stage.inputs
    engine = start_engine(stage, mesh or Mesh(inputs.device), weights or StartingWeights.of(inputs))
    return StartedRun(stage, engine, build_trainer(engine, stage, build_source(engine, stage)))


MATMULS = ("aten::mm", "aten::addmm", "aten::addmm_", "mkldnn::_linear_pointwise")
PROFILED_STEPS = {"cpu": 3, "cuda": 1}  # a GPU's times are steady


@dataclass
class JobResult:
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    tokens: list[float] = field(default_factory=list)  # with rollouts, those that were sampled
    peak_bytes: int = 0
    mfu_per_speed: float | None = None
    ratio_to_products: float | None = None  # to the matmuls of the linear layers and the head
    ratio_with_attention: float | None = None  # to those and the attention kernels, which fuse theirs with a softmax
    profile: Profile | None = None  # of one step


def _draw_weight(name: str, shape: tuple[int, ...], device: torch.device, rows: range) -> Tensor:
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    is_norm = len(shape) == 1 and name.endswith(".weight")
    return torch.empty(shape, device=device).normal_(float(is_norm), 0.02, generator=generator)


def with_quick_weights(model: Pretrained, device: torch.device) -> Pretrained:
    """Draws a named size's weights on the device, which is fast for a large model and alike in every process."""
    if model.folder is not None:
        return model
    drawn = {}
    for name, tensor in model.weights().items():
        if ".lora_" not in name:
            draw = partial(_draw_weight, name, tensor.shape, device)
            drawn[name] = StoredTensor.computed(tensor.shape, tensor.dtype, draw, tensor.shape[0])
    return replace(model, weights=lambda: model.weights() | drawn)


def benchmark_stage(config: Config) -> Stage:
    stage = plan_stages(config)[0]
    inputs = stage.inputs
    student = with_quick_weights(inputs.student, inputs.device)
    teachers = [
        replace(teacher, model=with_quick_weights(teacher.native, inputs.device)) if teacher.native else teacher
        for teacher in inputs.teachers
    ]
    return replace(stage, inputs=replace(inputs, student=student, teachers=teachers))


def _ratios(step: Profile) -> tuple[float, float]:
    """Returns a step's time over that of its matmuls, and over that of its matmuls and attention."""
    spent = step.by_operation
    matmuls = sum(spent.get(name, 0) for name in MATMULS)
    attention = sum(spent[name] for name in spent if name.startswith("aten::") and "attention" in name)
    attention += spent.get("aten::bmm", 0)  # the `blocked` path has no kernel of its own
    return step.seconds / matmuls, step.seconds / (matmuls + attention)


def run_stillhouse(config: Config, pause: Pause = lambda: None) -> JobResult:
    """Times the config's steps, but for the last ones, which the profiler splits into matmuls and the rest."""
    stage = benchmark_stage(config)
    device = stage.inputs.device
    has_rollouts = stage.inputs.kind.has_rollouts
    started = start_stage(stage)
    result = JobResult()
    for _ in stage.steps[: -PROFILED_STEPS[device.type]]:
        pause()
        began = time.perf_counter()
        metrics = started.step()
        synchronize(device)
        result.seconds.append(time.perf_counter() - began)
        result.losses.append(metrics["loss"])
        result.tokens.append(metrics["target_tokens" if has_rollouts else "tokens"])
        result.mfu_per_speed = metrics["mfu"] * metrics["step_seconds"] / result.tokens[-1]
    result.peak_bytes = peak_memory(device)
    profiles = []
    for _ in range(0 if has_rollouts else PROFILED_STEPS[device.type]):
        pause()
        profiles.append(profile(started.step, device))
    if profiles:
        result.profile = profiles[-1]
    if profiles and device.type == "cpu":
        result.ratio_to_products, result.ratio_with_attention = statistics.median_low(map(_ratios, profiles))
    return result
