"""Counts, with no GPU, what one micro-batch and one decode step ask of one: launches, bytes, syncs and host time."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from stillhouse.core.checkpoint.hf.models import random_model, with_lora
from stillhouse.core.config.loading import make_config
from stillhouse.core.config.validation import resolve
from stillhouse.core.inference.decoder import Decoder, DecoderLimits
from stillhouse.core.inference.rollout_engine import Request, Sampling
from stillhouse.core.inference.sampler import sample
from stillhouse.core.model.batch import MicroBatch, pack_documents, place
from stillhouse.core.model.freezing import trainable_names
from stillhouse.core.model.passes import forward_backward
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.objectives.builtin_terms import cross_entropy_term
from stillhouse.core.objectives.interface import Counts, LossBatch
from stillhouse.core.objectives.objective import Objective
from stillhouse.core.objectives.step_loss import Loss, StepLoss
from stillhouse.kernels.decode.draw_torch import SamplingParams
from stillhouse.kernels.head.divergence import DistillationOptions
from stillhouse.parallel.groups import split_evenly
from stillhouse.parallel.mesh import Mesh
from stillhouse.parallel.zero.buffers import GradientBuffers
from stillhouse.tools.benchmarks.deltanet_counts import deltanet_rows
from stillhouse.tools.benchmarks.expert_counts import expert_rows
from stillhouse.tools.benchmarks.tally import Counter, Tally

DEVICES = ["cpu"]  # the host is all that runs
DOCUMENTS = 4  # in the micro-batch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="qwen3-1.7b", help="a named size, hub id or folder; no weights are read")
    parser.add_argument("--tokens", type=int, default=8192, help="in the micro-batch")
    parser.add_argument("--rows", type=int, default=64, help="decoded at once")
    parser.add_argument("--new-tokens", type=int, default=256, help="for each row")


def meta_model(name: str, settings: dict[str, Any]) -> Transformer:
    """In bf16, with attention as one fused kernel."""
    config = resolve(make_config({"model.path": name, "model.init": "random"} | settings))
    spec = with_lora(random_model(name, None, "--model", {}, seed=0), config.model.lora, seed=0).spec
    trainable = set(trainable_names(spec, config.model.freeze))
    model = Transformer(spec, Mesh(torch.device("meta")), torch.bfloat16, is_trainable=trainable.__contains__)
    model.attention_path = "triton"
    for weight in model.weights:
        weight.data = torch.empty(weight.shape, dtype=model.dtype, device="meta")
    GradientBuffers(model.weights, model.mesh, model.dtype)
    return model


def micro_batch_work(model: Transformer, tokens: int) -> Callable[[], None]:
    """Forward, the head and backward, with every token a target."""
    pack = pack_documents([len(part) for part in split_evenly(tokens, min(tokens, DOCUMENTS))], model.mesh)
    rows = place(np.arange(tokens), model.mesh)
    batch = MicroBatch([], pack, ids=rows, target_rows=rows, labels=rows, target_counts=[tokens], step_indices=[0])
    objective = Objective(model, [cross_entropy_term(1.0)], DistillationOptions())
    loss = StepLoss(Loss(objective), [LossBatch(batch)], Counts.of_one_sample(targets=tokens))
    no_buffers = GradientBuffers([], model.mesh, model.dtype)  # clearing them is the step's work
    return lambda: forward_backward(model, no_buffers, loss.micro_batches, loss.backward)


def sampling_work(model: Transformer, params: SamplingParams, rows: int, new_tokens: int) -> Callable[[], object]:
    """Prompts of one token need no prefill, and no row stops early. So this is `new_tokens` decode steps."""
    decoder = Decoder(model, DecoderLimits(rows, new_tokens, new_tokens, cache_bytes=2**60, prefill_tokens=1))
    requests = [Request([1], new_tokens, [(row,)]) for row in range(rows)]
    return lambda: sample(decoder, requests, Sampling(params))


def _row(tallies: list[Tally], per: int) -> dict[str, Any]:
    """The first call warms up. Captures are those of a whole call, which a training step makes once."""
    first, *later = tallies
    return {
        "kernels": later[0].kernels / per,
        "host_launches": later[0].host_launches / per,
        "outside_matmuls_bytes": later[0].moved_bytes // per,
        "host_syncs": later[0].syncs / per,
        "first_call_captures": first.captures,
        "later_call_captures": later[0].captures,
        "host_milliseconds": 1000 * min(tally.host_seconds for tally in later) / per,
    }


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    def count(work: Callable[[], object], per: int = 1) -> dict[str, Any]:
        counter = Counter()
        return _row([counter.count(work) for _ in range(1 + arguments.repeats)], per)

    case = f"{arguments.model}: a training micro-batch of {arguments.tokens} tokens"
    full = meta_model(arguments.model, {})
    yield {"case": case, "name": "fine-tuning", **count(micro_batch_work(full, arguments.tokens))}
    adapted = meta_model(arguments.model, {"model.lora.rank": 16})
    yield {"case": case, "name": "LoRA", **count(micro_batch_work(adapted, arguments.tokens))}

    case = f"{arguments.model}: a decode step of {arguments.rows} rows"
    samplers = {
        "temperature 1": (full, SamplingParams()),
        "top-p 0.9": (full, SamplingParams(top_p=0.9)),
        "LoRA": (adapted, SamplingParams()),
    }
    for name, (model, params) in samplers.items():
        work = sampling_work(model, params, arguments.rows, arguments.new_tokens)
        yield {"case": case, "name": name, **count(work, arguments.new_tokens)}
    yield from expert_rows(arguments.model, full, arguments.tokens)
    yield from deltanet_rows(arguments.model, full, arguments.tokens, arguments.rows)
