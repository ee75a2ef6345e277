"""Counts, with no GPU, what one micro-batch and one decode step ask of one: launches, bytes, syncs and host time."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.inference.decoder import Decoder, DecoderLimits
from stillhouse.core.inference.rollout_engine import Request, Sampling
from stillhouse.core.inference.sampler import sample
from stillhouse.core.model.attention.kv_views import Decode
from stillhouse.core.model.attention.paths import PATHS
from stillhouse.core.model.batch import ForwardContext, MicroBatch, Routing, pack_documents, to_mesh_device
from stillhouse.core.model.blocks.deltanet import DeltaNet
from stillhouse.core.model.memory.recompute import SavedTensors
from stillhouse.core.model.moe.experts import MixtureOfExperts
from stillhouse.core.model.passes import forward_backward
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.objectives.builtin_terms import cross_entropy_term
from stillhouse.core.objectives.interface import Counts, LossBatch
from stillhouse.core.objectives.objective import Objective
from stillhouse.core.objectives.step_loss import Loss, StepLoss
from stillhouse.kernels.decode.attention_torch import DecodeRows
from stillhouse.kernels.decode.draw_torch import SamplingParams
from stillhouse.kernels.deltanet import ops
from stillhouse.kernels.deltanet.rule_torch import RuleInputs
from stillhouse.kernels.head.divergence import DistillationOptions
from stillhouse.parallel.dispatch import plan_dispatch
from stillhouse.parallel.groups import split_evenly
from stillhouse.parallel.mesh import Mesh
from stillhouse.parallel.zero.buffers import GradientBuffers
from stillhouse.tools.benchmarks.harness import Options, Row, Rows, Work
from stillhouse.tools.benchmarks.models import bare_model
from stillhouse.tools.benchmarks.op_counter import OpCounter

DEVICES = ["cpu"]  # the host is all that runs
DOCUMENTS = 4  # in the micro-batch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="qwen3-1.7b", help="a named size, hub id or folder; no weights are read")
    parser.add_argument("--tokens", type=int, default=8192, help="in the micro-batch")
    parser.add_argument("--rows", type=int, default=64, help="decoded at once")
    parser.add_argument("--new-tokens", type=int, default=256, help="for each row")


def meta_model(name: str, lora_rank: int = 0) -> Transformer:
    """Returns a model on the meta device, in bf16, with attention as one fused kernel."""
    model = bare_model(name, Mesh(torch.device("meta")), lora_rank)
    model.attention_path = "triton"
    return model


def _count_passes(forward: Callable[[], list[Tensor]], inputs: list[Tensor], tokens: int) -> Row:
    """Counts `forward`, and then backward from its results to `inputs` and the weights."""
    results: list[Tensor] = []
    counter = OpCounter()
    forward_counts = counter.count(lambda: results.extend(forward()))
    grads = [torch.empty_like(result) for result in results]
    backward_counts = counter.count(lambda: torch.autograd.grad(results, inputs, grads))
    return {
        "kernels": forward_counts.kernels + backward_counts.kernels,
        "forward_bytes_per_token": forward_counts.moved_bytes // tokens,
        "backward_bytes_per_token": backward_counts.moved_bytes // tokens,
        "bytes_per_token": (forward_counts.moved_bytes + backward_counts.moved_bytes) // tokens,
        "host_syncs": forward_counts.syncs + backward_counts.syncs,
    }


def training_context(model: Transformer, tokens: int) -> ForwardContext:
    """Returns the context of one document, for which both router losses are taken."""
    routing = Routing.of([np.arange(tokens)], np.ones(1), range(tokens), model.mesh, balance_scale=1.0, z_scale=1.0)
    return ForwardContext(
        pack=replace(pack_documents([tokens], model.mesh), routing=routing),
        rope_tables={},
        attend=PATHS[model.attention_path],
        saved_tensors=SavedTensors(),
        kernels=model.kernels,
    )


def expert_rows(name: str, model: Transformer, tokens: int) -> Rows:
    """Yields a row for each part of the first layer with experts, if the model on the meta device has one."""
    blocks = (layer.feed_forward for layer in model.chunks[0].layers)
    mixture = next((block for block in blocks if isinstance(block, MixtureOfExperts)), None)
    if mixture is None:
        return
    spec = mixture.spec
    empty = partial(torch.empty, device=model.mesh.device, dtype=model.dtype, requires_grad=True)
    x = empty(tokens, model.spec.hidden)
    chosen = empty(tokens, spec.per_token, dtype=torch.int64, requires_grad=False)
    weights = empty(tokens, spec.per_token, dtype=torch.float32)
    ends = empty(spec.count, dtype=torch.int32, requires_grad=False)
    rows = empty(tokens * spec.per_token, model.spec.hidden)
    features = empty(tokens * spec.per_token, spec.width)
    context = training_context(model, tokens)

    def route() -> list[Tensor]:
        return [mixture.router(x, context).weights]

    def dispatch_and_combine() -> list[Tensor]:
        plan = plan_dispatch(mixture.dispatch, chosen, weights, spec.count, model.mesh.ep, waves=1)
        plan.send_back(0, plan.receive(0, x))
        return [plan.combine()]

    def project() -> list[Tensor]:
        gate_up = [projection(rows, ends, context.pack.mode) for projection in mixture.experts.gate_up]
        return [*gate_up, mixture.experts.down(features, ends, context.pack.mode)]

    case = f"{name}: a layer's experts, outside their matmuls"
    yield {"case": case, "name": "router", **_count_passes(route, [x], tokens)}
    yield {"case": case, "name": "dispatch and combine", **_count_passes(dispatch_and_combine, [x, weights], tokens)}
    yield {"case": case, "name": "projections and biases", **_count_passes(project, [rows, features], tokens)}


def deltanet_rows(name: str, model: Transformer, tokens: int, rows: int) -> Rows:
    """Yields rows for the first DeltaNet layer, if the model on the meta device has one."""
    mixers = (layer.mixer for layer in model.chunks[0].layers)
    mixer = next((mixer for mixer in mixers if isinstance(mixer, DeltaNet)), None)
    if mixer is None:
        return
    spec = mixer.spec
    context = training_context(model, tokens)
    documents = context.pack
    backend = model.kernels.backend
    empty = partial(torch.empty, device=model.mesh.device, dtype=model.dtype, requires_grad=True)
    qkv_widths = mixer.local_widths[:3]
    qkv = empty(tokens, sum(qkv_widths))
    weight = empty(sum(qkv_widths), spec.conv_width)
    rule_inputs = RuleInputs(
        q=empty(tokens, spec.key_heads, spec.key_dim),
        k=empty(tokens, spec.key_heads, spec.key_dim),
        v=empty(tokens, spec.value_heads, spec.value_dim),
        log_decay=empty(tokens, spec.value_heads, dtype=torch.float32),
        beta_logit=empty(tokens, spec.value_heads, dtype=torch.float32),
    )
    projected = empty(tokens, sum(mixer.local_widths))

    def convolve() -> list[Tensor]:
        return list(ops.split_and_convolve(qkv, weight, qkv_widths, documents, backend))

    def recur() -> list[Tensor]:
        return [ops.delta_rule(rule_inputs, documents, backend)]

    def mix() -> list[Tensor]:
        return [mixer.mix(context, projected)]

    case = f"{name}: a DeltaNet mixer in training, between its projections"
    yield {"case": case, "name": "convolution", **_count_passes(convolve, [qkv, weight], tokens)}
    yield {"case": case, "name": "delta rule", **_count_passes(recur, list(rule_inputs), tokens)}
    yield {"case": case, "name": "whole mixer", **_count_passes(mix, [projected], tokens)}
    case = f"{name}: a DeltaNet mixer in a decode step of {rows} rows, between its projections"
    yield {"case": case, "name": "whole mixer", **_count_deltanet_decoding(mixer, model, rows)}


@torch.no_grad()
def _count_deltanet_decoding(mixer: DeltaNet, model: Transformer, rows: int) -> Row:
    """Counts a decode step. `state_moves` is all that the mixer moves, over the size of the recurrent states."""
    projected = torch.empty(rows, sum(mixer.local_widths), device=model.mesh.device, dtype=model.dtype)
    states = mixer.empty_state(projected, slots=2 * rows, pages=0)
    _, recurrent_state = states
    indices = torch.arange(rows, device=model.mesh.device)
    context = training_context(model, rows)
    decode_rows = DecodeRows(page_table=indices[:, None], slots=indices, positions=indices, longest=rows)
    context.pack.cache = Decode({mixer.layer: states}, decode_rows)
    counts = OpCounter().count(lambda: mixer.mix(context, projected))
    state_moves = counts.moved_bytes / recurrent_state[:rows].nbytes
    return {"kernels": counts.kernels, "state_moves": state_moves, "host_syncs": counts.syncs}


def micro_batch_work(model: Transformer, tokens: int) -> Work:
    """Returns a function that runs forward, the head and backward, with every token a target."""
    pack = pack_documents([len(part) for part in split_evenly(tokens, min(tokens, DOCUMENTS))], model.mesh)
    rows = to_mesh_device(np.arange(tokens), model.mesh)
    batch = MicroBatch([], pack, ids=rows, target_rows=rows, labels=rows, target_counts=[tokens], step_indices=[0])
    objective = Objective(model, [cross_entropy_term(1.0)], DistillationOptions())
    loss = StepLoss(Loss(objective), [LossBatch(batch)], Counts.of_one_sample(targets=tokens))
    no_buffers = GradientBuffers([], model.mesh, model.dtype)  # clearing them is the step's work
    return lambda: forward_backward(model, no_buffers, loss.micro_batches, loss.backward)


def _sampling_work(model: Transformer, params: SamplingParams, rows: int, new_tokens: int) -> Work:
    """Returns a function that runs `new_tokens` decode steps: one-token prompts need no prefill, and no row stops."""
    decoder = Decoder(model, DecoderLimits(rows, new_tokens, new_tokens, cache_bytes=2**60, prefill_tokens=1))
    requests = [Request([1], new_tokens, [(row,)]) for row in range(rows)]
    return lambda: sample(decoder, requests, Sampling(params))


def _count(work: Work, repeats: int, per: int = 1) -> Row:
    """Returns a later call's counts, divided by `per`. The first call warms up. Captures count for a whole call."""
    counter = OpCounter()
    first, *later = (counter.count(work) for _ in range(1 + repeats))
    return {
        "kernels": later[0].kernels / per,
        "host_launches": later[0].host_launches / per,
        "outside_matmuls_bytes": later[0].moved_bytes // per,
        "host_syncs": later[0].syncs / per,
        "first_call_captures": first.captures,
        "later_call_captures": later[0].captures,
        "host_milliseconds": 1000 * min(counts.host_seconds for counts in later) / per,
    }


def run(options: Options) -> Rows:
    full = meta_model(options.model)
    adapted = meta_model(options.model, lora_rank=16)
    case = f"{options.model}: a training micro-batch of {options.tokens} tokens"
    for name, model in {"fine-tuning": full, "LoRA": adapted}.items():
        yield {"case": case, "name": name, **_count(micro_batch_work(model, options.tokens), options.repeats)}

    case = f"{options.model}: a decode step of {options.rows} rows"
    for name, model, top_p in (("temperature 1", full, 1.0), ("top-p 0.9", full, 0.9), ("LoRA", adapted, 1.0)):
        work = _sampling_work(model, SamplingParams(top_p=top_p), options.rows, options.new_tokens)
        yield {"case": case, "name": name, **_count(work, options.repeats, per=options.new_tokens)}
    yield from expert_rows(options.model, full, options.tokens)
    yield from deltanet_rows(options.model, full, options.tokens, options.rows)
