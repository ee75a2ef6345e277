"""The learner's account of the prompts. Each is trained on once, however often its record is lost on the way."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.order import SampleOrder
from stillhouse.core.inference.groups import PromptGroup
from stillhouse.core.model.batch import Image
from stillhouse.core.rollout.actors.prompt_board import PromptBoard, Spans, Wanted

MAX_POSITION_DIGITS = 9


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

    def wanted_after(self, steps_done: int, state: dict[str, Any]) -> Wanted:
        """`state` is the checkpoint's. Unless actors fed its step from this stream, prompts were taken in order."""
        position = self.order.rows_read(steps_done)
        stop = self.order.rows_read(self.steps[-1])
        if state.get("data") == self.fingerprint and state.get("position") == position:
            return Wanted(state["trained"], stop)
        return Wanted([[0, position]], stop)


class Ledger:
    """Keeps the board true to what has been trained on, what is in the store, and what living actors are sampling."""

    def __init__(self, board: PromptBoard, wanted: Wanted) -> None:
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
