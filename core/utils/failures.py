"""Names the true cause when the machine ends a run: a full memory or disk, a dead worker or rank, a closed pipe.

Libraries report these in their own words and types. Anything else that they raise is a bug, and keeps its traceback.
"""

import errno
import hashlib
import os
import re
import select
import sys
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import torch.distributed as dist

from stillhouse.core.utils.errors import OS_ERROR_CURES, UserError, describe_os_error, first_line
from stillhouse.parallel.init import HostnameError
from stillhouse.parallel.mesh import launched_rank, launched_world_size

RESUMES = "The same command resumes from the last checkpoint"
SMALLER = "lower train.micro_batch_tokens or model.max_seq_len, or set model.recompute=[layer] or model.lora.rank=16"
OOM_KILLER = "the system has killed a process because it is out of memory"
MAX_CAUSE_CHARACTERS = 1000
# Any other `OSError` that no code expected points to a bug.
SYSTEM_FAULTS = (
    errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE, errno.EIO, errno.ESTALE, errno.EROFS,
    errno.EACCES, errno.ENOLCK,
)  # fmt: skip

_NO_GPU_MEMORY = re.compile(r"(CUDA|HIP)[^\n]{0,20}out of memory|CU[A-Z]+_STATUS_ALLOC_FAILED", re.I)
_NO_HOST_MEMORY = re.compile(r"DefaultCPUAllocator|bad_alloc|Cannot allocate memory|failed to map segment")
_SHARED_MEMORY = re.compile(r"/dev/shm|</torch_\w+>|shared memory segment")
_COMMUNICATION = re.compile(r"gloo/transport|Gloo connectFullMesh|NCCL (error|communicator)")
_NO_CONNECTION = re.compile(r"connectFullMesh|Unable to find address|Connection refused|No route to host|unreachable")
_LOST_PEER = re.compile(
    r"(closed|reset) by (remote )?peer|connection (was likely )?closed|broken pipe|timed out|timeout|remote process",
    re.I,
)
_NATIVE_STACK = re.compile(r"Exception raised from |frame #\d|C\+\+ CapturedTraceback")


class MachineError(UserError):
    """The machine ran out of something, or ended a process. The input may be right."""

    exit_status = 1


class CommunicationError(MachineError):
    """A collective failed, so this process can no longer wait for the others."""


class LostRankError(CommunicationError):
    """The cause lies on another rank."""


class ClosedPipeError(MachineError):
    exit_status = 141  # as a shell reports a program that SIGPIPE ended


def _oom_kills() -> int | None:
    """How many processes Linux has killed for want of memory since it booted."""
    with suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.M):
            return int(count[1])
    return None


_oom_kills_at_start = _oom_kills()


def _oom_killer_has_struck() -> bool:
    return _oom_kills() != _oom_kills_at_start


def dead_worker(what: str = "A worker process", fewer: str = "lower data.workers") -> MachineError:
    """For a child that ended without a word. `fewer` says how to make such processes need less memory."""
    if _oom_killer_has_struck():
        return MachineError(f"{what} died, and {OOM_KILLER}. Free some or {fewer}, then run the same command again")
    return MachineError(
        f"{what} died: it was killed, or it crashed. Run the same command again. If memory is short, {fewer}"
    )


def _whole_cause(error: BaseException) -> str:
    """All lines of the message as one, without the C++ stack. NCCL gives the cause in the later lines."""
    message = _NATIVE_STACK.split(str(error), maxsplit=1)[0]
    cause = " ".join(message.split())
    if len(cause) > MAX_CAUSE_CHARACTERS:
        half = MAX_CAUSE_CHARACTERS // 2
        cause = f"{cause[:half]} ... {cause[-half:]}"
    return cause or type(error).__name__


def _on_this_rank() -> str:
    return f" on rank {launched_rank()}" if launched_world_size() > 1 else ""


def _is_out_of_host_memory(error: BaseException | None) -> bool:
    return isinstance(error, MemoryError) or _NO_HOST_MEMORY.search(str(error)) is not None


def _host_memory_message(cause: str) -> str:
    return (
        f"Out of CPU memory{_on_this_rank()} ({cause}). Free some, or raise the process's limit. "
        f"If a training step needs too much, {SMALLER}"
    )


def _exhausted_resource(error: BaseException) -> str | None:
    cause = _whole_cause(error)
    where = _on_this_rank()
    if _SHARED_MEMORY.search(cause):
        return (
            f"Cannot get shared memory{where} ({cause}). "
            "Free or enlarge /dev/shm; in Docker, pass --shm-size or --ipc=host"
        )
    if _is_out_of_host_memory(error):
        return _host_memory_message(cause)
    if isinstance(error, torch.OutOfMemoryError) or _NO_GPU_MEMORY.search(cause):
        return f"Out of GPU memory{where} ({cause.partition(' GPU ')[0]}). Free some, or {SMALLER}"
    if "can't start new thread" in cause:
        return f"Cannot start a thread{where}: out of memory, or at the limit on processes (`ulimit -u`). Raise it"
    if isinstance(error, OSError) and error.errno in SYSTEM_FAULTS:
        return describe_os_error(error)
    for number in (errno.ENOSPC, errno.EDQUOT):  # Rust and C++ libraries quote the system, in types of their own
        if os.strerror(number) in cause:
            return f"{cause}. {OS_ERROR_CURES[number]}"
    return None


def _communication_failure(error: BaseException) -> CommunicationError:
    cause = _whole_cause(error)
    if isinstance(error, HostnameError):
        return CommunicationError(cause)
    if exhausted := _exhausted_resource(error):
        return CommunicationError(exhausted)
    if _NO_CONNECTION.search(cause):
        return CommunicationError(
            f"The ranks cannot reach each other ({cause}). Check that all have started. With several nodes, set "
            "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the network interface that joins them"
        )
    if _LOST_PEER.search(cause):
        killed = f" Meanwhile {OOM_KILLER}." if _oom_killer_has_struck() else ""
        return LostRankError(
            f"another rank died or did not answer within parallel.timeout_seconds ({cause}).{killed} {RESUMES}"
        )
    more = " NCCL_DEBUG=INFO shows more." if "NCCL" in cause else ""
    return CommunicationError(f"Communication between the ranks failed{_on_this_rank()} ({cause}).{more} {RESUMES}")


def _output_is_open() -> bool:
    """Whether standard output is known to have a reader."""
    try:
        poll = select.poll()
        poll.register(sys.stdout.fileno(), select.POLLOUT)
    except (OSError, ValueError, AttributeError):
        return False
    return not any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0))


def name_failure(error: BaseException) -> UserError | None:
    """The one message that `error` comes to. None for a bug."""
    if isinstance(error, UserError):
        # Code that catches whatever a library or a user's function raises has blamed the input.
        hides_full_memory = not isinstance(error, MachineError) and _is_out_of_host_memory(error.__cause__)
        return MachineError(_host_memory_message(_whole_cause(error))) if hides_full_memory else error
    if not isinstance(error, Exception):
        return None
    if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and _COMMUNICATION.search(str(error))):
        return _communication_failure(error)
    if isinstance(error, BrokenProcessPool):
        return dead_worker()
    if isinstance(error, BrokenPipeError):
        if _output_is_open():
            return MachineError(f"The reader of a pipe has gone ({first_line(error)}), so the command stopped")
        return ClosedPipeError("Standard output was closed by its reader (Broken pipe), so the command stopped")
    exhausted = _exhausted_resource(error)
    return MachineError(exhausted) if exhausted else None


@contextmanager
def named_failures() -> Iterator[None]:
    """Raises the machine's faults within the block as `UserError`s. Those of `torch.distributed` keep their types."""
    try:
        yield
    except Exception as error:
        failure = name_failure(error)
        if failure is None or failure is error or isinstance(failure, CommunicationError):
            raise
        raise failure from error


def is_news(failure: UserError, audience: str) -> bool:
    """Whether this rank is the one to tell `audience` of it. Of a node's ranks, only the first to meet it is.

    A failure may leave the ranks unable to talk, so they agree through files, in `torchrun`'s folder for this attempt.
    """
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")  # FOLDER/LOCAL_RANK/error.json
    if not error_file or launched_world_size() == 1:
        return True
    folder = Path(error_file).parent.parent
    prefix = f"stillhouse-{audience}-"
    # Ranks differ in their numbers and sizes, and a lost rank is only the echo of what was told before.
    gist = "lost" if isinstance(failure, LostRankError) else re.sub(r"\d+", "", str(failure))
    try:
        if isinstance(failure, LostRankError) and any(folder.glob(f"{prefix}*")):
            return False
        (folder / f"{prefix}{hashlib.sha256(gist.encode(errors='replace')).hexdigest()}").touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
