"""The actors that a learner starts itself, on its own node: their devices and their processes."""

import os
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Any

import torch

from stillhouse.core.config.loading import save_config
from stillhouse.core.config.schema import Config, ParallelConfig, TeacherConfig
from stillhouse.core.config.settings import as_single_teachers_key
from stillhouse.core.data.tokens.store import usable_cores
from stillhouse.core.rollout.actors.folder import RolloutDir, new_actor_name
from stillhouse.core.utils.errors import UserError, dead_worker
from stillhouse.core.utils.logging import log
from stillhouse.core.utils.run_log import copy_to_log

# torchrun sets these for the learner. An actor that inherited them would take itself for one of the learner's ranks.
LAUNCHER_VARIABLES = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")
SHARERS_VARIABLE = "STILLHOUSE_DEVICE_SHARERS"  # how a learner tells its actor how many processes use that GPU
MAX_RESTARTS = 5  # of all actors together
START_SECONDS = 300.0  # for Python and PyTorch to load. After that, an actor reports its progress itself
KILL_SECONDS = 30.0  # a killed process lingers if it is inside a driver, or on a file system that does not answer
COPY_SECONDS = 5.0  # for its last output to reach its log. A process that it started may keep the pipe open
TEACHER_LAYOUT_KEYS = ("teacher.parallel.tp", "teacher.parallel.ep")


def _local_learner_ranks() -> int:
    """Returns the number of the learner's ranks on this node. They take the first GPUs."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _gpu_index(device: str) -> int:
    return int(device.removeprefix("cuda:"))


def actor_devices(config: Config, learner: torch.device) -> list[str]:
    """Returns each local actor's device. By default they take the GPUs after the learner's, and then wrap around."""
    rollout = config.rollout
    gpu_count = torch.cuda.device_count()
    for device in rollout.actor_devices:
        if device != "cpu" and _gpu_index(device) >= gpu_count:
            raise UserError(f"rollout.actor_devices names {device}, but PyTorch sees {gpu_count} GPUs")
    if rollout.actor_devices:
        return rollout.actor_devices
    if learner.type == "cpu":
        return ["cpu"] * rollout.actors
    first_free_gpu = _local_learner_ranks()
    return [f"cuda:{(first_free_gpu + index) % gpu_count}" for index in range(rollout.actors)]


def device_sharers(config: Config, device: torch.device) -> int:
    """Returns how many of the run's processes will use this process's GPU, itself included."""
    if SHARERS_VARIABLE in os.environ:  # this process is a local actor
        return int(os.environ[SHARERS_VARIABLE])
    if not config.rollout.has_actors or device.type != "cuda":
        return 1
    return 1 + actor_devices(config, device).count(str(device))


def _without_layout(overrides: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns a stage's overrides, nested or dotted, without the teacher's layout. They cannot hold the student's."""
    return {
        name: _without_layout(value, f"{prefix}{name}.") if isinstance(value, dict) else value
        for name, value in overrides.items()
        if as_single_teachers_key(f"{prefix}{name}") not in TEACHER_LAYOUT_KEYS
    }


def single_process_config(config: Config) -> Config:
    """Returns `config` without the learner's layout, for the student and for the teacher, in any stage."""

    def unsplit(teacher: TeacherConfig) -> TeacherConfig:
        return replace(teacher, parallel=replace(teacher.parallel, tp=None, ep=None))

    teachers = {name: unsplit(teacher) for name, teacher in config.teachers.items()}
    stages = [replace(stage, overrides=_without_layout(stage.overrides)) for stage in config.stages]
    return replace(config, parallel=ParallelConfig(), teacher=unsplit(config.teacher), teachers=teachers, stages=stages)


@dataclass(frozen=True)
class _ActorProcess:
    process: subprocess.Popen[bytes]
    copier: threading.Thread  # of its output, to its log file
    heartbeat: Path
    started_at: float

    def is_running(self) -> bool:
        """Returns whether the process has neither ended nor been suspended."""
        if self.process.poll() is not None:
            return False
        if not hasattr(os, "waitid"):  # macOS, before Python 3.13
            return True
        try:
            return os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is None
        except ChildProcessError:  # it has just ended
            return False

    def is_starting(self) -> bool:
        """Returns whether the actor is still too young to have a heartbeat."""
        is_new = time.monotonic() - self.started_at < START_SECONDS
        return is_new and not self.heartbeat.exists() and self.is_running()

    def end(self) -> None:
        """Sends SIGKILL, the one signal that reaches a suspended process. An actor has nothing to save."""
        self.process.kill()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(KILL_SECONDS)
        assert self.process.stdin is not None
        self.process.stdin.close()
        self.copier.join(COPY_SECONDS)
        with suppress(OSError):
            self.heartbeat.unlink()  # so that its prompts are requeued at once


class LocalActors:
    """Runs an actor process on each device. Each ends when its input closes, so none outlives a killed learner."""

    def __init__(self, config: Config, devices: list[str], rollout_dir: RolloutDir) -> None:
        self._devices = devices
        self._rollout_dir = rollout_dir
        self._config_path = rollout_dir.root / "actor.yaml"
        self._restarts = 0
        if devices:
            save_config(single_process_config(config), self._config_path)
            log.info("Starting actors on %s; their logs are in %s", ", ".join(devices), rollout_dir.root)
        self.processes = [self._start(index) for index in range(len(devices))]

    def restart_killed(self) -> None:
        """Restarts the actors that a signal killed. One that failed by itself would fail again, so that is an error."""
        for index, actor in enumerate(self.processes):
            status = actor.process.poll()
            if status is None or status == 0:
                continue
            actor.end()
            if status > 0:
                log_path = self._log_path(index)
                last_line = log_path.read_text(errors="replace").strip().split("\n")[-1]
                reason = last_line.removeprefix("error: ")
                raise UserError(f"Actor {index} ended with status {status}: {reason}. See {log_path}")
            if self._restarts >= MAX_RESTARTS:
                raise dead_worker(f"After {MAX_RESTARTS} restarts, actor {index}", "lower rollout.actors")
            log.warning("Actor %d was killed by signal %d. Starting it again", index, -status)
            self.processes[index] = self._start(index)
            self._restarts += 1

    def any_present(self) -> bool:
        """Returns whether any actor has yet to end."""
        return any(actor.process.poll() is None for actor in self.processes)

    def close(self) -> None:
        for actor in self.processes:
            actor.end()

    def _log_path(self, index: int) -> Path:
        return self._rollout_dir.root / f"actor-{index}.log"

    def _environment(self, device: str) -> dict[str, str]:
        environment = {name: value for name, value in os.environ.items() if not LAUNCHER_VARIABLES.fullmatch(name)}
        cores_per_process = usable_cores() // (len(self._devices) + 1)  # the learner gets a share too
        environment.setdefault("OMP_NUM_THREADS", str(max(1, cores_per_process)))
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))  # where the learner found its rewards
        if device == "cpu":
            return environment

        # The actor sees its own GPU alone. `device` counts among the GPUs that the learner sees.
        gpu = _gpu_index(device)
        learners_gpus = environment.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = learners_gpus.split(",")[gpu] if learners_gpus else str(gpu)
        sharers = self._devices.count(device)
        if gpu < _local_learner_ranks():
            sharers += 1
        environment[SHARERS_VARIABLE] = str(sharers)
        return environment

    def _start(self, index: int) -> _ActorProcess:
        name = new_actor_name()
        device = self._devices[index]
        device_type = device.partition(":")[0]
        command = [sys.executable, "-m", "stillhouse.tools.actor", "--until-input-closes", "--name", name]
        command += [str(self._config_path), f"run.device={device_type}"]
        environment = self._environment(device)
        process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, env=environment)
        assert process.stdout is not None
        copier = copy_to_log(process.stdout, self._log_path(index))
        return _ActorProcess(process, copier, self._rollout_dir.actors / f"{name}.alive", time.monotonic())
