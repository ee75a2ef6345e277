"""Reads plain text in blocks that can be tokenized apart, on several processes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stillhouse.core.data.readers.picking import EVERY_ROW, Picker
from stillhouse.core.data.readers.streams import Record, Windows1252Fallback, open_text
from stillhouse.core.data.rows.kinds import RowError

BLOCK_CHARACTERS = 2**16
CONTEXT_CHARACTERS = 64
UP_TO_LAST_WORD_GAP = re.compile(r"(?s).*\w(?= \w)")
UP_TO_LAST_LINE_START = re.compile(r"(?s).*\n(?=\S)")


@dataclass(frozen=True)
class TextBlock:
    """A stretch of a plain text file."""

    text: str
    context: str  # the word before it, since some tokenizers treat the start of their input differently
    ends_file: bool


def read_plain_text(path: Path, encoding: str | None, picker: Picker = EVERY_ROW) -> Iterator[Record]:
    fallback = Windows1252Fallback()
    first_line = 1  # of the next block
    context = ""
    with open_text(path, encoding, picker) as file:
        pending = file.read(BLOCK_CHARACTERS)
        while pending:
            following = file.read(BLOCK_CHARACTERS)
            end = _block_end(pending) if following else len(pending)
            lines = pending[:end].split("\n")
            pending = pending[end:] + following

            readable_lines = []
            for number, line in enumerate(lines, first_line):
                try:
                    readable_lines.append(fallback.repair(line))
                except RowError as error:
                    if picker.takes_next():
                        yield Record(f"{path}:{number}", error)
            text = "\n".join(readable_lines)
            if picker.takes_next():
                block = TextBlock(text, context, ends_file=not following)
                yield Record(f"{path}:{first_line}", block, notices=fallback.take_notices())
            first_line += len(lines) - 1
            context = text[-CONTEXT_CHARACTERS:].rpartition(" ")[2]


def _block_end(text: str) -> int:
    """The last place where the text can be cut without changing its tokens.

    No tokenizer joins tokens across a space between two words. Text without spaces is cut after a line.
    """
    found = UP_TO_LAST_WORD_GAP.match(text) or UP_TO_LAST_LINE_START.match(text)
    return found.end() if found else len(text)
