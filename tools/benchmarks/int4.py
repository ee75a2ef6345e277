"""A step with `model.quantize_aware` beside a plain one, and the time that calibration takes."""

import argparse
import random
import time

from stillhouse.core.config.loading import make_config
from stillhouse.tools.benchmarks.harness import Options, Rows, time_in_turns
from stillhouse.tools.benchmarks.jobs import FEWEST_IDS, benchmark_stage, model_settings, start_stage, write_rows
from stillhouse.tools.benchmarks.models import MODELS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=MODELS, help="a hub id, a folder, or a named size: %(default)s")
    parser.add_argument("--samples", type=int, default={"cpu": 4, "cuda": 8}, help="in a step: %(default)s")
    parser.add_argument("--length", type=int, default={"cpu": 256, "cuda": 2048}, help="of a sample: %(default)s")


def run(options: Options) -> Rows:
    rng = random.Random(0)
    rows = ({"input_ids": rng.choices(range(FEWEST_IDS), k=options.length)} for _ in range(options.samples))
    settings = model_settings("model", options.model) | {
        "run.device": options.device.type,
        "model.max_seq_len": options.length,
        "data.train": write_rows(options.folder / "rows.jsonl", rows),
        "train.batch_size": options.samples,
        "train.steps": 1 + options.repeats,
    }
    steps = {}
    start_seconds = {}
    for name, quantize_aware in {"plain": None, "int4": "int4"}.items():
        stage = benchmark_stage(make_config(settings | {"model.quantize_aware": quantize_aware}))
        began = time.perf_counter()
        steps[name] = start_stage(stage).step
        start_seconds[name] = time.perf_counter() - began
    timings = time_in_turns(steps, options.device, options.repeats)
    for name, timing in timings.items():
        yield {
            "case": f"{options.model}, {options.samples} samples of {options.length} tokens",
            "name": name,
            "start_seconds": start_seconds[name],
            "step_seconds": timing.median,
            "ratio_to_plain": timing.ratio_to(timings["plain"]),
        }
