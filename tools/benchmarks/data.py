"""Time and memory from a file of rows to the first micro-batches, on a first and on a second start."""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from stillhouse.core.build.inputs import read_inputs
from stillhouse.core.config.schema import Config
from stillhouse.core.data.order import SampleOrder
from stillhouse.core.data.packing import MicroBatcher
from stillhouse.core.utils.device import peak_memory
from stillhouse.parallel.mesh import Mesh
from stillhouse.tools.benchmarks.jobs import quickstart_with
from stillhouse.tools.benchmarks.measure import in_new_process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="only its tokenizer is used")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--sentences", type=int, nargs="+", default=[2], help="in each answer (default: 2)")


def _write_rows(path: Path, rows: int, sentences: int) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(rows):
            a = rng.randrange(1000)
            b = rng.randrange(1000)
            answer = f"adding {b} more jars to the {a} on the shelf makes {a + b} jars. " * sentences
            file.write(json.dumps({"prompt": f"what is {a} plus {b}?", "completion": answer}) + "\n")


class _StartupCost(NamedTuple):
    seconds: float
    peak_bytes: int
    tokens: int


def _start(config: Config) -> _StartupCost:
    began = time.perf_counter()
    dataset = read_inputs(config, ["train"]).datasets["train"]
    first_samples = SampleOrder.for_run(config, dataset).samples(1)
    MicroBatcher(Mesh(), config.model.max_seq_len).micro_batches(dataset, first_samples)
    return _StartupCost(time.perf_counter() - began, peak_memory(torch.device("cpu")), int(dataset.lengths.sum()))


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    settings = {"model.path": arguments.model, "teacher.path": None, "run.device": device.type}
    for rows in arguments.rows:
        for sentences in arguments.sentences:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / "rows.jsonl"
                _write_rows(path, rows, sentences)
                config = quickstart_with(settings | {"data.train": str(path), "data.store_dir": folder})
                first = in_new_process(_start, config)
                again = [in_new_process(_start, config) for _ in range(arguments.repeats)]
                yield {
                    "case": f"chat rows, tokenized for {arguments.model}",
                    "rows": rows,
                    "tokens": first.tokens,
                    "file_bytes": path.stat().st_size,
                    "first_start_seconds": first.seconds,
                    "first_peak_bytes": first.peak_bytes,
                    "second_start_seconds": statistics.median_high(start.seconds for start in again),
                    "second_peak_bytes": max(start.peak_bytes for start in again),
                }
