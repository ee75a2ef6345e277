"""How actors share out the prompts. A prompt is named by its position in the stream that `SampleOrder` defines.

The learner posts which positions it still wants. An actor takes one by creating the file `taken/POSITION`, and the
learner offers it again by removing that file. Nobody holds a lock, so a process that is stopped holds up no other.
"""

import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import read_json, write_json, writing

Spans = list[list[int]]  # `[start, stop]` pairs, in order and apart


@dataclass(frozen=True)
class Wanted:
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

    def without(self, positions: Iterable[int]) -> "Wanted":
        """What is wanted once these have been trained on."""
        merged: Spans = []
        for start, stop in sorted(self.trained + [[position, position + 1] for position in positions]):
            if merged and start <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([start, stop])
        return Wanted(merged, self.stop)


@dataclass(frozen=True)
class PromptBoard:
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

    def post(self, wanted: Wanted) -> None:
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

    def _wanted(self) -> Wanted:
        try:
            return Wanted(**read_json(self._posting))
        except UserError:
            if self.is_posted():
                raise
            return Wanted([], stop=0)  # the learner has moved on to another board
