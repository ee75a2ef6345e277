"""The sampler beside transformers' generate, on answers of mixed length, and beside the memory's bandwidth."""

import argparse
import random
import statistics
from collections.abc import Iterator
from typing import Any

import torch

from stillhouse.core.config.loading import make_config
from stillhouse.core.inference.decoder import Decoder, DecoderLimits
from stillhouse.core.inference.kv_cache import CacheCosts
from stillhouse.core.inference.sampler import Request, Sampling, sample
from stillhouse.core.logs import only_warnings
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.training.inputs import read_inputs
from stillhouse.core.training.job import build_model
from stillhouse.parallel.mesh import Mesh
from stillhouse.tools.benchmarks.measure import Work, median_ratio, time_in_turns
from stillhouse.tools.benchmarks.peers import fill_randomly, peer_model

# The model, prompts, samples of each, rows decoded at once, and the longest answer.
DEFAULTS: dict[str, tuple[Any, ...]] = {"cpu": ("smollm2-135m", 16, 4, 16, 64), "cuda": ("qwen3-1.7b", 64, 4, 64, 128)}
PROMPT_PER_STEP = 2
BANDWIDTH_PROBE_BYTES = 2**29  # far more than any cache holds
PROBES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a named size, hub id or folder; its weights are random")
    for name in ("prompts", "samples", "batch", "longest"):
        parser.add_argument(f"--{name}", type=int)


def _generate(model: Any, requests: list[Request], settings: Sampling, batch: int) -> int:
    """In batches, each of which runs until its last answer ends. Returns the tokens up to each answer's stop."""
    rows, stops, useful = [request for request in requests for _ in request.seeds], sorted(settings.stop_ids), 0
    for own in (rows[start : start + batch] for start in range(0, len(rows), batch)):
        width = max(len(row.prompt) for row in own)
        ids = torch.tensor([[0] * (width - len(row.prompt)) + list(row.prompt) for row in own], device=model.device)
        options = {"do_sample": True, "top_k": 0, "pad_token_id": stops[0], "eos_token_id": stops}
        answers = model.generate(ids, attention_mask=ids > 0, max_new_tokens=own[0].max_new_tokens, **options)[
            :, width:
        ]
        going = (~torch.isin(answers, ids.new_tensor(stops))).sum(1)
        useful += int((going + 1).clamp_max(own[0].max_new_tokens).sum())
    return useful


def _against_bandwidth(model: Transformer, rows: int, steps: int, repeats: int) -> dict[str, Any]:
    """A full batch in which no row stops. The bound is one read of the weights and of each row's keys and values."""
    prompt_length = PROMPT_PER_STEP * steps
    limits = DecoderLimits(rows, prompt_length + steps, steps + 1, cache_bytes=2**36, prefill_tokens=8192)
    decoder = Decoder(model, limits)
    prompt = [index % model.spec.vocab for index in range(prompt_length)]
    probe = torch.ones(BANDWIDTH_PROBE_BYTES // 4, device=model.mesh.device)

    def decode(new_tokens: int) -> Work:
        return lambda: sample(decoder, [Request(prompt, new_tokens, [(row,)]) for row in range(rows)], Sampling())

    works = {"prefill": decode(1), "all": decode(1 + steps), "probe": lambda: [probe.sum() for _ in range(PROBES)]}
    time_in_turns(works, model.mesh.device, 1)  # captures the graphs
    seconds = {name: min(own) for name, own in time_in_turns(works, model.mesh.device, repeats).items()}
    step_seconds = (seconds["all"] - seconds["prefill"]) / steps
    bandwidth = PROBES * probe.nbytes / seconds["probe"]
    read_whole = [weight for weight in model.weights if weight is model.head or weight is not model.embedding]
    cache_bytes = rows * (prompt_length + steps / 2) * CacheCosts.of(model).page
    step_bytes = sum(weight.data.nbytes for weight in read_whole) + cache_bytes
    return {
        "case": f"{rows} rows decode {steps} tokens after prompts of {prompt_length}",
        "name": "stillhouse",
        "tokens_per_second": rows / step_seconds,
        "step_milliseconds": 1000 * step_seconds,
        "bandwidth_gb_per_second": bandwidth / 1e9,
        "share_of_bound": step_bytes / bandwidth / step_seconds,
    }


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    given = arguments.model, arguments.prompts, arguments.samples, arguments.batch, arguments.longest
    name, prompts, samples, batch, longest = (a or b for a, b in zip(given, DEFAULTS[device.type], strict=True))
    with only_warnings():
        config = make_config({"model.path": name, "model.init": "random", "run.device": device.type})
        inputs = read_inputs(config, [], "generate")
        model = build_model(inputs, Mesh(device))
    fill_randomly(model)
    peer, rng, tokens = peer_model(inputs.student, model).eval(), random.Random(0), range(1, model.spec.vocab)
    requests = [
        Request(
            rng.choices(tokens, k=rng.randint(longest // 4 + 1, longest + 1)), longest, [(i, n) for n in range(samples)]
        )
        for i in range(prompts)
    ]
    # A random model is nearly flat, so with this share of stop tokens an answer would average half the longest.
    stops = frozenset(rng.sample(tokens, min(len(tokens), 2 * len(tokens) // longest + 1)))
    settings = Sampling(stop_ids=stops)
    useful = dict[str, list[int]]()
    decoder = Decoder(model, DecoderLimits(batch, 2 * longest + 1, longest, cache_bytes=2**35, prefill_tokens=8192))

    def ours(asked: list[Request]) -> int:
        return sum(len(done.ids) for own in sample(decoder, asked, settings)[0] for done in own)

    contenders = {"transformers": lambda asked: _generate(peer, asked, settings, batch), "stillhouse": ours}
    for contender in contenders.values():
        contender([Request(requests[0].prompt, 3, requests[0].seeds)])
    works = {key: lambda key=key: useful.setdefault(key, []).append(contenders[key](requests)) for key in contenders}
    seconds = time_in_turns(works, device, arguments.repeats)
    speeds = {key: [count / time for count, time in zip(useful[key], seconds[key], strict=True)] for key in works}
    for key in works:
        yield {
            "case": f"{name}: {prompts} prompts, {samples} samples of each, {batch} at once, up to {longest} tokens",
            "name": key,
            "mean_length": statistics.fmean(useful[key]) / (prompts * samples),
            "useful_tokens_per_second": statistics.median(speeds[key]),
            "ratio_to_transformers": median_ratio(speeds[key], speeds["transformers"]),
        }
    decoder.release()
    yield _against_bandwidth(model, batch, longest, arguments.repeats)
