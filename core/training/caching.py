"""Fills a teacher cache with the samples that it lacks."""

import threading
import time
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from stillhouse.core.checkpoint.index import DamagedError
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.config.loading import stage_configs
from stillhouse.core.config.schema import SPLITS, Config
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.errors import UserError, on_every_rank
from stillhouse.core.files import writing
from stillhouse.core.logs import format_bytes, log, log_to_console, rank_log
from stillhouse.core.setup.sizing import choose_sizes, show_sizes
from stillhouse.core.teacher.codec import MAX_TOP_K, MAX_VOCAB_ROWS, Codec
from stillhouse.core.teacher.live import Scorer
from stillhouse.core.teacher.manifest import Manifest, fingerprint_weights, read_manifest, teacher_names
from stillhouse.core.teacher.shards import ENTRY, ShardSet, shard_paths, verify_shard, write_shard
from stillhouse.core.training.console import ProgressDisplay
from stillhouse.core.training.inputs import Inputs, read_inputs
from stillhouse.core.training.job import join_mesh, load_scorer, stop_on_sigterm
from stillhouse.core.training.run_folder import claim_folder
from stillhouse.kernels.head.sparse import TopK
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Mesh

SHARD_BYTES = 2**28
MAX_SECONDS_AT_RISK = 300.0  # a shard is written after 1 s, then 2 s, 4 s and so on, up to this


def _settle_manifest(inputs: Inputs, weights: Tensors, folder: Path, mesh: Mesh) -> Manifest:
    config, teacher, voice = inputs.config, inputs.teacher, inputs.teacher_voice
    assert teacher is not None and voice is not None and config.teacher.top_k
    wanted = Manifest(
        teacher_names=teacher_names(config)[:1],
        weights_fingerprint=fingerprint_weights(teacher, weights, mesh.host),
        teacher_rows=teacher.spec.vocab,
        stop_ids=voice.stop_ids,
        chat_style=asdict(voice.style) if voice.style else None,
        vocabularies=voice.vocabularies,
        vocab_rows=inputs.scored_rows,
        temperature=config.loss.temperature,
        top_k=config.teacher.top_k,
        min_prob=config.teacher.min_prob,
        precision=config.run.precision,
        quantize=config.teacher.quantize,
    )

    def settle() -> Manifest:
        stored = read_manifest(folder)
        if stored is None and shard_paths(folder):
            raise UserError(f"{folder} has shards but no manifest.json. Restore it, or use another teacher.cache")
        stored = stored or wanted
        stored.check(config, inputs.scored_rows, None)
        if stored.weights_fingerprint != wanted.weights_fingerprint:
            raise UserError(
                f"{folder} was scored by the teacher {stored.teacher_names[0]}, and the fingerprint of the weights "
                f"and config in {teacher.name} is not the one recorded. Use another teacher.cache"
            )
        if stored.vocabularies and wanted.vocabularies and not set(stored.vocabularies) & set(wanted.vocabularies):
            raise UserError(f"{folder} was scored for another tokenizer. Use another teacher.cache")
        for key, name in (("run.precision", "precision"), ("teacher.quantize", "quantize")):
            if getattr(stored, name) != getattr(wanted, name):
                raise UserError(
                    f"{folder} was scored with {key}={getattr(stored, name) or 'null'}. Set that to add to it"
                )
        known = {
            name: list(dict.fromkeys(getattr(stored, name) + getattr(wanted, name)))
            for name in ("teacher_names", "vocabularies")
        }
        return replace(stored, **known)  # type: ignore[arg-type]

    manifest = on_every_rank(mesh.host, settle)
    on_every_rank(mesh.host, lambda: manifest.write(folder) if mesh.is_main else None)
    return manifest


def _whole_shards(folder: Path, mesh: Mesh) -> list[Path]:
    def set_damaged_aside(paths: list[Path]) -> None:
        with writing(folder):
            for leftover in folder.glob(".*.partial") if mesh.is_main else ():
                leftover.unlink()
            for path in paths:
                try:
                    verify_shard(path)
                except DamagedError:
                    rank_log.warning("%s is damaged. Setting it aside and scoring its samples again", path)
                    path.rename(path.with_suffix(".damaged"))

    paths = gather_objects(shard_paths(folder), mesh.host)[0]
    on_every_rank(mesh.host, lambda: set_damaged_aside(paths[mesh.rank :: mesh.world.size]))
    return gather_objects(shard_paths(folder), mesh.host)[0]


class _Writer:
    """One rank's encoded samples, until there are enough for a shard."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.identity = folder, manifest.identity
        self.codec = Codec(manifest.vocab_rows, manifest.min_prob)
        self.records: list[tuple[bytes, int, np.ndarray]] = []
        self.pending_bytes = self.total_bytes = 0
        self.patience, self.flushed_at = 1.0, time.monotonic()

    def add(self, dataset: Dataset, sample: int, top: list[np.ndarray]) -> None:
        if np.isnan(top[1]).any() or np.isnan(top[2]).any():
            self.flush()
            raise UserError(f"The teacher gives NaN for {dataset.describe(sample)}. Try run.precision=bf16 or fp32")
        self.records.append((dataset.keys[sample], len(top[0]), self.codec.encode(*top)))
        size = self.records[-1][2].nbytes + ENTRY.itemsize
        self.pending_bytes, self.total_bytes = self.pending_bytes + size, self.total_bytes + size
        if self.pending_bytes >= SHARD_BYTES or time.monotonic() - self.flushed_at >= self.patience:
            self.flush()
            self.patience = min(2 * self.patience, MAX_SECONDS_AT_RISK)

    def flush(self) -> None:
        if self.records:
            write_shard(self.folder, self.identity, self.records)
        self.records, self.pending_bytes, self.flushed_at = [], 0, time.monotonic()


def _score(
    scorer: Scorer, dataset: Dataset, missing: np.ndarray, writer: _Writer, per_round: int, stop: threading.Event
) -> int:
    """Returns how many samples were scored before a stop was asked for."""
    mesh, targets, done = scorer.model.mesh, dataset.target_counts[missing].cumsum(), 0
    display, began = ProgressDisplay("sample", 0, len(missing)) if mesh.is_main else None, time.monotonic()

    def store(results: dict) -> None:
        for sample in results.get("ids", ()) if mesh.tp.index == 0 else ():
            writer.add(dataset, sample, [results[name][sample].cpu().numpy() for name in TopK._fields])

    try:
        while done < len(missing):
            samples = missing[done : done + per_round].tolist()
            results, done = scorer.run(dataset, samples), done + len(samples)
            on_every_rank(mesh.host, lambda results=results: store(results))  # type: ignore[misc]
            sizes, stops = zip(*gather_objects((writer.total_bytes, stop.is_set()), mesh.host), strict=True)
            if display is not None:
                speed = targets[done - 1] / (time.monotonic() - began)
                size = sum(sizes) / targets[done - 1] * targets[-1]
                display.update(done, f"{speed:,.0f} targets/s  about {format_bytes(size)} in all")
            if any(stops):
                break
    finally:
        if display is not None:
            display.close()
    on_every_rank(mesh.host, writer.flush)
    return done


def fill_cache(config: Config) -> None:
    """Scores every sample of every split that `teacher.cache` does not hold yet."""
    log_to_console()
    stages = stage_configs(config)
    stages = [stage for stage in stages if stage.teacher.cache is not None] or stages
    for key, value in (("teacher.path", stages[0].teacher.path), ("teacher.cache", stages[0].teacher.cache)):
        if value is None:
            raise UserError(f"Writing a cache needs {key}. Add it to the config, or pass {key}=...")
    if any((own.teacher, own.loss.temperature) != (stages[0].teacher, stages[0].loss.temperature) for own in stages):
        raise UserError("These stages need different caches. Write each one with a config that has only its stage")
    inputs, *later = (read_inputs(stage, list(SPLITS), "cache") for stage in stages)
    config, folder = inputs.config, Path(str(inputs.config.teacher.cache)).expanduser()
    assert inputs.teacher is not None and config.teacher.top_k
    top_k = min(config.teacher.top_k, inputs.scored_rows)
    if inputs.scored_rows > MAX_VOCAB_ROWS or top_k > MAX_TOP_K:
        raise UserError(
            f"A cache holds at most {MAX_VOCAB_ROWS:,} vocabulary rows, and teacher.top_k up to {MAX_TOP_K:,}"
        )
    weights = inputs.teacher.weights()
    dataset = Dataset(
        tuple(part for own in (inputs, *later) for split in own.datasets.values() for part in split.parts)
    )

    with join_mesh(inputs) as mesh, claim_folder(folder, mesh, "teacher.cache"), stop_on_sigterm() as stop:
        manifest = _settle_manifest(inputs, weights, folder, mesh)
        held = ShardSet(_whole_shards(folder, mesh), manifest.identity).holds(dataset.keys)
        distinct = np.sort(np.unique(dataset.keys, return_index=True)[1])
        missing = distinct[~held[distinct] & (dataset.target_counts[distinct] > 0)]
        targets = int(dataset.target_counts[missing].sum())
        log.info(
            "%s samples are cached and %s are to be scored: %s targets, at most %s",
            *(f"{count:,}" for count in (held[distinct].sum(), len(missing), targets)),
            format_bytes(targets * 4 * (1 + top_k) + len(missing) * ENTRY.itemsize),
        )
        if len(missing):
            sizes = choose_sizes(inputs, mesh)
            show_sizes(sizes, inputs)
            scorer = load_scorer(inputs, mesh, weights, sizes)
            writer = _Writer(folder, manifest)
            per_round = max(config.train.batch_size, scorer.model.mesh.dp.size)
            if _score(scorer, dataset, missing, writer, per_round, stop) < len(missing):
                log.info("Stopped. The same command goes on from here")
                return
        log.info("%s is complete: %s", folder, format_bytes(sum(path.stat().st_size for path in shard_paths(folder))))
