"""Writes checkpoints and exports in the background, while training goes on. Each appears whole or not at all."""

import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stillhouse.core.checkpoint.hf.convert import ExtraFiles, build_folder, export_snapshot
from stillhouse.core.checkpoint.index import STATE_FILE_PREFIX, SavedBox, ShardFile, is_weight, piece_key, write_index
from stillhouse.core.checkpoint.tensors import PendingTensor, Snapshot, Tensors, write_tensors
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.utils.errors import on_every_rank
from stillhouse.core.utils.files import flush_to_disk
from stillhouse.core.utils.host_memory import host_memory_share
from stillhouse.core.utils.logging import log
from stillhouse.parallel.boxes import Box
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Mesh

COPIED_SHARE = 0.8  # of a rank's share of the host's free memory, the most that the copy for a checkpoint may take


def _copy_to_host(views: Iterable[tuple[Box, Tensor]]) -> Snapshot:
    # Not `.cpu()`, which would not copy a tensor that is there already, while the next step goes on to change it.
    return [(box, torch.empty(view.shape, dtype=view.dtype).copy_(view)) for box, view in views]


class Saver:
    """The background writer. Every rank has one, and all ranks call its methods in the same order.

    At most one write is in flight, and its outcome is the same on every rank. The writing threads talk over
    `mesh.saver`, so their collectives never interleave with those of the training loop.

    Args:
        mesh: The ranks that save together.
        describe_model: Writes the model's config, tokenizer and card into a folder.
        carried: Tensors that the model does not use, and that pass unchanged into each checkpoint and export.
    """

    def __init__(self, mesh: Mesh, describe_model: Callable[[Path], None], carried: Tensors) -> None:
        self.mesh = mesh
        self.describe_model = describe_model
        self.error: Exception | None = None  # that of a write that failed
        self._carried = carried
        self._thread: threading.Thread | None = None

    def save(
        self,
        folder: Path,
        step: int,
        views: Iterable[tuple[Box, Tensor]],
        state: dict[str, Any],
        then: Callable[[], None] = lambda: None,
    ) -> None:
        """Starts to write a checkpoint, and returns once this rank's `views` have been copied to host memory.

        Every rank calls `then`, in the background, when the checkpoint has been published. If a host has no room for
        the copy, all ranks write straight from their `views`, and return when that has ended.
        """

        def write(snapshot: Snapshot) -> None:
            self._write_checkpoint(folder, step, snapshot, state, then)

        self.wait()
        views = list(views)
        if self._hosts_have_room(views):
            self._start(views, write)
            return
        log.info("The host has too little free memory for a copy of the state, so training waits for this checkpoint")
        self._write(write, [(box, view.detach()) for box, view in views])

    def _hosts_have_room(self, views: list[tuple[Box, Tensor]]) -> bool:
        room = COPIED_SHARE * host_memory_share(self.mesh.saver)
        return all(gather_objects(sum(view.nbytes for _, view in views) <= room, self.mesh.saver))

    def export(
        self,
        target: Path,
        views: Iterable[tuple[Box, Tensor]],
        spec: ModelSpec,
        dtype: torch.dtype,
        notes: ExtraFiles,
    ) -> None:
        """Starts to write a Hugging Face folder, and returns as `save` does."""

        def write(snapshot: Snapshot) -> None:
            export_snapshot(
                snapshot,
                target,
                spec=spec,
                carried=self._carried,
                describe_model=self.describe_model,
                dtype=dtype,
                ranks=self.mesh.saver,
                notes=notes,
            )

        self._start(views, write)

    def wait(self) -> None:
        """Waits for the write in flight, and raises its error if it failed."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        if self.error is not None:
            raise self.error

    def _start(self, views: Iterable[tuple[Box, Tensor]], write: Callable[[Snapshot], None]) -> None:
        self.wait()
        self._thread = threading.Thread(target=self._write, args=(write, _copy_to_host(views)), daemon=True)
        self._thread.start()

    def _write(self, write: Callable[[Snapshot], None], snapshot: Snapshot) -> None:
        try:
            write(snapshot)
        except Exception as error:
            self.error = error

    def _write_checkpoint(
        self,
        folder: Path,
        step: int,
        snapshot: Snapshot,
        state: dict[str, Any],
        then: Callable[[], None],
    ) -> None:
        """Has every rank write its shards, and the main rank add the model's small files and the index."""

        def finish(hidden: Path, shards_by_rank: list[list[ShardFile]]) -> None:
            self.describe_model(hidden)
            write_index(hidden, step, state, [shard for shards in shards_by_rank for shard in shards])

        build_folder(folder, self.mesh.saver, lambda hidden: self._write_shards(hidden, snapshot), finish)
        on_every_rank(self.mesh.saver, then)

    def _write_shards(self, folder: Path, snapshot: Snapshot) -> list[ShardFile]:
        """Writes this rank's two shards. The states have their own, so that an export need not verify them."""
        weights = [(box, values) for box, values in snapshot if is_weight(box.name)]
        states = [(box, values) for box, values in snapshot if not is_weight(box.name)]
        # No rank holds the carried tensors in memory. The ranks take turns to copy one whole from its source file.
        local_carried = dict(list(self._carried.items())[self.mesh.rank :: self.mesh.world.size])
        return [
            self._write_shard(folder, "shard-", weights, local_carried),
            self._write_shard(folder, STATE_FILE_PREFIX, states, carried={}),
        ]

    def _write_shard(self, folder: Path, prefix: str, snapshot: Snapshot, carried: Tensors) -> ShardFile:
        boxes = []
        tensors = []
        for box, values in snapshot:
            boxes.append(SavedBox(box, values.dtype))
            tensors.append(PendingTensor.from_memory(piece_key(box), values))
        for name, stored in carried.items():
            box = Box.whole(name, stored.shape)
            boxes.append(SavedBox(box, stored.dtype))
            tensors.append(PendingTensor.from_stored(piece_key(box), stored))

        path = folder / f"{prefix}{self.mesh.rank:05}.safetensors"
        digest = write_tensors(path, tensors)
        flush_to_disk(path)  # the main rank cannot flush what another node wrote
        return ShardFile(path.name, digest, boxes)
