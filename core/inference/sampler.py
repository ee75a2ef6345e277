"""The built-in sampler, which decodes on the training model's own weights. It shares the work out among the ranks.

Each data-parallel rank decodes a share of the samples. So does each context-parallel rank, since it has the same
weights and a decode step has no tokens to split.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from stillhouse.core.checkpoint.hf.pretrained import load_weights
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.inference.decoder import Decoder
from stillhouse.core.inference.rollout_engine import Completion, Generations, NextTurn, Request, Sampling
from stillhouse.core.inference.scheduler import SampleId, Scheduler
from stillhouse.core.inference.turn_scheduler import TurnScheduler
from stillhouse.core.utils.errors import DivergedError
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.groups import Group
from stillhouse.parallel.init import without_timeout
from stillhouse.parallel.mesh import Mesh


def share_samples(requests: Sequence[Request], dp: Group) -> list[SampleId]:
    """Returns this data-parallel rank's share. A prompt's samples stay together if they can, to share its prefill."""
    # Neighbouring prompts are often alike in the length of their answers, so they are dealt to different ranks.
    dealt = sorted(range(len(requests)), key=lambda index: index % dp.size)
    samples = [SampleId(index, number) for index in dealt for number in range(len(requests[index].seeds))]
    return [samples[index] for index in dp.share(len(samples))]


def _is_speaker(mesh: Mesh) -> bool:
    """All ranks of a replica decode the same rows, so one speaks for them."""
    return mesh.tp.index == 0 and mesh.pp.index == 0


def _run(scheduler: Scheduler, mesh: Mesh) -> int:
    """Runs this rank's scheduler, and returns the decode steps of all replicas."""
    with without_timeout(mesh.host):  # one replica's answers may be far longer than the others'
        scheduler.run()
    by_rank = gather_objects((scheduler.steps if _is_speaker(mesh) else 0, scheduler.has_diverged), mesh.host)
    if any(has_diverged for _, has_diverged in by_rank):
        raise DivergedError("The model gave NaN while sampling. Use bf16 or fp32, or check the checkpoint for NaN")
    return sum(steps for steps, _ in by_rank)


@torch.no_grad()
def sample(decoder: Decoder, requests: Sequence[Request], settings: Sampling) -> Generations:
    """Returns each request's completions. Every rank gives all requests, and gets all completions."""
    mesh = decoder.model.mesh
    longest = max(request.prefilled + request.max_new_tokens for request in requests)
    with decoder.session(longest, settings.stop_ids) as cache:
        scheduler = Scheduler(decoder, cache, requests, share_samples(requests, mesh.dp_cp), settings)
        steps = _run(scheduler, mesh)
    completions: dict[SampleId, Completion] = {}
    for of_rank in gather_objects(scheduler.completions if _is_speaker(mesh) else {}, mesh.host):
        completions.update(of_rank)
    by_request = [
        [completions[SampleId(index, number)] for number in range(len(request.seeds))]
        for index, request in enumerate(requests)
    ]
    return Generations(by_request, steps)


@dataclass(frozen=True)
class LocalEngine:
    """Serves the built-in sampler as a `RolloutEngine`. A model that is being trained needs no `update_weights`."""

    decoder: Decoder

    @property
    def mesh(self) -> Mesh:
        return self.decoder.model.mesh

    def update_weights(self, weights: Tensors) -> None:
        load_weights(self.decoder.model, weights)

    def generate(self, requests: Sequence[Request], settings: Sampling) -> Generations:
        return sample(self.decoder, requests, settings)

    def local_prompts(self, count: int) -> range:
        return self.mesh.dp_cp.share(count) if _is_speaker(self.mesh) else range(0)

    @torch.no_grad()
    def play(self, first_turns: Sequence[Request], next_turn: NextTurn, longest: int, settings: Sampling) -> int:
        replica = self.mesh.sampler_host()
        first_turns = gather_objects(first_turns, replica)[0]
        with self.decoder.session(longest - 1, settings.stop_ids) as cache:  # the last token never goes in
            return _run(TurnScheduler(self.decoder, cache, first_turns, next_turn, replica, settings), self.mesh)

    def release(self) -> None:
        self.decoder.release()
