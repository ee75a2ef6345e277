"""The sampler's KV cache: a pool of one-token pages, and a table of each slot's pages.

All ranks of one model replica hand out pages and slots alike, so their tables agree without being sent.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from stillhouse.core.model.batch import place
from stillhouse.core.model.transformer import Transformer
from stillhouse.parallel.collectives import gather_objects

PADDING_SLOT = 0  # rows that only fill a batch up write here, and to page 0
SPARE_SLOT = 1  # keeps the recurrent state of a prompt whose other samples are still waiting
RESERVED_SLOTS = 2
RESERVED_PAGES = 1


@dataclass(frozen=True)
class CacheShape:
    rows: int  # decoded at once
    pages: int
    length: int  # of the longest sequence


@dataclass(frozen=True)
class CacheCosts:
    """In bytes, on the rank that holds the most."""

    page: int
    recurrent_state: int  # of one slot

    @staticmethod
    def of(model: Transformer) -> "CacheCosts":
        """Every rank must call this."""

        def largest(slots: int, pages: int) -> int:
            states = model.empty_states(slots, pages, torch.device("meta"))
            local = sum(tensor.nbytes for state in states.values() for tensor in state)
            return max(gather_objects(local, model.mesh.host))

        return CacheCosts(page=max(1, largest(0, 1)), recurrent_state=largest(1, 0))

    def _slot(self, length: int) -> int:
        return self.recurrent_state + length * torch.int32.itemsize  # with its row of the page table

    def total(self, shape: CacheShape) -> int:
        return (shape.rows + RESERVED_SLOTS) * self._slot(shape.length) + (shape.pages + RESERVED_PAGES) * self.page

    def fit(self, rows: int, length: int, new_tokens: int, budget: float) -> CacheShape:
        """As much as `budget` pays for, of what `rows` sequences could need. It may be too little for even one."""
        # Further samples of a prompt need only pages for their answers, so that bounds the rows that can ever run.
        after_first = budget - self.total(CacheShape(1, length, length))
        further_row = self._slot(length) + min(new_tokens, length) * self.page
        rows = int(min(rows, 1 + max(0, after_first) / further_row))
        for_pages = budget - self.total(CacheShape(rows, 0, length))
        return CacheShape(rows, int(min(rows * length, max(0, for_pages) / self.page)), length)


class KVCache:
    def __init__(self, model: Transformer, shape: CacheShape) -> None:
        self._model = model
        slots = shape.rows + RESERVED_SLOTS
        self.states = model.empty_states(slots, shape.pages + RESERVED_PAGES, model.mesh.device)
        self.page_table = torch.zeros(slots, shape.length, dtype=torch.int32, device=model.mesh.device)
        self.free_slots = list(reversed(range(RESERVED_SLOTS, slots)))
        # A stack: what was freed last is used first, so on the CPU pages that are never needed are never touched.
        self._page_stack = np.arange(RESERVED_PAGES, RESERVED_PAGES + shape.pages, dtype=np.int32)
        self._used_pages = 0

    @property
    def free_pages(self) -> int:
        return len(self._page_stack) - self._used_pages

    def take_pages(self, count: int) -> np.ndarray:
        self._used_pages += count
        return self._page_stack[self._used_pages - count : self._used_pages].copy()

    def return_pages(self, pages: np.ndarray) -> None:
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
        slots = place(np.array(list(pages_by_slot)), mesh)
        self.page_table[slots, : table.shape[1]] = place(table, mesh, torch.int32)

    def copy_recurrent_states(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Unlike keys and values, these change with every token, so samples of one prompt cannot share them."""
        tensors = [t for layer, state in self.states.items() if self._model.spec.is_recurrent(layer) for t in state]
        if tensors and sources:
            source = place(np.array(sources), self._model.mesh)
            target = place(np.array(targets), self._model.mesh)
            for tensor in tensors:
                tensor[target] = tensor[source]
