"""Runs work in fresh processes, so that the peak memory there is its own: alone, as ranks, or in turns."""

import multiprocessing
import os
import tempfile
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from stillhouse.core.utils.errors import UserError, first_line
from stillhouse.parallel.groups import BACKENDS

T = TypeVar("T")
Pause = Callable[[], None]  # returns when it is this contender's turn again
PAUSED = "paused"


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _call_as_rank(function: Callable[[torch.device], T], device_type: str, ranks: int, store: Path, rank: int) -> T:
    os.environ["LOCAL_RANK"] = str(rank)
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    dist.init_process_group(BACKENDS[device_type], init_method=store.as_uri(), rank=rank, world_size=ranks)
    result = function(torch.device("cpu") if device_type == "cpu" else torch.device("cuda", rank))
    dist.destroy_process_group()
    return result


def on_new_ranks(function: Callable[[torch.device], T], device: torch.device, ranks: int, option: str) -> list[T]:
    """Calls `function` with each rank's device, in one process group. `option` is the flag that gave `ranks`."""
    if device.type == "cuda" and torch.cuda.device_count() < ranks:
        raise UserError(f"{option} {ranks} needs as many GPUs, and there are {torch.cuda.device_count()}")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool,
    ):
        return list(pool.map(partial(_call_as_rank, function, device.type, ranks, Path(folder, "store")), range(ranks)))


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
    """Runs contenders in processes of their own, a step of each in turn, so that all meet the same machine.

    The first contender of every set runs in the first process, and so on. Thus each imports its libraries only once.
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
        turns: deque[tuple[str, object]] = deque(contenders.items())
        answers = {}
        while turns:
            name, message = turns.popleft()
            answers[name] = workers[name].give_turn(message)
            if answers[name] == PAUSED:
                turns.append((name, "go"))
        return answers
