"""Console messages. `log` speaks once per job, and `rank_log` on every rank."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TextIO

from stillhouse.parallel.mesh import launched_rank

KIB = 2**10
MIB = 2**20
GIB = 2**30

log = logging.getLogger("stillhouse")
log.addFilter(lambda record: launched_rank() == 0)
rank_log = log.getChild("rank")  # a logger's filters do not apply to its children


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that text from a file cannot drive the terminal."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def console_line(record: logging.LogRecord) -> str:
    prefix = "warning: " if record.levelno >= logging.WARNING else ""
    return f"{prefix}{printable(record.getMessage())}\n"


class _Printing(threading.local):
    is_message = False  # this thread is printing one of `log`'s messages, which the run's log file gets by itself


printing = _Printing()


class _ConsoleHandler(logging.Handler):
    """Prints each message as it is. Rich's handler would wrap and pad the lines."""

    def emit(self, record: logging.LogRecord) -> None:
        # `StreamHandler` keeps one stream, but the progress bar replaces `sys.stdout` while it is shown.
        # One write for the whole line, so that the lines of several ranks do not mix.
        printing.is_message = True
        try:
            print(console_line(record), end="", flush=True)
        finally:
            printing.is_message = False


def log_to_console() -> None:
    """Shows messages unless the calling program has set up logging itself."""
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not log.hasHandlers():
        log.addHandler(_ConsoleHandler())
        log.propagate = False


def discard_output(stream: TextIO) -> None:
    """Sends what is still written to `stream` nowhere, or Python's last flush would fail again, with a traceback."""
    with suppress(OSError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def format_bytes(count: float) -> str:
    if count >= GIB:
        return f"{count / GIB:.2f} GiB"
    if count >= MIB:
        return f"{count / MIB:.1f} MiB"
    return f"{count / KIB:.1f} KiB"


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
