"""Builds this rank's micro-batches of a step, as `step_plan.py` has planned them."""

import math
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.rows.types import NO_TARGET
from stillhouse.core.data.sample import Samples
from stillhouse.core.data.step_plan import Budget, StepPlan, plan_step
from stillhouse.core.data.trie import Trie
from stillhouse.core.model.batch import (
    Image,
    MicroBatch,
    TargetShare,
    concatenate_ints,
    narrow_last_layer,
    pack_documents,
    pack_ids,
    to_mesh_device,
)
from stillhouse.core.utils.device import use_device
from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import Mesh

T = TypeVar("T")

# With more targets than this share of a step's tokens, narrowing the last layer would copy more than it saves.
NARROWED_SHARE = 3 / 4
KEPT_PLANS = 16  # of a dataset. Two steps are under way, each with a plan for each teacher


class Prefetcher(Generic[T]):
    """Runs `prepare(dataset, samples)` ahead of time, on one thread of its own, so that it needs no lock."""

    def __init__(self, prepare: Callable[[Any, Sequence[int]], T], device: torch.device) -> None:
        self._prepare = prepare
        self._thread = ThreadPoolExecutor(1, initializer=use_device, initargs=(device,))
        # A step with several teachers comes in as many parts. Each holds its dataset, whose id is thus not reused.
        self._started: dict[tuple[int, ...], tuple[Samples, Future[T]]] = {}

    def start(self, dataset: Samples, samples: Sequence[int]) -> None:
        """Starts preparing these samples, unless that has been started already."""
        key = (id(dataset), *samples)
        if key not in self._started:
            self._started[key] = (dataset, self._thread.submit(self._prepare, dataset, samples))

    def discard(self) -> None:
        self._started.clear()

    def take(self, dataset: Samples, samples: Sequence[int]) -> T:
        """Waits for the result for these samples, and starts it first if no one has."""
        self.start(dataset, samples)
        _, future = self._started.pop((id(dataset), *samples))
        return future.result()


def predicting_rows(dataset: Samples, samples: Sequence[int], token_rows: Sequence[np.ndarray]) -> np.ndarray:
    """Returns `[targets]`: the row in the pack of the token before each target, which predicts it."""
    pairs = zip(samples, token_rows, strict=True)
    return concatenate_ints(rows[np.flatnonzero(dataset.labels(sample) != NO_TARGET) - 1] for sample, rows in pairs)


def count_distinct(dataset: Dataset, samples: Sequence[int], of_prompts: bool) -> tuple[int, int]:
    """Returns the tokens of these samples or of their prompts, and how many are left if each prefix counts once."""
    if of_prompts:
        prompts = [dataset.prompt(sample) for sample in samples]
        ids = [np.array(prompt.ids) for prompt in prompts]
        images: Sequence[Sequence[Image]] = [prompt.images for prompt in prompts]
    else:
        ids = [dataset.ids(sample) for sample in samples]
        images = [dataset.images(sample) for sample in samples]
    tokens = sum(map(len, ids))
    return tokens, tokens - int(Trie.of(ids, images).shared.sum())


def _predicting_span(labels: np.ndarray, images: Sequence[Image]) -> tuple[int, int]:
    """Returns the first position that predicts a target, and the number of tokens that all targets need."""
    targets = (labels != NO_TARGET).nonzero()[0]
    if not len(targets):
        return 0, 0
    length = int(targets[-1])
    for image in images:
        if image.start < length < image.stop:  # an image is encoded whole
            length = image.stop
    return int(targets[0]) - 1, length


class StepWork(NamedTuple):
    """Says what a model computes for a step, on all ranks."""

    plan: StepPlan
    # [samples]: the position from which the last layer needs each one's queries. None if it computes every token.
    first_queries: np.ndarray | None


@dataclass
class MicroBatcher:
    """Plans and builds a step's micro-batches. A plan is kept, since the teachers and the metrics ask for it too."""

    mesh: Mesh
    budget: int  # distinct tokens per micro-batch, over all context-parallel ranks; 0 gives each sample its own
    by_stage: bool = True  # the first pipeline stage alone gets ids, and the last alone gets targets
    read_pixels: Callable[[Image], Tensor] | None = None
    samples_per_row: int = 1  # 2 for preference pairs
    # The ranks of dp × cp that share a collective in every layer. Empty micro-batches make their counts equal.
    lockstep: Group = field(default_factory=Group)
    shares_prefixes: bool = True
    tree_budget: int = 0  # see `Budget.tree_tokens`
    short_length: int | None = None  # a longer sample has another rope, so it shares nothing with a shorter one
    keeps_ends: bool = False  # computes the tokens after a sample's last target too
    narrows_last_layer: bool = False  # to the tokens that predict a target

    def __post_init__(self) -> None:
        self._planners = WeakIdKeyDictionary()  # by dataset: a cached `_plan`

    def work(self, dataset: Samples, samples: Sequence[int]) -> StepWork:
        if dataset not in self._planners:
            self._planners[dataset] = lru_cache(KEPT_PLANS)(partial(self._plan, weakref.proxy(dataset)))
        return self._planners[dataset](tuple(samples), Budget(self.budget, self.tree_budget))

    def _plan(self, dataset: Samples, samples: Sequence[int], budget: Budget) -> StepWork:
        whole_lengths = dataset.lengths[list(samples)]
        target_counts = dataset.target_counts[list(samples)]
        images = [dataset.images(sample) for sample in samples]
        spans = [_predicting_span(dataset.labels(sample), own) for sample, own in zip(samples, images, strict=True)]
        first_queries, needed_lengths = np.array(spans, np.int64).reshape(-1, 2).T
        lengths = whole_lengths if self.keeps_ends else needed_lengths

        trie = Trie.separate(range(len(samples)))
        if self.shares_prefixes and budget.tokens:
            ids = [dataset.ids(sample)[:length] for sample, length in zip(samples, lengths.tolist(), strict=True)]
            trie = Trie.of(ids, images, is_apart=whole_lengths > (self.short_length or math.inf))
        plan = plan_step(trie, lengths, target_counts, self.samples_per_row, self.mesh.dp.size, budget)
        narrows = self.narrows_last_layer and target_counts.sum() <= NARROWED_SHARE * plan.computed_tokens.sum()
        return StepWork(plan, first_queries if narrows else None)

    def shares(self, dataset: Samples, samples: Sequence[int]) -> list[list[int]]:
        """Returns the step indices of each data-parallel rank. They do not depend on the budget."""
        return self.work(dataset, samples).plan.shares

    def plan(self, dataset: Samples, samples: Sequence[int]) -> list[list[int]]:
        """Returns the step indices of each of this rank's micro-batches."""
        by_rank = self.work(dataset, samples).plan.micro_batches
        cp = self.mesh.cp.size
        peers = math.lcm(self.lockstep.size, cp) // cp  # the data-parallel ranks that must keep in step
        first_peer = self.mesh.dp.index - self.mesh.dp.index % peers
        local_plan = by_rank[self.mesh.dp.index]
        most = max(map(len, by_rank[first_peer : first_peer + peers]))
        return local_plan + [[] for _ in range(most - len(local_plan))]

    @cached_property
    def _prefetcher(self) -> Prefetcher[list[MicroBatch]]:
        return Prefetcher(self._build_all, self.mesh.device)

    def resize(self, budget: int) -> None:
        self.budget = budget
        self._prefetcher.discard()

    def prefetch(self, dataset: Samples, samples: Sequence[int]) -> None:
        self._prefetcher.start(dataset, samples)

    def micro_batches(self, dataset: Samples, samples: Sequence[int]) -> list[MicroBatch]:
        """Returns this rank's micro-batches of a step."""
        return self._prefetcher.take(dataset, samples)

    def _build_all(self, dataset: Samples, samples: Sequence[int]) -> list[MicroBatch]:
        work = self.work(dataset, samples)
        return [self._build(dataset, samples, step_indices, work) for step_indices in self.plan(dataset, samples)]

    def _build(self, dataset: Samples, step: Sequence[int], step_indices: list[int], work: StepWork) -> MicroBatch:
        mesh = self.mesh
        plan = work.plan
        # The tokens lie in the trie's order. The samples keep theirs, and so do the targets.
        order = plan.trie.subset(step_indices).order.tolist()
        in_order = [step[index] for index in order]
        packed = pack_documents(
            dataset.lengths[in_order].tolist(),
            mesh,
            [dataset.images(sample) for sample in in_order],
            self.read_pixels,
            is_split=True,
            spans=[range(plan.shared[index], plan.lengths[index]) for index in order],
            most_gathered=self.budget,
        )
        assert packed.tree is not None
        rows_by_index = dict(zip(order, packed.tree.rows, strict=False))  # filler follows the samples

        samples = [step[index] for index in step_indices]
        batch = MicroBatch(
            samples,
            packed,
            target_counts=dataset.target_counts[samples].tolist(),
            step_indices=step_indices,
            token_rows=[rows_by_index[index] for index in step_indices],
        )
        if mesh.pp.index == 0 or not self.by_stage:
            batch = replace(batch, ids=pack_ids([dataset.ids(sample) for sample in in_order], packed, mesh))
        if mesh.is_last_stage or not self.by_stage:
            batch = self._with_targets(batch, dataset, narrows=work.first_queries is not None)
        return batch

    def _with_targets(self, batch: MicroBatch, dataset: Samples, narrows: bool) -> MicroBatch:
        mesh = self.mesh
        local = batch.pack.local_rows
        rows = predicting_rows(dataset, batch.samples, batch.token_rows)
        holders = rows // len(local)
        target_rows = rows[holders == mesh.cp.index] - local.start
        if narrows:
            target_rows = np.searchsorted(narrow_last_layer(batch.pack, rows, mesh), target_rows)
        labels = concatenate_ints(dataset.labels(sample) for sample in batch.samples)
        return replace(
            batch,
            target_rows=to_mesh_device(target_rows, mesh),
            labels=to_mesh_device(labels[labels != NO_TARGET], mesh),
            target_share=TargetShare.of(holders, mesh),
        )
