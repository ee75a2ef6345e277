"""Tokenizes a whole source on several processes, in order and with bounded memory."""

import multiprocessing
import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Collection, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import astuple, dataclass, field
from itertools import chain
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np

from stillhouse.core.data.readers.records import ROWS_PER_TEXT_BLOCK, Record, TextBlock
from stillhouse.core.data.rows.types import Notice, RowError
from stillhouse.core.data.tokens.encoding import EncodedSample, SampleBuilder
from stillhouse.core.utils.errors import UserError, dead_worker

MAX_KINDS = 32  # of notices, and of unread columns: every row may have columns of its own
EXAMPLE_CHARACTERS = 100
STORED_NOTICE_KEYS = ("what", "cure", "where", "example", "column", "unit", "rows")  # `CountedNotice` in store.json
OTHER_KINDS = Notice("have faults of yet other kinds", "Fix those above, and these will be listed.")

ROWS_PER_TASK = 512
QUEUED_TASKS_PER_WORKER = 2


@dataclass
class CountedNotice:
    """One kind of notice, with the first row that had it."""

    what: str
    fix: str
    where: str
    example: str
    column: str = ""
    unit: str = "rows"
    rows: int = 0

    def describe(self, out_of: str, more: str = "") -> str:
        example = f"{self.where}: {self.example!r}" if self.example else self.where
        return f"{self.rows:,} {self.unit}{out_of} {self.what} (the first: {example}){more}. {self.fix}"


@dataclass
class RowStats:
    """What happened to a source's rows. It is kept in the token store, so that every run on that store reports it."""

    counts: Counter[str] = field(default_factory=Counter)  # "truncated" samples; "filtered" and "skipped" rows
    first_fault: str | None = None  # why the first skipped row was skipped
    notices: dict[tuple[str, str], CountedNotice] = field(default_factory=dict)  # by `what` and `fix`

    def add_notices(self, notices: Iterable[Notice], where: str, unit: str = "rows") -> None:
        """Counts the notices of the row at `where`, each kind once."""
        kinds = set()
        for notice in notices:
            if (notice.what, notice.fix) not in self.notices and self._is_full_for(notice):
                notice = OTHER_KINDS._replace(example=notice.what)
            kind = (notice.what, notice.fix)
            if kind not in self.notices:
                self.notices[kind] = CountedNotice(
                    notice.what, notice.fix, where, _shortened(notice.example), notice.column, unit
                )
            kinds.add(kind)
        for kind in kinds:
            self.notices[kind].rows += 1

    def _is_full_for(self, notice: Notice) -> bool:
        return sum(bool(kept.column) == bool(notice.column) for kept in self.notices.values()) >= MAX_KINDS

    def warnings(self, used_columns: Collection[str], out_of: str = "") -> list[str]:
        """Returns a line for each kind of notice, and one for all unread columns but `used_columns`.

        `out_of` follows "N rows" in each.
        """
        lines = [notice.describe(out_of) for notice in self.notices.values() if not notice.column]
        unread = [notice for notice in self.notices.values() if notice.column and notice.column not in used_columns]
        if unread:
            first, *others = unread
            names = ", ".join(f"`{notice.column}` ({notice.rows:,} rows)" for notice in others)
            lines.append(
                first.describe(out_of, more=f"; nor {'is' if len(others) == 1 else 'are'} {names}" if others else "")
            )
        return lines

    def to_json(self) -> dict[str, Any]:
        notices = [dict(zip(STORED_NOTICE_KEYS, astuple(notice), strict=True)) for notice in self.notices.values()]
        return {"counts": self.counts, "first_fault": self.first_fault, "notices": notices}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "RowStats":
        notices = [CountedNotice(*(notice[key] for key in STORED_NOTICE_KEYS)) for notice in fields["notices"]]
        by_kind = {(notice.what, notice.fix): notice for notice in notices}
        return RowStats(Counter(fields["counts"]), fields["first_fault"], by_kind)


def _shortened(text: str) -> str:
    return text if len(text) <= EXAMPLE_CHARACTERS else f"{text[:EXAMPLE_CHARACTERS]}…"


@dataclass(frozen=True)
class _TokenizedRow:
    samples: list[EncodedSample]  # none if the row was left out: by the filter, unless a notice tells of it
    where: str
    notices: tuple[Notice, ...]


@dataclass(frozen=True)
class _TokenizedBlock:
    """A tokenized block of plain text. Windows span blocks, so only the parent process can cut them."""

    ids: np.ndarray
    ends_file: bool
    where: str


@dataclass(frozen=True)
class _BrokenRow:
    message: str


_Outcome = _TokenizedRow | _TokenizedBlock | _BrokenRow  # of one record


def tokenize(
    records: Iterable[Record], builder: SampleBuilder, workers: int, stats: RowStats
) -> Generator[EncodedSample]:
    """Yields the records' samples, in order. `stats` counts along as they are taken."""
    pending_ids = np.empty(0, np.int32)  # plain text that has not filled a window yet
    for outcome in _outcomes(records, builder, workers):
        if isinstance(outcome, _BrokenRow):
            if not builder.source.skip_bad_rows:
                raise UserError(f"{outcome.message}. To pass over such rows, set data.skip_bad_rows=true")
            stats.counts["skipped"] += 1
            stats.first_fault = stats.first_fault or outcome.message
        elif isinstance(outcome, _TokenizedBlock):
            stats.add_notices(builder.window_notices(), outcome.where, unit="blocks of text")
            layout = builder.window_layout()
            pending_ids = np.concatenate([pending_ids, outcome.ids])
            shortest = 1 if outcome.ends_file else layout.text_length
            while len(pending_ids) >= shortest:
                yield builder.window_sample(pending_ids[: layout.text_length], layout)
                pending_ids = pending_ids[layout.text_length :]
        elif not outcome.samples and not outcome.notices:
            stats.counts["filtered"] += 1
        else:
            stats.counts["truncated"] += sum(sample.truncated for sample in outcome.samples)
            stats.add_notices(outcome.notices, outcome.where)
            yield from outcome.samples


def _outcomes(records: Iterable[Record], builder: SampleBuilder, workers: int) -> Iterator[_Outcome]:
    """Yields each record's outcome. This process tokenizes lazily, since `data.max_samples` may need only a few."""
    tasks = _split_into_tasks(records)
    # Small sources end within the first task, and never pay for the processes.
    for record in chain.from_iterable(tasks) if workers <= 1 else next(tasks):
        yield _outcome_of(record, builder)
    second_task = next(tasks, None)
    if second_task is not None:
        yield from _run_in_workers(chain([second_task], tasks), builder, workers)


def _split_into_tasks(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Yields runs of records that are about the same amount of work. There is always one, if only an empty one."""
    task: list[Record] = []
    rows = 0
    for record in records:
        task.append(record)
        rows += ROWS_PER_TEXT_BLOCK if isinstance(record.value, TextBlock) else 1
        is_unreadable = isinstance(record.value, RowError)  # reported before reading on
        if rows >= ROWS_PER_TASK or is_unreadable:
            yield task
            task = []
            rows = 0
    yield task


def _outcome_of(record: Record, builder: SampleBuilder) -> _Outcome:
    try:
        if isinstance(record.value, RowError):
            raise record.value
        if isinstance(record.value, TextBlock):
            return _TokenizedBlock(builder.block_ids(record.value), record.value.ends_file, record.where)
        samples, notices = builder.row_samples(record.value, record.folder)
        return _TokenizedRow(samples, record.where, (*record.notices, *notices) if samples else tuple(notices))
    except RowError as error:
        return _BrokenRow(f"{record.where}: {error}")


def _run_in_workers(tasks: Iterable[list[Record]], builder: SampleBuilder, workers: int) -> Iterator[_Outcome]:
    """Yields the tasks' outcomes in order. `Executor.map` would read all tasks into memory first."""
    # Forked, so that workers inherit the tokenizer and a user's script needs no main guard. They never use PyTorch.
    pool = ProcessPoolExecutor(
        max_workers=workers,
        mp_context=multiprocessing.get_context("fork"),
        initializer=_start_worker,
        initargs=(builder,),
    )
    queued: deque[Future[list[_Outcome]]] = deque()
    other_children = set(multiprocessing.active_children())
    processes: set[BaseProcess] = set()
    try:
        for task in tasks:
            queued.append(pool.submit(_run_task_in_worker, task))
            processes = processes or set(multiprocessing.active_children()) - other_children  # all start at once
            if len(queued) > QUEUED_TASKS_PER_WORKER * workers:
                yield from queued.popleft().result()
        while queued:
            yield from queued.popleft().result()
    except BrokenProcessPool:
        pool.shutdown()  # after which the exit codes are known
        raise dead_worker(f"A tokenizer worker for {builder.source.path}{_ending_of(processes)}") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _ending_of(processes: set[BaseProcess]) -> str:
    """Returns how the first worker to die ended, in brackets, if that is known. The others got the pool's SIGTERM."""
    codes = [process.exitcode for process in processes if process.exitcode]
    code = next((code for code in codes if code != -signal.SIGTERM), None)
    if code is None:
        return ""
    return f" (signal {-code}, {signal.strsignal(-code)})" if code < 0 else f" (exit status {code})"


_worker_builder: SampleBuilder  # set in worker processes only


def _start_worker(builder: SampleBuilder) -> None:
    global _worker_builder
    _worker_builder = builder
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which reports it
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the parent's handler would keep the pool from ending this one
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Ends this worker when its parent ends. One that outlived a killed parent would hold the store's lock for ever."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run_task_in_worker(task: list[Record]) -> list[_Outcome]:
    return [_outcome_of(record, _worker_builder) for record in task]
