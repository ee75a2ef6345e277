"""Batched decoding on the training model's own weights. A finished row gives its slot to a waiting sample."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from stillhouse.core.errors import DivergedError
from stillhouse.core.inference.choosing import Choice
from stillhouse.core.inference.decoder import Decoder
from stillhouse.core.model.batch import image_coordinates
from stillhouse.core.model.pack import Image
from stillhouse.core.model.transformer import Transformer
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.dropout import Mode


@dataclass(frozen=True)
class Sampling:
    choice: Choice = field(default_factory=Choice)
    stop_ids: frozenset[int] = frozenset()
    max_batch: int = 256
    cache_bytes: float = 2**32
    prefill_tokens: int = 2048
    adapters: bool = True
    read_pixels: Callable[[Image], torch.Tensor] | None = None


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    seeds: Sequence[tuple[int, ...]]  # one for each sample
    images: Sequence[Image] = ()

    @cached_property
    def lag(self) -> int:
        """How far rope's position is behind the place, after the images."""
        return len(self.prompt) - 1 - int(image_coordinates(len(self.prompt), self.images)[0, -1])


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)  # with the stop token, if one came
    logprobs: list[float] = field(default_factory=list)
    truncated: bool = False


@dataclass(frozen=True)
class _Row:
    request: Request
    completion: Completion
    draws: np.random.RandomState


def _admit(
    decoder: Decoder, rows: list[_Row], waiting: deque[_Row], held: Request | None, settings: Sampling
) -> Request | None:
    """Fills the free slots. `held` is the request whose prompt is in the spare slot; so is the result."""
    slots, documents, copies = {id(held): decoder.spare}, {}, {}
    while waiting and len(rows) < decoder.rows:
        request = waiting[0].request
        if id(request) in slots:
            copies[len(rows)] = slots[id(request)]
        else:  # the last token is left to the first decode step, so a prefill need give no logits
            slots[id(request)] = len(rows)
            documents[len(rows)] = (np.array(request.prompt[:-1], np.int64), request.images)
        rows.append(waiting.popleft())
    if waiting and waiting[0].request is not held and id(waiting[0].request) in slots:
        held = waiting[0].request
        copies[decoder.spare] = slots[id(held)]
    decoder.prefill(documents, settings.prefill_tokens, settings.read_pixels)
    decoder.copy(list(copies.values()), list(copies))
    return held


def _decode(decoder: Decoder, rows: list[_Row], settings: Sampling) -> None:
    """One token for each row. The rows that go on are then moved into the first slots."""
    places = ((row, len(row.request.prompt) + len(row.completion.ids) - 1) for row in rows)
    inputs = [((row.completion.ids or row.request.prompt)[-1], place, place - row.request.lag) for row, place in places]
    results = decoder.step(inputs, [row.draws.random_sample() for row in rows], settings.choice)
    going = []
    for row, token, logprob in zip(rows, *results, strict=True):
        done = row.completion
        done.ids.append(token)
        done.logprobs.append(logprob)
        done.truncated = token not in settings.stop_ids and len(done.ids) == row.request.max_new_tokens
        going.append(token not in settings.stop_ids and not done.truncated and not math.isnan(logprob))
    holes = [slot for slot in range(sum(going)) if not going[slot]]
    movers = [slot for slot in range(sum(going), len(rows)) if going[slot]]
    decoder.copy(movers, holes)
    for hole, mover in zip(holes, movers, strict=True):
        rows[hole] = rows[mover]
    del rows[sum(going) :]


@torch.no_grad()
def sample(model: Transformer, requests: Sequence[Request], settings: Sampling) -> tuple[list[list[Completion]], int]:
    """Every rank gives all requests and gets all completions, and the number of decode steps that they took."""
    mesh = model.mesh
    own = {
        index: [Completion() for _ in requests[index].seeds]
        for index in range(mesh.dp.index, len(requests), mesh.dp.size)
    }
    waiting = deque(
        _Row(requests[index], completion, np.random.RandomState(seed))
        for index, completions in own.items()
        for completion, seed in zip(completions, requests[index].seeds, strict=True)
    )
    length = max(len(request.prompt) + request.max_new_tokens - 1 for request in requests)
    most = max(1, min(len(waiting), settings.max_batch))
    decoder = Decoder(model, most, length, settings.cache_bytes, Mode(adapters=settings.adapters))
    rows: list[_Row] = []
    held, steps = None, 0
    while needs := decoder.most_among_peers(2 if waiting and len(rows) < decoder.rows else bool(rows)):
        if needs == 2:  # a prefill, and not only a decode step
            held = _admit(decoder, rows, waiting, held, settings)
        steps += bool(rows)
        _decode(decoder, rows, settings)
    speaks = mesh.tp.index == mesh.pp.index == 0
    shares = gather_objects((own, steps) if speaks else ({}, 0), mesh.host)
    merged = {index: completions for share, _ in shares for index, completions in share.items()}
    if any(math.isnan(done.logprobs[-1]) for completions in merged.values() for done in completions):
        raise DivergedError("The model gave NaN while sampling. Use bf16 or fp32, or check the checkpoint for NaN")
    return [merged[index] for index in range(len(requests))], sum(count for _, count in shares)
