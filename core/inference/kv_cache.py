"""The sampler's KV cache: a pool of one-token pages, and a table of each slot's pages.

A slot belongs to one running sample. It is a row of the page table and, in a recurrent layer, a state. Each rank holds
the keys and values of its own layers and KV heads. All ranks of one model replica hand out pages and slots alike, so
their tables agree without being sent.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from stillhouse.core.model.attention.rope import check_sampled_length
from stillhouse.core.model.batch import to_mesh_device
from stillhouse.core.model.transformer import Transformer
from stillhouse.parallel.collectives import gather_objects

PADDING_SLOT = 0  # rows that only fill a batch up write here, and to page 0
SPARE_SLOT = 1  # keeps the recurrent state of a prompt whose other samples are still waiting
RESERVED_SLOTS = 2
RESERVED_PAGES = 1


@dataclass(frozen=True)
class CacheShape:
    """Says how much a KV cache holds."""

    rows: int  # decoded at once
    pages: int
    length: int  # of the longest sequence


@dataclass(frozen=True)
class CacheCosts:
    """Says what the KV cache costs in bytes, on the rank that holds the most."""

    page: int
    recurrent_state: int  # of one slot

    @staticmethod
    def of(model: Transformer) -> "CacheCosts":
        """Measures the costs on the meta device. Every rank must call this."""

        def largest(slots: int, pages: int) -> int:
            states = model.empty_states(slots, pages, torch.device("meta"))
            local_bytes = sum(tensor.nbytes for state in states.values() for tensor in state)
            return max(gather_objects(local_bytes, model.mesh.host))

        return CacheCosts(page=max(1, largest(slots=0, pages=1)), recurrent_state=largest(slots=1, pages=0))

    def _slot_bytes(self, length: int) -> int:
        return self.recurrent_state + length * torch.int32.itemsize  # with its row of the page table

    def total(self, shape: CacheShape) -> int:
        slots = shape.rows + RESERVED_SLOTS
        pages = shape.pages + RESERVED_PAGES
        return slots * self._slot_bytes(shape.length) + pages * self.page

    def fit(self, rows: int, length: int, new_tokens: int, budget: float) -> CacheShape:
        """Returns the largest shape that `budget` pays for and `rows` sequences can use. It may not hold even one."""
        # Further samples of a prompt need only pages for their answers, so that bounds the rows that can ever run.
        after_first = budget - self.total(CacheShape(rows=1, pages=length, length=length))
        further_row = self._slot_bytes(length) + min(new_tokens, length) * self.page
        rows = int(min(rows, 1 + max(0, after_first) / further_row))
        for_pages = budget - self.total(CacheShape(rows, pages=0, length=length))
        pages = int(min(rows * length, max(0, for_pages) / self.page))
        return CacheShape(rows, pages, length)


class KVCache:
    """Holds this rank's cached states, and the host's record of which slots and pages are free."""

    def __init__(self, model: Transformer, shape: CacheShape) -> None:
        check_sampled_length(model.spec, shape.length)
        self._model = model
        self.has_recurrent_states = any(map(model.spec.is_recurrent, range(model.spec.layers)))
        slots = shape.rows + RESERVED_SLOTS
        self.states = model.empty_states(slots, shape.pages + RESERVED_PAGES, model.mesh.device)
        self.page_table = torch.zeros(slots, shape.length, dtype=torch.int32, device=model.mesh.device)
        self.free_slots = list(reversed(range(RESERVED_SLOTS, slots)))
        # The page that was freed last is used first, so the CPU never touches pages that it does not need.
        self._page_stack = np.arange(RESERVED_PAGES, RESERVED_PAGES + shape.pages, dtype=np.int32)
        self._used_pages = 0
        self._holders = np.zeros(RESERVED_PAGES + shape.pages, np.int32)  # by page: prompts share a prefix's pages

    @property
    def free_pages(self) -> int:
        return len(self._page_stack) - self._used_pages

    def take_pages(self, count: int) -> np.ndarray:
        self._used_pages += count
        return self.hold_pages(self._page_stack[self._used_pages - count : self._used_pages].copy())

    def hold_pages(self, pages: np.ndarray) -> np.ndarray:
        """Returns the pages, which now stay taken until they have been returned once more."""
        self._holders[pages] += 1
        return pages

    def return_pages(self, pages: np.ndarray) -> None:
        self._holders[pages] -= 1
        pages = pages[self._holders[pages] == 0]
        self._page_stack[self._used_pages - len(pages) : self._used_pages] = pages
        self._used_pages -= len(pages)

    def assign(self, pages_by_slot: dict[int, np.ndarray]) -> None:
        """Gives each slot the page of each of its positions."""
        if not pages_by_slot:
            return
        table = np.zeros((len(pages_by_slot), max(map(len, pages_by_slot.values()))), np.int32)
        for row, pages in zip(table, pages_by_slot.values(), strict=True):
            row[: len(pages)] = pages
        mesh = self._model.mesh
        slots = to_mesh_device(np.array(list(pages_by_slot)), mesh)
        self.page_table[slots, : table.shape[1]] = to_mesh_device(table, mesh, torch.int32)

    def copy_recurrent_states(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copies recurrent states between slots. They change with every token, so samples cannot share them."""
        tensors: list[torch.Tensor] = []
        for layer, state in self.states.items():
            if self._model.spec.is_recurrent(layer):
                tensors.extend(state)
        if tensors and sources:
            source = to_mesh_device(np.array(sources), self._model.mesh)
            target = to_mesh_device(np.array(targets), self._model.mesh)
            for tensor in tensors:
                tensor[target] = tensor[source]
