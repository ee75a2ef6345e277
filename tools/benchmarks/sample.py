"""The sampler beside transformers' generate, on answers of mixed length, and beside the memory's bandwidth."""

import argparse
import random
import statistics
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from stillhouse.core.api import Engine
from stillhouse.core.build.inputs import read_inputs
from stillhouse.core.build.parts import StartingWeights
from stillhouse.core.config.loading import make_config
from stillhouse.core.inference.decoder import Decoder, DecoderLimits
from stillhouse.core.inference.kv_cache import CacheCosts
from stillhouse.core.inference.rollout_engine import Request, Sampling
from stillhouse.core.inference.sampler import sample
from stillhouse.core.model.transformer import Transformer
from stillhouse.parallel.mesh import Mesh
from stillhouse.tools.benchmarks.harness import OURS, Options, Rows, Work, median_ratio, time_in_turns
from stillhouse.tools.benchmarks.measure import profile, profile_rows
from stillhouse.tools.benchmarks.models import MODELS, load_peer, with_quick_weights

PREFILL_TOKENS = 8192
BANDWIDTH_PROBE_BYTES = 2**29  # far more than any cache holds
PROBES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=MODELS, help="a named size, hub id or folder; its weights are random")
    parser.add_argument("--prompts", type=int, default={"cpu": 16, "cuda": 64})
    parser.add_argument("--samples", type=int, default=4, help="of each prompt")
    parser.add_argument("--batch", type=int, default={"cpu": 16, "cuda": 64}, help="rows that are decoded at once")
    parser.add_argument("--longest", type=int, default={"cpu": 64, "cuda": 128}, help="the most tokens in an answer")
    parser.add_argument("--profile", action="store_true", help="also list the longest kernels of a full batch")


def _peer_generate(model: Any, prompts: list[list[int]], stop_ids: list[int], options: Options) -> int:
    """Runs `generate` in batches, each until its last answer ends. Returns the tokens up to the answers' stops."""
    rows = [prompt for prompt in prompts for _ in range(options.samples)]
    sampling = {"do_sample": True, "top_k": 0, "pad_token_id": stop_ids[0], "eos_token_id": stop_ids}
    useful_tokens = 0
    for start in range(0, len(rows), options.batch):
        batch = rows[start : start + options.batch]
        width = max(map(len, batch))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in batch], device=model.device)
        generated = model.generate(ids, attention_mask=ids > 0, max_new_tokens=options.longest, **sampling)
        before_stop = (~torch.isin(generated[:, width:], ids.new_tensor(stop_ids))).sum(1)
        useful_tokens += int((before_stop + 1).clamp_max(options.longest).sum())
    return useful_tokens


def _against_transformers(engine: Engine, options: Options) -> Rows:
    longest = options.longest
    rng = random.Random(0)
    tokens = range(1, engine.model.spec.vocab)
    prompts = [rng.choices(tokens, k=rng.randint(longest // 4 + 1, longest + 1)) for _ in range(options.prompts)]
    # A random model is nearly flat, so with this share of stop tokens an answer would average half the longest.
    drawn = rng.sample(tokens, min(len(tokens), 2 * len(tokens) // longest + 1))
    stop_ids = sorted({*drawn, *engine.inputs.generator.sampling.stop_ids})
    peer = load_peer(engine.inputs.student, options.device, engine.model.dtype).eval()

    def generate() -> int:
        rollouts = engine.generate(prompts, seed=0, max_new_tokens=longest, stop_tokens=stop_ids)
        return sum(len(rollout.input_ids) for rollout in rollouts) - options.samples * sum(map(len, prompts))

    works: dict[str, Work] = {"transformers": partial(_peer_generate, peer, prompts, stop_ids, options), OURS: generate}
    timings = time_in_turns(works, options.device, options.repeats)
    speeds = {
        name: [useful / seconds for useful, seconds in zip(timing.results[1:], timing.seconds, strict=True)]
        for name, timing in timings.items()
    }
    sizes = f"{options.prompts} prompts, {options.samples} samples of each, {options.batch} at once"
    for name, timing in timings.items():
        yield {
            "case": f"{options.model}: {sizes}, up to {longest} tokens",
            "name": name,
            "mean_length": statistics.fmean(timing.results[1:]) / (options.prompts * options.samples),
            "useful_tokens_per_second": statistics.median(speeds[name]),
            "ratio_to_transformers": median_ratio(speeds[name], speeds["transformers"]),
        }


def _against_bandwidth(model: Transformer, options: Options) -> Rows:
    """Times a full batch against one read of the weights and of the KV cache.

    No row may stop, and an engine would stop at the model's own stop token. So this calls the sampler itself.
    """
    rows = options.batch
    steps = options.longest
    prompt = [index % model.spec.vocab for index in range(2 * steps)]
    limits = DecoderLimits(rows, len(prompt) + steps, steps + 1, cache_bytes=2**36, prefill_tokens=PREFILL_TOKENS)
    decoder = Decoder(model, limits)
    probe = torch.ones(BANDWIDTH_PROBE_BYTES // 4, device=options.device)

    def decode(new_tokens: int) -> Work:
        return lambda: sample(decoder, [Request(prompt, new_tokens, [(row,)]) for row in range(rows)], Sampling())

    works = {"prefill": decode(1), "all": decode(1 + steps), "probe": lambda: [probe.sum() for _ in range(PROBES)]}
    timings = time_in_turns(works, options.device, options.repeats)
    seconds = {name: min(timing.seconds) for name, timing in timings.items()}
    step_seconds = (seconds["all"] - seconds["prefill"]) / steps
    bandwidth = PROBES * probe.nbytes / seconds["probe"]
    read_whole = [weight for weight in model.weights if weight is model.head or weight is not model.embedding]
    cache_bytes = rows * (len(prompt) + steps / 2) * CacheCosts.of(model).page
    step_bytes = sum(weight.data.nbytes for weight in read_whole) + cache_bytes
    case = f"{rows} rows decode {steps} tokens after prompts of {len(prompt)}"
    yield {
        "case": case,
        "name": OURS,
        "tokens_per_second": rows / step_seconds,
        "step_milliseconds": 1000 * step_seconds,
        "bandwidth_gb_per_second": bandwidth / 1e9,
        "share_of_bound": step_bytes / bandwidth / step_seconds,
    }
    if options.profile:
        yield from profile_rows(case, profile(works["all"], options.device))


def run(options: Options) -> Rows:
    settings = {
        "run.device": options.device.type,
        "model.path": options.model,
        "model.init": "random",
        "model.max_seq_len": 2 * options.longest + 1,
        "train.micro_batch_tokens": PREFILL_TOKENS,
        "rollout.max_batch": options.batch,
        "rollout.samples_per_prompt": options.samples,
    }
    inputs = read_inputs(make_config(settings), [], "engine")
    inputs = replace(inputs, student=with_quick_weights(inputs.student, options.device))
    with Engine.from_inputs(inputs, Mesh(options.device), StartingWeights.of(inputs)) as engine:
        yield from _against_transformers(engine, options)
        yield from _against_bandwidth(engine.model, options)
