"""Runs a function on several gloo ranks. A fork server with the libraries loaded starts them in well under a second."""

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


def _rank_main(rank, world, folder, environment, function, arguments):
    os.environ.update(environment, LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    _share_the_workers_core()
    faulthandler.enable()
    gc.freeze()  # a collection would walk, and so copy, all that was inherited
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
    os._exit(0 if outcome[0] else 1)


def start_ranks(world, folder, function, *arguments):
    with contextlib.chdir(Path(__file__).parents[2]):  # the server finds `tests` through its working folder
        forkserver.ensure_running()
    shared = Path(folder), dict(os.environ), function, arguments
    processes = [CONTEXT.Process(target=_rank_main, args=(rank, world, *shared)) for rank in range(world)]
    for process in processes:
        process.start()
    return processes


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


def run_ranks(world, function, *arguments):
    """Each rank's result."""
    with tempfile.TemporaryDirectory() as folder:
        ended = end_ranks(start_ranks(world, folder, function, *arguments), HUNG_SECONDS)
        outcomes = [pickle.loads(path.read_bytes()) for path in sorted(Path(folder).glob("*.pickle"))]
    failures = [text for succeeded, text in outcomes if not succeeded]
    assert not failures, "\n".join(failures)
    assert ended and len(outcomes) == world, "a rank hung or died"
    return [result for _, result in outcomes]
