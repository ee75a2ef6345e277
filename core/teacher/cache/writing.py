"""Scores samples with a teacher, and writes them to a cache's shards as it goes."""

import threading
import time
from functools import partial
from pathlib import Path

import numpy as np

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.monitoring.console import ProgressDisplay
from stillhouse.core.teacher.cache.manifest import Manifest
from stillhouse.core.teacher.cache.shards import ENTRY, Codec, EncodedScores, write_shard
from stillhouse.core.teacher.live import LiveTeacher, SampleScores
from stillhouse.core.utils.errors import UserError, on_every_rank
from stillhouse.core.utils.logging import format_bytes, log
from stillhouse.parallel.collectives import gather_objects

SHARD_BYTES = 2**28
MAX_SECONDS_AT_RISK = 300.0  # a shard is written after 1 s, then 2 s, 4 s and so on, up to this


class ShardWriter:
    """Holds one rank's encoded samples until there are enough for a shard. Each rank writes shards of its own.

    Args:
        folder: The cache's folder.
        manifest: Its manifest.
    """

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder = folder
        self._manifest = manifest
        self._codec = Codec(manifest.vocab_rows, manifest.min_prob)
        self._samples: dict[bytes, EncodedScores] = {}
        self._pending_bytes = 0
        self._patience_seconds = 1.0
        self._flushed_at = time.monotonic()
        self.total_bytes = 0

    def add(self, dataset: Dataset, sample: int, scores: SampleScores) -> None:
        ids, logprobs, tail_logprob = (scores[name].cpu().numpy() for name in ("ids", "logprobs", "tail_logprob"))
        if np.isnan(logprobs).any() or np.isnan(tail_logprob).any():
            raise UserError(f"The teacher gives NaN for {dataset.describe(sample)}. Try run.precision=bf16 or fp32")
        words = self._codec.encode(ids, logprobs, tail_logprob)
        self._samples[self._manifest.keys_of(dataset)[sample]] = EncodedScores(len(ids), words)
        size = words.nbytes + ENTRY.itemsize
        self._pending_bytes += size
        self.total_bytes += size
        if self._pending_bytes >= SHARD_BYTES or time.monotonic() - self._flushed_at >= self._patience_seconds:
            self.flush()
            self._patience_seconds = min(2 * self._patience_seconds, MAX_SECONDS_AT_RISK)

    def flush(self) -> None:
        if self._samples:
            write_shard(self._folder, self._manifest.identity, self._samples)
        self._samples = {}
        self._pending_bytes = 0
        self._flushed_at = time.monotonic()


def score_into_cache(
    teacher: LiveTeacher,
    dataset: Dataset,
    samples: np.ndarray,
    writer: ShardWriter,
    per_round: int,
    stop: threading.Event,
) -> int:
    """Scores `samples`, `per_round` at a time, and writes them. Returns how many were done before `stop` was set."""
    mesh = teacher.mesh
    targets_so_far = dataset.target_counts[samples].cumsum()
    display = ProgressDisplay("sample", 0, len(samples))
    began = time.monotonic()
    metric_sums = dict.fromkeys(teacher.columns.metrics, 0.0)  # this rank's; the cache does not keep them

    def store(members: list[int], scores: dict[int, SampleScores]) -> None:
        if mesh.speaks_for_replica:
            for index, sample_scores in scores.items():
                writer.add(dataset, members[index], sample_scores)
                for name in metric_sums:
                    metric_sums[name] += float(sample_scores[name].sum())

    done = 0
    try:
        while done < len(samples):
            members = samples[done : done + per_round].tolist()
            scores = teacher.score_samples(dataset, members).local
            done += len(members)
            if following := samples[done : done + per_round].tolist():
                teacher.prefetch(dataset, following)
            on_every_rank(mesh.host, partial(store, members, scores))
            del scores  # the next round needs their memory

            byte_counts, stops = zip(*gather_objects((writer.total_bytes, stop.is_set()), mesh.host), strict=True)
            targets = targets_so_far[done - 1]
            speed = targets / (time.monotonic() - began)
            final_bytes = sum(byte_counts) / targets * targets_so_far[-1]
            display.update(done, f"{speed:,.0f} targets/s  about {format_bytes(final_bytes)} in all")
            if any(stops):
                break
    except UserError:  # such as a NaN, or a server that has gone. What has been scored stays
        writer.flush()
        raise
    finally:
        display.close()
    on_every_rank(mesh.host, writer.flush)
    for name, local_sum in metric_sums.items():
        log.info("%s: %.4f", name, sum(gather_objects(local_sum, mesh.host)) / targets_so_far[done - 1])
    return done
