"""Log files, which hold no key. A run's has its messages, the warnings of Python and the libraries, and its last error.

`recording` keeps these from its start. Nothing is written before `open_log`, so a refused run leaves no trace.
"""

import logging
import platform
import shlex
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from importlib.metadata import PackageNotFoundError, version
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import IO, Any

import torch

from stillhouse.core.utils.errors import UserError, explain_failures, on_every_rank, should_report
from stillhouse.core.utils.files import writing
from stillhouse.core.utils.logging import GIB, ConsoleFormatter, console, log, log_to_console, print_if_open
from stillhouse.core.utils.redaction import redacted
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Mesh

LOG_NAME = "train.log"
RECORDED_LOGGERS = (log.name, "torch", "transformers", "huggingface_hub", "datasets")
LIBRARIES = (
    "triton", "transformers", "tokenizers", "safetensors", "huggingface_hub", "jinja2", "numpy", "pyarrow", "omegaconf",
    "datasets", "flash-attn", "bitsandbytes",
)  # fmt: skip


class LogFile(logging.FileHandler):
    """Appends records to a file, with their keys hidden. Every log file is written through one.

    Args:
        path: The file. It is opened at once, and a `UserError` says if it cannot be.
    """

    def __init__(self, path: Path) -> None:
        with writing(path):
            super().__init__(path, encoding="utf-8", errors="backslashreplace")
        self.setFormatter(ConsoleFormatter())
        self._has_failed = False

    def format(self, record: logging.LogRecord) -> str:
        # A `logging.Filter` would miss tracebacks, and would change the record for the other handlers too.
        return redacted(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        """Warns once. Training does not need the file, and if the disk is full, the next checkpoint says so."""
        if not self._has_failed:
            self._has_failed = True
            warning = f"warning: Cannot write {self.baseFilename}: {sys.exception()}. It will lack some lines\n"
            print_if_open(warning, sys.stderr)

    def close(self) -> None:
        with suppress(OSError):  # `handleError` has warned about it
            super().close()


def _record(text: str) -> logging.LogRecord:
    return logging.makeLogRecord({"msg": text, "levelno": logging.INFO})


def copy_to_log(output: IO[bytes], path: Path) -> threading.Thread:
    """Appends a child process's output to the log file `path`, in a thread that ends with that output."""
    file = LogFile(path)

    def copy() -> None:
        with output, closing(file):
            for line in output:
                file.handle(_record(line.decode(errors="backslashreplace").rstrip("\r\n")))

    thread = threading.Thread(target=copy, name=path.name, daemon=True)
    thread.start()
    return thread


_recorder: MemoryHandler | None = None  # it holds the records until `open_log` makes the file its target


def log_to_file(text: str) -> None:
    """Adds text to the run's log file, if there is one, and not to the console."""
    if _recorder is not None:
        _recorder.handle(_record(text))


def _record_error(error: BaseException) -> None:
    """Writes the error that ends a run. The console gets it only later, from the command or from Python."""
    if isinstance(error, KeyboardInterrupt):
        log_to_file("Interrupted")
    elif not isinstance(error, UserError):
        log_to_file("".join(traceback.format_exception(error)).rstrip())
    elif should_report(error, "log"):
        log_to_file(f"error: {error}")


@contextmanager
def recording() -> Iterator[None]:
    """Keeps the block's messages and warnings, and the error that ends it, for `open_log`. Blocks may nest."""
    global _recorder
    if _recorder is not None:
        yield
        return
    log_to_console()
    recorder = _recorder = MemoryHandler(capacity=1)
    show_warning = warnings.showwarning

    def show_and_record(message: Any, category: type[Warning], filename: str, lineno: int, *rest: Any) -> None:
        log_to_file(f"{filename}:{lineno}: {category.__name__}: {message}")
        show_warning(message, category, filename, lineno, *rest)

    # `logging.captureWarnings` would take Python's warnings off the console.
    warnings.showwarning = show_and_record  # type: ignore[assignment]
    for name in RECORDED_LOGGERS:
        logging.getLogger(name).addHandler(recorder)
    console.is_needed = False
    try:
        with explain_failures():
            yield
    except BaseException as error:
        _record_error(error)
        raise
    finally:
        _recorder = None
        warnings.showwarning = show_warning
        console.is_needed = True
        for name in RECORDED_LOGGERS:
            logging.getLogger(name).removeHandler(recorder)
        if recorder.target is not None:
            recorder.target.close()


def _describe_device(device: torch.device) -> str:
    if device.type != "cuda":
        return f"cpu ({platform.machine()}, {torch.get_num_threads()} threads)"
    gpu = torch.cuda.get_device_properties(device)
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"{device} ({gpu.name}, {gpu.total_memory / GIB:.0f} GiB, {runtime})"


def _heading(devices: list[str]) -> str:
    versions = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for library in LIBRARIES:
        with suppress(PackageNotFoundError):
            versions.append(f"{library} {version(library)}")
    lines = [
        f"=== {datetime.now().astimezone():%Y-%m-%d %H:%M:%S %z} ===",
        f"command: {shlex.join(sys.orig_argv)}",
        f"versions: stillhouse {version('stillhouse')}, {', '.join(versions)}; {platform.platform()}",
        *(f"device of rank {rank}: {device}" for rank, device in enumerate(devices)),
    ]
    return "\n".join(lines)


def open_log(folder: Path, mesh: Mesh) -> None:
    """Appends what has been recorded, and all that follows, to the log file in `folder`. Every rank must call this.

    The ranks of the first node share one file. Each other node has its own: NFS loses lines that two machines append.
    """
    recorder = _recorder
    if recorder is None or recorder.target is not None:
        return
    node = platform.node()
    nodes = gather_objects(node, mesh.host)
    devices = gather_objects(f"{_describe_device(mesh.device)} on {node}", mesh.host)
    path = folder / (LOG_NAME if node == nodes[0] else LOG_NAME.replace(".", f"-{node}."))

    def open_file() -> LogFile:
        file = LogFile(path)
        if mesh.is_main:
            file.handle(_record(_heading(devices)))
        return file

    recorder.setTarget(on_every_rank(mesh.host, open_file))  # so no rank writes before the heading
    recorder.flush()
