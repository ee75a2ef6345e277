"""Builds a run's `RolloutEngine`: the built-in sampler, or the server at `rollout.url` once that has been checked."""

import hashlib
import shutil
import socket
from pathlib import Path

import numpy as np

from stillhouse.core.build.engine import Engine
from stillhouse.core.build.inputs import Inputs
from stillhouse.core.build.model_files import model_files
from stillhouse.core.build.models import build_batcher
from stillhouse.core.inference.rollout_engine import Request, RolloutEngine
from stillhouse.core.inference.served.client import Address, ServedModel, ServerClient, find_model
from stillhouse.core.inference.served.sampling import ServedSampler
from stillhouse.core.rollout.served import weight_sync
from stillhouse.core.rollout.served.engine import RolloutServer, ServedEngine
from stillhouse.core.rollout.served.weight_sync import AdapterLoader, Loader, WeightsLoader
from stillhouse.core.utils.errors import UserError, on_every_rank
from stillhouse.core.utils.logging import log

PROBE_SOURCE_PROMPTS = 8


def _base_model(inputs: Inputs, client: ServerClient) -> ServedModel:
    """Returns the served model. Its name need not be the student's, since its weights are checked after each update."""
    models = [model for model in client.list_models() if not model.is_adapter]
    path = (inputs.student.base or inputs.student).name
    model = find_model(models, path)
    if model is None and len({model.root or model.name for model in models}) == 1:
        model = models[0]
    if model is None:
        raise UserError(f"{client.name} serves {client.names_of(models)}, and not {path}. Serve that model there")
    longest = inputs.sampled_length("train")
    if model.context is not None and model.context < longest:
        raise UserError(
            f"{client.name} has a context of {model.context} tokens, and a prompt with its answer may have {longest}. "
            f"Start it with --max-model-len {longest}, or lower rollout.max_new_tokens or model.max_seq_len"
        )
    return model


def _probe(inputs: Inputs, context: int | None) -> Request:
    """Returns a prompt of shuffled tokens. No model is sure what follows, so each score depends on the weights."""
    dataset = inputs.datasets["train"]
    text_ids = np.concatenate([dataset.prompt(sample).ids for sample in range(len(dataset))[:PROBE_SOURCE_PROMPTS]])
    # The probe is no shorter than the run's prompts, so that it hits the prefix cache if they do.
    length = max(int(dataset.prompt_lengths.max()), weight_sync.PROBE_TOKENS) + weight_sync.PROBE_TOKENS
    length = min(length, weight_sync.PROBE_LENGTH)
    if context is not None:
        length = min(length, context - 1)
    new_tokens = min(weight_sync.PROBE_TOKENS, length // 2)
    prompt = np.random.default_rng(0).choice(text_ids, length - new_tokens)
    return Request(prompt.tolist(), new_tokens, seeds=[(0,)])


def _connect(inputs: Inputs) -> RolloutServer:
    config = inputs.config
    spec = inputs.student.spec
    assert config.rollout.url is not None
    if inputs.datasets["train"].has_images:
        raise UserError("rollout.url samples from text alone, and data.train has images. Unset rollout.url")
    if spec.token_rows:
        raise UserError(
            "vLLM loads no adapter with trained rows for tokens. Set 'model.lora.tokens=[]' and add no tokens, "
            "or unset rollout.url"
        )
    address = Address.of_section("rollout", config.rollout.url, config.rollout.api_key_env)
    client = ServerClient(address, config.rollout.timeout_seconds)
    model = _base_model(inputs, client)
    loader: Loader
    if spec.adapters:
        loader = AdapterLoader(client)
    else:
        loader = WeightsLoader(client, model.name)
        loader.resume()
    sampler = ServedSampler(client, model.name, banned_ids=range(inputs.scored_rows, spec.vocab))
    sync_check = weight_sync.WeightSyncCheck(
        sampler,
        _probe(inputs, model.context),
        rounding_gap=weight_sync.ROUNDING_GAPS[inputs.dtype],
        largest_first_gap=weight_sync.LARGEST_QUANTIZED_GAP if config.model.quantize else weight_sync.LARGEST_FIRST_GAP,
        has_experts=spec.experts is not None,
    )
    sync_check.check_logprob_mode(inputs.generator.sampling.params)
    form = "an adapter" if spec.adapters else "full weights"
    log.info("rollouts: from %s at %s, which is sent each version as %s", model.name, address.url, form)
    return RolloutServer(sampler, loader, sync_check, _versions_folder(inputs, address))


def _versions_folder(inputs: Inputs, address: Address) -> Path:
    """Returns the folder for this server's versions. `localhost` is another server on each machine."""
    server = hashlib.sha256(f"{socket.gethostname()} {address.root}".encode()).hexdigest()[:8]
    folder = Path(inputs.config.run.dir).expanduser().resolve() / "served" / server
    if not inputs.student.spec.adapters:  # what a killed run has left. Adapters are small, and may be another actor's
        shutil.rmtree(folder, ignore_errors=True)
    return folder


def build_rollout_engine(engine: Engine) -> RolloutEngine:
    """Returns what samples this process's rollouts from the engine's student. The caller releases it."""
    inputs = engine.inputs
    if inputs.kind.rollout_engine != "server":
        assert engine.parts.sampler is not None
        return engine.parts.sampler
    server = on_every_rank(engine.mesh.host, lambda: _connect(inputs) if engine.mesh.is_main else None)
    batcher = build_batcher(inputs, engine.model, weight_sync.PROBE_LENGTH)
    return ServedEngine(engine.model, batcher, inputs.kind.trains, server, model_files(inputs))
