"""Whole steps beside TRL and the transformers Trainer: the same model, data, batch, optimizer and precision."""

import argparse
import importlib.util
import json
import random
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from stillhouse.core.config.fragments import BUNDLED
from stillhouse.core.config.loading import make_config
from stillhouse.core.config.schema import Config
from stillhouse.core.config.settings import AUTO
from stillhouse.core.model.families.named_sizes import SIZES
from stillhouse.core.utils.errors import UserError, first_line
from stillhouse.tools.benchmarks.jobs import PROFILED_STEPS, JobResult, run_stillhouse
from stillhouse.tools.benchmarks.measure import in_new_process, profile_rows
from stillhouse.tools.benchmarks.peers import run_peer
from stillhouse.tools.benchmarks.turns import run_in_turns


@dataclass(frozen=True)
class TrainingWorkload:
    model: str
    teacher: str  # only distillation uses it
    batch_size: int  # samples in a step
    length: int  # the most tokens in a sample
    peer_micro_batch_tokens: int
    depth: int | None = None  # the layers that are kept of a model too large for one device


SMALL = TrainingWorkload("smollm2-135m", "smollm2-360m", batch_size=4, length=512, peer_micro_batch_tokens=2048)
ON_POLICY = TrainingWorkload(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    teacher="HuggingFaceTB/SmolLM2-360M-Instruct",
    batch_size=8,
    length=512,
    peer_micro_batch_tokens=4096,
)
# By job, then by device.
WORKLOADS = {
    "fine-tune": {
        "cpu": SMALL,
        "cuda": TrainingWorkload("qwen3-1.7b", teacher="", batch_size=8, length=4096, peer_micro_batch_tokens=8192),
    },
    "lora": {
        "cpu": SMALL,
        "cuda": TrainingWorkload("llama-3-8b", teacher="", batch_size=8, length=4096, peer_micro_batch_tokens=4096),
    },
    "distil": {
        "cpu": SMALL,
        # With two samples at once, TRL runs out of 80 GB.
        "cuda": TrainingWorkload(
            "qwen3-1.7b", teacher="qwen3-8b", batch_size=8, length=2048, peer_micro_batch_tokens=2048
        ),
    },
    "on-policy": {"cpu": ON_POLICY, "cuda": ON_POLICY},
    # Fine-tuning of the other kinds of layer. For the CPU, `bench all` has these at widths that suit it.
    "experts": {
        "cuda": TrainingWorkload(
            "qwen3-30b-a3b", teacher="", batch_size=8, length=4096, peer_micro_batch_tokens=8192, depth=3
        )
    },
    "hybrid": {
        "cuda": TrainingWorkload("qwen3.5-2b", teacher="", batch_size=8, length=4096, peer_micro_batch_tokens=4096)
    },
    "gemma": {
        "cuda": TrainingWorkload("gemma-2-2b", teacher="", batch_size=8, length=4096, peer_micro_batch_tokens=4096)
    },
}
DEFAULT_JOBS = ["fine-tune", "lora", "distil"]
DISTILLING_JOBS = ("distil", "on-policy")
BATCHINGS = ["single", "padded", "packed"]  # how a peer takes a step: sample by sample, as a padded batch, or in packs
FEWEST_IDS = 50  # that any model has
LOSS_TOLERANCE = {"cpu": 2e-3, "cuda": 3e-2}  # between a peer's losses and ours, relative

Contenders = dict[str, Callable[..., JobResult]]


class Peer(NamedTuple):
    name: str
    library: str
    batching: str
    uses_liger: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--jobs", nargs="+", choices=WORKLOADS, default=DEFAULT_JOBS, help="on-policy downloads its models"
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
    parser.add_argument("--profile", action="store_true", help="also list the longest kernels of a step")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--turns", type=int, default=1, help="runs of each contender, in turn; its fastest counts")
    parser.add_argument(
        "--batchings", nargs="*", choices=BATCHINGS, default=BATCHINGS, help="the peer's settings to try"
    )
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="key=value", help="more settings, such as train.compile=true"
    )


def _workload(job: str, arguments: argparse.Namespace, device: torch.device) -> TrainingWorkload:
    """Returns the job's usual workload, with the options that were given in its place."""
    usual = WORKLOADS[job].get(device.type, WORKLOADS[job]["cuda"])
    return TrainingWorkload(
        model=arguments.model or usual.model,
        teacher=arguments.teacher or usual.teacher,
        batch_size=arguments.batch_size or usual.batch_size,
        length=arguments.length or usual.length,
        peer_micro_batch_tokens=arguments.micro_batch_tokens or usual.peer_micro_batch_tokens,
        depth=None if arguments.model else usual.depth,
    )


def _write_random_rows(path: Path, count: int, workload: TrainingWorkload, device: torch.device) -> None:
    """Writes rows of random ids: of the full length for a GPU, and of a quarter to a half of it for the CPU."""
    rng = random.Random(0)
    length = workload.length
    # Few distinct ids would reach few experts. Only a named size says here how many there are.
    ids = range(max(FEWEST_IDS, SIZES.get(workload.model, {}).get("vocab_size", 0)))
    lines = []
    for _ in range(count):
        tokens = length if device.type == "cuda" else rng.randint(length // 4 + 2, length // 2 + 2)
        lines.append(json.dumps({"input_ids": rng.choices(ids, k=tokens)}) + "\n")
    path.write_text("".join(lines))


def _model_settings(section: str, name: str) -> dict[str, str]:
    return {f"{section}.path": name, f"{section}.init": "random" if name in SIZES else "pretrained"}


def _settings(
    job: str, workload: TrainingWorkload, arguments: argparse.Namespace, device: torch.device, folder: Path
) -> dict[str, Any]:
    """Returns the job's config, by dotted key."""
    steps = 1 + arguments.repeats + PROFILED_STEPS[device.type]  # the first warms up
    if arguments.data:
        data = arguments.data
    elif job == "on-policy":
        data = BUNDLED / "data" / "sums-train.jsonl"
    else:
        data = folder / "rows.jsonl"
        _write_random_rows(data, workload.batch_size * steps, workload, device)

    settings = {
        "run.device": device.type,
        "model.max_seq_len": workload.length,
        "data.train": str(data),
        "train.steps": steps,
        "train.batch_size": workload.batch_size,
        "train.micro_batch_tokens": arguments.micro_batch_tokens or AUTO,
        "optim.schedule": "constant",
        **_model_settings("model", workload.model),
    }
    if workload.depth:
        settings["model.config"] = {"depth": workload.depth}
    if job in DISTILLING_JOBS:
        settings |= _model_settings("teacher", workload.teacher)
    if job == "lora":
        settings["model.lora.rank"] = 16
    elif job == "distil":
        settings["teacher.top_k"] = 0  # the exact loss, as the peer's is
    elif job == "on-policy":
        settings["rollout.mode"] = "colocated"
        settings["rollout.max_new_tokens"] = arguments.max_new_tokens
        settings["loss.divergence"] = "reverse_kl"
    return settings


def _peers(job: str, batchings: list[str], device: torch.device) -> Iterator[Peer]:
    if job in DISTILLING_JOBS:
        libraries = ["trl"]  # even if it is missing, so that the table says so
        batchings = [batching for batching in batchings if batching != "packed"]  # its distillers take no packs
    elif importlib.util.find_spec("trl"):
        libraries = ["trl", "transformers"]
    else:
        libraries = ["transformers"]
    uses_liger = device.type == "cuda" and importlib.util.find_spec("liger_kernel") is not None
    for library, batching in product(libraries, batchings):
        name = f"{library} + liger, {batching}" if uses_liger else f"{library}, {batching}"
        yield Peer(name, library, batching, uses_liger)


def _tokens_per_second(result: JobResult) -> float:
    return sum(result.tokens[1:]) / sum(result.seconds[1:])  # the first step warms up


def _stillhouse_configs(job: str, settings: dict[str, Any], arguments: argparse.Namespace) -> dict[str, Config]:
    """Returns our contenders. The peers are set up like the first, `stillhouse`."""
    variants: dict[str, dict[str, int]] = {"stillhouse": {}}
    if job == "distil":
        variants["stillhouse, top 64"] = {"teacher.top_k": 64}
    for tokens in arguments.also_packs_of:
        variants[f"stillhouse, packs of {tokens}"] = {"train.micro_batch_tokens": tokens}
    return {name: make_config(settings | changes, arguments.set) for name, changes in variants.items()}


def _one_by_one(contenders: Contenders) -> dict[str, JobResult | Exception]:
    outcomes: dict[str, JobResult | Exception] = {}
    for name, contender in contenders.items():
        try:
            outcomes[name] = in_new_process(contender)
        except Exception as error:
            outcomes[name] = error
    return outcomes


class _Measurements(NamedTuple):
    results: dict[str, list[JobResult]]  # one for each turn
    skipped: dict[str, str]  # why each peer that failed did so


def _measure(ours: Contenders, peers: Contenders, arguments: argparse.Namespace) -> _Measurements:
    """Runs every contender `--turns` times. A peer may fail; we may not."""
    measured = _Measurements(results={}, skipped={})
    for _ in range(arguments.turns):
        outcomes = run_in_turns(ours | peers) if arguments.alternate else _one_by_one(ours | peers)
        for name, outcome in outcomes.items():
            if isinstance(outcome, JobResult):
                measured.results.setdefault(name, []).append(outcome)
            elif name in ours:
                raise outcome
            else:
                measured.skipped[name] = first_line(outcome)[:80]
    return measured


def _check_losses_agree(case: str, ours: JobResult, peers: dict[str, JobResult], tolerance: float) -> None:
    """Refuses to compare the speeds of contenders that do not compute the same thing."""
    for name, peer in peers.items():
        losses = zip(peer.losses, ours.losses, strict=True)
        gap = max(abs(peer_loss / our_loss - 1) for peer_loss, our_loss in losses)
        if not gap < tolerance:
            raise UserError(f"{case}: {name} gives the losses {peer.losses}, and Stillhouse {ours.losses}")


def _compare(job: str, arguments: argparse.Namespace, device: torch.device, folder: Path) -> Iterator[dict[str, Any]]:
    workload = _workload(job, arguments, device)
    model = f"{workload.depth} layers of {workload.model}" if workload.depth else workload.model
    case = f"{job}: {model}, {workload.batch_size} samples a step"
    configs = _stillhouse_configs(job, _settings(job, workload, arguments, device, folder), arguments)
    ours: Contenders = {name: partial(run_stillhouse, config) for name, config in configs.items()}
    peers: Contenders = {}
    for name, library, batching, uses_liger in _peers(job, arguments.batchings, device):
        peer_tokens = workload.peer_micro_batch_tokens
        peers[name] = partial(run_peer, configs["stillhouse"], library, batching, uses_liger, peer_tokens)

    measured = _measure(ours, peers, arguments)
    fastest = {name: max(turns, key=_tokens_per_second) for name, turns in measured.results.items()}
    peer_results = {name: result for name, result in fastest.items() if name in peers}
    if job != "on-policy":  # there, each side draws its own samples
        _check_losses_agree(case, fastest["stillhouse"], peer_results, LOSS_TOLERANCE[device.type])

    # Each turn may measure the device's peak anew. MFU is taken against the highest.
    mfu_per_speed = min(result.mfu_per_speed or 0 for result in measured.results["stillhouse"])
    best_peer_speed = max(map(_tokens_per_second, peer_results.values()), default=None)
    for name, result in fastest.items():
        speed = _tokens_per_second(result)
        yield {
            "case": case,
            "name": name,
            "first_loss": result.losses[0],
            "last_loss": result.losses[-1],
            "tokens_per_second": speed,
            "mfu": speed * mfu_per_speed,
            "ratio_to_best_peer": None if best_peer_speed is None else speed / best_peer_speed,
            "peak_bytes": result.peak_bytes,
            "ratio_to_products": result.ratio_to_products,
            "ratio_with_attention": result.ratio_with_attention,
        }
    for name, reason in measured.skipped.items():
        yield {"case": case, "name": name, "skipped": reason}
    if arguments.profile and fastest["stillhouse"].profile:
        yield from profile_rows(case, fastest["stillhouse"].profile)


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        for job in arguments.jobs:
            yield from _compare(job, arguments, device, Path(folder))
