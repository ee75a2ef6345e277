"""The fullest rank's peak memory under ZeRO-3 beside ZeRO-1, over a whole run from loading to the export."""

import argparse
import random
import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch

from stillhouse.core.api import train
from stillhouse.core.config.loading import make_config
from stillhouse.core.config.schema import Config
from stillhouse.core.monitoring.metrics import read_rows
from stillhouse.core.utils.device import peak_memory
from stillhouse.core.utils.logging import only_warnings
from stillhouse.tools.benchmarks.harness import Options, Row, Rows
from stillhouse.tools.benchmarks.jobs import FEWEST_IDS, model_settings, write_rows
from stillhouse.tools.benchmarks.processes import on_new_ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="smollm2-135m", help="a hub id, a folder, or a named size (random weights)")
    parser.add_argument("--dp", type=int, default=4, help="ranks, each a process")
    parser.add_argument("--length", type=int, default=64, help="tokens that each rank takes in a step")
    parser.add_argument("--set", nargs="+", default=[], metavar="key=value", help="more settings")


def _peak_of_run(config: Config, device: torch.device) -> int:
    with only_warnings():
        train(config)
    return peak_memory(device)


def _measure(zero: int, data: str, options: Options) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        settings = model_settings("model", options.model) | {
            "run.dir": folder,
            "run.device": options.device.type,
            "run.peak_tflops": 1.0,  # or every rank would measure it
            "model.max_seq_len": options.length,
            "data.train": data,
            "train.batch_size": options.dp,
            "parallel.zero": zero,
        }
        config = make_config(settings, options.set)
        peaks = on_new_ranks(partial(_peak_of_run, config), options.device, options.dp, "--dp")
        steps = [row for row in read_rows(Path(folder)) if "loss" in row]
    return {
        "case": f"{options.model} at dp {options.dp}, {options.length} tokens on a rank",
        "name": f"zero {zero}",
        "last_loss": steps[-1]["loss"],
        "step_seconds": statistics.median(row["step_seconds"] for row in steps[1:]),  # the first warms up
        "peak_in_steps_bytes": steps[-1]["peak_memory_bytes"],
        "peak_bytes": max(peaks),
    }


def run(options: Options) -> Rows:
    rng = random.Random(0)
    samples = (1 + options.repeats) * options.dp
    rows = ({"input_ids": rng.choices(range(FEWEST_IDS), k=options.length)} for _ in range(samples))
    data = write_rows(options.folder / "rows.jsonl", rows)
    results = [_measure(zero, data, options) for zero in (1, 3)]
    for result in results:
        yield result | {"ratio_to_zero_1": result["peak_bytes"] / results[0]["peak_bytes"]}
