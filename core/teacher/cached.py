"""A teacher that is only its stored scores."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.packing import Ahead, Planner
from stillhouse.core.device import to_device
from stillhouse.core.errors import UserError, on_every_rank
from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.teacher.codec import Codec
from stillhouse.core.teacher.manifest import Manifest
from stillhouse.core.teacher.shards import ShardSet, shard_paths, verify_shard
from stillhouse.kernels.head.sparse import TopK
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Mesh

Decoded = list[tuple[np.ndarray, np.ndarray, np.ndarray]]  # per micro-batch


def open_shards(folder: Path, manifest: Manifest, datasets: dict[str, Dataset], mesh: Mesh) -> ShardSet:
    """Checks every shard, and that every sample is there, so that neither can stop a run halfway."""
    paths = gather_objects(shard_paths(folder), mesh.host)[0]
    on_every_rank(mesh.host, lambda: list(map(verify_shard, paths[mesh.rank :: mesh.world.size])))
    shards = ShardSet(paths, manifest.identity)
    for split, dataset in datasets.items():
        missing = np.flatnonzero(~shards.holds(dataset.keys) & (dataset.target_counts > 0))
        if len(missing):
            raise UserError(
                f"{folder} is missing {len(missing):,} of the {len(dataset):,} samples of data.{split}; the first is "
                f"{dataset.describe(int(missing[0]))}. Run `stillhouse cache` with this config to add them"
            )
    return shards


class CachedTeacher:
    def __init__(self, shards: ShardSet, manifest: Manifest, planner: Planner) -> None:
        self._shards, self._planner = shards, planner
        self._codec = Codec(manifest.vocab_rows, manifest.min_prob)
        self._ahead = Ahead(self.decode, planner.mesh.device)  # the only thread that touches the shards

    def decode(self, dataset: Dataset, samples: Sequence[int]) -> Decoded:
        packs = self._planner.packs(dataset, samples)
        keys = (dataset.keys[pack][dataset.target_counts[pack] > 0] for pack in packs)
        return [self._codec.decode(self._shards.records(scored)) for scored in keys]

    def prefetch(self, dataset: Dataset, samples: Sequence[int]) -> None:
        """Starts on the samples that `score` will be asked for next."""
        if self._planner.mesh.is_last_stage:
            self._ahead.start(dataset, samples)

    def score(
        self, dataset: Dataset, samples: Sequence[int], batches: Sequence[MicroBatch], exact: bool = False
    ) -> None:
        mesh = self._planner.mesh
        if not mesh.is_last_stage:
            return
        for batch, arrays in zip(batches, self._ahead.take(dataset, samples), strict=True):
            ids, logprobs, tail = (to_device(torch.from_numpy(array), mesh.device) for array in arrays)
            batch.teacher_top = TopK(ids.long(), logprobs, tail)
