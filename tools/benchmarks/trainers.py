"""One training job through Stillhouse, timed step by step. `peer_trainers` runs the same job through the peers."""

import statistics
import time
import zlib
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.checkpoint.tensors import StoredTensor
from stillhouse.core.config.schema import Config
from stillhouse.core.run.stages import Stage, plan_stages
from stillhouse.core.utils.device import peak_memory, synchronize
from stillhouse.tools.benchmarks.jobs import start_stage
from stillhouse.tools.benchmarks.profiles import Profile, profile
from stillhouse.tools.benchmarks.turns import Pause

MATMULS = ("aten::mm", "aten::addmm", "aten::addmm_", "mkldnn::_linear_pointwise")
PROFILED_STEPS = {"cpu": 3, "cuda": 1}  # a GPU's times are steady


@dataclass
class Result:
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    tokens: list[float] = field(default_factory=list)  # with rollouts, those that were sampled
    peak_bytes: int = 0
    mfu_per_speed: float | None = None
    ratio_to_products: float | None = None  # to the matmuls of the linear layers and the head
    ratio_with_attention: float | None = None  # to those and the attention kernels, which fuse theirs with a softmax
    profile: Profile | None = None  # of one step


class _Ratios(NamedTuple):
    """A step's time, over that of a part of it."""

    to_matmuls: float
    to_matmuls_and_attention: float


def _draw_weight(name: str, shape: tuple[int, ...], device: torch.device, rows: range) -> Tensor:
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    is_norm = len(shape) == 1 and name.endswith(".weight")
    return torch.empty(shape, device=device).normal_(float(is_norm), 0.02, generator=generator)


def _with_quick_weights(model: Pretrained, device: torch.device) -> Pretrained:
    """Random weights drawn on the device, which takes seconds for a large model, and the same in every process."""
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
    student = _with_quick_weights(inputs.student, inputs.device)
    teachers = [
        replace(teacher, model=_with_quick_weights(teacher.native, inputs.device)) if teacher.native else teacher
        for teacher in inputs.teachers
    ]
    return replace(stage, inputs=replace(inputs, student=student, teachers=teachers))


def _ratios(step: Profile) -> _Ratios:
    spent = step.by_operation
    matmuls = sum(spent.get(name, 0) for name in MATMULS)
    attention = sum(spent[name] for name in spent if name.startswith("aten::") and "attention" in name)
    attention += spent.get("aten::bmm", 0)  # the `blocked` path has no kernel of its own
    return _Ratios(step.seconds / matmuls, step.seconds / (matmuls + attention))


def run_stillhouse(config: Config, pause: Pause = lambda: None) -> Result:
    """The config's last steps are not timed: the profiler splits them into matmuls and the rest."""
    stage = benchmark_stage(config)
    device = stage.inputs.device
    has_rollouts = stage.inputs.kind.has_rollouts
    started = start_stage(stage)
    result = Result()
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
