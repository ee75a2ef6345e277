"""Console messages. `log` speaks once per job, and `rank_log` on every rank."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from stillhouse.parallel.mesh import launched_rank

log = logging.getLogger("stillhouse")
rank_log = log.getChild("rank")
log.addFilter(lambda record: launched_rank() == 0)  # a logger's filters do not apply to its children


def printable(text: str) -> str:
    """Spells out control characters, so that text from a file cannot drive the terminal."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, because the progress bar replaces the stream while it is shown.
        sys.stdout.write(prefix + printable(record.getMessage()) + "\n")
        sys.stdout.flush()


def log_to_console() -> None:
    """Shows messages unless the calling program has set up logging itself."""
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not log.hasHandlers():
        log.addHandler(_Console())
        log.propagate = False


def format_bytes(count: float) -> str:
    if count >= 2**30:
        return f"{count / 2**30:.2f} GiB"
    return f"{count / 2**20:.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"


@contextmanager
def only_warnings() -> Iterator[None]:
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        yield
    finally:
        log.setLevel(level)
