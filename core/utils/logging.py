"""Console messages and their formats. `log` speaks once per job, and `rank_log` on every rank."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TextIO

from stillhouse.parallel.mesh import launched_rank

KIB = 2**10
MIB = 2**20
GIB = 2**30

log = logging.getLogger("stillhouse")
log.addFilter(lambda record: launched_rank() == 0)
rank_log = log.getChild("rank")  # a logger's filters do not apply to its children


def printable(text: str) -> str:
    """Returns the text with its control characters spelled out, so that a file's text cannot drive the terminal."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


class ConsoleFormatter(logging.Formatter):
    """Formats a message as it is, after `warning: ` if it is one."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        return prefix + printable(super().format(record))


class _ConsoleHandler(logging.Handler):
    """Prints to the present `sys.stdout`, which the progress bar replaces. `StreamHandler` would keep the first."""

    is_needed = True  # a command stops when its console is gone, unless it also has a log file

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(f"{self.format(record)}\n", end="", flush=True)  # one write, so that the ranks' lines do not mix
        except OSError as error:
            if self.is_needed:
                raise
            _discard_output(sys.stdout)
            cause = "its pipe was closed" if isinstance(error, BrokenPipeError) else error.strerror
            if launched_rank() == 0:
                warning = f"warning: Cannot write to standard output: {cause}. The run continues; see its train.log\n"
                print_if_open(warning, sys.stderr)


console = _ConsoleHandler()
console.setFormatter(ConsoleFormatter())


def log_to_console() -> None:
    """Shows messages unless the calling program has set up logging itself."""
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not log.hasHandlers():
        log.addHandler(console)
        log.propagate = False


def _discard_output(stream: TextIO) -> None:
    """Sends what is still written to `stream` nowhere, or Python's last flush would fail again, with a traceback."""
    with suppress(OSError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def print_if_open(text: str, stream: TextIO) -> None:
    """Writes and flushes `text`, unless the stream's reader has gone."""
    try:
        print(text, end="", file=stream, flush=True)
    except OSError:
        _discard_output(stream)


def format_bytes(count: float) -> str:
    if count >= GIB:
        return f"{count / GIB:.2f} GiB"
    if count >= MIB:
        return f"{count / MIB:.1f} MiB"
    return f"{count / KIB:.1f} KiB"


def format_value(value: Any) -> str:
    """Returns the text of a table's cell. A float keeps four digits, or its whole part if that is longer."""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "" if value is None else str(value)


def _format_cell(key: str, value: Any) -> str:
    if key.endswith("_bytes") and value is not None:
        return f"{value / MIB:,.0f} MiB"
    if key.startswith("ratio") and isinstance(value, float):
        return f"{value:.2f}×"
    return format_value(value).replace("|", "/")


def markdown_table(rows: Sequence[dict[str, Any]]) -> str:
    """Returns a table with a column for each key but `case`, a benchmark's heading. Sizes and ratios get units."""
    keys = list(dict.fromkeys(key for row in rows for key in row if key != "case"))
    header = [key.removesuffix("_bytes").replace("_", " ") for key in keys]
    body = [[_format_cell(key, row.get(key)) for key in keys] for row in rows]
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    rule = ["-" * width for width in widths]
    lines = []
    for cells in (header, rule, *body):
        padded = [cell.ljust(width) for cell, width in zip(cells, widths, strict=True)]
        lines.append(f"| {' | '.join(padded)} |")
    return "\n".join(lines)


@contextmanager
def _from_level(lowest: int) -> Iterator[None]:
    level = log.level
    log.setLevel(lowest)
    try:
        yield
    finally:
        log.setLevel(level)


def only_warnings() -> AbstractContextManager[None]:
    """Hides `log.info` messages within the block."""
    return _from_level(logging.WARNING)


def silenced() -> AbstractContextManager[None]:
    """Hides warnings too, for work that is done a second time."""
    return _from_level(logging.ERROR)
