"""How actors share out the prompts, so that each is trained on once, however often its record is lost on the way.

A prompt is named by its position in the stream that `SampleOrder` defines. The learner posts the pending positions. An
actor takes one by creating the file `taken/POSITION`, and the learner requeues it by removing that file. Nobody holds a
lock, so a suspended process holds up no other.
"""

import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.order import SampleOrder
from stillhouse.core.model.batch import Image
from stillhouse.core.rollout.groups import PromptGroup
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import read_json, write_json, writing

Spans = list[list[int]]  # `[start, stop]` pairs, in order and apart

MAX_POSITION_DIGITS = 9


@dataclass(frozen=True)
class PendingPrompts:
    """Holds the positions before `stop` that have not been trained on."""

    trained: Spans
    stop: int

    def __contains__(self, position: int) -> bool:
        return position < self.stop and not any(start <= position < stop for start, stop in self.trained)

    def __iter__(self) -> Iterator[int]:
        gap_start = 0
        for start, stop in self.trained:
            yield from range(gap_start, min(start, self.stop))
            gap_start = stop
        yield from range(gap_start, self.stop)

    def without(self, positions: Iterable[int]) -> "PendingPrompts":
        """Returns what is pending once `positions` have been trained on."""
        merged: Spans = []
        for start, stop in sorted(self.trained + [[position, position + 1] for position in positions]):
            if merged and start <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([start, stop])
        return PendingPrompts(merged, self.stop)


class PromptQueue:
    """Hands out the positions of one stream. All versions with the same `since` share a queue."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._pending_file = folder / "wanted.json"
        self._taken = folder / "taken"

    def is_in_use(self) -> bool:
        """Returns whether an actor has ever taken a prompt. Another engine's actors choose their own."""
        return self._taken.exists()

    def post(self, pending: PendingPrompts) -> None:
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        write_json(self._pending_file, {"trained": pending.trained, "stop": pending.stop}, indent=None)

    def taken(self) -> set[int]:
        try:
            return {int(path.name) for path in self._taken.iterdir() if path.name.isdecimal()}
        except FileNotFoundError:
            return set()

    def mark_taken(self, position: int) -> bool:
        """Takes a position, and returns False if it was taken already."""
        try:
            (self._taken / str(position)).touch(exist_ok=False)
        except (FileExistsError, FileNotFoundError):  # the second: the learner has moved on to another queue
            return False
        return True

    def requeue(self, positions: Iterable[int]) -> None:
        for position in positions:
            (self._taken / str(position)).unlink(missing_ok=True)

    def has_free(self) -> bool:
        return bool(self._first_free(1, self.taken()))

    def take(self, count: int, announce: Callable[[list[int]], None]) -> list[int]:
        """Takes up to `count` positions that no other actor has.

        `announce` gets each before it is taken, so that the learner never finds a taken one without an owner.
        """
        positions: list[int] = []
        with writing(self.folder):
            with suppress(FileNotFoundError):
                self._taken.mkdir(exist_ok=True)
            tried = self.taken()
            while candidates := self._first_free(count - len(positions), tried):
                announce(positions + candidates)
                positions += [position for position in candidates if self.mark_taken(position)]
                tried.update(candidates)
        pending = self._pending()  # the learner may have trained on one, and removed its file, since it was chosen
        return [position for position in positions if position in pending]

    def _first_free(self, count: int, taken: Collection[int]) -> list[int]:
        return list(islice((position for position in self._pending() if position not in taken), count))

    def _pending(self) -> PendingPrompts:
        try:
            return PendingPrompts(**read_json(self._pending_file))
        except UserError:
            if self._pending_file.exists():
                raise
            return PendingPrompts([], stop=0)  # the learner has moved on to another queue


@dataclass(frozen=True)
class PromptStream:
    """Maps positions to a stage's prompts, and says how many each step takes."""

    dataset: Dataset
    order: SampleOrder
    fingerprint: str
    steps: range

    def step_size(self, step: int) -> int:
        return len(self.order.positions(step))

    def position_of(self, identity: Any, prompt: list[int]) -> int | None:
        """Returns the position that a record's `id` names, if its prompt is there. Other engines use other ids."""
        if not (isinstance(identity, str) and identity.isdecimal() and len(identity) <= MAX_POSITION_DIGITS):
            return None
        position = int(identity)
        (sample,) = self.order.at([position])
        return position if list(self.dataset.prompt(sample).ids) == prompt else None

    def localize(self, group: PromptGroup, position: int | None) -> PromptGroup:
        """Returns `group` with its dataset row, and with this machine's paths for its images."""
        if position is None:
            return group
        (sample,) = self.order.at([position])
        group = group.with_row(self.dataset, sample)
        if not (group.images or (group.gold and group.gold.images)):
            return group
        own_images = [*self.dataset.prompt(sample).images, *self.dataset.images(sample)]
        paths = {image.digest: image.path for image in own_images}

        def relocated(images: Sequence[Image]) -> list[Image]:
            return [replace(image, path=paths.get(image.digest, image.path)) for image in images]

        gold = group.gold and replace(group.gold, images=relocated(group.gold.images))
        return replace(group, images=relocated(group.images), gold=gold)

    def state_after(self, step: int, trained: Spans) -> dict[str, Any]:
        """Returns what a checkpoint stores. Records arrive out of order, so the step does not say which were used."""
        return {"data": self.fingerprint, "position": self.order.rows_read(step), "trained": trained}

    def pending_after(self, steps_done: int, state: dict[str, Any]) -> PendingPrompts:
        """Returns the prompts that are left at a checkpoint, whose stored `state` is from `state_after`.

        If actors did not feed its step from this stream, the prompts were taken in order.
        """
        position = self.order.rows_read(steps_done)
        stop = self.order.rows_read(self.steps[-1])
        if state.get("data") == self.fingerprint and state.get("position") == position:
            return PendingPrompts(state["trained"], stop)
        return PendingPrompts([[0, position]], stop)


class PromptTracker:
    """Keeps the queue in step with what has been trained on, what is stored, and what living actors are sampling."""

    def __init__(self, queue: PromptQueue, pending: PendingPrompts) -> None:
        self.queue = queue
        self.pending = pending
        queue.post(pending)
        for folder in queue.folder.parent.iterdir():
            if folder != queue.folder:  # it is the queue of earlier settings
                shutil.rmtree(folder, ignore_errors=True)

    def note_trained(self, positions: Iterable[int]) -> None:
        self.pending = self.pending.without(positions)
        self.queue.post(self.pending)

    def reconcile(self, taken: set[int], sampling: Collection[int], stored: set[int]) -> None:
        """Requeues each position in `taken` that is neither being sampled nor stored."""
        self.queue.requeue(taken - stored - set(sampling))
        for position in stored - taken:
            self.queue.mark_taken(position)

    def has_all_records(self, stored: set[int]) -> bool:
        """Returns whether every pending prompt has a record, so that no more will come."""
        return all(position in stored for position in self.pending)
