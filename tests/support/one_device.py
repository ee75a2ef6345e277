"""Ranks that all share one device, for `.ci/layouts.py`.

NCCL refuses two ranks on one GPU of one host. So each rank claims a host of its own, and they talk over loopback.
"""

import os
import socket
import sys
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from stillhouse.core.api import load_config, train
from stillhouse.parallel.groups import BACKENDS
from tests.support.ranks import CONTEXT, end_ranks

ENVIRONMENT = {
    "MASTER_ADDR": "127.0.0.1",
    "LOCAL_RANK": "0",  # every rank takes the first GPU
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
}


def _work_as_rank(environment, device, configs, log):
    os.environ.update(environment)
    torch.set_num_threads(1)
    with log.open("a") as output:  # by descriptor, for NCCL's own lines
        os.dup2(output.fileno(), sys.stdout.fileno())
        os.dup2(output.fileno(), sys.stderr.fileno())
    if device == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group(BACKENDS[device])
    for config in configs:
        train(load_config(config))
    dist.destroy_process_group()


def train_on_one_device(world, device, configs, log):
    """Trains the configs one after the other, and returns the ranks' exit statuses."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = dict(os.environ) | ENVIRONMENT | {"WORLD_SIZE": str(world), "MASTER_PORT": str(port)}
    processes = []
    for rank in range(world):
        environment = shared | {"RANK": str(rank), "NCCL_HOSTID": f"host-{rank}"}
        processes.append(CONTEXT.Process(target=_work_as_rank, args=(environment, device, configs, log)))
        processes[-1].start()
    wait([process.sentinel for process in processes])
    end_ranks(processes, seconds=60)  # the others are finishing too, or else wait for one that has failed
    return [process.exitcode for process in processes]
