"""Trains over dp, tp, pp and ep with all ranks on one device, and compares each run with one process.

NCCL refuses two ranks on one GPU of one host. So each rank claims a host of its own, and they talk over loopback.
That tests the order and the results of real NCCL calls, and says nothing about their speed.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from stillhouse.core.api import load_config, train
from stillhouse.parallel.mesh import BACKENDS

sys.path.insert(0, str(Path(__file__).parents[1]))  # for the tests' tiny models

# By world size: the family, and the keys of `parallel`.
LAYOUTS = {
    2: {
        "dp": ("qwen3", {}),
        "tp": ("qwen3", {"tp": 2}),
        "pp": ("qwen3", {"pp": 2, "virtual_stages": 2}),
        "ep": ("mixtral", {"ep": 2}),
    },
    4: {"tp and pp": ("llama", {"tp": 2, "pp": 2})},
}
JOBS = {
    "distillation": {"teacher.top_k": 8},
    "on-policy": {"rollout": {"mode": "colocated", "max_new_tokens": 12, "samples_per_prompt": 2}},
}
# Several unlike steps, by plain SGD, so that the change in the weights is the sum of the gradients.
STEPS = {"train.steps": 3, "train.batch_size": 4, "optim.name": "sgd", "optim.lr": 0.5, "run.precision": "fp32"}
TOLERANCE = 1e-3  # of that change, relative. A lost or doubled transfer gives a large part of 1


def work_as_rank(device: str, configs: list[str]) -> None:
    if device == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group(BACKENDS[device])
    for config in configs:
        train(load_config(config))
    dist.destroy_process_group()


def run_ranks(world: int, device: str, configs: list[Path], log: Path) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": str(world), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "LOCAL_RANK": "0"}
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, "--device", device, "--as-rank", *map(str, configs)]
    with log.open("w") as output:
        environments = (os.environ | shared | {"RANK": str(n), "NCCL_HOSTID": f"host-{n}"} for n in range(world))
        ranks = [subprocess.Popen(command, env=own, stdout=output, stderr=output) for own in environments]
        statuses = [rank.wait() for rank in ranks]
    if any(statuses):
        sys.exit(f"{log.read_text()[-4000:]}\nThe {world} ranks ended with the statuses {statuses}")


def relative_error(start: Path, config: Path, reference: Path) -> float:
    """The largest over all weights: how far the run's change is from the reference's."""
    from tests.support.runs import stored

    before = stored(start)
    found, expected = (stored(Path(load_config(path).run.dir) / "final") for path in (config, reference))
    changes = {name: float((expected[name] - before[name]).norm()) for name in before}
    floor = 0.01 * max(changes.values())  # for weights that only rounding moves
    return max(float((found[name] - expected[name]).norm()) / max(changes[name], floor) for name in before)


def compare_layouts(device: str, folder: Path) -> bool:
    from stillhouse.core.logs import only_warnings
    from tests.support.runs import Workbench
    from tests.support.tiny import Zoo

    bench = Workbench(folder, Zoo(folder))
    all_agree = True
    for world, layouts in LAYOUTS.items():
        runs = {}
        for name, (family, parallel) in layouts.items():
            for job, own in JOBS.items():
                settings = STEPS | own | {"run.device": device, "train.micro_batch_tokens": 20}
                settings |= {"model.path": bench.zoo(family), "teacher.path": bench.zoo(seed=1)}
                sharded = bench.config(settings | {"parallel": parallel | {"timeout_seconds": 90}})
                runs[f"{name}, {job}"] = bench.zoo(family), sharded, bench.config(settings)
        run_ranks(world, device, [sharded for _, sharded, _ in runs.values()], folder / "ranks.log")
        for name, (start, sharded, alone) in runs.items():
            with only_warnings():
                train(load_config(alone))
            error = relative_error(start, sharded, alone)
            all_agree &= error < TOLERANCE
            print(f"{name}, over {BACKENDS[device]}: error {error:.1e}, {'agrees' if error < TOLERANCE else 'DIFFERS'}")
    return all_agree


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=BACKENDS, default="cuda")
    parser.add_argument("--as-rank", nargs="+", metavar="CONFIG", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        work_as_rank(arguments.device, arguments.as_rank)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit(None if compare_layouts(arguments.device, Path(scratch)) else "A layout differs from one process")
