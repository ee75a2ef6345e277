"""Runs contenders in processes of their own, a step of each in turn.

A shared machine's speed drifts within seconds. Contenders that run one after the other then meet different machines.
"""

import multiprocessing
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

from stillhouse.core.utils.errors import UserError, first_line

T = TypeVar("T")
Pause = Callable[[], None]  # returns when it is this contender's turn again
PAUSED = "paused"


def _serve(connection: Connection) -> None:
    """Runs each contender that it is sent. It answers each turn with PAUSED, or at last with a result or an error."""

    def pause() -> None:
        connection.send(PAUSED)
        connection.recv()

    with suppress(EOFError, ConnectionError):  # which is how it is told to end
        while True:
            run = connection.recv()  # this is also the contender's first turn
            try:
                connection.send(run(pause))
            except (UserError, ModuleNotFoundError) as error:
                connection.send(error)
            except Exception as error:
                connection.send(RuntimeError(first_line(error)))  # a library's own exception may not pickle


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, child_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(child_end,))
        self.process.start()
        child_end.close()  # so that the worker's death ends the wait for it

    def give_turn(self, message: object) -> Any:
        try:
            self.connection.send(message)
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self.close()
            return RuntimeError("its process was killed, as for lack of memory")

    def close(self) -> None:
        self.connection.close()
        self.process.join()


class Workers:
    """Processes that serve one set of contenders after another, so that each imports its libraries once.

    The first contender of every set runs in the first process, the second in the second, and so on.
    """

    def __init__(self) -> None:
        self._workers: dict[int, _Worker] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers.values():
            worker.close()

    def _worker(self, index: int) -> _Worker:
        if index not in self._workers or not self._workers[index].process.is_alive():
            self._workers[index] = _Worker()
        return self._workers[index]

    def run_in_turns(self, contenders: Mapping[str, Callable[[Pause], T]]) -> dict[str, T | Exception]:
        """Returns each contender's result, or its error. Only one works at any time, but all stay in memory."""
        workers = {name: self._worker(index) for index, name in enumerate(contenders)}
        messages: dict[str, object] = dict(contenders)
        outcomes: dict[str, T | Exception] = {}
        while len(outcomes) < len(contenders):
            for name, worker in workers.items():
                if name in outcomes:
                    continue
                answer = worker.give_turn(messages.pop(name, "go"))
                if answer != PAUSED:
                    outcomes[name] = answer
        return {name: outcomes[name] for name in contenders}


def run_in_turns(contenders: Mapping[str, Callable[[Pause], T]]) -> dict[str, T | Exception]:
    """Runs one set of contenders, each in a new process."""
    with Workers() as workers:
        return workers.run_in_turns(contenders)
