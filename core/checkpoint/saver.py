"""A run's checkpoints: written in the background, published atomically, checked before they are resumed."""

import re
import shutil
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stillhouse.core.checkpoint.convert import export_boxes
from stillhouse.core.checkpoint.gathering import Snapshot
from stillhouse.core.checkpoint.index import (
    Checkpoint,
    DamagedError,
    ShardRecord,
    is_checkpoint,
    open_checkpoint,
    piece_key,
    write_index,
)
from stillhouse.core.checkpoint.tensors import Entry, Tensors, write_tensors
from stillhouse.core.errors import UserError, on_every_rank
from stillhouse.core.files import flush_to_disk, partial_path, publish, remove_folder, writing
from stillhouse.core.logs import log
from stillhouse.parallel.boxes import Box
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Mesh


def saved_steps(root: Path) -> list[int]:
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in root.glob("step-*"))
    return sorted(int(match[1]) for match in matches if match)


def step_folder(root: Path, step: int) -> Path:
    return root / f"step-{step}"


def remove_old(root: Path, keep_last: int, best: int | None) -> None:
    with writing(root):
        for step in set(saved_steps(root)[:-keep_last]) - {best}:
            remove_folder(step_folder(root, step))


def newest_in(folder: Path) -> Path:
    """The newest checkpoint of the run that is in `folder`, or else the folder itself."""
    for root in (folder / "checkpoints", folder):
        if steps := saved_steps(root):
            return step_folder(root, steps[-1])
    return folder


def find_checkpoint(folder: Path) -> Checkpoint:
    folder = newest_in(folder)
    if not is_checkpoint(folder):
        raise UserError(f"{folder} is not a Stillhouse checkpoint. Give a run's folder, or its checkpoints/step-N")
    checkpoint = open_checkpoint(folder)
    checkpoint.verify(checkpoint.files)
    return checkpoint


def newest_whole_checkpoint(root: Path, mesh: Mesh) -> Checkpoint | None:
    """Ranks share out the checksums. Damaged newer checkpoints are named, and kept under another name."""
    damaged: dict[Path, str] = {}
    for step in reversed(gather_objects(saved_steps(root), mesh.host)[0]):
        folder, fault = step_folder(root, step), ""
        try:
            checkpoint = open_checkpoint(folder)
            checkpoint.verify(sorted(checkpoint.files)[mesh.rank :: mesh.world.size])
        except DamagedError as error:
            fault = str(error)
        if faults := [found for found in gather_objects(fault, mesh.host) if found]:
            damaged[folder] = faults[0]
            continue
        for broken, reason in damaged.items():
            log.warning("%s. Setting that checkpoint aside and using %s", reason, folder)
            if mesh.is_main:
                copies = len(list(root.glob(f"damaged-{broken.name}-*")))
                with writing(root):
                    broken.rename(root / f"damaged-{broken.name}-{copies + 1}")
        return checkpoint
    if damaged:
        raise UserError(
            f"No checkpoint can be resumed: {'; '.join(damaged.values())}. Restore one, or choose another run.dir"
        )
    return None


class Saver:
    """At most one write is in flight. Its outcome is the same on every rank."""

    def __init__(self, mesh: Mesh, describe_model: Callable[[Path], None], carried: Tensors) -> None:
        self._all_carried = carried
        self._carried = list(carried.items())[mesh.rank :: mesh.world.size]
        self.mesh, self.describe_model = mesh, describe_model
        self._thread: threading.Thread | None = None
        self.error: Exception | None = None

    def save(
        self,
        folder: Path,
        step: int,
        views: Iterable[tuple[Box, Tensor]],
        state: dict[str, Any],
        then: Callable[[], None],
    ) -> None:
        """Returns once this rank's boxes are in host memory. Every rank calls `then`, in the background, after it."""
        self._start(views, lambda snapshot: self._write_checkpoint(folder, step, snapshot, state, then))

    def export(
        self, target: Path, views: Iterable[tuple[Box, Tensor]], dtype: torch.dtype, notes: Mapping[str, Any]
    ) -> None:
        """As `save`, but it writes a Hugging Face folder. `notes` are more JSON files, by name."""
        ranks = self.mesh.saver
        carried = self._all_carried
        self._start(views, lambda boxes: export_boxes(boxes, carried, self.describe_model, target, dtype, ranks, notes))

    def _start(self, views: Iterable[tuple[Box, Tensor]], write: Callable[[Snapshot], None]) -> None:
        self.wait()
        snapshot = [(box, torch.empty(view.shape, dtype=view.dtype).copy_(view)) for box, view in views]

        def run() -> None:
            try:
                write(snapshot)
            except Exception as error:
                self.error = error

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        if self.error is not None:
            raise self.error

    def _write_checkpoint(
        self,
        folder: Path,
        step: int,
        snapshot: Snapshot,
        state: dict[str, Any],
        then: Callable[[], None],
    ) -> None:
        ranks = self.mesh.saver
        try:
            on_every_rank(ranks, lambda: self._prepare(folder))
            shards = gather_objects(on_every_rank(ranks, lambda: self._write_shard(folder, snapshot)), ranks)
            on_every_rank(ranks, lambda: self._publish(folder, step, state, shards))
            on_every_rank(ranks, then)
        except Exception:
            if self.mesh.is_main:
                shutil.rmtree(partial_path(folder), ignore_errors=True)
            raise

    def _prepare(self, folder: Path) -> None:
        if self.mesh.is_main:
            with writing(folder):
                for leftover in folder.parent.glob(".*.partial"):
                    shutil.rmtree(leftover)
                partial_path(folder).mkdir(parents=True)

    def _write_shard(self, folder: Path, snapshot: Snapshot) -> ShardRecord:
        path = partial_path(folder) / f"shard-{self.mesh.rank:05}.safetensors"
        entries = [(box, Entry.of(piece_key(box), tensor)) for box, tensor in snapshot]
        for box, stored in ((Box.whole(name, stored.shape), stored) for name, stored in self._carried):
            entries.append((box, Entry.copying(piece_key(box), stored)))
        with writing(folder):
            digest = write_tensors(path, [entry for _, entry in entries])
            flush_to_disk(path)  # rank 0 cannot flush what another node wrote
        return ShardRecord(path.name, digest, [(box, entry.dtype) for box, entry in entries])

    def _publish(self, folder: Path, step: int, state: dict[str, Any], shards: list[ShardRecord]) -> None:
        if self.mesh.is_main:
            with writing(folder):
                self.describe_model(partial_path(folder))
                write_index(partial_path(folder), step, state, shards)
                publish(folder)
