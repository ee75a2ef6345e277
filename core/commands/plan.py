"""`stillhouse plan`: the layouts that fit, as text."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from stillhouse.core.build.student import open_student
from stillhouse.core.build.teacher_kinds import plan_teachers
from stillhouse.core.config.loading import load_config, stage_configs
from stillhouse.core.config.schema import Config
from stillhouse.core.config.teacher_rules import section_of, teachers_of
from stillhouse.core.config.validation import resolve
from stillhouse.core.planning.estimator import Estimator
from stillhouse.core.planning.job_time import JobTimer
from stillhouse.core.planning.layout import USABLE, Layout, ParallelDims
from stillhouse.core.planning.search import Candidate, any_fits, least_bytes, ranked_layouts
from stillhouse.core.planning.step_time import Cluster
from stillhouse.core.planning.workload import Workload
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.gpu_specs import DEFAULT_DEVICE, DEVICES, GpuSpec
from stillhouse.core.utils.logging import GIB, log, silenced

STUDENT_KEYS = ("tp", "pp", "cp", "ep", "zero", "virtual_stages")  # of `parallel`
TEACHER_KEYS = ("tp", "ep", "zero")


class Plan(NamedTuple):
    """What `stillhouse plan` prints."""

    rows: list[dict[str, Any]]  # of a table: each layout that fits, the fastest first
    command: str  # that launches the first
    step_rows: list[dict[str, Any]]  # of another table: where the first one's step goes


def estimator_of(config: Config) -> Estimator:
    """Returns the estimator of one training stage's config."""
    config = resolve(config)
    student = open_student(config).model.spec
    return Estimator(Workload(config, student, plan_teachers(config, student)))


def _timer(config: Config, cluster: Cluster) -> JobTimer:
    """Returns the timer of the training stage that needs the most memory."""
    estimators = [estimator_of(stage) for stage in stage_configs(config)]
    if len(estimators) > 1:
        unsplit = Layout(ParallelDims(cluster.gpus), ParallelDims(cluster.gpus))
        estimators.sort(key=lambda estimator: -sum(estimator.fullest_stage(unsplit).values()))
    return JobTimer(estimators[0], cluster)


def _overrides_for(layout: Layout, config: Config, job: Workload) -> list[str]:
    """Returns the `key=value` arguments that give `config` this layout of `job`, which is one of its stages."""
    keys = {f"parallel.{key}": getattr(layout.student, key) for key in STUDENT_KEYS}
    keys["model.recompute"] = f"[{','.join(layout.recompute)}]"
    keys["model.activation_offloading"] = str(layout.offload).lower()
    if job.teacher is not None:
        section = section_of(job.teacher.name)
        teacher_keys = {f"{section}.parallel.{key}": getattr(layout.teacher, key) for key in TEACHER_KEYS}
        if all(job.teacher.name in teachers_of(stage) for stage in stage_configs(config)):
            keys |= teacher_keys
        else:  # on the command line, they would be refused for a stage without that teacher
            entries = ", ".join(f"{key}: {value}" for key, value in teacher_keys.items())
            log.warning("Only some stages have this teacher. Add to their overrides: %s", entries)
    for key in ("first_stage_layers", "last_stage_layers"):  # the estimate is for balanced pipeline stages
        if getattr(config.parallel, key) is not None:
            keys[f"parallel.{key}"] = "null"
    return [f"{key}={value}" for key, value in keys.items()]


def _three_digits(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def _table_row(candidate: Candidate, estimator: Estimator, best_seconds: float) -> dict[str, Any]:
    layout = candidate.layout
    dims = layout.student
    stages = f"{dims.pp}×{dims.virtual_stages}" if dims.virtual_stages > 1 else f"{dims.pp}"
    row: dict[str, Any] = {"tp": dims.tp, "cp": dims.cp, "pp": stages, "dp": dims.dp}
    if estimator.job.student.experts:
        row["ep"] = dims.ep
    row["zero"] = dims.zero
    if layout.teacher is not None:
        row["teacher tp, ep"] = f"{layout.teacher.tp}, {layout.teacher.ep}"
        row["teacher zero"] = layout.teacher.zero
    savings = list(layout.recompute)
    if layout.offload:
        savings.append("offload")
    row["recompute"] = " ".join(savings)
    time = candidate.time.total
    sizes = estimator.fullest_stage(layout)
    sizes |= {"total": sum(sizes.values()), "pinned": estimator.most_pinned_bytes(layout), "sent": time.bytes_sent}
    for name, size in sizes.items():
        row[name] = _three_digits(size / GIB)
    row["bubble"] = f"{time.bubble / time.seconds:.0%}"
    row["estimated seconds"] = _three_digits(time.seconds)
    row["cost"] = f"{time.seconds / best_seconds:.2f}"
    return row


def _step_rows(candidate: Candidate) -> list[dict[str, Any]]:
    parts = candidate.time._asdict() | {"step": candidate.time.total}
    return [
        {
            "part": name,
            "estimated seconds": _three_digits(time.seconds),
            "arithmetic": _three_digits(time.arithmetic),
            "traffic": _three_digits(time.traffic),
            "bubble": _three_digits(time.bubble),
            "GiB sent in the node": _three_digits(time.sent_in_node / GIB),
            "GiB sent between nodes": _three_digits(time.sent_between_nodes / GIB),
        }
        for name, time in parts.items()
        if time.seconds
    ]


def _launch_line(arguments: Sequence[str], gpus: int, per_node: int) -> str:
    options = f"--nproc-per-node {min(gpus, per_node)}"
    if gpus > per_node:
        options = f"--nnodes {gpus // per_node} --rdzv-backend c10d --rdzv-endpoint HOST:29500 {options}"
    return f"torchrun {options} -m stillhouse.tools.train {shlex.join(arguments)}"


def _shorter_sequences(config: Config) -> Iterator[list[str]]:
    """Yields overrides that halve the tokens of a micro-batch, again and again."""
    budget = config.train.micro_batch_tokens
    max_seq_len = config.model.max_seq_len
    longest = max_seq_len if isinstance(budget, str) else max(budget, max_seq_len)
    for halvings in range(1, 6):
        tokens = longest // 2**halvings
        if tokens <= 1:
            return
        overrides = [] if isinstance(budget, str) else [f"train.micro_batch_tokens={tokens}"]
        yield [*overrides, f"model.max_seq_len={min(tokens, max_seq_len)}"]


def _smaller_student(config: Config) -> list[list[str]]:
    """Returns overrides for LoRA, and then for LoRA on a quantized base."""
    if config.model.lora.rank or config.model.lora.path:
        return [["model.quantize=nf4"]]
    return [["model.lora.rank=16"], ["model.lora.rank=16", "model.quantize=nf4"]]


def _what_would_fit(source: str, overrides: list[str], timer: JobTimer, room: float) -> Iterator[str]:
    """Yields, of each kind of change, the mildest that is enough by itself."""
    config = load_config(source, overrides)
    cluster = timer.cluster

    def fits_with_host_memory(gib: float) -> bool:
        larger = replace(cluster, device=replace(cluster.device, host_memory=gib))
        return any_fits(JobTimer(timer.estimator, larger), room)

    if fits_with_host_memory(math.inf):
        larger_hosts = (cluster.device.host_memory * 2**doublings for doublings in count(1))
        yield f"--host-memory {next(filter(fits_with_host_memory, larger_hosts)):g}"
    for gpus in (cluster.gpus * 2**doublings for doublings in range(1, 8)):
        if any_fits(_timer(config, replace(cluster, gpus=gpus)), room):
            yield f"--gpus {gpus}"
            break
    teacher = timer.job.teacher
    smaller_teacher = [[f"{section_of(teacher.name)}.quantize=nf4"]] if teacher else []
    for changes in (_shorter_sequences(config), _smaller_student(config), smaller_teacher):
        for change in changes:
            if any_fits(_timer(load_config(source, overrides + change), cluster), room):
                yield " ".join(change)
                break


def plan(
    source: str, overrides: list[str], gpus: int, per_node: int, gib: float, device: GpuSpec = DEVICES[DEFAULT_DEVICE]
) -> Plan:
    """Ranks the config's layouts for GPUs of `gib` GiB that are as fast as `device`."""
    config = load_config(source, overrides)
    room = gib * GIB * USABLE
    timer = _timer(config, Cluster(device, gpus, per_node))
    candidates = ranked_layouts(timer, room)
    if not candidates:
        needed_gib = least_bytes(timer) / USABLE / GIB * 1.005  # so that it is still enough when rounded
        if math.isinf(needed_gib):
            raise UserError(f"No layout of {gpus} GPUs suits the teachers' parallel.tp and parallel.ep. Unset them")
        with silenced():  # each trial opens the models again
            options = [f"--memory {needed_gib:.3g}", *_what_would_fit(source, overrides, timer, room)]
        raise UserError(f"No layout fits {gpus} GPUs of {gib:g} GiB. Any one of these would: {'; '.join(options)}")
    best = candidates[0]
    arguments = [source, *overrides, *_overrides_for(best.layout, config, timer.job)]
    return Plan(
        rows=[_table_row(candidate, timer.estimator, best.seconds) for candidate in candidates],
        command=_launch_line(arguments, gpus, per_node),
        step_rows=_step_rows(best),
    )
