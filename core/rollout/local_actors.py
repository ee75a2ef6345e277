"""The actors that a learner starts itself."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch

from stillhouse.core.config.loading import save_config
from stillhouse.core.config.schema import Config, ParallelConfig
from stillhouse.core.data.store import usable_cores
from stillhouse.core.errors import UserError
from stillhouse.core.logs import log

LAUNCHER_VARIABLES = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")
MAX_RESTARTS = 5
SHARERS_VARIABLE = "STILLHOUSE_DEVICE_SHARERS"  # how a learner tells its actor how many processes use that GPU


def _learner_ranks() -> int:
    """On this node. They take the first GPUs."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def actor_devices(config: Config, learner: torch.device) -> list[str]:
    """By default the GPUs after the learner's, and round again if there are too few."""
    rollout = config.rollout
    gpus = torch.cuda.device_count()
    taken = _learner_ranks()
    usual = ("cpu" if learner.type == "cpu" else f"cuda:{(taken + index) % gpus}" for index in range(rollout.actors))
    for device in rollout.actor_devices:
        if device != "cpu" and int(device.removeprefix("cuda:")) >= gpus:
            raise UserError(f"rollout.actor_devices names {device}, but PyTorch sees {gpus} GPUs")
    return rollout.actor_devices or list(usual)


def device_sharers(config: Config, device: torch.device) -> int:
    """How many of the run's processes will use this process's GPU, itself included."""
    if SHARERS_VARIABLE in os.environ:
        return int(os.environ[SHARERS_VARIABLE])
    if config.rollout.mode != "async" or device.type != "cuda":
        return 1
    return 1 + actor_devices(config, device).count(str(device))


class LocalActors:
    """Each is one process. It ends when its standard input closes, so none outlives a killed learner."""

    def __init__(self, config: Config, devices: list[str], folder: Path) -> None:
        self._devices, self._folder, self._restarts = devices, folder, 0
        teacher = replace(config.teacher, parallel=replace(config.teacher.parallel, tp=None))
        if devices:
            save_config(replace(config, parallel=ParallelConfig(), teacher=teacher), folder / "actor.yaml")
            log.info("Starting actors on %s; their logs are in %s", ", ".join(devices), folder)
        self._processes = [self._start(index) for index in range(len(devices))]

    def _log(self, index: int) -> Path:
        return self._folder / f"actor-{index}.log"

    def _start(self, index: int) -> subprocess.Popen[bytes]:
        kind, _, number = self._devices[index].partition(":")
        environment = {name: value for name, value in os.environ.items() if not LAUNCHER_VARIABLES.fullmatch(name)}
        environment.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // (len(self._devices) + 1))))
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))  # where the learner found its rewards
        if number:
            visible = environment.get("CUDA_VISIBLE_DEVICES")
            environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[int(number)] if visible else number
            sharers = self._devices.count(self._devices[index]) + (int(number) < _learner_ranks())
            environment[SHARERS_VARIABLE] = str(sharers)
        arguments = "--until-input-closes", str(self._folder / "actor.yaml"), f"run.device={kind}"
        with self._log(index).open("ab") as output:
            command = [sys.executable, "-m", "stillhouse.tools.actor", *arguments]
            return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment)

    def any_running(self) -> bool:
        """Starts a killed actor again. One that failed by itself would only fail again, so that is an error."""
        for index, process in enumerate(self._processes):
            if (status := process.poll()) and status < 0 and self._restarts < MAX_RESTARTS:
                log.warning("Actor %d was killed by signal %d. Starting it again", index, -status)
                self._processes[index], self._restarts = self._start(index), self._restarts + 1
            elif status:
                said = self._log(index).read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("error: ")
                raise UserError(f"Actor {index} ended with status {status}: {said}. See {self._log(index)}")
        return any(process.poll() is None for process in self._processes)

    def close(self) -> None:
        for process in self._processes:
            process.communicate()
