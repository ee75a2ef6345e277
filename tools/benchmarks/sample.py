"""The sampler beside transformers' generate, on answers of mixed length, and beside the memory's bandwidth."""

import argparse
import random
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from stillhouse.core.build.inputs import read_inputs
from stillhouse.core.build.models import build_model
from stillhouse.core.checkpoint.hf.pretrained import load_weights
from stillhouse.core.config.loading import make_config
from stillhouse.core.inference.decoder import Decoder, DecoderLimits
from stillhouse.core.inference.kv_cache import CacheCosts
from stillhouse.core.inference.rollout_engine import Request, Sampling
from stillhouse.core.inference.sampler import sample
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.utils.logging import only_warnings
from stillhouse.parallel.mesh import Mesh
from stillhouse.tools.benchmarks.jobs import with_quick_weights
from stillhouse.tools.benchmarks.measure import Work, median_ratio, profile, profile_rows, time_in_turns
from stillhouse.tools.benchmarks.peers import load_peer


class SamplingSizes(NamedTuple):
    model: str
    prompts: int
    samples: int  # of each prompt
    batch: int  # rows that are decoded at once
    longest: int  # answer


DEFAULTS = {
    "cpu": SamplingSizes("smollm2-135m", prompts=16, samples=4, batch=16, longest=64),
    "cuda": SamplingSizes("qwen3-1.7b", prompts=64, samples=4, batch=64, longest=128),
}
PROMPT_PER_STEP = 2
BANDWIDTH_PROBE_BYTES = 2**29  # far more than any cache holds
PROBES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a named size, hub id or folder; its weights are random")
    for name in ("prompts", "samples", "batch", "longest"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--profile", action="store_true", help="also list the longest kernels of a full batch")


def _generate(model: Any, requests: list[Request], settings: Sampling, batch: int) -> int:
    """Runs `generate` in batches, each until its last answer ends. Returns the tokens up to the answers' stops."""
    rows = [request for request in requests for _ in request.seeds]
    stop_ids = sorted(settings.stop_ids)
    useful_tokens = 0
    for start in range(0, len(rows), batch):
        members = rows[start : start + batch]
        new_tokens = members[0].max_new_tokens
        width = max(len(row.prompt) for row in members)
        left_padded = [[0] * (width - len(row.prompt)) + list(row.prompt) for row in members]
        ids = torch.tensor(left_padded, device=model.device)
        generated = model.generate(
            ids,
            attention_mask=ids > 0,
            max_new_tokens=new_tokens,
            do_sample=True,
            top_k=0,
            pad_token_id=stop_ids[0],
            eos_token_id=stop_ids,
        )
        before_stop = (~torch.isin(generated[:, width:], ids.new_tensor(stop_ids))).sum(1)
        useful_tokens += int((before_stop + 1).clamp_max(new_tokens).sum())
    return useful_tokens


def _against_bandwidth(
    model: Transformer, rows: int, steps: int, arguments: argparse.Namespace
) -> Iterator[dict[str, Any]]:
    """Times a full batch in which no row stops. The bound is one read of the weights and of the KV cache."""
    prompt_length = PROMPT_PER_STEP * steps
    limits = DecoderLimits(rows, prompt_length + steps, steps + 1, cache_bytes=2**36, prefill_tokens=8192)
    decoder = Decoder(model, limits)
    prompt = [index % model.spec.vocab for index in range(prompt_length)]
    probe = torch.ones(BANDWIDTH_PROBE_BYTES // 4, device=model.mesh.device)

    def decode(new_tokens: int) -> Work:
        return lambda: sample(decoder, [Request(prompt, new_tokens, [(row,)]) for row in range(rows)], Sampling())

    works = {"prefill": decode(1), "all": decode(1 + steps), "probe": lambda: [probe.sum() for _ in range(PROBES)]}
    time_in_turns(works, model.mesh.device, 1)  # captures the graphs
    rounds = time_in_turns(works, model.mesh.device, arguments.repeats)
    seconds = {name: min(times) for name, times in rounds.items()}
    step_seconds = (seconds["all"] - seconds["prefill"]) / steps
    bandwidth = PROBES * probe.nbytes / seconds["probe"]
    read_whole = [weight for weight in model.weights if weight is model.head or weight is not model.embedding]
    cache_bytes = rows * (prompt_length + steps / 2) * CacheCosts.of(model).page
    step_bytes = sum(weight.data.nbytes for weight in read_whole) + cache_bytes
    case = f"{rows} rows decode {steps} tokens after prompts of {prompt_length}"
    yield {
        "case": case,
        "name": "stillhouse",
        "tokens_per_second": rows / step_seconds,
        "step_milliseconds": 1000 * step_seconds,
        "bandwidth_gb_per_second": bandwidth / 1e9,
        "share_of_bound": step_bytes / bandwidth / step_seconds,
    }
    if arguments.profile:
        yield from profile_rows(case, profile(works["all"], model.mesh.device))


def _random_requests(sizes: SamplingSizes, vocab: int) -> tuple[list[Request], Sampling]:
    rng = random.Random(0)
    tokens = range(1, vocab)
    requests = []
    for index in range(sizes.prompts):
        prompt = rng.choices(tokens, k=rng.randint(sizes.longest // 4 + 1, sizes.longest + 1))
        requests.append(Request(prompt, sizes.longest, seeds=[(index, number) for number in range(sizes.samples)]))
    # A random model is nearly flat, so with this share of stop tokens an answer would average half the longest.
    stop_count = min(len(tokens), 2 * len(tokens) // sizes.longest + 1)
    return requests, Sampling(stop_ids=frozenset(rng.sample(tokens, stop_count)))


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    given = {name: getattr(arguments, name) for name in SamplingSizes._fields if getattr(arguments, name)}
    sizes = DEFAULTS[device.type]._replace(**given)
    with only_warnings():
        config = make_config({"model.path": sizes.model, "model.init": "random", "run.device": device.type})
        inputs = read_inputs(config, [], "generate")
        model = build_model(inputs, Mesh(device))
    student = with_quick_weights(inputs.student, device)
    load_weights(model, student.weights())
    peer = load_peer(student, device, model.dtype).eval()
    requests, settings = _random_requests(sizes, model.spec.vocab)
    limits = DecoderLimits(sizes.batch, 2 * sizes.longest + 1, sizes.longest, cache_bytes=2**35, prefill_tokens=8192)
    decoder = Decoder(model, limits)

    def ours(asked: list[Request]) -> int:
        by_request, _ = sample(decoder, asked, settings)
        return sum(len(completion.ids) for completions in by_request for completion in completions)

    contenders = {"transformers": lambda asked: _generate(peer, asked, settings, sizes.batch), "stillhouse": ours}
    useful_tokens: dict[str, list[int]] = {name: [] for name in contenders}

    def work(name: str) -> None:
        useful_tokens[name].append(contenders[name](requests))

    for contender in contenders.values():
        contender([Request(requests[0].prompt, 3, requests[0].seeds)])  # warms up
    seconds = time_in_turns({name: partial(work, name) for name in contenders}, device, arguments.repeats)
    speeds = {
        name: [tokens / time for tokens, time in zip(useful_tokens[name], seconds[name], strict=True)]
        for name in contenders
    }
    case = (
        f"{sizes.model}: {sizes.prompts} prompts, {sizes.samples} samples of each, {sizes.batch} at once, "
        f"up to {sizes.longest} tokens"
    )
    for name in contenders:
        yield {
            "case": case,
            "name": name,
            "mean_length": statistics.fmean(useful_tokens[name]) / (sizes.prompts * sizes.samples),
            "useful_tokens_per_second": statistics.median(speeds[name]),
            "ratio_to_transformers": median_ratio(speeds[name], speeds["transformers"]),
        }
    decoder.release()
    yield from _against_bandwidth(model, sizes.batch, sizes.longest, arguments)
