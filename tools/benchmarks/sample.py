"""The sampler beside transformers' generate, on answers of mixed length."""

import argparse
import random
import statistics
from collections.abc import Iterator
from typing import Any

import torch

from stillhouse.core.config.loading import make_config
from stillhouse.core.inference.decoder import Decoder, DecoderLimits
from stillhouse.core.inference.sampler import Request, Sampling, sample
from stillhouse.core.logs import only_warnings
from stillhouse.core.training.inputs import read_inputs
from stillhouse.core.training.job import build_model
from stillhouse.parallel.mesh import Mesh
from stillhouse.tools.benchmarks.measure import median_ratio, time_in_turns
from stillhouse.tools.benchmarks.peers import fill_randomly, peer_model

# The model, prompts, samples of each, rows decoded at once, and the longest answer.
DEFAULTS: dict[str, tuple[Any, ...]] = {"cpu": ("smollm2-135m", 16, 4, 16, 64), "cuda": ("qwen3-1.7b", 64, 4, 64, 128)}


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
    settings, useful = Sampling(stop_ids=stops), dict[str, list[int]]()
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
