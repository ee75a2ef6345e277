"""The teacher cache at its defaults: size on disk, gradient error, decoding speed, and the cost of a step."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stillhouse.core.logs import only_warnings
from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.model.passes import forward_only
from stillhouse.core.teacher.cached import CachedTeacher
from stillhouse.core.training.caching import fill_cache
from stillhouse.core.training.job import Job
from stillhouse.core.training.loop import train_step
from stillhouse.kernels.head.chunks import run_head
from stillhouse.tools.benchmarks.jobs import quickstart_with, start_job
from stillhouse.tools.benchmarks.measure import median_ratio, time_in_turns

DECODED_SAMPLES = 32  # at a time, as in a step of the default size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="default: the quickstart's student")
    parser.add_argument("--teacher", help="default: the quickstart's teacher")
    parser.add_argument("--data", help="default: the quickstart's sample")
    parser.add_argument("--samples", type=int, default=64, help="the first of the data (default: 64)")


def _hidden_gradients(job: Job) -> Tensor:
    """Of the summed loss, for every target of the data."""
    dataset, gradients = job.inputs.datasets["train"], []
    batches = job.planner.micro_batches(dataset, range(len(dataset)))
    assert job.teacher is not None
    job.teacher.score(dataset, range(len(dataset)), batches)

    def keep(batch: MicroBatch, hidden: Tensor) -> None:
        gradients.append(torch.empty_like(hidden, dtype=torch.float32))
        run_head(hidden, job.objective.chunk_loss(batch), grad_hidden=gradients[-1])

    forward_only(job.model, batches, keep)
    return torch.cat(gradients).double()


def _decoding_speed(job: Job) -> float:
    """Lookup and decoding, which run on one thread."""
    dataset, tokens, began = job.inputs.datasets["train"], 0, time.perf_counter()
    assert isinstance(job.teacher, CachedTeacher)
    while time.perf_counter() - began < 0.2:
        for start in range(0, len(dataset), DECODED_SAMPLES):
            decoded = job.teacher.decode(dataset, range(len(dataset))[start : start + DECODED_SAMPLES])
            tokens += sum(len(tail) for _, _, tail in decoded)
    return tokens / (time.perf_counter() - began)


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    given = {"model.path": arguments.model, "teacher.path": arguments.teacher, "data.train": arguments.data}
    common = {key: value for key, value in given.items() if value is not None}
    common |= {"run.device": device.type, "data.val": None, "train.eval_first": False}
    common |= {"data.max_samples": arguments.samples, "train.steps": arguments.repeats + 1}
    with tempfile.TemporaryDirectory() as folder, only_warnings():
        config = quickstart_with(common | {"teacher.cache": folder})
        fill_cache(config)
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        exact = _hidden_gradients(start_job(quickstart_with(common | {"teacher.top_k": 0, "optim.name": "none"}))[0])
        cached = start_job(config)
        error = float((_hidden_gradients(cached[0]) - exact).norm() / exact.norm())
        speed = statistics.median(_decoding_speed(cached[0]) for _ in range(arguments.repeats))

        # The plain job takes the template that the cached one does, so that both see the same tokens.
        template, plain_settings = cached[0].inputs.text_format.template, common | {"teacher.path": None}
        if template is not None:
            (Path(folder) / "chat.jinja").write_text(template.tokenizer.chat_template, encoding="utf-8")
            plain_settings["data.chat_template"] = f"{folder}/chat.jinja"
        plain = start_job(quickstart_with(plain_settings))
        works = {name: partial(train_step, *job, lambda: False) for name, job in (("cached", cached), ("plain", plain))}
        time_in_turns(works, device, 1)
        seconds = time_in_turns(works, device, arguments.repeats)
    figures = {
        "bytes per target token": size / len(exact),
        "hidden-state gradient error, %": 100 * error,
        "decoded tokens/s": speed,
        "plain step, seconds": statistics.median(seconds["plain"]),
        "cached step / plain step": median_ratio(seconds["cached"], seconds["plain"]),
    }
    case = f"{config.teacher.path} into {config.model.path}, {len(exact):,} target tokens"
    return ({"case": case, "name": name, "value": value} for name, value in figures.items())
