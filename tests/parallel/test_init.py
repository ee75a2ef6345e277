"""What goes wrong only with many ranks: long waits, hashing, hostnames, and groups that pile up."""

import itertools
import os
import signal
import socket
import sys
import threading
import time
from collections import Counter, defaultdict
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from stillhouse.core.api import evaluate, load_config, train
from stillhouse.core.checkpoint import checksums, publishing
from stillhouse.core.commands import train as run
from stillhouse.core.inference import sampler
from stillhouse.core.utils.errors import as_user_error, on_main_rank
from stillhouse.parallel import init
from stillhouse.parallel.init import HeartbeatBarrier, HostnameError, check_hostname, rendezvous, without_timeout
from stillhouse.parallel.mesh import open_mesh
from tests.support.clocks import HUNG_SECONDS, expect_a_frozen_rank, stepping_time, wait_for
from tests.support.commands import finish, torchrun
from tests.support.ranks import end_ranks, run_ranks, start_ranks
from tests.support.runs import refusal
from tests.support.tiny import token_rows

CPU = torch.device("cpu")
TIMEOUT = timedelta(seconds=HUNG_SECONDS)


class _Lateness:
    """Makes work last until the other rank has waited for it, through several timeouts on the barrier's clock.

    That happens only inside a barrier. Had the other rank gone on to a collective, the test would hang and fail.
    """

    def __init__(self):
        self.calls = defaultdict(list)  # by the thread that opened them
        self.waits = Counter()  # by barrier: the rounds in which some rank was done
        start, exchange = HeartbeatBarrier.__init__, HeartbeatBarrier._exchange

        def start_and_note(call, group):
            self.calls[threading.current_thread()].append(call)
            start(call, group)

        def exchange_and_note(call, status):
            statuses = exchange(call, status)
            self.waits[call] += init._Status.DONE in statuses and init._Status.WORKING in statuses
            return statuses

        HeartbeatBarrier.__init__, HeartbeatBarrier._exchange = start_and_note, exchange_and_note
        init.time = stepping_time(TIMEOUT.total_seconds())
        init.time.sleep = time.sleep
        init.HEARTBEAT_SECONDS = 0.01

    def add_once(self, owner, name, rank):
        function = getattr(owner, name)

        def slow(*arguments, **options):
            setattr(owner, name, function)
            before = {call: self.waits[call] for call in self.calls[threading.current_thread()]}
            wait_for(lambda: any(self.waits[call] > waits + 3 for call, waits in before.items()))
            return function(*arguments, **options)

        if dist.get_rank() == rank:
            setattr(owner, name, slow)


def _train_with_slow_ranks(config):
    lateness = _Lateness()
    lateness.add_once(run, "plan_stages", rank=1)  # which downloads and tokenizes
    lateness.add_once(sampler.Scheduler, "run", rank=0)
    lateness.add_once(publishing, "write_tensors", rank=1)
    return train(config)["step"]


def test_the_others_wait_for_a_slow_rank(bench):
    settings = {"train.steps": 1, "parallel.timeout_seconds": HUNG_SECONDS, "run.dir": bench.folder / "run"}
    settings |= {"rollout": {"mode": "colocated", "max_new_tokens": 2}, "teacher.path": bench.zoo(seed=1)}
    settings["data.val"] = bench.file(token_rows())
    assert run_ranks(2, _train_with_slow_ranks, load_config(bench.config(settings))) == [1, 1]
    assert "for the ranks [0], which are alive and still at work" in (bench.folder / "run/train.log").read_text()


def _lose_a_rank_at_work(number):
    with open_mesh(CPU, timeout=TIMEOUT) as mesh:
        if number == signal.SIGSTOP:
            expect_a_frozen_rank(mesh, 0)
        try:
            on_main_rank(mesh.host, lambda: os.kill(os.getpid(), number))
        except RuntimeError:
            os._exit(7)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "freezes"])
def test_they_do_not_wait_for_a_lost_one(tmp_path, number):
    processes = start_ranks(2, tmp_path, _lose_a_rank_at_work, number)
    try:
        assert end_ranks(processes[1:], HUNG_SECONDS / 2)
    finally:
        end_ranks(processes)
    assert processes[1].exitcode == 7


def _fail_beside_a_collective():
    with open_mesh(CPU, timeout=TIMEOUT) as mesh:
        value = torch.ones(1)
        try:
            with without_timeout(mesh.host), without_timeout(mesh.host):
                if mesh.is_main:
                    raise KeyError
                dist.all_reduce(value, group=mesh.dp.handle)
        except KeyError:
            dist.all_reduce(value, group=mesh.dp.handle)
    return value.item()


def test_a_rank_that_fails_does_not_wait_for_those_that_wait_for_it():
    assert run_ranks(2, _fail_beside_a_collective) == [2, 2]


def _files_hashed(*calls):
    digest = checksums.file_digest
    hashed, shards = [], itertools.count()

    def note(path):
        hashed[-1].append(path.name)
        if path.suffix == ".safetensors" and next(shards) == 0:
            dist.barrier()  # so that no rank is through all files before the other has come
        return digest(path)

    checksums.file_digest = note
    for function, config in calls:
        hashed.append([])
        function(config)
    return hashed


def test_ranks_share_the_hashing_of_the_weights_alone(bench):
    settings = {"data.val": bench.file(token_rows()), "train.steps": 1}
    best = load_config(bench.config(settings | {"eval.export_best": True, "eval.best_metric": "val_loss"}))
    checkpoint = Path(best.run.dir) / "checkpoints/step-1"
    from_checkpoint = load_config(bench.config(settings | {"model.path": checkpoint}))
    by_rank = run_ranks(2, _files_hashed, (train, best), (evaluate, from_checkpoint), (train, from_checkpoint))
    for first, second in zip(*by_rank, strict=True):
        shards = Counter(name for name in first + second if name.endswith(".safetensors"))
        assert shards == {"shard-00000.safetensors": 1, "shard-00001.safetensors": 1}
    assert all(hashed[0] for hashed in by_rank)

    with (checkpoint / "shard-00001.safetensors").open("ab") as file:
        file.write(b" ")
    assert all("is damaged" in text for text in run_ranks(2, refusal, evaluate, from_checkpoint))


def _share_jobs():
    rank, jobs = dist.get_rank(), itertools.count()

    def job():
        if next(jobs) == 0:
            dist.barrier()  # each rank has taken one
        return str(rank)

    def fails_on_the_first_rank():
        if rank == 0:
            raise OSError
        return "done"

    with rendezvous(CPU, TIMEOUT) as ranks:
        dist.barrier()
        workers = ranks.share_jobs(dict.fromkeys("abcd", job))
        if rank == 0:
            with pytest.raises(OSError):
                ranks.share_jobs({"e": fails_on_the_first_rank})
        dist.barrier()
        if rank == 1:
            assert ranks.share_jobs({"e": fails_on_the_first_rank}) == {"e": "done"}
    return workers


def test_a_job_is_done_once_unless_it_fails():
    first, second = run_ranks(2, _share_jobs)
    assert first == second and set(first.values()) == {"0", "1"}


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_under_torchrun_meshes_open_again_in_any_order_and_leave_nothing(bench, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    settings = {"train.steps": 1, "teacher.path": bench.zoo(seed=1), "data.val": bench.file(token_rows())}
    output = finish(torchrun(2, "tests.support.reopening", bench.config(settings), bench.folder))
    assert output.count("all went well") == 2


def test_a_script_that_ends_right_after_a_collective_exits_cleanly(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    assert "terminate called" not in finish(torchrun(2, "tests.support.exiting"), status=0)


@pytest.mark.parametrize(
    ("address", "environment", "is_refused"),
    [
        (None, {}, True),
        ("127.0.1.1", {}, True),  # as Debian's /etc/hosts has it
        ("192.0.2.2", {}, False),
        (None, {"GLOO_SOCKET_IFNAME": "eth0"}, False),
        (None, {"LOCAL_WORLD_SIZE": "16"}, False),
        (None, {"MASTER_ADDR": "localhost"}, False),
    ],
)
def test_a_hostname_that_other_nodes_cannot_reach(monkeypatch, address, environment, is_refused):
    known = {"first-node": "192.0.2.1", "localhost": "127.0.0.1", "this-node": address}

    def resolve(host, port, **options):
        if known[host] is None:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (known[host], 0))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket, "gethostname", lambda: "this-node")
    monkeypatch.setattr(dist, "init_process_group", lambda *arguments, **options: pytest.fail("it went on to connect"))
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    for name, value in (
        {"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8", "MASTER_ADDR": "first-node"} | environment
    ).items():
        monkeypatch.setenv(name, value)
    if not is_refused:
        check_hostname()
        return
    with pytest.raises(HostnameError) as caught, open_mesh(CPU):
        pass
    message = str(as_user_error(caught.value))
    assert message.startswith("This node's hostname, this-node, ") and "Set GLOO_SOCKET_IFNAME" in message
