"""How actors share out the prompts."""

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
from stillhouse.core.rollout.on_policy import PromptGroup
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import read_json, write_json, writing

Spans = list[list[int]]  # `[start, stop]` pairs, in order and apart

MAX_POSITION_DIGITS = 9


@dataclass(frozen=True)
class PendingPrompts:
    """The positions before `stop` that have not been trained on."""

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
        """What is wanted once these have been trained on."""
        merged: Spans = []
        for start, stop in sorted(self.trained + [[position, position + 1] for position in positions]):
            if merged and start <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([start, stop])
        return PendingPrompts(merged, self.stop)


@dataclass(frozen=True)
class PromptQueue:
    """The board of the versions that have one `since`, and so one stream."""

    folder: Path

    @property
    def _posting(self) -> Path:
        return self.folder / "wanted.json"

    @property
    def _taken(self) -> Path:
        return self.folder / "taken"

    def is_posted(self) -> bool:
        return self._posting.exists()

    def is_in_use(self) -> bool:
        """Whether an actor has ever taken from it. Another engine's actors choose their own prompts."""
        return self._taken.exists()

    def post(self, wanted: PendingPrompts) -> None:
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        write_json(self._posting, {"trained": wanted.trained, "stop": wanted.stop}, indent=None)

    def remove_other_boards(self) -> None:
        for folder in self.folder.parent.iterdir():
            if folder != self.folder:
                shutil.rmtree(folder, ignore_errors=True)

    def taken(self) -> set[int]:
        try:
            return {int(path.name) for path in self._taken.iterdir() if path.name.isdecimal()}
        except FileNotFoundError:
            return set()

    def mark_taken(self, position: int) -> bool:
        """False if it was taken already."""
        try:
            (self._taken / str(position)).touch(exist_ok=False)
        except (FileExistsError, FileNotFoundError):  # the second: the learner has moved on to another board
            return False
        return True

    def offer_again(self, positions: Iterable[int]) -> None:
        for position in positions:
            (self._taken / str(position)).unlink(missing_ok=True)

    def has_free(self) -> bool:
        return bool(self._first_free(1, self.taken()))

    def take(self, count: int, announce: Callable[[list[int]], None]) -> list[int]:
        """Up to `count` positions that no other actor has.

        `announce` is told of each before it is taken, so that the learner never finds one that nobody answers for.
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
        wanted = self._wanted()  # the learner may have trained on one, and removed its file, since it was chosen
        return [position for position in positions if position in wanted]

    def _first_free(self, count: int, taken: Collection[int]) -> list[int]:
        return list(islice((position for position in self._wanted() if position not in taken), count))

    def _wanted(self) -> PendingPrompts:
        try:
            return PendingPrompts(**read_json(self._posting))
        except UserError:
            if self.is_posted():
                raise
            return PendingPrompts([], stop=0)  # the learner has moved on to another board


@dataclass(frozen=True)
class PromptStream:
    """A stage's prompts, and how many of them each step takes."""

    dataset: Dataset
    order: SampleOrder
    fingerprint: str
    steps: range

    def step_size(self, step: int) -> int:
        return len(self.order.positions(step))

    def position_of(self, identity: Any, prompt: list[int]) -> int | None:
        """The position that a record's `id` names, if that is where its prompt is. Other engines use other ids."""
        if not (isinstance(identity, str) and identity.isdecimal() and len(identity) <= MAX_POSITION_DIGITS):
            return None
        position = int(identity)
        return position if list(self.dataset.prompt(self._sample_at(position)).ids) == prompt else None

    def with_local_images(self, group: PromptGroup, position: int | None) -> PromptGroup:
        """`group`, with this machine's paths for its images. The actor may have had the data under another."""
        if position is None or not (group.images or group.gold_images):
            return group
        sample = self._sample_at(position)
        own_images = [*self.dataset.prompt(sample).images, *self.dataset.images(sample)]
        paths = {image.digest: image.path for image in own_images}

        def relocated(images: Sequence[Image]) -> list[Image]:
            return [replace(image, path=paths.get(image.digest, image.path)) for image in images]

        return replace(group, images=relocated(group.images), gold_images=relocated(group.gold_images))

    def with_row(self, group: PromptGroup, position: int | None) -> PromptGroup:
        return group if position is None else group.with_row(self.dataset, self._sample_at(position))

    def _sample_at(self, position: int) -> int:
        (sample,) = self.order.at(range(position, position + 1))
        return sample

    def state_after(self, step: int, trained: Spans) -> dict[str, Any]:
        """For a checkpoint. Records arrive out of order, so the step alone does not say which have been trained on."""
        return {"data": self.fingerprint, "position": self.order.rows_read(step), "trained": trained}

    def wanted_after(self, steps_done: int, state: dict[str, Any]) -> PendingPrompts:
        """`state` is the checkpoint's. Unless actors fed its step from this stream, prompts were taken in order."""
        position = self.order.rows_read(steps_done)
        stop = self.order.rows_read(self.steps[-1])
        if state.get("data") == self.fingerprint and state.get("position") == position:
            return PendingPrompts(state["trained"], stop)
        return PendingPrompts([[0, position]], stop)


class PromptTracker:
    """Keeps the board true to what has been trained on, what is in the store, and what living actors are sampling."""

    def __init__(self, board: PromptQueue, wanted: PendingPrompts) -> None:
        self.board = board
        self.wanted = wanted

    def open(self) -> None:
        self.board.post(self.wanted)
        self.board.remove_other_boards()

    def note_trained(self, positions: Iterable[int]) -> None:
        self.wanted = self.wanted.without(positions)
        self.board.post(self.wanted)

    def reconcile(self, taken: set[int], sampling: Collection[int], stored: set[int]) -> None:
        """Offers again each of the `taken` that is neither being sampled nor stored, whatever became of it."""
        self.board.offer_again(taken - stored - set(sampling))
        for position in stored - taken:
            self.board.mark_taken(position)

    def is_all_in(self, stored: set[int]) -> bool:
        """Whether every wanted prompt has a record, so that no more will come."""
        return all(position in stored for position in self.wanted)
