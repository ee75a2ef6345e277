"""The event loop of `async` reward functions. There is one, so their semaphores and connections outlast a call."""

import asyncio
import functools
import os
import threading
from collections.abc import Awaitable, Sequence
from typing import Any


class AwaitedError(Exception):
    """The awaitable at `index` raised `error`."""

    def __init__(self, index: int, error: BaseException) -> None:
        super().__init__(index, error)
        self.index = index
        self.error = error


@functools.cache
def _loop_of(process_id: int) -> asyncio.AbstractEventLoop:
    """Starts the loop on a thread of its own, since the caller's may be running one already, as in a notebook."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


async def _await(index: int, awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except BaseException as error:  # a `SystemExit` would end the loop, and leave the caller waiting
        raise AwaitedError(index, error) from error


async def _gather(awaitables: Sequence[Awaitable[Any]]) -> list[Any]:
    tasks = [asyncio.create_task(_await(index, awaitable)) for index, awaitable in enumerate(awaitables)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def await_all(awaitables: Sequence[Awaitable[Any]]) -> list[Any]:
    """Returns the results. The awaitables run concurrently, and the first that fails cancels the others."""
    if not awaitables:
        return []
    # A forked process has its parent's loop, but not the thread that runs it.
    future = asyncio.run_coroutine_threadsafe(_gather(awaitables), _loop_of(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()
