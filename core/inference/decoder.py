"""The sampler's work on the device: a cache of slots, prefills into it, and decode steps."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.data.packing import pack
from stillhouse.core.device import Replayer
from stillhouse.core.errors import UserError
from stillhouse.core.inference.choosing import Choice, choose, whole_logits
from stillhouse.core.logs import format_bytes
from stillhouse.core.model.batch import MicroBatch, pack_documents, pack_ids, place
from stillhouse.core.model.cache import CacheView
from stillhouse.core.model.pack import Image, Pack
from stillhouse.core.model.passes import forward_only
from stillhouse.core.model.transformer import Transformer
from stillhouse.parallel.collectives import broadcast, gather_objects, gather_rows
from stillhouse.parallel.dropout import Mode

GRAPHED_DEVICES = ("cuda",)
SPAN_STEP = 256  # where steps are graphed, they look at a multiple of this many places
LENGTH_STEP = 16  # fused attention wants its mask's rows aligned

Document = tuple[np.ndarray, Sequence[Image]]


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def can_graph(model: Transformer) -> bool:
    """Dispatching tokens needs the host, and so do grouped products anywhere but in bf16 on sm_90 and sm_100."""
    device = model.mesh.device
    if device.type not in GRAPHED_DEVICES or model.spec.experts is None:
        return device.type in GRAPHED_DEVICES
    fused = device.type != "cuda" or (
        model.dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)
    )
    return fused and model.mesh.ep.size == 1


class Decoder:
    """Rows decode in the first slots. One more slot keeps a prompt whose other samples are still waiting."""

    def __init__(self, model: Transformer, rows: int, length: int, budget: float, mode: Mode) -> None:
        self.model, self.mode, mesh = model, mode, model.mesh
        self._multiple = mesh.tp.size if mesh.sequence_parallel else 1
        self._length = _round_up(length, LENGTH_STEP)
        shapes = model.empty_states(1, self._length, torch.device("meta")).values()
        slot_bytes = max(1, *gather_objects(sum(tensor.nbytes for state in shapes for tensor in state), mesh.host))
        affordable = (int(budget // slot_bytes) - 1) // self._multiple * self._multiple
        if affordable < 1:
            needed = format_bytes(slot_bytes * (self._multiple + 1))
            raise UserError(f"Sampling {length} tokens needs a cache of {needed}. Raise rollout.cache_gib")
        self.rows = min(rows, affordable)
        self.spare = _round_up(self.rows, self._multiple)
        self._states = model.empty_states(self.spare + 1, self._length, mesh.device)
        self._graphed = can_graph(model)
        self._replay = Replayer(self._graphed)
        # A graph reads its inputs from where they were when it was captured.
        self._inputs = torch.zeros(3, self.spare, dtype=torch.long, device=mesh.device)
        self._stream = model.stream_buffer(self.spare)
        self._counting = torch.arange(self.spare + 1, device=mesh.device)

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        if sources:
            source, target = (place(np.array(slots), self.model.mesh) for slots in (sources, targets))
            for tensor in (tensor for state in self._states.values() for tensor in state):
                tensor[target] = tensor[source]

    def most_among_peers(self, count: int) -> int:
        """Ranks that share experts must make the same passes, whether they have rows or not."""
        ep = self.model.mesh.ep
        return count if ep.size == 1 else int(gather_rows(self._counting.new_full((1,), count), ep).max())

    def prefill(
        self, documents: dict[int, Document], budget: int, read_pixels: Callable[[Image], Tensor] | None
    ) -> None:
        """`documents` by slot."""
        mesh, batches = self.model.mesh, []
        lengths = np.array([len(documents[slot][0]) if slot in documents else 0 for slot in range(self.spare)])
        packs = pack(np.flatnonzero(lengths).tolist(), lengths, budget)
        for slots in packs + [[]] * (self.most_among_peers(len(packs)) - len(packs)):
            packed = pack_documents(lengths[slots].tolist(), mesh, [documents[slot][1] for slot in slots], read_pixels)
            by_token, owners = place(np.repeat(slots, lengths[slots]), mesh), place(np.array(slots), mesh)
            packed.mode = self.mode
            packed.cache = CacheView(self._states, by_token, packed.positions[: len(by_token)], owners=owners)
            ids = pack_ids([documents[slot][0] for slot in slots], packed, mesh)
            batches.append(MicroBatch(slots, packed, ids, self._counting[:0]))
        forward_only(self.model, batches, lambda batch, hidden: None)

    def _shape(self, count: int, last_place: int) -> tuple[int, int]:
        """Rows and span. Few distinct shapes mean few graphs; without graphs, padding would only cost."""
        if not self._graphed:
            return _round_up(count, self._multiple), last_place + 1
        rows = _round_up(2 ** (count - 1).bit_length(), self._multiple)
        return min(rows, self.spare), min(_round_up(last_place + 1, SPAN_STEP), self._length)

    def step(
        self, inputs: list[tuple[int, int, int]], uniforms: list[float], choice: Choice
    ) -> tuple[list[int], list[float]]:
        """Takes a token, its place and its rope position for each slot. Returns new tokens and log-probabilities."""
        model, mesh, count = self.model, self.model.mesh, len(inputs)
        rows, span = self._shape(max(count, 1), max((own[1] for own in inputs), default=0))
        self._inputs[:, :rows] = place(np.array(inputs + [(0, 0, 0)] * (rows - count)).T, mesh)
        ids, positions, coordinates = self._inputs[:, :rows]
        packed = Pack([1] * rows, positions, self._counting[: rows + 1], coordinates=coordinates, mode=self.mode)
        result = torch.empty(2, count, dtype=torch.float64, device=mesh.device)

        def forward(chunk: int, x: Tensor, packed: Pack) -> Tensor:
            x = x if chunk == 0 else self._stream[: len(x)].copy_(x)

            def work() -> Tensor:
                cache = CacheView(self._states, self._counting[:rows], positions, span)
                return model.forward(chunk, x, replace(packed, cache=cache))

            return self._replay((chunk, rows, span), work)

        def pick(batch: MicroBatch, hidden: Tensor) -> None:
            draws = place(np.array(uniforms), mesh, torch.float64)
            result[0], result[1] = choose(whole_logits(hidden, model.vocab()), draws, choice)
            broadcast(result, mesh.tp)  # a GPU's cumulative sum is not promised to round alike twice

        forward_only(model, [MicroBatch([], packed, ids, self._counting[:count])], pick, forward)
        chosen, logprobs = broadcast(result, mesh.pp, -1).tolist()
        return list(map(int, chosen)), logprobs
