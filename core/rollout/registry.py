"""The published model versions, and the counter from which actors take prompts."""

import fcntl
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stillhouse.core.errors import UserError
from stillhouse.core.files import read_json, remove_folder, write_json, writing

NOTE_NAME = "version.json"
FORMAT = "stillhouse-model-version"
VERSION = 1


@dataclass(frozen=True)
class Version:
    model_version: int
    step: int
    since: int  # the first version with these settings; records of earlier ones are of no use
    first_prompt: int  # where in the stream of prompts the learner stood then
    settings: dict[str, Any]
    policy: dict[str, Any]  # the learner's VersionPolicy


@dataclass(frozen=True)
class Registry:
    """The newest version is never removed, so no number is ever given out twice."""

    root: Path

    def folder(self, number: int) -> Path:
        return self.root / "versions" / f"v{number}"

    def numbers(self) -> list[int]:
        found = (re.fullmatch(r"v(\d+)", path.name) for path in (self.root / "versions").glob("v*"))
        return sorted(int(match[1]) for match in found if match)

    def latest(self) -> Version | None:
        while numbers := self.numbers():
            try:
                note = read_json(self.folder(numbers[-1]) / NOTE_NAME)
            except UserError:
                if self.numbers()[-1] > numbers[-1]:  # removed meanwhile
                    continue
                raise
            if (note.pop("format", None), note.pop("version", None)) != (FORMAT, VERSION):
                raise UserError(f"{self.folder(numbers[-1])} is from a later release, or damaged. Upgrade")
            return Version(**note)
        return None

    def prune(self, in_use: Collection[int]) -> None:
        for number in self.numbers()[:-1]:
            if number not in in_use:
                with suppress(OSError):  # on NFS, a file that someone still has open; the next round takes it
                    remove_folder(self.folder(number))

    def take_prompts(self, version: Version, count: int) -> range:
        """Positions in the stream of prompts that no other actor gets."""
        path = self.root / f"next-prompt-{version.since}.json"
        with writing(path), (self.root / ".prompts.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            start = read_json(path)["position"] if path.exists() else version.first_prompt
            write_json(path, {"position": start + count})
        return range(start, start + count)
