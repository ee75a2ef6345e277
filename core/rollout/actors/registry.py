"""The model versions that the learner publishes for its actors."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import read_json, remove_folder, write_json, writing
from stillhouse.core.utils.locks import locked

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
    # `inputs.json`: see `Agreement.inputs`. None from the first release, whose learner posts no prompt board.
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

    # The first release shared out the prompts by a counter. Its learners and its actors still do.

    def take_prompts(self, version: Version, count: int) -> range:
        """Up to `count` positions in the stream of prompts. No other actor gets them."""
        with writing(self.root), locked(self.root / ".prompts.lock"):
            positions = self._next_prompts(version, count)
            write_json(self._counter(version), {"position": positions.start + len(positions)})
        return positions

    def has_prompts(self, version: Version) -> bool:
        return bool(self._next_prompts(version, 1))

    def rewind_counter(self, version: Version, position: int) -> None:
        if self._counter(version).exists():
            write_json(self._counter(version), {"position": position})

    def _counter(self, version: Version) -> Path:
        return self.root / f"next-prompt-{version.since}.json"

    def _next_prompts(self, version: Version, count: int) -> range:
        counter = self._counter(version)
        start = read_json(counter)["position"] if counter.exists() else version.first_prompt
        return range(start, min(start + count, version.settings.get("prompts") or start + count))
