"""Records what one rank asks of `torch.distributed`, in order. `nccl_replay.py` plays all ranks' records together.

    with record_traffic(matmuls=True) as events:    # on each rank
        train(config)
    for start, beside in overlaps(events):          # each asynchronous transfer, and what ran before its wait
        ...

It hooks the methods of `ProcessGroup`, so it does not matter by which name a collective was imported.
"""

import itertools
import math
import threading
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
# No rules are written for these, so a run that uses one must not pass as checked.
UNRECORDED = ("reduce", "gather", "scatter", "reduce_scatter", "alltoall", "recv_anysource", "allreduce_coalesced")


class Communicator(NamedTuple):
    name: str  # the mesh's: "tp", "dp", "ep", "pp", "host" and so on
    ranks: tuple[int, ...]
    key: str  # tells apart groups of the same name and ranks


class Event(NamedTuple):
    """A collective's name, or "send", "recv", "wait", "matmul", "new_group", "fork" or "join" (of a thread)."""

    kind: str
    group: Communicator | None = None
    number: int | None = None  # of a transfer, and of the wait for it; of the thread that is forked or joined
    is_async: bool = False
    dtype: str | None = None
    numel: int | None = None  # of the whole tensor: an all-gather's output, a reduce-scatter's input
    peer: int | None = None  # a global rank: the other end, or a broadcast's source
    sent: tuple[int, ...] = ()  # an all-to-all's elements, by member
    received: tuple[int, ...] = ()
    detail: object = (
        None  # a reduction's operator, a send's tag, a new group's ranks, or the shapes of a matmul's operands
    )
    batch: int | None = None  # shared by the transfers of one `batch_isend_irecv`
    thread: int = 0


def _about(tensor):
    return {"dtype": str(tensor.dtype), "numel": tensor.numel()}


def _elements_by_member(tensor, rows, members):
    rows = rows or [len(tensor) // members] * members
    return tuple(count * math.prod(tensor.shape[1:]) for count in rows)


def _all_reduce(ranks, tensors, opts):
    return Event("all_reduce", detail=opts.reduceOp.op.name, **_about(tensors[0]))


def _broadcast(ranks, tensors, opts):
    return Event("broadcast", peer=ranks[opts.rootRank], **_about(tensors[0]))


def _all_gather_list(ranks, outputs, tensors, opts):
    return Event("all_gather", dtype=str(tensors[0].dtype), numel=tensors[0].numel() * len(ranks))


def _all_gather(ranks, output, tensor, opts):
    return Event("all_gather", **_about(output))


def _reduce_scatter(ranks, output, tensor, opts):
    return Event("reduce_scatter", detail=opts.reduceOp.op.name, **_about(tensor))


def _all_to_all(ranks, output, tensor, output_rows, input_rows, opts):
    sent = _elements_by_member(tensor, input_rows, len(ranks))
    received = _elements_by_member(output, output_rows, len(ranks))
    return Event("all_to_all", dtype=str(tensor.dtype), sent=sent, received=received)


def _barrier(ranks, opts):
    return Event("barrier")


def _send(ranks, tensors, peer, tag):
    return Event("send", peer=ranks[peer], detail=tag, **_about(tensors[0]))


def _recv(ranks, tensors, peer, tag):
    return Event("recv", peer=ranks[peer], detail=tag, **_about(tensors[0]))


# By method of `ProcessGroup`. Three of them have one name in torch 2.11 and another in 2.13.
DESCRIBERS = {
    "allreduce": _all_reduce,
    "broadcast": _broadcast,
    "allgather": _all_gather_list,
    "_allgather_base": _all_gather,
    "all_gather_single": _all_gather,
    "_reduce_scatter_base": _reduce_scatter,
    "reduce_scatter_single": _reduce_scatter,
    "alltoall_base": _all_to_all,
    "all_to_all_single": _all_to_all,
    "barrier": _barrier,
    "send": _send,
    "recv": _recv,
}


class _RecordedWork:
    def __init__(self, work, note_wait):
        self._work = work
        self._note_wait = note_wait

    def wait(self, *arguments):
        self._note_wait()
        return self._work.wait(*arguments)

    def __getattr__(self, name):
        return getattr(self._work, name)


class _Matmuls(TorchDispatchMode):
    def __init__(self, note):
        super().__init__()
        self._note = note

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name in MATMULS:
            operands = args[1:3] if "add" in name else args[:2]
            self._note(Event("matmul", detail=tuple(tuple(operand.shape) for operand in operands)))
        return func(*args, **(kwargs or {}))


class _Recorder:
    """Each method gives the stand-in for one of torch's or Python's functions."""

    def __init__(self):
        self.events = []
        self._numbers = itertools.count(1)
        self._threads = {}  # the numbers of those that started during the record
        self._batch = None

    def note(self, event):
        self.events.append(event._replace(thread=self._threads.get(threading.current_thread(), 0)))

    def transfer(self, method, describe):
        def recorded(group, *arguments, **options):
            ranks = tuple(dist.get_process_group_ranks(group))
            event = describe(ranks, *arguments, **options)
            is_async = event.kind in ("send", "recv") or (options.get("opts") or arguments[-1]).asyncOp
            communicator = Communicator(group.group_desc, ranks, group.group_name)
            number = next(self._numbers)
            self.note(event._replace(group=communicator, number=number, is_async=is_async, batch=self._batch))
            work = method(group, *arguments, **options)
            if work is None or not is_async:
                return work
            return _RecordedWork(work, lambda: self.note(Event("wait", communicator, number)))

        return recorded

    def batch(self, batch_isend_irecv):
        def recorded(operations):
            self._batch = next(self._numbers)
            works = batch_isend_irecv(operations)
            self._batch = None
            return works

        return recorded

    def new_group(self, new_group):
        def recorded(ranks=None, **options):
            everyone = Communicator("host", tuple(range(dist.get_world_size())), "store")
            self.note(Event("new_group", everyone, next(self._numbers), detail=tuple(ranks or ())))
            return new_group(ranks, **options)

        return recorded

    def fork(self, start):
        def recorded(thread):
            self._threads[thread] = next(self._numbers)
            self.note(Event("fork", number=self._threads[thread]))
            start(thread)

        return recorded

    def join(self, join):
        def recorded(thread, timeout=None):
            if timeout is None and thread in self._threads:
                self.note(Event("join", number=self._threads[thread]))
            join(thread, timeout)

        return recorded


def _refuse(*arguments, **options):
    raise NotImplementedError("tests/support/traffic.py cannot record this collective yet")


@contextmanager
def record_traffic(matmuls=False):
    """Gives this rank's list of `Event`s, which grows until the block ends. Recording matmuls slows every operator."""
    recorder = _Recorder()
    with ExitStack() as stack:

        def wrap(owner, name, wrapper, *arguments):
            stack.enter_context(patch.object(owner, name, wrapper(getattr(owner, name), *arguments)))

        for name, describe in DESCRIBERS.items():
            if hasattr(dist.ProcessGroup, name):
                wrap(dist.ProcessGroup, name, recorder.transfer, describe)
        for name in UNRECORDED:
            stack.enter_context(patch.object(dist.ProcessGroup, name, _refuse))
        wrap(dist, "batch_isend_irecv", recorder.batch)
        wrap(dist, "new_group", recorder.new_group)
        wrap(threading.Thread, "start", recorder.fork)
        wrap(threading.Thread, "join", recorder.join)
        if matmuls:
            stack.enter_context(_Matmuls(recorder.note))
        yield recorder.events


def overlaps(events):
    """Each asynchronous transfer of the main thread, with the events between its start and the first wait for it."""
    events = [event for event in events if event.thread == 0]
    starts = {}
    for index, event in enumerate(events):
        if event.is_async:
            starts[event.number] = index
        elif event.kind == "wait" and event.number in starts:
            start = starts.pop(event.number)
            yield events[start], events[start + 1 : index]
