"""A step with a served teacher against one with its cache, where the server takes no time: the cost of our own side."""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch

from stillhouse.core.build.student import open_student
from stillhouse.core.commands.cache import fill_cache
from stillhouse.core.inference.served.client import Address
from stillhouse.core.teacher.data_parallel import ScoreOptions
from stillhouse.core.teacher.served import connect
from stillhouse.core.teacher.view import TeacherSequence
from stillhouse.core.utils.logging import only_warnings
from stillhouse.tools.benchmarks.canned_server import CannedServer, running
from stillhouse.tools.benchmarks.jobs import Started, quickstart_with, start_job
from stillhouse.tools.benchmarks.measure import median_ratio, time_in_turns


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="default: the quickstart's student")
    parser.add_argument("--data", help="default: the quickstart's sample")
    parser.add_argument("--samples", type=int, default=8, help="in a step (default: 8)")
    parser.add_argument("--top-k", type=int, nargs="+", default=[20, 64], help="default: 20 64")


def _reading_costs(server: CannedServer, run: Started, top_k: int, repeats: int) -> dict[str, float]:
    """In the process's CPU time, which also counts the server's thread."""
    inputs = run.stage.inputs
    dataset = inputs.datasets["train"]
    sequences = [TeacherSequence(dataset.ids(sample), dataset.labels(sample)) for sample in range(len(dataset))]
    options = ScoreOptions(top_k, temperature=1.0, vocab_rows=inputs.scored_rows)
    scorer = connect(Address.of_section("teacher", server.url, None), server.model, options, tokenizer=None)
    works = {
        "request and reading, CPU µs per token": lambda: scorer.score(sequences),
        "json.loads alone, CPU µs per token": lambda: list(map(json.loads, server.scoring_replies[top_k])),
    }
    costs: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(repeats):
        for name, work in works.items():
            began = time.process_time()
            work()
            costs[name].append((time.process_time() - began) * 1e6 / int(dataset.lengths.sum()))
    scorer.close()
    return {name: statistics.median(values) for name, values in costs.items()}


def _compare(server: CannedServer, settings: dict[str, Any], device: torch.device, repeats: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        with_cache = quickstart_with(settings | {"teacher.cache": folder})
        fill_cache(with_cache)
        runs = {"served": start_job(quickstart_with(settings)), "cached": start_job(with_cache)}
        cpu_seconds: dict[str, list[float]] = {name: [] for name in runs}

        def step(name: str) -> None:
            began = time.process_time()
            runs[name].step()
            cpu_seconds[name].append(time.process_time() - began)

        works = {"served": lambda: step("served"), "cached": lambda: step("cached")}
        time_in_turns(works, device, 1)  # warms up
        seconds = time_in_turns(works, device, repeats)
    for run in runs.values():
        run.engine.close()
    return {
        "cached step, seconds": statistics.median(seconds["cached"]),
        "served step / cached step": median_ratio(seconds["served"], seconds["cached"]),
        "the same in CPU time": median_ratio(cpu_seconds["served"][1:], cpu_seconds["cached"][1:]),
        **_reading_costs(server, runs["served"], settings["teacher.top_k"], repeats),
    }


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    given = {"model.path": arguments.model, "data.train": arguments.data}
    settings = {key: value for key, value in given.items() if value is not None} | {
        "run.device": device.type,
        "data.val": None,
        "data.max_samples": arguments.samples,
        "train.batch_size": arguments.samples,
        "train.eval_first": False,
        "train.steps": arguments.repeats + 2,  # so that each timed step has a next one to ask for
    }
    config = quickstart_with(settings)
    path = config.model.path
    with only_warnings():
        student = open_student(config)
    with only_warnings(), running(CannedServer(path, student.tokenizer, student.model.spec.vocab)) as server:
        settings |= {"teacher.path": path, "teacher.url": server.url}
        rows = [
            {"k": top_k} | _compare(server, settings | {"teacher.top_k": top_k}, device, arguments.repeats)
            for top_k in arguments.top_k
        ]
    return ({"case": f"{path}, {arguments.samples} samples in a step"} | row for row in rows)
