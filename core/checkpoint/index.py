"""Finds, opens and verifies checkpoints, and writes their JSON index, which says where each piece of each tensor is.

A run keeps each checkpoint in `root/step-N`. docs/formats.md has the format.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from stillhouse.core.checkpoint.checksums import DamagedError, file_digest, file_digests, read_sealed, write_sealed
from stillhouse.core.checkpoint.fingerprint import digest_of
from stillhouse.core.checkpoint.tensors import DTYPE_CODES, DTYPES_BY_CODE, FilePiece, StoredTensor, Tensors
from stillhouse.core.utils.errors import UserError, on_every_rank
from stillhouse.core.utils.files import remove_folder, writing
from stillhouse.core.utils.logging import log
from stillhouse.parallel.boxes import Box
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Mesh

INDEX_NAME = "index.json"
FORMAT = "stillhouse-checkpoint"
VERSION = 2
# The prefix of a carried tensor: one that the model does not use, and that passes unchanged into an export.
CARRIED = "carried/"
STATE_FILE_PREFIX = "state-"


def is_weight(name: str) -> bool:
    """Returns whether a tensor belongs to the model. Optimizer and random states have a slash in their name."""
    return "/" not in name.removeprefix(CARRIED)


@dataclass(frozen=True)
class ShardFile:
    """A shard file that has been written. Each of its boxes is stored under its `piece_key`."""

    name: str
    sha256: str
    boxes: list[tuple[Box, torch.dtype]]


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose index has been read. Its tensors are lazy."""

    folder: Path
    step: int
    state: dict[str, Any]  # the trainer's scalars; empty for a model that was only imported
    tensors: Tensors
    files: dict[str, str]  # the SHA-256 of each file, by name

    @property
    def weights(self) -> Tensors:
        """The model's tensors and the carried ones."""
        return {name: tensor for name, tensor in self.tensors.items() if is_weight(name)}

    @property
    def model_files(self) -> list[str]:
        """All files but those of the optimizer's and the random states."""
        return [name for name in self.files if not name.startswith(STATE_FILE_PREFIX)]

    @property
    def identity(self) -> str:
        """A digest of its files. It stays when the checkpoint is moved, and when its state is amended."""
        return digest_of(self.files)

    def verify(self, file_names: Iterable[str]) -> None:
        """Raises `DamagedError` unless each of these files matches its checksum."""
        paths = {name: self.folder / name for name in file_names}
        for path in paths.values():
            if not path.is_file():
                raise DamagedError(f"{path} is missing")
        for (name, path), digest in zip(paths.items(), file_digests(list(paths.values())), strict=True):
            if digest != self.files[name]:
                raise DamagedError(f"{path} is damaged: it does not match its checksum")


def piece_key(box: Box) -> str:
    """Returns a box's key in a shard file: its tensor's name and its offset, such as `lm_head.weight@512,0`."""
    offset = ",".join(map(str, box.offset))
    return f"{box.name}@{offset}"


def _tensor_entries(shards: Sequence[ShardFile]) -> dict[str, Any]:
    """Returns the index's `tensors`: the boxes of all shards, regrouped by the tensor that they are part of."""
    entries: dict[str, Any] = {}
    for shard in shards:
        for box, dtype in shard.boxes:
            if box.name not in entries:
                entries[box.name] = {"shape": box.global_shape, "dtype": DTYPE_CODES[dtype], "pieces": []}
            piece = {"file": shard.name, "key": piece_key(box), "offset": box.offset, "size": box.size}
            entries[box.name]["pieces"].append(piece)
    return entries


def write_index(folder: Path, step: int, state: dict[str, Any], shards: Sequence[ShardFile]) -> None:
    """Writes the index of `folder`, whose other files must all be there already."""
    digests = {shard.name: shard.sha256 for shard in shards}  # these were hashed as they were written
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    content = {
        "format": FORMAT,
        "version": VERSION,
        "step": step,
        "state": state,
        "files": digests | {name: file_digest(folder / name) for name in names if name not in digests},
        "tensors": _tensor_entries(shards),
    }
    write_sealed(folder / INDEX_NAME, content)


def replace_state(folder: Path, changes: dict[str, Any]) -> None:
    """Changes entries of a published checkpoint's `state`. A reader finds the old index or the new."""
    content = read_sealed(folder / INDEX_NAME, FORMAT, VERSION)
    write_sealed(folder / INDEX_NAME, content | {"version": VERSION, "state": content["state"] | changes})


def is_checkpoint(folder: Path) -> bool:
    return (folder / INDEX_NAME).is_file()


def _stored_tensor(folder: Path, entry: dict[str, Any]) -> StoredTensor:
    pieces = tuple(
        FilePiece(folder / piece["file"], piece["key"], offset=tuple(piece["offset"]), size=tuple(piece["size"]))
        for piece in entry["pieces"]
    )
    return StoredTensor(tuple(entry["shape"]), DTYPES_BY_CODE[entry["dtype"]], pieces)


def open_checkpoint(folder: Path) -> Checkpoint:
    """Reads and checks the index alone. `Checkpoint.verify` checks the other files."""
    content = read_sealed(folder / INDEX_NAME, FORMAT, VERSION)
    tensors = {name: _stored_tensor(folder, entry) for name, entry in content["tensors"].items()}
    return Checkpoint(folder, content["step"], content["state"], tensors, content["files"])


def step_folder(root: Path, step: int) -> Path:
    return root / f"step-{step}"


def saved_steps(root: Path) -> list[int]:
    """Returns the steps that have a checkpoint, oldest first."""
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in root.glob("step-*"))
    return sorted(int(match[1]) for match in matches if match)


def remove_old(root: Path, keep_last: int, best: int | None) -> None:
    """Removes every checkpoint but the newest `keep_last` and that of the step `best`."""
    with writing(root):
        for step in saved_steps(root)[:-keep_last]:
            if step != best:
                remove_folder(step_folder(root, step))


def newest_in(folder: Path) -> Path:
    """Returns the newest checkpoint in a run's folder or in its `checkpoints`, and any other folder as it is."""
    for root in (folder / "checkpoints", folder):
        if steps := saved_steps(root):
            return step_folder(root, steps[-1])
    return folder


def open_verified(folder: Path, mesh: Mesh, model_only: bool = False) -> Checkpoint:
    """Opens a checkpoint, and has each rank verify its share of the files. On damage, all raise `DamagedError`."""

    def open_and_verify_share() -> Checkpoint:
        checkpoint = open_checkpoint(folder)
        names = sorted(checkpoint.model_files if model_only else checkpoint.files)
        checkpoint.verify(names[mesh.rank :: mesh.world.size])
        return checkpoint

    return on_every_rank(mesh.host, open_and_verify_share)


def _set_aside(folder: Path) -> None:
    """Renames `step-N` to `damaged-step-N-1`, or to a later number if that step was damaged before."""
    root = folder.parent
    earlier_copies = len(list(root.glob(f"damaged-{folder.name}-*")))
    with writing(root):
        folder.rename(root / f"damaged-{folder.name}-{earlier_copies + 1}")


def newest_whole_checkpoint(root: Path, mesh: Mesh) -> Checkpoint | None:
    """Returns the checkpoint to resume from, or None if there never was one. All ranks must call it together.

    Newer checkpoints that are damaged are reported, and kept under another name.
    """
    steps = gather_objects(saved_steps(root), mesh.host)[0]  # all ranks go by the main rank's listing
    damage_by_folder: dict[Path, str] = {}
    for step in reversed(steps):
        folder = step_folder(root, step)
        try:
            checkpoint = open_verified(folder, mesh)
        except DamagedError as error:
            damage_by_folder[folder] = str(error)
            continue
        for damaged_folder, damage in damage_by_folder.items():
            log.warning("%s. Setting that checkpoint aside and using %s", damage, folder)
            if mesh.is_main:
                _set_aside(damaged_folder)
        return checkpoint
    if damage_by_folder:
        reasons = "; ".join(damage_by_folder.values())
        raise UserError(f"No checkpoint can be resumed: {reasons}. Restore one, or choose another run.dir")
    return None
