"""A rank's peak memory in a fake-tensor dry run of one training step, beside the planner's count. It needs no GPU."""

import argparse
import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from stillhouse.core.commands.plan import estimators
from stillhouse.core.config.loading import load_config
from stillhouse.core.config.schema import Config, DataConfig
from stillhouse.core.config.settings import AUTO
from stillhouse.core.config.teacher_rules import teachers_of
from stillhouse.core.planning.layout import Layout
from stillhouse.core.utils.errors import UserError
from stillhouse.tools.benchmarks.dry_run import gpu_block_sizes, peak_of_dry_run

IS_REPEATED = False
DEVICES = ["cpu"]
GIB = 2**30
TOKEN = 5  # any will do


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or a recipe's name")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--gpus", type=int, required=True, metavar="N")


def _check_needs_no_values(config: Config) -> None:
    has_outside_teacher = any(teacher.url or teacher.cache for teacher in teachers_of(config).values())
    if config.stages or config.rollout.mode != "none" or config.loss.dpo_weight or has_outside_teacher:
        raise UserError("A dry run takes one stage of plain samples: no stages, rollouts, DPO, teacher.url or cache")


def _at_its_worst(config: Config, folder: Path) -> Config:
    """On the CPU, with what the planner assumes of a GPU's step: samples of full length, and all tokens targets."""
    length = config.model.max_seq_len
    rows = folder / "rows.jsonl"
    row = {"input_ids": [TOKEN] * length} | ({"teacher": next(iter(config.teachers))} if config.teachers else {})
    rows.write_text(json.dumps(row) + "\n")
    data = config.data
    evaluates = data.val or data.test or data.val_fraction  # for which a teacher may keep a copy of its head
    config.data = DataConfig(train=str(rows), val=str(rows) if evaluates else None, packing=data.packing)
    config.data.store_dir = str(folder / "tokens")

    precision = "bf16" if config.run.precision == AUTO else config.run.precision
    config.run = replace(config.run, dir=str(folder / "run"), device="cpu", precision=precision, peak_tflops=1)
    config.train = replace(config.train, steps=1, epochs=None)
    if config.train.micro_batch_tokens == AUTO:
        config.train.micro_batch_tokens = length
    for teacher in teachers_of(config).values():
        if teacher.parallel.micro_batch_tokens == AUTO:
            teacher.parallel.micro_batch_tokens = length
    return config


def compare(config: Config, gpus: int) -> Iterator[dict[str, Any]]:
    """A row for each pipeline stage. A stage's first rank has the largest shares, and so is its heaviest."""
    _check_needs_no_values(config)
    with tempfile.TemporaryDirectory() as folder, gpu_block_sizes():
        config = _at_its_worst(config, Path(folder))
        (estimator,) = estimators(config, gpus, per_node=gpus)
        layout = Layout.of(estimator.config, estimator.student, estimator.teacher)
        for stage in range(layout.pp):
            rank = stage * gpus // layout.pp
            peak = peak_of_dry_run(config, gpus, rank)
            planned = sum(estimator.stage_memory(layout, stage).values())
            yield {"rank": rank, "dry_run_gib": peak / GIB, "planned_gib": planned / GIB, "ratio": planned / peak}


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    config = load_config(arguments.config, arguments.overrides)
    case = f"{arguments.config} on {arguments.gpus} ranks, {config.model.max_seq_len} tokens a sample"
    for row in compare(config, arguments.gpus):
        yield {"case": case} | row
