"""Runs a function on several gloo ranks. A fork server with the libraries loaded starts them in well under a second."""

import atexit
import contextlib
import faulthandler
import gc
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support.clocks import HUNG_SECONDS

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.warm"])


def _share_the_workers_core():
    """Where each core has a pytest worker, a test's ranks take turns on one.

    gloo's threads spin while they wait for a rank that is not running, which costs a quarter more on two cores.
    """
    if sys.platform != "linux":
        return
    cores = sorted(os.sched_getaffinity(0))
    if int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)) >= len(cores):
        worker = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
        os.sched_setaffinity(0, {cores[worker % len(cores)]})
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _prepare_process():
    torch.set_num_threads(1)
    _share_the_workers_core()
    faulthandler.enable()
    gc.freeze()  # a collection would walk, and so copy, all that was inherited


def _work_as_rank(rank, world, folder, function, arguments):
    """Leaves the outcome in `folder`, and returns whether it was a success."""
    os.environ["LOCAL_RANK"] = str(rank)
    try:
        if world > 1:
            store = dist.FileStore(str(folder / "store"), world)
            timeout = timedelta(seconds=HUNG_SECONDS)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timeout)
        outcome = True, function(*arguments)
    except BaseException:
        outcome = False, traceback.format_exc()
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(outcome))
    if outcome[0] and world > 1:
        dist.barrier()  # a rank that left early would break the others' last collective
    return outcome[0]


def _rank_main(rank, world, folder, environment, function, arguments):
    os.environ.update(environment)
    _prepare_process()
    os._exit(0 if _work_as_rank(rank, world, folder, function, arguments) else 1)


def _start(target, *arguments):
    with contextlib.chdir(Path(__file__).parents[2]):  # the server finds `tests` through its working folder
        forkserver.ensure_running()
    process = CONTEXT.Process(target=target, args=arguments)
    process.start()
    return process


def start_ranks(world, folder, function, *arguments):
    shared = Path(folder), dict(os.environ), function, arguments
    return [_start(_rank_main, rank, world, *shared) for rank in range(world)]


def end_ranks(processes, seconds=0.0):
    """Waits that long, kills what is left, and says whether all had ended by themselves."""
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(0.0, deadline - time.monotonic()))
    ended = not any(process.is_alive() for process in processes)
    for process in processes:
        process.kill()
    for process in processes:
        process.join()
    return ended


def _results(folder, world, have_ended):
    outcomes = [pickle.loads(path.read_bytes()) for path in sorted(Path(folder).glob("*.pickle"))]
    failures = [text for succeeded, text in outcomes if not succeeded]
    assert not failures, "\n".join(failures)
    assert have_ended and len(outcomes) == world, "a rank hung or died"
    return [result for _, result in outcomes]


def run_ranks(world, function, *arguments):
    """Each rank's result. The processes are new, so `function` may patch what it likes."""
    with tempfile.TemporaryDirectory() as folder:
        return _results(folder, world, end_ranks(start_ranks(world, folder, function, *arguments), HUNG_SECONDS))


def _serve(rank, connection):
    """Runs one job after another as `rank`, each in the test's present surroundings. It ends at a failure."""
    _prepare_process()
    with contextlib.suppress(EOFError):
        while True:
            environment, working_folder, sys.path[:] = connection.recv()
            os.environ.clear()
            os.environ.update(environment)
            os.chdir(working_folder)
            if not _work_as_rank(rank, *connection.recv()):
                break
            dist.destroy_process_group()
            connection.send("done")
    os._exit(1)


class KeptRanks:
    """Processes that stay from one job to the next. A new one spends a third of a tiny run on copying pages.

    They are for the product's entry points, which a user may call again and again in one process too.
    """

    def __init__(self):
        self._processes, self._connections = [], []
        atexit.register(self.close)  # before multiprocessing waits for them

    def run(self, world, function, *arguments):
        """As `run_ranks`, for two ranks or more."""
        while len(self._processes) < world:
            ours, theirs = CONTEXT.Pipe()
            self._processes.append(_start(_serve, len(self._processes), theirs))
            self._connections.append(ours)
            theirs.close()
        have_ended = False
        with tempfile.TemporaryDirectory() as folder:
            try:
                for connection in self._connections[:world]:
                    connection.send((dict(os.environ), os.getcwd(), sys.path))
                    connection.send((world, Path(folder), function, arguments))
                have_ended = self._have_ended(world)
            finally:
                if not have_ended:
                    self.close()
            return _results(folder, world, have_ended)

    def _have_ended(self, world):
        busy = set(self._connections[:world])
        while busy and (ready := wait(busy, HUNG_SECONDS)):
            try:
                for connection in ready:
                    connection.recv()
            except EOFError:
                return False
            busy.difference_update(ready)
        return not busy

    def close(self):
        end_ranks(self._processes)
        self._processes, self._connections = [], []
