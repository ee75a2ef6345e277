"""A run's log file: a copy of what the console shows.

`recording` keeps all that is shown from its start. Nothing is written before `open_log`: a refused run leaves no trace.
"""

import io
import logging
import os
import platform
import re
import shlex
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from datetime import datetime
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, TextIO, cast

import torch

from stillhouse.core.utils.errors import on_every_rank, on_main_rank
from stillhouse.core.utils.failures import is_news, name_failure, named_failures
from stillhouse.core.utils.files import writing
from stillhouse.core.utils.logging import console_line, discard_output, log, log_to_console, printable, printing
from stillhouse.core.utils.redaction import redacted
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Mesh

LOG_NAME = "train.log"
LIBRARIES = (
    "torch", "triton", "transformers", "tokenizers", "safetensors", "huggingface_hub", "jinja2", "numpy", "pyarrow",
    "omegaconf", "datasets", "flash-attn", "flash-linear-attention", "bitsandbytes",
)  # fmt: skip
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class _Transcript(logging.Handler):
    """This process's lines: in memory at first, and in the file once there is one. It also handles `log`'s messages."""

    def __init__(self) -> None:
        super().__init__()
        self.backlog: list[str] = []
        self.path: Path | None = None
        self._is_failing = False

    def emit(self, record: logging.LogRecord) -> None:
        self.add(console_line(record))

    def add(self, lines: str) -> None:
        if self.path is None:
            self.backlog.append(lines)
            return
        try:
            _append(self.path, lines)
        except OSError as error:
            # Training does not need the file. If the disk is full, the next checkpoint says so.
            if not self._is_failing:
                self._is_failing = True
                _tell(f"warning: Cannot write {self.path}: {error.strerror}. It will lack some lines\n")


_transcript: _Transcript | None = None


def _append(path: Path, lines: str) -> None:
    """One write, so that the lines of a node's ranks do not mix, and none is in a buffer when the run is killed."""
    with path.open("ab", buffering=0) as file:
        file.write(redacted(lines).encode(errors="backslashreplace"))


def _tell(line: str) -> None:
    with suppress(OSError, AttributeError):
        sys.stderr.write(line)


def log_to_file(line: str) -> None:
    """Adds a line to the run's log file, if there is one, and not to the console."""
    if _transcript is not None:
        _transcript.add(f"{printable(line)}\n")


class _Tee:
    """Stands in for standard output or error. It copies what is printed, and outlives a reader that goes away."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream = stream or io.StringIO()  # Python has None for a stream that was closed from the start
        self._name = name
        self._open_line = ""
        self._has_lost_reader = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if not printing.is_message:
            self._copy(text)
        with self._outliving_the_reader():
            self._stream.write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        with self._outliving_the_reader():
            self._stream.flush()

    def finish_line(self) -> None:
        if _TERMINAL_CODE.sub("", self._open_line).strip():
            self._copy("\n")

    def _copy(self, text: str) -> None:
        """A progress bar draws over its own line after a carriage return. Only its last state is kept."""
        *lines, rest = (self._open_line + text).split("\n")
        self._open_line = rest[max(rest.rfind("\r", 0, -1), 0) :]
        for line in lines:
            log_to_file(_TERMINAL_CODE.sub("", line.rstrip("\r").rpartition("\r")[2]))

    @contextmanager
    def _outliving_the_reader(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if _transcript is None:  # a library has kept this object beyond the run
                raise
            discard_output(self._stream)
            is_first_loss = not self._has_lost_reader
            self._has_lost_reader = True
            if is_first_loss and int(os.environ.get("LOCAL_RANK", "0")) == 0:
                cause = "its pipe was closed (Broken pipe)" if isinstance(error, BrokenPipeError) else error.strerror
                warning = f"warning: Cannot write to {self._name}: {cause}. The run goes on; see its {LOG_NAME}\n"
                if printing.is_message:
                    _transcript.add(warning)
                _tell(warning)


class _LibraryCopier(logging.Filter):
    """Copies what a library's handler prints. Such a handler keeps the stream that it was made with, not the `_Tee`."""

    def __init__(self, handler: "logging.StreamHandler[Any]") -> None:
        super().__init__()
        self._handler = handler

    def filter(self, record: logging.LogRecord) -> bool:
        is_ours = record.name.partition(".")[0] == log.name
        if not is_ours and not isinstance(self._handler.stream, _Tee):
            with suppress(Exception):  # the handler itself reports a record that cannot be formatted
                log_to_file(_TERMINAL_CODE.sub("", self._handler.format(record)))
        return True


def _console_handlers() -> set["logging.StreamHandler[Any]"]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = {handler for logger in loggers for handler in getattr(logger, "handlers", ())}
    streaming = {handler for handler in handlers if isinstance(handler, logging.StreamHandler)}
    return {handler for handler in streaming if not isinstance(handler, logging.FileHandler)}


def _log_last_words(error: BaseException) -> None:
    """The console gets them only later, from the command or from Python."""
    failure = name_failure(error)
    if isinstance(error, KeyboardInterrupt):
        log_to_file("Interrupted")
    elif failure is None:
        log_to_file("".join(traceback.format_exception(error)).rstrip())
    elif is_news(failure, "log"):
        log_to_file(f"error: {failure}")


@contextmanager
def recording() -> Iterator[None]:
    """Keeps what the console shows within the block, and the error that ends it, for `open_log`. Blocks may nest."""
    global _transcript
    if _transcript is not None:
        yield
        return
    log_to_console()
    with ExitStack() as stack:
        for handler in _console_handlers():
            copier = _LibraryCopier(handler)
            handler.addFilter(copier)
            stack.callback(handler.removeFilter, copier)
        tees = [_Tee(sys.stdout, "standard output"), _Tee(sys.stderr, "standard error")]
        for redirect, tee in zip((redirect_stdout, redirect_stderr), tees, strict=True):
            stack.enter_context(redirect(cast(TextIO, tee)))
        _transcript = _Transcript()
        log.addHandler(_transcript)
        try:
            with named_failures():
                yield
        except BaseException as error:
            _log_last_words(error)
            raise
        finally:
            for tee in tees:
                tee.finish_line()
                tee.flush()
            log.removeHandler(_transcript)
            _transcript = None


@cache
def _versions() -> str:
    found = [f"stillhouse {version('stillhouse')}", f"Python {platform.python_version()}"]
    for library in LIBRARIES:
        with suppress(PackageNotFoundError):
            found.append(f"{library} {torch.__version__ if library == 'torch' else version(library)}")
    return ", ".join(found)


def _describe_device(device: torch.device) -> str:
    if device.type != "cuda":
        return f"cpu ({platform.machine()}, {torch.get_num_threads()} threads)"
    gpu = torch.cuda.get_device_properties(device)
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"{device} ({gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, {runtime})"


def _heading(devices: list[str]) -> str:
    lines = [
        f"=== {datetime.now().astimezone():%Y-%m-%d %H:%M:%S %z} ===",
        f"command: {shlex.join(sys.orig_argv)}",
        f"versions: {_versions()}; {platform.platform()}",
        *(f"device of rank {rank}: {device}" for rank, device in enumerate(devices)),
    ]
    return printable("\n".join(lines)) + "\n"


def open_log(folder: Path, mesh: Mesh) -> None:
    """Appends what has been recorded, and all that follows, to the log file in `folder`. Every rank must call this.

    The ranks of the first node share one file. Each other node has its own: NFS loses lines that two machines append.
    """
    transcript = _transcript
    if transcript is None or transcript.path is not None:
        return
    node = platform.node()
    nodes = gather_objects(node, mesh.host)
    devices = gather_objects(f"{_describe_device(mesh.device)} on {node}", mesh.host)
    path = folder / (LOG_NAME if node == nodes[0] else LOG_NAME.replace(".", f"-{node}."))

    def write(text: str) -> None:
        with writing(path):
            _append(path, text)

    on_main_rank(mesh.host, lambda: write(_heading(devices)))
    transcript.path = path.absolute()
    on_every_rank(mesh.host, lambda: write("".join(transcript.backlog)))
    transcript.backlog.clear()
