"""A checkpoint's JSON index. docs/checkpoints.md describes the format."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from stillhouse.core.checkpoint.tensors import DTYPE_CODES, DTYPES_BY_CODE, Piece, StoredTensor, Tensors, file_digest
from stillhouse.core.errors import UserError
from stillhouse.core.files import read_json, write_json
from stillhouse.parallel.boxes import Box

INDEX_NAME = "index.json"
FORMAT = "stillhouse-checkpoint"
VERSION = 1
CARRIED = "carried/"  # before the name of a tensor that passes unchanged from the source into an export


class DamagedError(UserError):
    """A stored file is not as it was written."""


@dataclass(frozen=True)
class ShardRecord:
    """What one shard file holds. A box is stored under its `piece_key`."""

    file: str
    sha256: str
    boxes: list[tuple[Box, torch.dtype]]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    state: dict[str, Any]
    tensors: Tensors
    files: dict[str, str]  # name -> SHA-256

    @property
    def weights(self) -> Tensors:
        """The model's tensors. The optimizer's and the others have a slash in their name."""
        return {name: tensor for name, tensor in self.tensors.items() if "/" not in name.removeprefix(CARRIED)}

    def verify(self, names: Iterable[str]) -> None:
        for name in names:
            path = self.folder / name
            if not path.is_file():
                raise DamagedError(f"{path} is missing")
            if file_digest(path) != self.files[name]:
                raise DamagedError(f"{path} is damaged: it does not match its checksum")


def piece_key(box: Box) -> str:
    return f"{box.name}@{','.join(map(str, box.offset))}"


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def write_sealed(path: Path, content: dict[str, Any]) -> None:
    """Writes JSON that carries its own checksum."""
    write_json(path, content | {"sha256": _checksum(content)}, indent=None)


def read_sealed(path: Path, kind: str, version: int) -> dict[str, Any]:
    try:
        content = read_json(path)
    except UserError as error:
        raise DamagedError(f"{path} is missing or damaged") from error
    if content.get("format") == kind and isinstance(content.get("version"), int) and content["version"] > version:
        raise UserError(f"{path} has format version {content['version']}; this release reads {version}. Upgrade")
    if content.pop("sha256", None) != _checksum(content) or content.get("format") != kind:
        raise DamagedError(f"{path} is damaged: it does not match its checksum")
    return content


def write_index(folder: Path, step: int, state: dict[str, Any], shards: Sequence[ShardRecord]) -> None:
    """Lists the shards' pieces, with a checksum for every file in `folder`."""
    tensors: dict[str, Any] = {}
    for shard in shards:
        for box, dtype in shard.boxes:
            entry = tensors.setdefault(box.name, {"shape": box.global_shape, "dtype": DTYPE_CODES[dtype], "pieces": []})
            entry["pieces"].append({"file": shard.file, "key": piece_key(box), "offset": box.offset, "size": box.size})
    files = {shard.file: shard.sha256 for shard in shards}
    others = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()} - set(files)
    files |= {name: file_digest(folder / name) for name in sorted(others)}
    content = {"format": FORMAT, "version": VERSION, "step": step, "state": state, "files": files, "tensors": tensors}
    write_sealed(folder / INDEX_NAME, content)


def is_checkpoint(folder: Path) -> bool:
    return (folder / INDEX_NAME).is_file()


def open_checkpoint(folder: Path) -> Checkpoint:
    """Reads the index alone; `Checkpoint.verify` checks the other files."""
    content = read_sealed(folder / INDEX_NAME, FORMAT, VERSION)
    tensors = {
        name: StoredTensor(
            tuple(entry["shape"]),
            DTYPES_BY_CODE[entry["dtype"]],
            tuple(Piece(folder / p["file"], p["key"], tuple(p["offset"]), tuple(p["size"])) for p in entry["pieces"]),
        )
        for name, entry in content["tensors"].items()
    }
    return Checkpoint(folder, content["step"], content["state"], tensors, content["files"])
