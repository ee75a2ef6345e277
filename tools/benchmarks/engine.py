"""A step of a Python script's own loop, beside that of `stillhouse train`, on the same samples."""

import argparse
import math
import statistics
import tempfile
from collections.abc import Iterator
from typing import Any

import torch

from stillhouse.core.api import Engine, Model, Teacher, open_mesh, read_samples
from stillhouse.core.commands.cache import fill_cache
from stillhouse.core.config.schema import Config
from stillhouse.core.utils.logging import only_warnings
from stillhouse.tools.benchmarks.jobs import add_quickstart_arguments, quickstart_settings, quickstart_with, start_job
from stillhouse.tools.benchmarks.measure import median_ratio, time_in_turns

REPEATS = 9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_quickstart_arguments(parser)
    parser.add_argument("--batch-size", type=int, default=8, help="samples in a step (default: 8)")


def _compare(config: Config, repeats: int, device: torch.device) -> dict[str, float]:
    """Times both loops. The data is one batch, so that every round has the same work."""
    command = start_job(config)
    losses: dict[str, float] = {}
    with command.engine, open_mesh(device=device.type) as mesh:
        student = Model.from_pretrained(config.model.path, mesh, max_seq_len=config.model.max_seq_len)
        teacher = None
        if config.teacher.path is not None:
            teacher = Teacher.from_pretrained(config.teacher.path, mesh, cache=config.teacher.cache)
        samples = read_samples(config.data.train, student, teacher, max_samples=config.data.max_samples)
        engine = Engine(student, teacher)

        def own_step() -> None:
            losses["own"] = engine.forward_backward(samples).metrics["loss"]
            engine.optim_step(lr=config.optim.lr)

        def command_step() -> None:
            losses["command"] = command.step()["loss"]

        works = {"own": own_step, "command": command_step}
        time_in_turns(works, device, 1)  # warms up
        if not math.isclose(losses["own"], losses["command"], rel_tol=1e-3):
            raise RuntimeError(f"The two loops do not do the same work: their first losses are {losses}")
        seconds = time_in_turns(works, device, repeats)
    return {
        "tokens": sum(len(sample.input_ids) for sample in samples),
        "command, seconds": statistics.median(seconds["command"]),
        "own loop, seconds": statistics.median(seconds["own"]),
        "own loop / command": median_ratio(seconds["own"], seconds["command"]),
    }


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    settings = quickstart_settings(arguments, device, arguments.batch_size) | {"train.batch_size": arguments.batch_size}
    with tempfile.TemporaryDirectory() as folder, only_warnings():
        configs = {
            "fine-tuning": quickstart_with(settings | {"teacher.path": None}),
            "live teacher": quickstart_with(settings),
            "cached teacher": quickstart_with(settings | {"teacher.cache": folder}),
        }
        fill_cache(configs["cached teacher"])
        for name, config in configs.items():
            case = f"{config.model.path}, {arguments.batch_size} samples in a step"
            yield {"case": case, "name": name, **_compare(config, arguments.repeats, device)}
