"""Whole steps beside TRL and the transformers Trainer: the same model, data, batch, optimizer and precision."""

import argparse
import importlib.util
import random
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

from stillhouse.core.config.fragments import BUNDLED
from stillhouse.core.config.loading import make_config
from stillhouse.core.config.schema import Config
from stillhouse.core.config.settings import AUTO
from stillhouse.core.model.families.named_sizes import SIZES
from stillhouse.core.utils.device import peak_memory
from stillhouse.core.utils.errors import UserError
from stillhouse.tools.benchmarks import jobs
from stillhouse.tools.benchmarks.harness import OURS, Options, Rows, failure_of
from stillhouse.tools.benchmarks.measure import Profile, profile, profile_rows
from stillhouse.tools.benchmarks.peers import JobResult, run_peer, uses_liger
from stillhouse.tools.benchmarks.processes import Pause, Workers, in_new_process


class _Workload(NamedTuple):
    model: str
    teacher: str = ""  # only distillation uses it
    batch_size: int = 8  # samples in a step
    length: int = 4096  # the most tokens in a sample
    micro_batch_tokens: int = 4096  # the peers'
    depth: int | None = None  # the layers that are kept of a model too large for one device


GPU_WORKLOADS = {
    "fine-tune": _Workload("qwen3-1.7b", micro_batch_tokens=8192),
    "lora": _Workload("llama-3-8b"),
    # With two samples at once, TRL runs out of 80 GB.
    "distil": _Workload("qwen3-1.7b", "qwen3-8b", length=2048, micro_batch_tokens=2048),
    "on-policy": _Workload("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct", length=512),
    # These fine-tune the other kinds of layer. For the CPU, `bench all` has them at widths that suit it.
    "experts": _Workload("qwen3-30b-a3b", micro_batch_tokens=8192, depth=3),
    "hybrid": _Workload("qwen3.5-2b"),
    "gemma": _Workload("gemma-2-2b"),
}
DEFAULT_JOBS = ["fine-tune", "lora", "distil"]  # on the CPU, these take the workload below
CPU_WORKLOAD = _Workload("smollm2-135m", "smollm2-360m", batch_size=4, length=512, micro_batch_tokens=2048)
DISTILLING_JOBS = ("distil", "on-policy")
BATCHINGS = ["single", "padded", "packed"]  # how a peer takes a step: sample by sample, as a padded batch, or in packs
LOSS_TOLERANCE = {"cpu": 2e-3, "cuda": 3e-2}  # between a peer's losses and ours, relative
PROFILED_STEPS = {"cpu": 3, "cuda": 1}  # a GPU's times are steady
MATMULS = ("aten::mm", "aten::addmm", "aten::addmm_", "mkldnn::_linear_pointwise")

Contenders = dict[str, Callable[..., JobResult]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--jobs", nargs="+", choices=GPU_WORKLOADS, default=DEFAULT_JOBS, help="on-policy downloads its models")
    add("--model", help="a named size, for random weights, or a hub id or folder")
    add("--teacher", help="likewise")
    add("--data", help="default: random tokens; for on-policy, the quickstart's prompts")
    add("--batch-size", type=int)
    add("--length", type=int)
    add("--micro-batch-tokens", type=int, help="for all contenders; by default Stillhouse takes auto")
    add("--also-packs-of", type=int, nargs="+", default=[], metavar="TOKENS", help="more sizes to try")
    add("--alternate", action="store_true", help="alternate the contenders' steps, which needs memory for all at once")
    add("--profile", action="store_true", help="also list the longest kernels of a step")
    add("--max-new-tokens", type=int, default=128)
    add("--turns", type=int, default=1, help="runs of each contender, in turn; its fastest counts")
    add("--batchings", nargs="*", choices=BATCHINGS, default=BATCHINGS, help="the peer's settings to try")
    add("--set", nargs="+", default=[], metavar="key=value", help="more settings, such as train.compile=true")


def _workload(job: str, options: Options) -> _Workload:
    """Returns the job's usual workload, with the options that were given in its place."""
    usual = CPU_WORKLOAD if options.device.type == "cpu" and job in DEFAULT_JOBS else GPU_WORKLOADS[job]
    given = {name: getattr(options, name) for name in usual._fields if getattr(options, name, None)}
    return usual._replace(**given, depth=None if options.model else usual.depth)


def _random_rows(count: int, workload: _Workload, options: Options) -> Rows:
    """Yields rows of random ids: of the full length for a GPU, and of a quarter to a half of it for the CPU."""
    rng = random.Random(0)
    length = workload.length
    # Few distinct ids would reach few experts. Only a named size says here how many there are.
    ids = range(max(jobs.FEWEST_IDS, SIZES.get(workload.model, {}).get("vocab_size", 0)))
    for _ in range(count):
        tokens = length if options.device.type == "cuda" else rng.randint(length // 4 + 2, length // 2 + 2)
        yield {"input_ids": rng.choices(ids, k=tokens)}


def _our_configs(job: str, workload: _Workload, options: Options) -> dict[str, Config]:
    steps = 1 + options.repeats + PROFILED_STEPS[options.device.type]  # the first warms up
    if options.data:
        data = options.data
    elif job == "on-policy":
        data = str(BUNDLED / "data" / "sums-train.jsonl")
    else:
        rows = _random_rows(workload.batch_size * steps, workload, options)
        data = jobs.write_rows(options.folder / f"{job}.jsonl", rows)

    settings = jobs.model_settings("model", workload.model) | {
        "run.device": options.device.type,
        "model.max_seq_len": workload.length,
        "data.train": data,
        "train.steps": steps,
        "train.batch_size": workload.batch_size,
        "train.micro_batch_tokens": options.micro_batch_tokens or AUTO,
        "optim.schedule": "constant",
    }
    variants = {OURS: settings}
    if workload.depth:
        settings["model.config"] = {"depth": workload.depth}
    if job in DISTILLING_JOBS:
        settings |= jobs.model_settings("teacher", workload.teacher)
    if job == "lora":
        settings["model.lora.rank"] = 16
    elif job == "distil":
        settings["teacher.top_k"] = 0  # the exact loss, as the peer's is
        variants[f"{OURS}, top 64"] = settings | {"teacher.top_k": 64}
    elif job == "on-policy":
        settings["rollout.mode"] = "colocated"
        settings["rollout.max_new_tokens"] = options.max_new_tokens
        settings["loss.divergence"] = "reverse_kl"
    for tokens in options.also_packs_of:
        variants[f"{OURS}, packs of {tokens}"] = settings | {"train.micro_batch_tokens": tokens}
    return {name: make_config(variant, options.set) for name, variant in variants.items()}


def _run_ours(config: Config, pause: Pause = lambda: None) -> JobResult:
    """Times the config's steps, but for the last ones, which it profiles."""
    stage = jobs.benchmark_stage(config)
    device = stage.inputs.device
    has_rollouts = stage.inputs.kind.has_rollouts
    started = jobs.start_stage(stage)
    result = JobResult()
    for _ in stage.steps[: -PROFILED_STEPS[device.type]]:
        pause()
        with result.round(device):
            metrics = started.step()
        result.losses.append(metrics["loss"])
        result.tokens.append(metrics["target_tokens" if has_rollouts else "tokens"])
        result.mfu_per_speed = metrics["mfu"] * metrics["step_seconds"] / result.tokens[-1]
    result.peak_bytes = peak_memory(device)
    for _ in range(0 if has_rollouts else PROFILED_STEPS[device.type]):
        pause()
        result.profiles.append(profile(started.step, device))
    return result


def _peers(job: str, config: Config, peer_tokens: int, options: Options) -> Contenders:
    """Returns the peers, which are set up by our config. They take none of its profiled steps."""
    libraries = ["trl", "transformers"] if importlib.util.find_spec("trl") else ["transformers"]
    batchings = options.batchings
    if job in DISTILLING_JOBS:
        libraries = ["trl"]  # even if it is missing, so that the table says so
        batchings = [batching for batching in batchings if batching != "packed"]  # its distillers take no packs
    peer = partial(run_peer, config, spare_steps=PROFILED_STEPS[options.device.type])
    liger = " + liger" if uses_liger(options.device) else ""
    return {
        f"{library}{liger}, {batching}": partial(peer, library, batching, peer_tokens)
        for library, batching in product(libraries, batchings)
    }


def _run_once(contenders: Contenders, alternates: bool) -> dict[str, JobResult | Exception]:
    if alternates:
        with Workers() as workers:
            return workers.run_in_turns(contenders)
    outcomes: dict[str, JobResult | Exception] = {}
    for name, contender in contenders.items():
        try:
            outcomes[name] = in_new_process(contender)
        except Exception as error:
            outcomes[name] = error
    return outcomes


def _matmul_ratios(step: Profile) -> tuple[float, float]:
    """Returns a step's time over that of the linear layers' and the head's matmuls, and over those with attention."""
    spent = step.by_operation
    matmuls = sum(spent.get(name, 0) for name in MATMULS)
    attention = sum(spent[name] for name in spent if name.startswith("aten::") and "attention" in name)
    attention += spent.get("aten::bmm", 0)  # the `blocked` path has no kernel of its own
    return step.seconds / matmuls, step.seconds / (matmuls + attention)


def _compare(job: str, options: Options) -> Rows:
    workload = _workload(job, options)
    model = f"{workload.depth} layers of {workload.model}" if workload.depth else workload.model
    case = f"{job}: {model}, {workload.batch_size} samples a step"
    configs = _our_configs(job, workload, options)
    ours: Contenders = {name: partial(_run_ours, config) for name, config in configs.items()}
    peers = _peers(job, configs[OURS], workload.micro_batch_tokens, options)

    turns = defaultdict(list)
    skipped = {}
    for _ in range(options.turns):
        for name, outcome in _run_once(ours | peers, options.alternate).items():
            if isinstance(outcome, JobResult):
                turns[name].append(outcome)
            elif name in peers:
                skipped[name] = failure_of(outcome)
            else:
                raise outcome
    fastest = {name: max(results, key=lambda result: result.tokens_per_second) for name, results in turns.items()}

    # Speeds compare only if the contenders compute the same thing. On-policy, each draws its own samples.
    peer_results = {name: result for name, result in fastest.items() if name in peers}
    for name, peer in peer_results.items():
        gap = max(abs(theirs / loss - 1) for theirs, loss in zip(peer.losses, fastest[OURS].losses, strict=True))
        if job != "on-policy" and not gap < LOSS_TOLERANCE[options.device.type]:
            raise UserError(f"{case}: {name} gives the losses {peer.losses}, and Stillhouse {fastest[OURS].losses}")

    # Each turn may measure the device's peak anew. MFU is taken against the highest.
    mfu_per_speed = min(result.mfu_per_speed for result in turns[OURS])
    best_peer_speed = max((peer.tokens_per_second for peer in peer_results.values()), default=None)
    for name, result in fastest.items():
        speed = result.tokens_per_second
        ratios = [_matmul_ratios(step) for step in result.profiles if options.device.type == "cpu"]
        to_products, with_attention = statistics.median_low(ratios) if ratios else (None, None)
        yield {
            "case": case,
            "name": name,
            "first_loss": result.losses[0],
            "last_loss": result.losses[-1],
            "tokens_per_second": speed,
            "mfu": speed * mfu_per_speed,
            "ratio_to_best_peer": None if best_peer_speed is None else speed / best_peer_speed,
            "peak_bytes": result.peak_bytes,
            "ratio_to_products": to_products,
            "ratio_with_attention": with_attention,
        }
    for name, reason in skipped.items():
        yield {"case": case, "name": name, "skipped": reason}
    if options.profile and fastest[OURS].profiles:
        yield from profile_rows(case, fastest[OURS].profiles[-1])


def run(options: Options) -> Rows:
    for job in options.jobs:
        yield from _compare(job, options)
