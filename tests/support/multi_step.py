"""Runs a draw with its stop and its resume, and holds it to one unbroken process and to transformers."""

import itertools
import os
import signal
from contextlib import contextmanager
from typing import NamedTuple

import torch

from stillhouse.core.api import load_config, train
from stillhouse.core.build.inputs import read_inputs
from stillhouse.core.checkpoint.index import saved_steps
from stillhouse.core.commands.cache import fill_cache
from stillhouse.kernels.head import vocabulary
from stillhouse.parallel.zero import buffers
from tests.support import nccl_replay, replay
from tests.support.draw_rows import write_data
from tests.support.draws import STEPS, TEACHER_NAMES
from tests.support.families import steadying
from tests.support.loopback import Loopback
from tests.support.oracle import load_reference
from tests.support.ranks import run_ranks
from tests.support.runs import metric_rows
from tests.support.tiny import make_tokenizer
from tests.support.traffic import record_traffic

TOLERANCE = 3e-4  # of a weight's whole update, and of a metric. Six steps amplify the rounding of one
# Metrics that a layout may not change, besides every loss.
SAME_METRICS = ("grad_norm", "lr", "tokens", "target_tokens", "skipped", "reward", "unused_experts", "teacher_entropy")


@contextmanager
def drawn_settings(draw, bench, fill_cache=fill_cache):
    """All that decides the result. A served teacher answers until the block ends."""
    settings = draw.settings | write_data(draw, bench) | {"run.export_dtype": "fp32"}
    settings["train.batch_size"] = draw.rows_per_step * settings.get("rollout.samples_per_prompt", 1)
    changes = steadying(draw.family)  # or six steps are chaotic
    if draw.family == "phi3" and (draw.has_rollouts or draw.has_val):  # sampling past LongRoPE's switch is refused
        changes["original_max_position_embeddings"] = 64
    settings["model.path"] = bench.zoo(draw.family, **changes)
    if draw.lora is not None:
        settings["model.lora.path"] = bench.zoo.adapter(settings["model.path"], **draw.lora)
    if draw.teacher_kind in ("self", "average"):
        settings["teacher.path"] = "self"
    elif draw.teacher_kind == "several":
        for seed, name in enumerate(TEACHER_NAMES, 1):
            settings[f"teachers.{name}.path"] = bench.zoo(draw.teacher.family, seed)
    elif draw.teacher:
        settings["teacher.path"] = bench.zoo(draw.teacher.family, 1)

    if draw.teacher_kind == "cached":
        settings["teacher.cache"] = bench.folder / "cache"
        fill_cache(load_config(bench.config(settings)))
    if draw.teacher_kind == "served":
        with Loopback(settings["teacher.path"]) as server:
            server.tokenizer = make_tokenizer()  # AutoTokenizer would give it the pipeline of its family's real one
            yield settings | {"teacher.url": server.url}
    else:
        yield settings


def drawn_config(draw, bench, settings):
    """Each of several teachers takes the keys that were drawn for `teacher`."""
    if draw.teacher_kind == "several":
        shared = {key.removeprefix("teacher."): value for key, value in settings.items() if key.startswith("teacher.")}
        settings = {key: value for key, value in settings.items() if not key.startswith("teacher.")}
        settings |= {f"teachers.{name}.{key}": value for name in TEACHER_NAMES for key, value in shared.items()}
    return load_config(bench.config(settings))


def train_leg(config, leg, steps, fault=None):
    """On each rank. After `steps` steps, if given, the run gets the SIGTERM of a scheduler."""
    buffers.BUCKET_ELEMENTS = leg.bucket_elements
    vocabulary.CHUNK_ROWS.update(cpu=leg.head_rows, cuda=leg.head_rows)
    finish_pass = buffers.GradientBuffers.finish_pass
    finished = itertools.count(1)

    def finish_and_signal(self):
        finish_pass(self)
        if next(finished) == steps:
            os.kill(os.getpid(), signal.SIGTERM)

    buffers.GradientBuffers.finish_pass = finish_and_signal
    if fault is not None:
        fault()
    with record_traffic() as events:
        train(config)
    return events


def _train_in_two_legs(draw, bench, settings, fault):
    run = bench.folder / "legs"
    for leg, steps in zip(draw.legs, (draw.stop_after, None), strict=True):
        config = drawn_config(draw, bench, settings | leg.settings | {"run.dir": run})
        nccl_replay.replay(run_ranks(leg.world, train_leg, config, leg, steps, fault))
        assert saved_steps(run / "checkpoints")[-1] == (steps or STEPS)
    return run


def _result(run):
    metrics = metric_rows(run)
    assert [row["step"] for row in metrics] == list(range(1, STEPS + 1))
    # The sampler has this step's weights, and nothing of an earlier call in its KV cache.
    assert all(row.get("logprob_gap", 0) < 1e-4 for row in metrics)
    return replay.Trained(dict(load_reference(run / "final").named_parameters()), metrics)


class _Gap(NamedTuple):
    size: float  # in tolerances
    text: str


@torch.no_grad()
def _weight_gaps(start, found, expected):
    updates = {name: float((expected[name] - start[name]).norm()) for name in start}
    largest = max(updates.values())
    assert largest > 0, "nothing was trained"
    gaps = []
    for name, update in updates.items():
        error = float((found[name] - expected[name]).norm())
        # The floors are for gradients that are zero but for rounding, and for the weight's own last digit.
        allowed = TOLERANCE * max(update, 0.01 * largest) + 2e-7 * float(start[name].norm())
        gaps.append(_Gap(error / allowed, f"{name} is off by {error:.2g}, in an update of {update:.2g}"))
    return gaps


def _metric_gaps(found, expected):
    gaps = []
    for step, (ours, theirs) in enumerate(zip(found, expected, strict=True), 1):
        for name, value in theirs.items():
            if (name.endswith("loss") or name in SAME_METRICS) and value is not None:
                size = abs(ours[name] - value) / max(TOLERANCE * abs(value), 1e-5)
                gaps.append(_Gap(size, f"{name} in row {step} is {ours[name]}, not {value}"))
    return gaps


def _gaps(start, found, expected):
    return _metric_gaps(found.metrics, expected.metrics) + _weight_gaps(start, found.weights, expected.weights)


def check_draw(draw, bench, fault=None):
    """`fault` is called on each rank before it trains, to see that a draw can fail."""
    alone = bench.folder / "alone"
    replay.SAMPLED.clear()
    with drawn_settings(draw, bench) as settings:
        config = drawn_config(draw, bench, settings | {"train.micro_batch_tokens": 1000, "run.dir": alone})
        train(config)
        expected = {"one process": _result(alone)}
        if replay.can_replay(draw):
            expected["transformers"] = replay.replay(draw, settings, read_inputs(config, ["train"]).datasets["train"])
        run = _train_in_two_legs(draw, bench, settings, fault)

    found = _result(run)
    start = dict(load_reference(settings.get("model.lora.path", settings["model.path"])).named_parameters())
    gaps = {other: _gaps(start, found, trained) for other, trained in expected.items()}
    gaps["one process"] += _metric_gaps(metric_rows(run, "val_loss")[-1:], metric_rows(alone, "val_loss"))
    for other, against_other in gaps.items():
        too_wide = [gap.text for gap in against_other if not gap.size <= 1]  # so that NaN fails
        assert not too_wide, f"The run is not that of {other}: {'; '.join(too_wide[:5])}"
