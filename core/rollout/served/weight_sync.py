"""Loads each version into a vLLM server, and checks that the server samples from it, which status 200 does not show.

A version is a folder that both sides see, with full weights or an adapter. After each update the server continues one
fixed prompt, and the trainer's own model scores that continuation. The server has to *sample* it, since scoring
bypasses the prefix cache, and the prompt stays the same so that a stale cache would be hit.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike

from stillhouse.core.inference.rollout_engine import Completion, Request, Sampling
from stillhouse.core.inference.served.client import BadReply, RefusedError, ServerClient, ServerError
from stillhouse.core.inference.served.sampling import ServedSampler
from stillhouse.core.utils.logging import log
from stillhouse.kernels.decode.draw_torch import SamplingParams

SHARED_FOLDER = "The server must see run.dir under the same path"
NOT_UPDATED = "accepted the new weights, but does not sample from them"

PROBE_TOKENS = 24
PROBE_LENGTH = 296  # with its prompt, which then fills two of the prefix cache's blocks even where they hold 128 tokens
# Gaps are in nats. These are what rounding may explain, by the run's precision.
ROUNDING_GAPS = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.1}
LARGEST_FIRST_GAP = 0.25  # the server may have a lower precision than the run
LARGEST_QUANTIZED_GAP = 1.0  # the server has the base as it is, and the run has it quantized
GAP_GROWTH = 4  # how many times its first size the gap may become
SMALLEST_MOVE = 1e-5


def _read_reset(reply: bytes) -> None:
    if reply and json.loads(reply).get("success") is False:
        raise BadReply("the prefix cache is still in use")


@dataclass(frozen=True)
class WeightsLoader:
    """Replaces the served model's own weights."""

    client: ServerClient
    model: str

    def resume(self) -> None:
        """Unpauses the server. A run calls this at its start too, since a killed one may have left it paused."""
        try:
            self.client.request(f"{self.client.address.root}/resume", None, bytes)
        except RefusedError as error:
            if error.status != 404:
                raise
            raise RefusedError(
                f"{self.client.name} takes no new weights. Start vLLM with VLLM_SERVER_DEV_MODE=1, on a private network"
            ) from None

    def load(self, folder: Path) -> str:
        """Loads a version, and returns the name that the server has for it."""
        client = self.client
        root = client.address.root
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        client.request(f"{root}/pause?mode=wait", None, bytes)  # by default it would cut running requests short
        try:
            client.request(f"{root}/collective_rpc", reload, bytes)
            client.request(f"{root}/reset_prefix_cache", None, _read_reset)
        except ServerError as error:
            with suppress(ServerError):
                self.resume()
            raise ServerError(f"{error}. It was asked to load {folder}. {SHARED_FOLDER}") from None
        self.resume()
        return self.model

    def unload(self, folder: Path) -> None:
        """The server keeps the weights, and needs the files no longer."""


@dataclass(frozen=True)
class AdapterLoader:
    """Loads each version as an adapter with a new name, since vLLM reuses its prefix cache under a known one."""

    client: ServerClient

    def load(self, folder: Path) -> str:
        body = {"lora_name": folder.name, "lora_path": str(folder)}
        try:
            self.client.request(f"{self.client.address.api}/load_lora_adapter", body, bytes)
        except RefusedError as error:
            if "already been loaded" in error.reason:  # by an attempt whose reply was lost
                return folder.name
            if error.status in (401, 403):
                raise
            raise RefusedError(
                f"{error}. Start vLLM with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora, and a --max-lora-rank "
                f"of at least model.lora.rank. {SHARED_FOLDER}"
            ) from None
        return folder.name

    def unload(self, folder: Path) -> None:
        with suppress(RefusedError):  # an attempt whose reply was lost has done it
            self.client.request(f"{self.client.address.api}/unload_lora_adapter", {"lora_name": folder.name}, bytes)


Loader = WeightsLoader | AdapterLoader


def _median_gap(first: ArrayLike, second: ArrayLike) -> float:
    return float(np.median(np.abs(np.subtract(first, second))))


@dataclass
class WeightSyncCheck:
    """Compares the server's log-probabilities with the trainer's. Only the first rank has one."""

    sampler: ServedSampler
    probe: Request
    rounding_gap: float
    largest_first_gap: float
    has_experts: bool
    _allowed_gap: float | None = None
    _last: tuple[Completion, np.ndarray] | None = None  # the probe's answer, and the trainer's scores of it

    def _gap(self, first: ArrayLike, second: ArrayLike) -> float:
        """Returns the root mean square of the differences, since a stale head may show in only a few tokens."""
        if self.has_experts:  # rounding alone can route a token to another expert, which shows in the same way
            return _median_gap(first, second)
        return float(np.sqrt(np.mean(np.square(np.subtract(first, second)))))

    def _first_logprob(self, params: SamplingParams) -> float:
        request = Request(self.probe.prompt, 1, self.probe.seeds)
        return self.sampler.complete(request, Sampling(params))[0].logprobs[0]

    def check_logprob_mode(self, params: SamplingParams) -> None:
        """Refuses a server whose log-probabilities are not those after the temperature and before top-k or top-p."""
        is_tempered = params.temperature not in (0, 1)
        is_truncated = params.temperature > 0 and (params.top_k > 0 or params.top_p < 1)
        if not is_tempered and not is_truncated:
            return
        # Both requests give the likeliest token. If the settings reach its log-probability, the second is near 0.
        plain = self._first_logprob(SamplingParams(temperature=0))
        sharpened = self._first_logprob(SamplingParams(temperature=0.25, top_k=1))
        applies_settings = sharpened > 0.8 * plain
        name = self.sampler.client.name
        if is_tempered and not applies_settings:
            raise RefusedError(
                f"{name} gives log-probabilities that ignore rollout.temperature={params.temperature:g}. "
                "Start it with --logprobs-mode processed_logprobs, or set rollout.temperature=1"
            )
        if is_truncated and applies_settings:
            raise RefusedError(
                f"{name} gives log-probabilities after top-k and top-p, and the loss needs them before. "
                "Start it without --logprobs-mode, or unset rollout.top_k and rollout.top_p"
            )

    def sample(self) -> Completion:
        """Samples the probe at temperature 1 and from all tokens, where every mode of the server agrees."""
        return self.sampler.complete(self.probe, Sampling(), ignore_eos=True)[0]

    def check_update(self, served: Completion, own_logprobs: np.ndarray, weights_changed: bool) -> None:
        name = self.sampler.client.name
        gap = self._gap(served.logprobs, own_logprobs)
        if self._allowed_gap is None:
            # The first version shows how far the two engines' arithmetic is apart.
            self._check_first_gap(_median_gap(served.logprobs, own_logprobs))
            self._allowed_gap = max(self.rounding_gap, GAP_GROWTH * gap)
        if gap > self._allowed_gap:
            raise ServerError(
                f"{name} {NOT_UPDATED}: its log-probabilities are {gap:.2g} from the trainer's, where rounding "
                f"explains {self._allowed_gap:.2g}. It may have kept its old head, a layer or its prefix cache"
            )
        # A small update hides within the rounding, but it still changes the last digits of what the server computes.
        last_served, last_own = self._last or (None, own_logprobs)
        if served == last_served and weights_changed and _median_gap(own_logprobs, last_own) > SMALLEST_MOVE:
            raise ServerError(f"{name} {NOT_UPDATED}: it answers exactly as it did before. See its log")
        self._last = served, own_logprobs

    def _check_first_gap(self, first_gap: float) -> None:
        name = self.sampler.client.name
        if not first_gap <= self.largest_first_gap:
            raise RefusedError(
                f"{name} does not sample from the weights that it was sent: its log-probabilities are {first_gap:.2g} "
                "from the trainer's. Start it anew on model.path, and see its log for weights that it did not load"
            )
        if first_gap > self.rounding_gap:
            log.warning(
                "%s differs from the trainer by %.2g in log-probability, which is more than run.precision explains. "
                "Unless the two have other precisions, start it anew on model.path",
                name,
                first_gap,
            )

    def check_kept(self) -> None:
        """Checks after sampling that the server was not restarted, which would have restored its original weights."""
        assert self._last is not None and self._allowed_gap is not None
        served, own_logprobs = self._last
        scores = self.sampler.score([*self.probe.prompt, *served.ids])[-len(served.ids) :]
        if self._gap(scores, own_logprobs) > self._allowed_gap:
            raise ServerError(
                f"{self.sampler.client.name} no longer has the weights that it was sent: it was restarted, or another "
                "run or actor has sent it its own. Give each a server to itself, and run the same command again"
            )
