"""The model versions that a learner publishes, and the terms on which it takes their records."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from stillhouse.core.rollout.actors.records import RecordSpec
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import read_json, remove_folder

NOTE_NAME = "version.json"
INPUTS_NAME = "inputs.json"
FORMAT = "stillhouse-model-version"
VERSION = 1  # of the format, not of a model

# These are the digests, with their names in messages. The other inputs are config keys, with their values.
DIGESTS = {
    "model": "the weights of the model (model.path)",
    "model_config": "the config.json of the model (model.path)",
    "teacher": "the weights of the teacher (teacher.path)",
    "teacher_config": "the config.json of the teacher (teacher.path)",
    "teacher_commit": "the revision of the teacher (teacher.revision)",
    "teacher_view": "the teachers' prompts, alignment or top k, or in the rows that each is given",
}


@dataclass(frozen=True)
class ModelVersion:
    """Describes a published set of weights. The fields before `inputs` are the keys of `version.json`."""

    model_version: int
    step: int  # the last step that these weights were trained on
    since: int  # the first version with these settings; records of earlier ones are of no use
    first_prompt: int  # where the learner stood in the stream of prompts at version `since`
    settings: dict[str, Any]  # what an actor's config and records must agree with
    policy: dict[str, Any]  # the fields of the learner's `VersionPolicy`
    # `inputs.json`: see `Handshake.inputs`. None in a version that the first release published.
    inputs: dict[str, Any] | None = None

    def notes(self) -> dict[str, Any]:
        """Returns the content of the two JSON files, by name."""
        note = {"format": FORMAT, "version": VERSION, **asdict(self)}
        inputs = note.pop("inputs")
        return {NOTE_NAME: note, INPUTS_NAME: inputs}


@dataclass(frozen=True)
class VersionRegistry:
    """Holds the published versions, each in `root/versions/vN`. The newest always stays, so no N is used twice."""

    root: Path

    def folder(self, number: int) -> Path:
        return self.root / "versions" / f"v{number}"

    def numbers(self) -> list[int]:
        """Returns the numbers of the versions that exist, oldest first."""
        matches = (re.fullmatch(r"v(\d+)", path.name) for path in (self.root / "versions").glob("v*"))
        return sorted(int(match[1]) for match in matches if match)

    def latest(self) -> ModelVersion | None:
        """Returns the newest version, or None if none has been published."""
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
            return ModelVersion(**note, inputs=inputs)
        return None

    def prune(self, in_use: Collection[int]) -> None:
        """Removes every version but the newest and those that actors are reading."""
        for number in self.numbers()[:-1]:
            if number in in_use:
                continue
            # On NFS this fails while someone has a file open. The next call tries again.
            with suppress(OSError):
                remove_folder(self.folder(number))


@dataclass(frozen=True)
class VersionPolicy:
    """Decides which records make the next step, and when actors must wait.

    The learner publishes it with each version, so that both sides decide alike. Its field names are stored keys.
    A record's version is that of the weights that sampled it.
    """

    step_size: int  # records in one step
    max_staleness: int  # how many versions a usable record may be behind the latest
    strict: bool  # whether all records of a step must have one version
    drain_threshold: int  # if strict: an old version that is down to this many records may be left behind
    max_backlog: int  # actors wait while this many usable records are unclaimed

    def oldest_usable(self, latest: int, since: int) -> int:
        """Returns the oldest version that may be trained on. `since` is the first with the current settings."""
        return max(latest - self.max_staleness, since)

    def choose(self, versions: Sequence[int], draining: bool = False) -> list[int]:
        """Returns the next step's records, as indices into `versions`, which has the version of each usable record.

        The oldest come first. The list is empty until they fill a step, unless `draining` says that no more will come.
        """
        candidates = sorted(range(len(versions)), key=lambda index: versions[index])
        if self.strict and versions:
            step_version = self._step_version(versions)
            candidates = [index for index in candidates if versions[index] == step_version]
        if len(candidates) < self.step_size and not draining:
            return []
        return candidates[: self.step_size]

    def _step_version(self, versions: Sequence[int]) -> int:
        """Returns the one version that a strict step is made of.

        An old version is left behind once it is down to the threshold, or can no longer fill a step.
        """
        counts = Counter(versions)
        filling_a_step = sorted(version for version, count in counts.items() if count >= self.step_size)
        if not filling_a_step:
            return min(versions)
        *older, newest = filling_a_step
        for version in older:
            if counts[version] > self.drain_threshold:
                return version
        return newest

    def is_full(self, versions: Sequence[int]) -> bool:
        """Returns whether actors must wait. They never do while the learner lacks a step, or both would hang."""
        return len(versions) >= self.max_backlog and bool(self.choose(versions))


@dataclass(frozen=True)
class Handshake:
    """Holds what an actor must have in common with its learner. Each side derives it from its own config and files."""

    record_spec: RecordSpec
    policy: VersionPolicy
    settings: dict[str, Any]  # published in each version's `version.json`
    inputs: dict[str, Any]  # published beside it. A digest is absent if this side does not have those files

    def difference(self, version: ModelVersion) -> str | None:
        """Returns why the learner that published `version` cannot use this side's records, or None if it can."""
        their_inputs = version.inputs or {}
        shared_inputs = [name for name in self.inputs if name in their_inputs]
        # The learner alone decides the length. Paths differ between machines, and count only where content cannot.
        ignored = ["prompts"]
        if "model_config" in shared_inputs:
            ignored.append("model")
        if "teacher" in shared_inputs:
            ignored.append("teacher")

        for key, value in self.settings.items():
            theirs = version.settings.get(key)
            if key in ignored or theirs == value:
                continue
            if key == "data":
                return "This actor differs from the learner in data.train, or the way it is tokenized"
            return f"This actor's {key} is {value!r}, and the learner's is {theirs!r}"
        for name in shared_inputs:
            if self.inputs[name] == their_inputs[name]:
                continue
            if name in DIGESTS:
                return f"This actor differs from the learner in {DIGESTS[name]}"
            return f"This actor's {name} is {self.inputs[name]!r}, and the learner's is {their_inputs[name]!r}"
        return None
