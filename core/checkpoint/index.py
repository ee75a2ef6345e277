"""Writes, finds, opens and verifies checkpoints. Their JSON index says where each piece of each tensor is.

A run keeps each checkpoint in `root/step-N`. docs/formats.md has the format.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor

from stillhouse.core.checkpoint.checksums import DamagedError, file_digest, file_digests, read_sealed, write_sealed
from stillhouse.core.checkpoint.fingerprint import digest_of
from stillhouse.core.checkpoint.publishing import Files, write_folder
from stillhouse.core.checkpoint.tensors import DTYPE_CODES, DTYPES_BY_CODE, FilePiece, StoredTensor, Tensors
from stillhouse.core.utils.errors import on_every_rank
from stillhouse.parallel.boxes import Box
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import Mesh

INDEX_NAME = "index.json"
FORMAT = "stillhouse-checkpoint"
VERSION = 2
# The prefix of a carried tensor: one that the model does not use, and that passes unchanged into an export.
CARRIED = "carried/"
STATE_FILE_PREFIX = "state-"
QUANTIZATION = "quantization"  # the entry of a checkpoint's state that says which grid its projections lie on

ShardBoxes = Sequence[tuple[Box, Tensor | StoredTensor]]  # what one shard file will hold


def is_weight(name: str) -> bool:
    """Returns whether a tensor belongs to the model. Optimizer and random states have a slash in their name."""
    return "/" not in name.removeprefix(CARRIED)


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
    def is_int4(self) -> bool:
        """Whether its projections lie on the four-bit grid."""
        return self.state.get(QUANTIZATION) == "int4"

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
        expected = {self.folder / name: self.files[name] for name in file_names}
        for path in expected:
            if not path.is_file():
                raise DamagedError(f"{path} is missing")
        for path, digest in file_digests(expected).items():
            if digest != expected[path]:
                raise DamagedError(f"{path} is damaged: it does not match its checksum")


def _piece_key(box: Box) -> str:
    """Returns a box's key in a shard file: its tensor's name and its offset, such as `lm_head.weight@512,0`."""
    offset = ",".join(map(str, box.offset))
    return f"{box.name}@{offset}"


def whole_boxes(tensors: Tensors) -> ShardBoxes:
    return [(Box.whole(name, tensor.shape), tensor) for name, tensor in tensors.items()]


def write_checkpoint(
    target: Path, step: int, state: dict[str, Any], local_shards: Mapping[str, ShardBoxes], files: Files, ranks: Group
) -> None:
    """Has every rank write its shards, which are given by file name. The first rank adds `files` and the index."""
    local_pieces = [(name, box, values.dtype) for name, boxes in local_shards.items() for box, values in boxes]
    pieces = chain.from_iterable(gather_objects(local_pieces, ranks))

    def write_index(folder: Path, shard_digests: dict[str, str]) -> None:
        tensors: dict[str, Any] = {}
        for name, box, dtype in pieces:
            entry = tensors.setdefault(box.name, {"shape": box.global_shape, "dtype": DTYPE_CODES[dtype], "pieces": []})
            entry["pieces"].append({"file": name, "key": _piece_key(box), "offset": box.offset, "size": box.size})
        digests = shard_digests | {name: file_digest(folder / name) for name in files}
        content = {"step": step, "state": state, "files": digests, "tensors": tensors}
        write_sealed(folder / INDEX_NAME, {"format": FORMAT, "version": VERSION} | content)

    shards = {name: {_piece_key(box): values for box, values in boxes} for name, boxes in local_shards.items()}
    write_folder(target, ranks, shards, files, write_index)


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
    tensors.pop(f"{CARRIED}lm_head.weight", None)  # some checkpoints carry their source's copy of a tied, trained head
    return Checkpoint(folder, content["step"], content["state"], tensors, content["files"])


def saved_steps(root: Path) -> list[int]:
    """Returns the steps that have a checkpoint, oldest first."""
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in root.glob("step-*"))
    return sorted(int(match[1]) for match in matches if match)


def newest_in(folder: Path) -> Path:
    """Returns the newest checkpoint in a run's folder or in its `checkpoints`, and any other folder as it is."""
    for root in (folder / "checkpoints", folder):
        if steps := saved_steps(root):
            return root / f"step-{steps[-1]}"
    return folder


def open_verified(folder: Path, mesh: Mesh, model_only: bool = False) -> Checkpoint:
    """Opens a checkpoint, and has each rank verify its share of the files. On damage, all raise `DamagedError`."""

    def open_and_verify_share() -> Checkpoint:
        checkpoint = open_checkpoint(folder)
        names = sorted(checkpoint.model_files if model_only else checkpoint.files)
        checkpoint.verify(names[mesh.rank :: mesh.world.size])
        return checkpoint

    return on_every_rank(mesh.host, open_and_verify_share)
