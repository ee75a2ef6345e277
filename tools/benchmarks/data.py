"""Time and memory from a file of rows to the first micro-batches, on a first and on a second start."""

import argparse
import random
import statistics
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from stillhouse.core.build.inputs import read_inputs
from stillhouse.core.config.schema import Config
from stillhouse.core.data.order import SampleOrder
from stillhouse.core.data.packing import MicroBatcher
from stillhouse.core.utils.device import peak_memory
from stillhouse.parallel.mesh import Mesh
from stillhouse.tools.benchmarks.harness import Options, Rows
from stillhouse.tools.benchmarks.jobs import quickstart, write_rows
from stillhouse.tools.benchmarks.processes import in_new_process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="only its tokenizer is used")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--sentences", type=int, nargs="+", default=[2], help="in each answer (default: 2)")


def _sums(count: int, sentences: int) -> Rows:
    rng = random.Random(0)
    for _ in range(count):
        a = rng.randrange(1000)
        b = rng.randrange(1000)
        answer = f"adding {b} more jars to the {a} on the shelf makes {a + b} jars. " * sentences
        yield {"prompt": f"what is {a} plus {b}?", "completion": answer}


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


def run(options: Options) -> Rows:
    for rows, sentences in product(options.rows, options.sentences):
        with tempfile.TemporaryDirectory() as folder:
            path = write_rows(Path(folder, "rows.jsonl"), _sums(rows, sentences))
            config = quickstart(options, {"teacher.path": None, "data.train": path, "data.store_dir": folder})
            first, *again = (in_new_process(_start, config) for _ in range(1 + options.repeats))
            yield {
                "case": f"chat rows, tokenized for {options.model}",
                "rows": rows,
                "tokens": first.tokens,
                "file_bytes": Path(path).stat().st_size,
                "first_start_seconds": first.seconds,
                "first_peak_bytes": first.peak_bytes,
                "second_start_seconds": statistics.median_high(start.seconds for start in again),
                "second_peak_bytes": max(start.peak_bytes for start in again),
            }
