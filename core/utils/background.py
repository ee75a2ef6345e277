"""Runs the user's tools and `async` rewards beside the thread that samples and trains."""

import asyncio
import functools
import os
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


@functools.cache
def _event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Returns the one loop of a process's `async` functions, so that their semaphores and connections outlast a call.

    It has a thread of its own, since the caller's may be running a loop already. A forked process lacks that thread.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="event loop", daemon=True).start()
    return loop


def in_background(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, _event_loop(os.getpid()))


async def result_or_error(awaitable: Awaitable[Any]) -> Any:
    """Returns whatever is raised, unless this task was cancelled. A `SystemExit` would end the loop."""
    try:
        return await awaitable
    except BaseException as error:
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling():
            raise
        return error


class WorkerThread:
    """Runs functions in turn, on one thread. Python does not wait for it at its exit, as it would for an executor's."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="tools", daemon=True).start()

    def _serve(self) -> None:
        for function, future in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except StopIteration as error:  # asyncio cannot raise this one
                    future.set_exception(RuntimeError(repr(error)))
                except BaseException as error:
                    future.set_exception(error)

    async def run(self, function: Callable[[], T]) -> T:
        future: Future[T] = Future()
        self._jobs.put((function, future))
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        """Ends the thread once its present function has returned."""
        self._jobs.put(None)
