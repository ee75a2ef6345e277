"""What is done when a run does not fit in memory: smaller micro-batches where that is allowed, or else advice."""

from collections.abc import Callable
from typing import TypeVar

import torch

from stillhouse.core.config.schema import AUTO, Config
from stillhouse.core.data.packing import Planner
from stillhouse.core.device import release_memory
from stillhouse.core.errors import first_line
from stillhouse.core.logs import log
from stillhouse.core.teacher.live import LiveTeacher
from stillhouse.core.training.job import Job
from stillhouse.parallel.mesh import Mesh

T = TypeVar("T")


def _halve(planner: Planner, key: str, shortest: int) -> list[str]:
    """Says what it did. Below the shortest sample, every sample goes alone already."""
    if planner.budget <= shortest:
        return []
    planner.resize(planner.budget // 2)
    return [f"{key}={planner.budget}"]


def _shrink(job: Job) -> list[str]:
    """Lowers whichever sizes the run chose for itself. Says what it did."""
    config = job.inputs.config
    shortest = min(int(dataset.lengths.min()) for dataset in job.inputs.datasets.values())
    changes = []
    if config.train.micro_batch_tokens == AUTO:
        changes += _halve(job.planner, "train.micro_batch_tokens", shortest)
    if isinstance(job.teacher, LiveTeacher) and config.teacher.parallel.micro_batch_tokens == AUTO:
        changes += _halve(job.teacher.scorer.planner, "teacher.parallel.micro_batch_tokens", shortest)
    if job.decoder is not None and job.decoder.keeps_cache:
        job.decoder.keeps_cache = False
        job.decoder.release()
        changes.append("the KV cache freed between calls")
    return changes


def within_memory(job: Job, work: Callable[[], T]) -> T:
    """Runs a step or an evaluation, and again with halved micro-batches if memory runs out.

    Neither changes anything before its last allocation, so the result is the same. With several ranks nothing
    can be tried again: the others are already waiting in a collective.
    """
    while True:
        try:
            return work()
        except torch.OutOfMemoryError:
            changes = _shrink(job) if job.model.mesh.world.size == 1 else []
            if not changes:
                raise
        # Outside the handler, whose traceback holds the activations.
        release_memory(job.model.mesh.device)
        log.warning("Out of memory. Trying again with %s; the result does not depend on it", " and ".join(changes))


def out_of_memory_advice(config: Config, mesh: Mesh, error: Exception) -> str:
    """Only settings that are not in use yet, the cheapest first."""
    model = config.model
    teacher = config.teacher
    tokens = config.train.micro_batch_tokens
    smaller = (
        "a lower train.micro_batch_tokens than the one logged"
        if tokens == AUTO
        else f"train.micro_batch_tokens={tokens // 2}"
    )
    was_halved = tokens == AUTO and mesh.world.size == 1
    live, lora = teacher.path and not teacher.cache, model.lora.rank or model.lora.path
    remedies = {
        f"{smaller} (a longer sample still goes alone)": config.data.packing and not was_halved,
        "model.recompute=[norm,mlp_act]": not model.recompute,
        "model.recompute=[layer]": "layer" not in model.recompute,
        "model.activation_offloading=true": not model.activation_offloading,
        "a lower rollout.cache_gib": config.rollout.mode == "colocated",
        "teacher.top_k=64": live and teacher.top_k == 0,
        "a higher teacher.parallel.tp": live and mesh.world.size > 1,
        "teacher.cache": live and config.rollout.mode == "none",
        "teacher.quantize=nf4": live and not teacher.quantize,
        "a higher parallel.tp or parallel.pp": mesh.dp.size > 1,
        "model.lora.rank=16": not lora,
        "model.quantize=nf4": lora and not model.quantize,
    }
    return (
        f"Out of memory on {mesh.describe_rank()}: {first_line(error).partition(' GPU ')[0]} "
        f"These would help: {'; '.join(remedy for remedy, applies in remedies.items() if applies)}. "
        "`stillhouse plan` lists the layouts that fit"
    )
