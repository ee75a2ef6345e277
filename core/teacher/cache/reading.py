"""Trains from a teacher cache: checks that it has every sample, and decodes each step's scores."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.packing import MicroBatcher, Prefetcher
from stillhouse.core.data.tokens.text_format import TOKENIZATION_VERSION
from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.teacher.cache.manifest import Manifest
from stillhouse.core.teacher.cache.shards import Codec, ShardSet, shard_paths, verify_shard
from stillhouse.core.teacher.interface import BaseTeacher, TeacherScores
from stillhouse.core.utils.device import to_device
from stillhouse.core.utils.errors import UserError, on_every_rank
from stillhouse.kernels.head.topk import TopK
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Mesh


def uncached(shards: ShardSet, manifest: Manifest, dataset: Dataset, samples: np.ndarray) -> np.ndarray:
    """Returns those of `samples` that have targets and are not in the cache."""
    return samples[~shards.holds(manifest.keys_of(dataset)[samples]) & (dataset.target_counts[samples] > 0)]


def advice_on_missing(manifest: Manifest) -> str:
    """Returns the end of a message about samples that the cache lacks."""
    advice = "Run `stillhouse cache` with this config and its teacher.path: it keeps all entries, and scores only these"
    if manifest.data_rules < TOKENIZATION_VERSION:
        return f"An earlier release scored this cache, and this one has corrected some rows' ids or targets. {advice}"
    return advice


def shared_shard_paths(folder: Path, mesh: Mesh) -> list[Path]:
    """Returns the first rank's listing on every rank, since a network file system may show them different ones."""
    return gather_objects(shard_paths(folder), mesh.host)[0]


def open_shards(
    folder: Path,
    manifest: Manifest,
    datasets: dict[str, Dataset],
    samples_of: Callable[[Dataset], np.ndarray],
    mesh: Mesh,
) -> ShardSet:
    """Checks every shard, and that all of the teacher's samples are there, so that neither stops a run halfway."""
    paths = shared_shard_paths(folder, mesh)
    local_paths = paths[mesh.rank :: mesh.world.size]  # ranks share the reading
    on_every_rank(mesh.host, lambda: list(map(verify_shard, local_paths)))
    shards = ShardSet(paths, manifest.identity)
    for split, dataset in datasets.items():
        missing = uncached(shards, manifest, dataset, samples_of(dataset))
        if len(missing):
            raise UserError(
                f"{folder} is missing {len(missing):,} of the {len(dataset):,} samples of data.{split}; the first is "
                f"{dataset.describe(int(missing[0]))}. {advice_on_missing(manifest)}"
            )
    return shards


class CachedTeacher(BaseTeacher):
    """A teacher that reads its scores from a cache. Only the last pipeline stage reads, each rank its own samples.

    Args:
        shards: The cache's verified shards.
        manifest: Its manifest.
        student_batcher: Decides which samples share each of this rank's micro-batches.
    """

    def __init__(self, shards: ShardSet, manifest: Manifest, student_batcher: MicroBatcher) -> None:
        self._shards = shards
        self._manifest = manifest
        self._batcher = student_batcher
        self._mesh = student_batcher.mesh
        self._codec = Codec(manifest.vocab_rows, manifest.min_prob)
        self._prefetcher = Prefetcher(self.decode, self._mesh.device)  # the only thread that touches the shards
        self._prefetched_budget = student_batcher.budget

    def decode(self, dataset: Dataset, samples: Sequence[int]) -> list[TopK]:
        """Returns the top-k of each of this rank's micro-batches, on the host."""
        decoded = []
        for step_indices in self._batcher.plan(dataset, samples):
            members = [samples[index] for index in step_indices]
            scored_keys = self._manifest.keys_of(dataset)[members][dataset.target_counts[members] > 0]
            arrays = self._codec.decode(self._shards.records(scored_keys))
            decoded.append(TopK(*map(torch.from_numpy, arrays)))
        return decoded

    def prefetch(self, dataset: Dataset, samples: Sequence[int]) -> None:
        if self._mesh.is_last_stage:
            self._discard_if_resized()
            self._prefetcher.start(dataset, samples)

    def _discard_if_resized(self) -> None:
        """Discards prefetched scores if the micro-batches have shrunk since, as they are cut at the wrong places."""
        if self._prefetched_budget != self._batcher.budget:
            self._prefetched_budget = self._batcher.budget
            self._prefetcher.discard()

    def score(
        self, dataset: Dataset, samples: Sequence[int], batches: Sequence[MicroBatch], with_states: bool = False
    ) -> list[TeacherScores]:
        missing = uncached(self._shards, self._manifest, dataset, np.asarray(samples))
        if len(missing):  # a run has made sure of its data at the start, and a script's samples are new
            raise UserError(
                f"teacher.cache lacks {len(missing):,} of these samples; the first is {dataset.describe(missing[0])}. "
                "Run `stillhouse cache` on their rows, and give read_samples the same settings and the teacher"
            )
        if not self._mesh.is_last_stage:
            return []
        self._discard_if_resized()
        scores = []
        for top in self._prefetcher.take(dataset, samples):
            ids, logprobs, tail_logprob = (to_device(tensor, self._mesh.device) for tensor in top)
            scores.append(TeacherScores(TopK(ids.long(), logprobs, tail_logprob)))
        return scores
