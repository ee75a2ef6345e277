"""The model versions that the learner publishes for its actors."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import read_json, remove_folder

NOTE_NAME = "version.json"
INPUTS_NAME = "inputs.json"
FORMAT = "stillhouse-model-version"
VERSION = 1  # of the format, not of a model


@dataclass(frozen=True)
class Version:
    """The notes beside a published set of weights. The fields before `inputs` are the keys of `version.json`."""

    model_version: int
    step: int  # the last step that these weights were trained on
    since: int  # the first version with these settings; records of earlier ones are of no use
    first_prompt: int  # where the learner stood in the stream of prompts at version `since`
    settings: dict[str, Any]  # what an actor's config and records must agree with
    policy: dict[str, Any]  # the fields of the learner's `VersionPolicy`
    # `inputs.json`: see `Agreement.inputs`. None in a version that the first release published.
    inputs: dict[str, Any] | None = None

    def notes(self) -> dict[str, Any]:
        """The content of the two files, by name."""
        note = {"format": FORMAT, "version": VERSION, **asdict(self)}
        inputs = note.pop("inputs")
        return {NOTE_NAME: note, INPUTS_NAME: inputs}


@dataclass(frozen=True)
class Registry:
    """The published versions, each in `root/versions/vN`. The newest is never removed, so no N is given out twice."""

    root: Path

    def folder(self, number: int) -> Path:
        return self.root / "versions" / f"v{number}"

    def numbers(self) -> list[int]:
        """The versions that are there, oldest first."""
        matches = (re.fullmatch(r"v(\d+)", path.name) for path in (self.root / "versions").glob("v*"))
        return sorted(int(match[1]) for match in matches if match)

    def latest(self) -> Version | None:
        """The newest version, or None if none has been published."""
        while numbers := self.numbers():
            newest = numbers[-1]
            inputs_path = self.folder(newest) / INPUTS_NAME
            try:
                # In this order, a version that is removed meanwhile cannot pass for one without that file.
                inputs = read_json(inputs_path) if inputs_path.exists() else None
                note = read_json(self.folder(newest) / NOTE_NAME)
            except UserError:
                if newest not in self.numbers():  # the learner has just published another, and removed this one
                    continue
                raise
            format_name = note.pop("format", None)
            format_version = note.pop("version", None)
            if format_name != FORMAT or format_version != VERSION:
                raise UserError(f"{self.folder(newest)} is from a later release, or damaged. Upgrade")
            return Version(**note, inputs=inputs)
        return None

    def prune(self, in_use: Collection[int]) -> None:
        """Removes every version but the newest and those that actors are reading."""
        for number in self.numbers()[:-1]:
            if number in in_use:
                continue
            # On NFS this fails while someone has a file open. The next call tries again.
            with suppress(OSError):
                remove_folder(self.folder(number))
