"""The sampler beside transformers' generate, on answers of mixed length."""

import argparse
import random
import statistics
from collections.abc import Iterator
from typing import Any

import torch

from stillhouse.core.config.loading import make_config
from stillhouse.core.logs import only_warnings
from stillhouse.core.rollout.choosing import Choice
from stillhouse.core.rollout.sampler import Request, Sampling, sample
from stillhouse.core.training.inputs import read_inputs
from stillhouse.core.training.job import build_model
from stillhouse.parallel.mesh import Mesh
from stillhouse.tools.benchmarks.measure import Work, median_ratio, time_in_turns
from stillhouse.tools.benchmarks.peers import fill_randomly, peer_model

# The model, prompts, samples of each, rows decoded at once, and the longest answer.
DEFAULTS = {"cpu": ("smollm2-135m", 8, 4, 16, 96), "cuda": ("qwen3-1.7b", 32, 4, 64, 256)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a named size, hub id or folder; its weights are random")
    for name in ("prompts", "samples", "batch", "longest"):
        parser.add_argument(f"--{name}", type=int)


def _generate(model: Any, requests: list[Request], batch: int) -> Work:
    """Batches in arrival order. Each runs until its longest answer ends, as it would if they ended on EOS."""
    rows = [request for request in requests for _ in request.seeds]

    def work() -> None:
        for own in (rows[start : start + batch] for start in range(0, len(rows), batch)):
            width = max(len(row.prompt) for row in own)
            ids = torch.tensor([[0] * (width - len(row.prompt)) + list(row.prompt) for row in own], device=model.device)
            options = {"do_sample": True, "top_k": 0, "pad_token_id": 0, "eos_token_id": None}
            model.generate(ids, attention_mask=ids > 0, max_new_tokens=max(r.max_new_tokens for r in own), **options)

    return work


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    given = arguments.model, arguments.prompts, arguments.samples, arguments.batch, arguments.longest
    name, prompts, samples, batch, longest = (
        own or usual for own, usual in zip(given, DEFAULTS[device.type], strict=True)
    )
    with only_warnings():
        inputs = read_inputs(
            make_config({"model.path": name, "model.init": "random", "run.device": device.type}), [], "generate"
        )
        model = build_model(inputs, Mesh(device))
    fill_randomly(model)
    peer, rng, requests = peer_model(inputs.student, model).eval(), random.Random(0), []
    peer.generation_config.eos_token_id = None
    for index in range(prompts):
        prompt = [
            rng.randrange(1, model.spec.vocab) for _ in range(rng.randint(longest // 6 + 1, longest * 2 // 3 + 1))
        ]
        # A random model never stops by itself, so lengths are set: evenly spread, up to the longest.
        requests.append(Request(prompt, rng.randint(longest // 12 + 1, longest), [(index, n) for n in range(samples)]))
    settings = Sampling(Choice(), max_batch=batch, cache_bytes=2**34)
    works = {"transformers": _generate(peer, requests, batch), "stillhouse": lambda: sample(model, requests, settings)}
    sample(model, requests[:1], settings)
    _generate(peer, requests[:1], batch)()
    seconds, useful = time_in_turns(works, device, arguments.repeats), samples * sum(r.max_new_tokens for r in requests)
    for contender in works:
        yield {
            "case": f"{name}: {prompts} prompts, {samples} samples of each, {batch} at once, {useful:,} answer tokens",
            "name": contender,
            "useful_tokens_per_second": useful / statistics.median(seconds[contender]),
            "ratio_to_transformers": median_ratio(seconds["transformers"], seconds[contender]),
        }
