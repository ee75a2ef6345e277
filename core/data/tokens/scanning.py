"""Reads a source quickly, for a dry run: some of its rows, and how many it has in all."""

import random
import time
from dataclasses import dataclass, replace

from stillhouse.core.data.readers.opening import OpenSource
from stillhouse.core.data.readers.picking import EnoughReadError, Reservoir
from stillhouse.core.data.readers.plain_text import TextBlock
from stillhouse.core.data.readers.streams import Record
from stillhouse.core.data.tokens.tokenizing import ROWS_PER_TEXT_BLOCK

READING_SECONDS = 6.0  # of CPU time. The rows beyond are estimated from the sizes of the files
SPREAD_OVER_FILES = 16  # of a source's files, at least so many share that time


@dataclass(frozen=True)
class Scan:
    """How much of a source a dry run has tokenized."""

    rows_read: int
    total_rows: int  # before any filter
    is_estimate: bool  # `total_rows` was not counted to the end
    unit: str = "rows"  # or "blocks of text"


def scan_source(opened: OpenSource, limit: int, last_row: int | None) -> tuple[list[Record], Scan]:
    """About `limit` records in the source's order, drawn evenly from those up to `last_row`."""
    reservoir = Reservoir(limit // ROWS_PER_TEXT_BLOCK if opened.is_plain_text else limit)
    reservoir.last_row = last_row
    order = list(range(len(opened.pieces)))
    if last_row is None:  # time may run out, and neighbouring files are often alike
        order[1:] = random.Random(0).sample(order[1:], len(order) - 1)

    picked: dict[int, tuple[int, int, Record]] = {}  # by slot: the piece's number, the row's number, the record
    size_read = 0.0
    is_whole = True
    deadline = time.process_time() + READING_SECONDS
    for position, number in enumerate(order):
        now = time.process_time()
        if now > deadline and reservoir.rows_seen >= reservoir.size:
            is_whole = False
            break
        piece_deadline = now + (deadline - now) / min(len(order) - position, SPREAD_OVER_FILES)
        reservoir.is_out_of_time = lambda end=piece_deadline: time.process_time() > end  # type: ignore[misc]
        piece = opened.pieces[number]
        try:
            for record in piece.read(reservoir):
                picked[reservoir.slot] = (number, reservoir.rows_seen, record)
            size_read += piece.size
        except EnoughReadError:
            size_read += piece.size * reservoir.share_read
            is_whole = False
        if reservoir.rows_seen == last_row:
            is_whole = True
            break

    total_rows = reservoir.rows_seen
    if not is_whole:
        total_rows = round(total_rows * sum(piece.size for piece in opened.pieces) / size_read)
        total_rows = min(total_rows, last_row or total_rows)
    records = [record for _, _, record in sorted(picked.values(), key=lambda entry: entry[:2])]
    if records and isinstance(records[-1].value, TextBlock):  # so that its last window is not lost
        records[-1] = replace(records[-1], value=replace(records[-1].value, ends_file=True))
    unit = "blocks of text" if opened.is_plain_text else "rows"
    return records, Scan(len(records), total_rows, is_estimate=not is_whole, unit=unit)
