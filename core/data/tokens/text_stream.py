"""Turns ids into text as they come, in whole characters."""

import os
from collections.abc import Callable, Sequence

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"  # what decoding makes of a character whose last bytes are still to come


class TextStream:
    """The pieces that it gives add up to the text of all the ids.

    A token's text depends on the token before it: SentencePiece drops the space that opens a text. So new ids are
    decoded together with those of the previous piece, and that piece is then taken off again.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._decode = decode
        self._previous: list[int] = []  # the ids of the last piece
        self._pending: list[int] = []  # those that have given no text yet

    def add(self, token: int) -> str:
        """The text that this token completes, which may be none."""
        self._pending.append(token)
        piece = self._pending_text()
        if not piece or piece.endswith(REPLACEMENT):
            return ""
        self._previous = self._pending
        self._pending = []
        return piece

    def finish(self) -> str:
        """What was held back, but for a character that was never completed."""
        piece = self._pending_text().rstrip(REPLACEMENT)
        self._pending = []
        return piece

    def _pending_text(self) -> str:
        before = self._decode(self._previous)
        after = self._decode(self._previous + self._pending)
        return after[len(os.path.commonprefix([before, after])) :]  # noqa: RUF071 (these are no paths)
