"""Whole steps beside TRL and the transformers Trainer: the same model, data, batch, optimizer and precision."""

import argparse
import importlib.util
import json
import random
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from stillhouse.core.config.loading import BUNDLED, make_config
from stillhouse.core.config.schema import AUTO, Config
from stillhouse.core.errors import UserError, first_line
from stillhouse.core.model.sizes import SIZES
from stillhouse.tools.benchmarks.measure import in_new_process
from stillhouse.tools.benchmarks.trainers import PROFILED_STEPS, Result, run_peer, run_stillhouse
from stillhouse.tools.benchmarks.turns import run_in_turns

# The student, the teacher, samples in a step, their length, and tokens in a peer's micro-batch.
SMALL = "smollm2-135m", "smollm2-360m", 4, 512, 2048
LARGE = "qwen3-1.7b", "qwen3-8b", 8, 4096, 8192
DEFAULTS: dict[str, dict[str, tuple[Any, ...]]] = {
    "fine-tune": {"cpu": SMALL, "cuda": LARGE},
    "lora": {"cpu": SMALL, "cuda": ("llama-3-8b", "", 8, 4096, 4096)},
    "distil": {"cpu": SMALL, "cuda": ("qwen3-1.7b", "qwen3-8b", 8, 2048, 4096)},
    "on-policy": dict.fromkeys(
        ("cpu", "cuda"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct", 8, 512, 4096)
    ),
}
BATCHINGS = ["single", "padded", "packed"]
AGREEMENT = {"cpu": 2e-3, "cuda": 3e-2}  # between losses, relative


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--jobs", nargs="+", choices=DEFAULTS, default=list(DEFAULTS)[:3], help="on-policy downloads its models"
    )
    for name in ("model", "teacher"):
        parser.add_argument(f"--{name}", help="a named size, for random weights, or a hub id or folder")
    parser.add_argument("--data", help="default: random tokens; for on-policy, the quickstart's prompts")
    for name in ("batch-size", "length"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--micro-batch-tokens", type=int, help="for all contenders; by default Stillhouse takes auto")
    parser.add_argument("--also-packs-of", type=int, nargs="+", default=[], metavar="TOKENS", help="more sizes to try")
    parser.add_argument(
        "--alternate", action="store_true", help="alternate the contenders' steps, which needs memory for all at once"
    )
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--turns", type=int, default=1, help="runs of each contender, in turn; its fastest counts")
    parser.add_argument(
        "--batchings", nargs="*", choices=BATCHINGS, default=BATCHINGS, help="the peer's settings to try"
    )
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="key=value", help="more settings, such as train.compile=true"
    )


def _settings(job: str, arguments: argparse.Namespace, device: torch.device, folder: Path) -> dict[str, Any]:
    given = arguments.model, arguments.teacher, arguments.batch_size, arguments.length
    model, teacher, size, length = (own or usual for own, usual in zip(given, DEFAULTS[job][device.type], strict=False))
    rng = random.Random(0)
    steps = 1 + arguments.repeats + PROFILED_STEPS
    data = folder / "rows.jsonl"
    lengths = (
        length if device.type == "cuda" else rng.randint(length // 4 + 2, length // 2 + 2) for _ in range(size * steps)
    )
    data.write_text("".join(json.dumps({"input_ids": rng.choices(range(50), k=n)}) + "\n" for n in lengths))
    settings = {"run.device": device.type, "model.max_seq_len": length, "data.train": arguments.data or str(data)}
    settings |= {
        "train.steps": steps,
        "train.batch_size": size,
        "train.micro_batch_tokens": arguments.micro_batch_tokens or AUTO,
        "optim.schedule": "constant",
    }
    for section, name in (("model", model), *[("teacher", teacher)] * (job in ("distil", "on-policy"))):
        settings |= {f"{section}.path": name, f"{section}.init": "random" if name in SIZES else "pretrained"}
    if job == "on-policy":
        settings["data.train"] = arguments.data or str(BUNDLED / "data" / "sums-train.jsonl")
        settings |= {
            "rollout.mode": "colocated",
            "rollout.max_new_tokens": arguments.max_new_tokens,
            "loss.divergence": "reverse_kl",
        }
    return settings | {"lora": {"model.lora.rank": 16}, "distil": {"teacher.top_k": 0}}.get(job, {})


def _peers(job: str, batchings: list[str], device: torch.device) -> Iterator[tuple[str, str, str, bool]]:
    distils = job in ("distil", "on-policy")
    libraries = ["trl"] * (distils or bool(importlib.util.find_spec("trl"))) + ["transformers"] * (not distils)
    liger = device.type == "cuda" and importlib.util.find_spec("liger_kernel") is not None
    for library, batching in product(libraries, batchings):
        if batching != "packed" or not distils:  # the distillation trainers take no packs
            yield f"{library}{' + liger' * liger}, {batching}", library, batching, liger


def _speed(result: Result) -> float:
    return sum(result.tokens[1:]) / sum(result.seconds[1:])  # the first step warms up


def _own_configs(job: str, settings: dict[str, Any], arguments: argparse.Namespace) -> dict[str, Config]:
    variants: dict[str, dict[str, int]] = {"stillhouse": {}}
    if job == "distil":
        variants["stillhouse, top 64"] = {"teacher.top_k": 64}
    for tokens in arguments.also_packs_of:
        variants[f"stillhouse, packs of {tokens}"] = {"train.micro_batch_tokens": tokens}
    return {name: make_config(settings | changes, arguments.set) for name, changes in variants.items()}


def _one_by_one(contenders: dict[str, Callable[..., Result]]) -> dict[str, Result | Exception]:
    outcomes: dict[str, Result | Exception] = {}
    for name, contender in contenders.items():
        try:
            outcomes[name] = in_new_process(contender)
        except Exception as error:
            outcomes[name] = error
    return outcomes


def _compare(job: str, arguments: argparse.Namespace, device: torch.device, folder: Path) -> Iterator[dict[str, Any]]:
    settings = _settings(job, arguments, device, folder)
    configs = _own_configs(job, settings, arguments)
    case = f"{job}: {settings['model.path']}, {settings['train.batch_size']} samples a step"
    peer_tokens = arguments.micro_batch_tokens or DEFAULTS[job][device.type][-1]
    contenders: dict[str, Callable[..., Result]] = {name: partial(run_stillhouse, own) for name, own in configs.items()}
    for name, library, batching, liger in _peers(job, arguments.batchings, device):
        contenders[name] = partial(run_peer, configs["stillhouse"], library, batching, liger, peer_tokens)
    runs: dict[str, list[Result]] = {}
    skipped = {}
    for _ in range(arguments.turns):
        for name, outcome in (run_in_turns(contenders) if arguments.alternate else _one_by_one(contenders)).items():
            if isinstance(outcome, Result):
                runs.setdefault(name, []).append(outcome)
            elif name in configs:
                raise outcome
            else:
                skipped[name] = first_line(outcome)[:80]
    results = {name: max(own, key=_speed) for name, own in runs.items()}
    ours, peers = results["stillhouse"], {name: result for name, result in results.items() if name not in configs}
    mfu_per_speed = min(result.mfu_per_speed or 0 for result in runs["stillhouse"])  # by the highest peak seen
    gaps = {name: max(abs(a / b - 1) for a, b in zip(r.losses, ours.losses, strict=True)) for name, r in peers.items()}
    for name, gap in gaps.items() if job != "on-policy" else ():  # there, each side draws its own samples
        if not gap < AGREEMENT[device.type]:
            raise UserError(f"{case}: {name} gives the losses {peers[name].losses}, and Stillhouse {ours.losses}")
    for name, result in results.items():
        row: dict[str, Any] = {
            "case": case,
            "name": name,
            "first_loss": result.losses[0],
            "last_loss": result.losses[-1],
        }
        row |= {"tokens_per_second": _speed(result), "mfu": _speed(result) * mfu_per_speed}
        row |= {"ratio_to_best_peer": _speed(result) / max(map(_speed, peers.values())) if peers else None}
        yield row | {key: getattr(result, key) for key in ("peak_bytes", "ratio_to_products", "ratio_with_attention")}
    yield from ({"case": case, "name": name, "skipped": reason} for name, reason in skipped.items())


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        for job in arguments.jobs:
            yield from _compare(job, arguments, device, Path(folder))
