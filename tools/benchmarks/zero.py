"""The fullest rank's peak memory under ZeRO-3 beside ZeRO-1, over a whole run from loading to the export."""

import argparse
import json
import logging
import random
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stillhouse.core.api import train
from stillhouse.core.config.loading import make_config
from stillhouse.core.config.schema import Config
from stillhouse.core.model.families.named_sizes import SIZES
from stillhouse.core.utils.device import peak_memory
from stillhouse.tools.benchmarks.measure import check_gpu_count, on_new_ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", default="smollm2-135m", help="a named size, for random weights, or a hub id or folder"
    )
    parser.add_argument("--dp", type=int, default=4, help="ranks, each a process")
    parser.add_argument("--length", type=int, default=64, help="tokens that each rank takes in a step")
    parser.add_argument("--set", nargs="+", default=[], metavar="key=value", help="more settings")


def _train_on_rank(config: Config, device: torch.device) -> int:
    """Returns this rank's peak, in bytes."""
    logging.disable(logging.INFO)
    train(config)
    return peak_memory(device)


def _measure(zero: int, arguments: argparse.Namespace, device: torch.device, folder: Path) -> dict[str, Any]:
    steps = 1 + arguments.repeats  # the first warms up
    rng = random.Random(0)
    rows = [{"input_ids": rng.choices(range(50), k=arguments.length)} for _ in range(steps * arguments.dp)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {
        "run.dir": str(folder / "run"),
        "run.device": device.type,
        "run.peak_tflops": 1.0,  # or every rank would measure it
        "model.path": arguments.model,
        "model.init": "random" if arguments.model in SIZES else "pretrained",
        "model.max_seq_len": arguments.length,
        "data.train": str(folder / "rows.jsonl"),
        "train.batch_size": arguments.dp,
        "parallel.zero": zero,
    }
    peaks = on_new_ranks(partial(_train_on_rank, make_config(settings, arguments.set)), arguments.dp, device)
    metrics = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
    step_rows = [row for row in metrics if "loss" in row]
    return {
        "last_loss": step_rows[-1]["loss"],
        "step_seconds": statistics.median(row["step_seconds"] for row in step_rows[1:]),
        "peak_in_steps_bytes": step_rows[-1]["peak_memory_bytes"],
        "peak_bytes": max(peaks),
    }


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    check_gpu_count("--dp", arguments.dp, device)
    results = {}
    for zero in (1, 3):
        with tempfile.TemporaryDirectory() as folder:
            results[zero] = _measure(zero, arguments, device, Path(folder))
    for zero, result in results.items():
        yield {
            "case": f"{arguments.model} at dp {arguments.dp}, {arguments.length} tokens on a rank",
            "name": f"zero {zero}",
            **result,
            "ratio_to_zero_1": result["peak_bytes"] / results[1]["peak_bytes"],
        }
