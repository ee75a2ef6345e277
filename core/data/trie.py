"""Finds the prefixes that token sequences share.

Sorted sequences are the leaves of their trie, from left to right. What any two share is the least of what the
neighbours between them share. So the order and one number for each sequence describe the whole trie.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from stillhouse.core.model.batch import Image

# Sharing costs each layer a gather, which does not repay saving a smaller part of the tokens than this.
LEAST_SAVED_SHARE = 1 / 32
SET_APART = 2**32  # beyond every id


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    if not length:
        return 0
    differs = first[:length] != second[:length]
    place = int(differs.argmax())
    return place if differs[place] else length


def _keys(ids: Sequence[np.ndarray], images: Sequence[Sequence[Image]], is_apart: ArrayLike) -> list[np.ndarray]:
    """Returns the ids, changed so that two sequences agree exactly as far as their activations do."""
    keys = [sequence.astype(np.int64) for sequence in ids]
    image_numbers: dict[tuple[str, int, int], int] = {}
    for key, own_images in zip(keys, images, strict=True):
        for image in own_images:
            if image.start < len(key):  # all images have the same ids, so the first token stands for the content
                content = (image.digest, image.height, image.width)
                key[image.start] = -1 - image_numbers.setdefault(content, len(image_numbers))
    for index in np.flatnonzero(is_apart):
        keys[index][:1] += SET_APART
    return keys


@dataclass(frozen=True)
class Trie:
    """Lists numbered sequences in an order in which those that share a prefix are neighbours."""

    order: np.ndarray  # [sequences]: their numbers
    shared: np.ndarray  # [sequences], in that order: how many tokens each has in common with the one before it

    @staticmethod
    def separate(numbers: Sequence[int] | np.ndarray) -> "Trie":
        """Returns the trie in which nothing is shared, and the order stays."""
        return Trie(np.array(numbers, np.int64), np.zeros(len(numbers), np.int64))

    @staticmethod
    def of(ids: Sequence[np.ndarray], images: Sequence[Sequence[Image]], is_apart: ArrayLike = ()) -> "Trie":
        """Finds the prefixes. Sequences that `is_apart` marks share only with each other."""
        keys = _keys(ids, images, is_apart)
        order = sorted(range(len(keys)), key=lambda number: keys[number].tobytes())
        shared = [_common_length(keys[before], keys[number]) for before, number in pairwise(order)]
        if sum(shared) <= LEAST_SAVED_SHARE * sum(map(len, keys)):
            return Trie.separate(range(len(keys)))
        return Trie(np.array(order), np.array([0, *shared]))

    @cached_property
    def _places(self) -> np.ndarray:
        """By number: where the sequence is in `order`."""
        places = np.zeros(self.order.max(initial=0) + 1, np.int64)
        places[self.order] = np.arange(len(self.order))
        return places

    def subset(self, numbers: Sequence[int] | np.ndarray) -> "Trie":
        """Returns the trie of some of the sequences. If they share nothing, they keep the order of `numbers`."""
        if len(numbers) < 2:
            return Trie.separate(numbers)
        places = np.sort(self._places[numbers])
        shared = np.minimum.reduceat(self.shared[: places[-1] + 1], places[:-1] + 1)
        return Trie(self.order[places], np.append(0, shared)) if shared.any() else Trie.separate(numbers)
