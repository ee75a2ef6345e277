"""Writes a model's checkpoints and exports in the background, while it trains."""

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stillhouse.core.checkpoint.hf.convert import export_snapshot
from stillhouse.core.checkpoint.index import STATE_FILE_PREFIX, ShardBoxes, is_weight, whole_boxes, write_checkpoint
from stillhouse.core.checkpoint.publishing import Files
from stillhouse.core.checkpoint.rounding import Precision
from stillhouse.core.checkpoint.tensors import Snapshot, Tensors
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.utils.errors import on_main_rank
from stillhouse.core.utils.host_memory import host_memory_share
from stillhouse.core.utils.logging import log
from stillhouse.parallel.boxes import Box, slices
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Mesh

COPIED_SHARE = 0.8  # of a rank's share of the host's free memory, the most that the copy for a checkpoint may take


class Saver:
    """Writes in the background. Every rank has one, and all ranks call its methods in the same order.

    At most one write is in flight, and its outcome is the same on every rank. The writing threads talk over
    `mesh.saver`, so their collectives never interleave with those of the training loop.

    Args:
        mesh: The ranks that save together.
        files: The model's config, tokenizer and card, which go with the weights.
        carried: Tensors that the model does not use, and that pass unchanged into each checkpoint and export.
        dtype: The training precision.
        fp32_source: The source's values of the tensors that it keeps in fp32, as exports then do.
    """

    def __init__(
        self, mesh: Mesh, files: Files, carried: Tensors, dtype: torch.dtype, fp32_source: Mapping[str, Tensor]
    ) -> None:
        self.mesh = mesh
        self.error: Exception | None = None  # that of a write that failed
        self._files = files
        self._carried = carried
        self._fp32_source = fp32_source
        self._precision = Precision(str(dtype), list(fp32_source))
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

        The first rank calls `then`, in the background, when the checkpoint has been published. If a host has no room
        for the copy, all ranks write straight from their `views`, and return when that has ended.
        """

        def write(snapshot: Snapshot) -> None:
            rank = self.mesh.rank
            weights = [(box, values) for box, values in snapshot if is_weight(box.name)]
            states = [(box, values) for box, values in snapshot if not is_weight(box.name)]
            # No rank holds the carried tensors in memory. The ranks take turns to copy one from its source file.
            carried = whole_boxes(self._carried)[rank :: self.mesh.world.size]
            # The states have a shard of their own, so that an export need not verify them.
            shards: dict[str, ShardBoxes] = {
                f"shard-{rank:05}.safetensors": [*weights, *carried],
                f"{STATE_FILE_PREFIX}{rank:05}.safetensors": states,
            }
            with_precision = state | {"precision": asdict(self._precision)}
            write_checkpoint(folder, step, with_precision, shards, self._files, self.mesh.saver)
            on_main_rank(self.mesh.saver, then)

        self.wait()
        views = self._unrounded(views)
        room = COPIED_SHARE * host_memory_share(self.mesh.saver)
        if all(gather_objects(sum(view.nbytes for _, view in views) <= room, self.mesh.saver)):
            self._start(views, write)
            return
        log.info("The host has too little free memory for a copy of the state, so training waits for this checkpoint")
        self._write(write, [(box, view.detach()) for box, view in views])

    def export(
        self,
        target: Path,
        views: Iterable[tuple[Box, Tensor]],
        spec: ModelSpec,
        dtype: torch.dtype,
        notes: Files,
        as_int4: bool = False,
    ) -> None:
        """Starts to write a Hugging Face folder with the files in `notes` added, and returns as `save` does."""

        def write(snapshot: Snapshot) -> None:
            files = {**self._files, **notes}
            ranks = self.mesh.saver
            export_snapshot(snapshot, target, spec, self._carried, files, dtype, self._precision, ranks, as_int4)

        self._start(self._unrounded(views), write)

    def _unrounded(self, views: Iterable[tuple[Box, Tensor]]) -> Snapshot:
        """Returns the views with a frozen tensor that the source has in fp32 as it is there, and not as it was run."""
        unrounded = []
        for box, view in views:
            if box.name in self._fp32_source and view.dtype != torch.float32:
                source = self._fp32_source[box.name][slices(box.offset, box.size)]
                is_unchanged = torch.equal(source.to(view), view)
                view = source if is_unchanged else view.float()
            unrounded.append((box, view))
        return unrounded

    def wait(self) -> None:
        """Waits for the write in flight, and raises its error if it failed."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        if self.error is not None:
            raise self.error

    def _start(self, views: Iterable[tuple[Box, Tensor]], write: Callable[[Snapshot], None]) -> None:
        self.wait()
        # Not `.cpu()`, which would not copy a tensor that is there already, while the next step changes it.
        snapshot = [(box, torch.empty(view.shape, dtype=view.dtype).copy_(view)) for box, view in views]
        self._thread = threading.Thread(target=self._write, args=(write, snapshot), daemon=True)
        self._thread.start()

    def _write(self, write: Callable[[Snapshot], None], snapshot: Snapshot) -> None:
        try:
            write(snapshot)
        except Exception as error:
            self.error = error
