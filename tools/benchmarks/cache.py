"""The teacher cache at its defaults: size on disk, gradient error, decoding speed, and the cost of a step."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stillhouse.core.commands.cache import fill_cache
from stillhouse.core.data.sample import Selection
from stillhouse.core.model.passes import forward_only
from stillhouse.core.objectives.interface import Counts
from stillhouse.core.teacher.cache.reading import CachedTeacher
from stillhouse.core.utils.logging import only_warnings
from stillhouse.kernels.head.chunks import HeadGradients
from stillhouse.parallel.dropout import ForwardMode
from stillhouse.tools.benchmarks.jobs import (
    StartedRun,
    add_quickstart_arguments,
    quickstart_settings,
    quickstart_with,
    start_job,
)
from stillhouse.tools.benchmarks.measure import median_ratio, time_in_turns

DECODING_SECONDS = 0.2
DECODED_SAMPLES = 32  # at a time, as in a step of the default size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_quickstart_arguments(parser)
    parser.add_argument("--samples", type=int, default=64, help="the first of the data (default: 64)")


def _hidden_gradients(run: StartedRun) -> Tensor:
    """Returns the summed loss's gradient of the hidden states, `[targets, hidden]`, for all targets of the data."""
    dataset = run.stage.inputs.datasets["train"]
    parts = run.engine.parts
    batches = parts.batches.build(
        Selection(dataset, range(len(dataset))), parts.fixed_loss, lambda index: ForwardMode()
    )

    def gradient(index: int, hidden: Tensor) -> Tensor:
        grad_hidden = torch.empty_like(hidden, dtype=torch.float32)
        parts.fixed_loss.objective.run(
            batches[index], hidden, Counts.of_one_sample(targets=1), HeadGradients(grad_hidden)
        )
        return grad_hidden

    return torch.cat(forward_only(run.engine.model, [batch.batch for batch in batches], gradient)).double()


def _decoding_speed(run: StartedRun) -> float:
    """Returns the tokens per second of lookup and decoding, which run on one thread."""
    dataset = run.stage.inputs.datasets["train"]
    teacher = run.engine.parts.batches.teachers[""]
    assert isinstance(teacher, CachedTeacher)
    tokens = 0
    began = time.perf_counter()
    while time.perf_counter() - began < DECODING_SECONDS:
        for start in range(0, len(dataset), DECODED_SAMPLES):
            samples = range(start, min(start + DECODED_SAMPLES, len(dataset)))
            tokens += sum(len(top.ids) for top in teacher.decode(dataset, samples))
    return tokens / (time.perf_counter() - began)


def _start_without_teacher(cached: StartedRun, settings: dict[str, Any], folder: Path) -> StartedRun:
    """Starts a plain run with the cached run's chat template, so that both see the same tokens."""
    settings = settings | {"teacher.path": None}
    template = cached.stage.inputs.text_format.template
    if template is not None:
        template_file = folder / "chat.jinja"
        template_file.write_text(template.tokenizer.chat_template, encoding="utf-8")
        settings["data.chat_template"] = str(template_file)
    return start_job(quickstart_with(settings))


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    settings = quickstart_settings(arguments, device, arguments.samples)
    with tempfile.TemporaryDirectory() as folder, only_warnings():
        config = quickstart_with(settings | {"teacher.cache": folder})
        fill_cache(config)
        cache_bytes = sum(path.stat().st_size for path in Path(folder).iterdir())
        exact = _hidden_gradients(start_job(quickstart_with(settings | {"teacher.top_k": 0, "optim.name": "none"})))
        cached = start_job(config)
        error = float((_hidden_gradients(cached) - exact).norm() / exact.norm())
        decoding_speed = statistics.median(_decoding_speed(cached) for _ in range(arguments.repeats))
        works = {"cached": cached.step, "plain": _start_without_teacher(cached, settings, Path(folder)).step}
        time_in_turns(works, device, 1)  # warms up
        seconds = time_in_turns(works, device, arguments.repeats)
    metrics = {
        "bytes per target token": cache_bytes / len(exact),
        "hidden-state gradient error, %": 100 * error,
        "decoded tokens/s": decoding_speed,
        "plain step, seconds": statistics.median(seconds["plain"]),
        "cached step / plain step": median_ratio(seconds["cached"], seconds["plain"]),
    }
    case = f"{config.teacher.path} into {config.model.path}, {len(exact):,} target tokens"
    return ({"case": case, "name": name, "value": value} for name, value in metrics.items())
