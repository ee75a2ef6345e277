"""A `RolloutEngine` that samples on a vLLM server, and keeps that server at the weights of a model on these ranks."""

import secrets
import shutil
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

import numpy as np
import torch

from stillhouse.core.checkpoint.hf.convert import export_snapshot
from stillhouse.core.checkpoint.hf.pretrained import load_weights
from stillhouse.core.checkpoint.publishing import Files
from stillhouse.core.checkpoint.rounding import Precision
from stillhouse.core.checkpoint.tensors import Snapshot, Tensors
from stillhouse.core.data.packing import MicroBatcher
from stillhouse.core.data.rows.types import NO_TARGET
from stillhouse.core.data.sample import Sample, Selection
from stillhouse.core.inference.rollout_engine import Completion, Generations, NextTurn, Request, Sampling
from stillhouse.core.inference.served.client import ServerError
from stillhouse.core.inference.served.sampling import ServedSampler
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.objectives.objective import label_logprobs
from stillhouse.core.rollout.served.weight_sync import Loader, WeightSyncCheck
from stillhouse.core.training.state import weight_views
from stillhouse.core.utils.errors import on_main_rank
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Mesh

T = TypeVar("T")

REQUESTS_AT_ONCE = 256  # each is a prompt with all its samples


@dataclass
class RolloutServer:
    """Loads versions into the server, and samples there. Only the first rank has one."""

    sampler: ServedSampler
    loader: Loader
    sync_check: WeightSyncCheck
    versions_folder: Path
    folder: Path | None = None  # of the version that is loaded

    def new_folder(self) -> Path:
        # The name is also an adapter's on the server, where no run or actor may ever have used it before.
        return self.versions_folder / f"stillhouse-{secrets.token_hex(8)}"

    def load(self, folder: Path) -> tuple[Sequence[int], Completion]:
        """Replaces the server's version, and returns the probe with its answer."""
        previous = self.folder
        self.folder = folder
        try:
            self.sampler.model = self.loader.load(folder)
        finally:
            self._remove(previous)
        return self.sync_check.probe.prompt, self.sync_check.sample()

    def _remove(self, folder: Path | None) -> None:
        if folder is not None:
            with suppress(ServerError):
                self.loader.unload(folder)
            shutil.rmtree(folder, ignore_errors=True)

    def sample(self, requests: Sequence[Request], settings: Sampling) -> list[list[Completion]]:
        complete = partial(self.sampler.complete, settings=settings)
        groups = []
        for completions in self.sampler.client.in_parallel(complete, requests, REQUESTS_AT_ONCE):
            groups.append(completions)
            for completion in completions:
                settings.on_tokens(completion.ids)
        self.sync_check.check_kept()
        return groups

    def play(self, first_turns: Sequence[Request], next_turn: NextTurn, settings: Sampling) -> int:
        """Returns the most tokens sampled in one episode. The server's prefix cache holds the earlier turns."""

        def play_one(index: int) -> int:
            request: Request | None = first_turns[index]
            sampled = 0
            while request is not None:
                (completion,) = self.sampler.complete(request, settings)
                settings.on_tokens(completion.ids)
                sampled += len(completion.ids)
                request = next_turn(index, completion).result()
            return sampled

        longest = max(self.sampler.client.in_parallel(play_one, range(len(first_turns)), REQUESTS_AT_ONCE))
        self.sync_check.check_kept()
        return longest

    def close(self) -> None:
        self._remove(self.folder)
        self.folder = None
        self.sampler.client.close()


def _snapshot(model: Transformer) -> Snapshot:
    """Returns this rank's share of a version. A tied head gets its own name too, or vLLM would keep the old one."""
    snapshot = [(box, view.detach().cpu().contiguous()) for box, view in weight_views(model, lambda weight: True)]
    for alias, name in model.spec.aliases.items():
        snapshot += [(replace(box, name=alias), values) for box, values in snapshot if box.name == name]
    return snapshot


def _checksum(snapshot: Snapshot) -> int:
    checksum = 0
    for _, values in snapshot:
        checksum = zlib.crc32(values.view(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


@dataclass
class ServedEngine:
    """Samples on a server. `model` supplies each version, and checks the server's log-probabilities."""

    model: Transformer
    batcher: MicroBatcher
    is_trained: bool  # `model` then changes between any two calls, and not only by `update_weights`
    server: RolloutServer | None  # on the first rank
    model_files: Files
    _is_sent: bool = False
    _checksums: list[int] = field(default_factory=list)  # of the last version, by rank

    @property
    def mesh(self) -> Mesh:
        return self.model.mesh

    def update_weights(self, weights: Tensors) -> None:
        load_weights(self.model, weights)
        self._is_sent = False

    def generate(self, requests: Sequence[Request], settings: Sampling) -> Generations:
        self._prepare_server(settings)
        completions = self._on_server(lambda server: server.sample(requests, settings))
        # The server does not tell its decode steps. No batch can take fewer than its longest answer.
        return Generations(completions, max(len(completion.ids) for group in completions for completion in group))

    def local_prompts(self, count: int) -> range:
        return range(count if self.mesh.is_main else 0)

    def play(self, first_turns: Sequence[Request], next_turn: NextTurn, longest: int, settings: Sampling) -> int:
        self._prepare_server(settings)
        return self._on_server(lambda server: server.play(first_turns, next_turn, settings))

    def _prepare_server(self, settings: Sampling) -> None:
        assert settings.mode.adapters, "a server cannot switch its adapter off"
        if self.is_trained or not self._is_sent:
            self._send_version()

    def _on_server(self, work: Callable[[RolloutServer], T]) -> T:
        return on_main_rank(self.mesh.host, lambda: work(cast(RolloutServer, self.server)))

    def _send_version(self) -> None:
        host = self.mesh.host
        folder = self._on_server(RolloutServer.new_folder)
        snapshot = _snapshot(self.model)
        checksums = gather_objects(_checksum(snapshot), host)
        export_snapshot(snapshot, folder, self.model.spec, {}, self.model_files, self.model.dtype, Precision(), host)
        prompt, served = self._on_server(lambda server: server.load(folder))
        own = self._own_logprobs(prompt, served.ids)
        self._on_server(lambda server: server.sync_check.check_update(served, own, checksums != self._checksums))
        self._checksums = checksums
        self._is_sent = True

    def _own_logprobs(self, prompt: Sequence[int], answer: list[int]) -> np.ndarray:
        """Returns the model's log-probabilities of an answer's tokens, on every rank."""
        sample = Sample(np.array([*prompt, *answer]), np.array([NO_TARGET] * len(prompt) + answer))
        batches = self.batcher.micro_batches(*Selection.of([sample]))
        local = [rows.cpu().numpy() for rows in label_logprobs(self.model, batches, temperature=1.0)]
        return next(rows for found in gather_objects(local, self.mesh.host) for rows in found if len(rows))

    def release(self) -> None:
        if self.server is not None:
            self.server.close()
