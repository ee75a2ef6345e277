"""Plain text, in blocks that can be tokenized apart."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stillhouse.core.data.readers.streams import Record, WesternFallback, open_text
from stillhouse.core.data.rows import RowError

BLOCK_CHARACTERS = 2**16
# No tokenizer joins tokens across a space between two words. Text without spaces is cut after a line.
CUTS = [re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\n(?=\S)"), re.compile(r"(?s).*")]


@dataclass(frozen=True)
class TextBlock:
    text: str
    lead: str  # the word before it: some tokenizers treat the start of their input differently
    is_last: bool


def read_plain_text(path: Path, encoding: str | None) -> Iterator[Record]:
    fallback, line, lead = WesternFallback(path), 1, ""
    with open_text(path, encoding) as file:
        pending = file.read(BLOCK_CHARACTERS)
        while pending:
            more = file.read(BLOCK_CHARACTERS)
            cut = next(found.end() for pattern in CUTS if (found := pattern.match(pending))) if more else len(pending)
            text, pending = pending[:cut], pending[cut:] + more
            repaired = []
            for number, piece in enumerate(text.split("\n"), line):
                try:
                    repaired.append(fallback.repair(piece))
                except RowError as error:
                    yield Record(f"{path}:{number}", error)
            text = "\n".join(repaired)
            yield Record(f"{path}:{line}", TextBlock(text, lead, not more))
            line, lead = number, text[-64:].rpartition(" ")[2]
