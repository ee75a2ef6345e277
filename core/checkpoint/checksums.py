"""SHA-256 checksums of files, and sealed JSON: an object that carries the checksum of its own content."""

import hashlib
import json
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import read_json, write_json
from stillhouse.parallel.init import current_rendezvous


class DamagedError(UserError):
    """A stored file is not as it was written."""


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _file_identity(path: Path) -> str:
    """Returns a key that is the same on all nodes that mount a file. A node's own copy has another, so is read too."""
    status = path.stat()
    identity = f"{path.resolve()}:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"
    return hashlib.sha256(os.fsencode(identity)).hexdigest()


def file_digests(paths: Iterable[Path]) -> dict[Path, str]:
    """Returns the SHA-256 of each file. Ranks that ask for the same files share the reading."""
    rendezvous = current_rendezvous()
    if rendezvous is None:
        return {path: file_digest(path) for path in paths}
    keys = {path: _file_identity(path) for path in paths}
    digests = rendezvous.share_jobs({key: partial(file_digest, path) for path, key in keys.items()})
    return {path: digests[key] for path, key in keys.items()}


def _json_digest(content: dict[str, Any]) -> str:
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def write_sealed(path: Path, content: dict[str, Any]) -> None:
    """Writes `content` as JSON, with its checksum under the key `sha256`."""
    write_json(path, content | {"sha256": _json_digest(content)}, indent=None)


def read_sealed(path: Path, format_name: str, version: int) -> dict[str, Any]:
    """Returns the content of a sealed file, which must state `format_name` and a version up to `version`."""
    try:
        content = read_json(path)
    except UserError as error:
        raise DamagedError(f"{path} is missing or damaged") from error

    # The version comes before the checksum: a file from a later release must be refused, not set aside as damaged.
    has_format = content.get("format") == format_name
    stored_version = content.get("version")
    if has_format and isinstance(stored_version, int) and stored_version > version:
        raise UserError(f"{path} has format version {stored_version}; this release reads {version}. Upgrade")

    stored_digest = content.pop("sha256", None)
    if stored_digest != _json_digest(content) or not has_format:
        raise DamagedError(f"{path} is damaged: it does not match its checksum")
    return content
