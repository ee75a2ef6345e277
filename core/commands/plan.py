"""`stillhouse plan`: the layouts that fit, as text."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from stillhouse.core.build.sizing import is_unplanned, plan_teacher
from stillhouse.core.build.student import open_student
from stillhouse.core.config.loading import load_config, stage_configs
from stillhouse.core.config.schema import Config
from stillhouse.core.config.teacher_rules import section_of, teacher_configs, teachers_of
from stillhouse.core.config.validation import resolve
from stillhouse.core.model.transformer import weight_shapes
from stillhouse.core.planning.estimator import Estimator, PlannedTeacher
from stillhouse.core.planning.job_time import JobTimer
from stillhouse.core.planning.layout import USABLE, Layout
from stillhouse.core.planning.search import (
    Candidate,
    any_fits,
    fullest_stage,
    least_bytes,
    most_pinned_bytes,
    ranked_layouts,
)
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.gpu_specs import DEFAULT_DEVICE, DEVICES, GpuSpec
from stillhouse.core.utils.logging import log

GIB = 2**30


class Plan(NamedTuple):
    rows: list[dict[str, Any]]  # of a table: each layout that fits, the fastest first
    command: str  # that launches the first
    step_rows: list[dict[str, Any]]  # of another table: where the first one's step goes


class _Stage(NamedTuple):
    """One training stage of a run."""

    estimator: Estimator
    teacher_section: str | None  # where the keys are of the teacher that a layout places


def _largest_with_own_layers(teachers: dict[str, PlannedTeacher]) -> str | None:
    specs = {name: teacher.spec for name, teacher in teachers.items() if teacher.spec and not teacher.shares_student}
    if len(specs) < 2:  # counting a large model's weights takes a while
        return next(iter(specs), None)
    return max(specs, key=lambda name: sum(map(math.prod, weight_shapes(specs[name]).values())))


def _warn_about_uncounted_teachers(config: Config) -> None:
    for stage_config in map(resolve, stage_configs(config)):
        for name, teacher in teachers_of(stage_config).items():
            if is_unplanned(teacher, stage_config):
                log.warning(
                    "The plan leaves out the memory and the time of %s, which transformers runs. "
                    "Take its memory off --memory",
                    section_of(name),
                )


def _open_stage(config: Config, gpus: int, per_node: int) -> _Stage:
    student = open_student(config)[0].spec
    alone = teacher_configs(config)
    teachers = {name: plan_teacher(alone[name], student) for name in alone}
    placed = _largest_with_own_layers(teachers)
    others = [teacher for name, teacher in teachers.items() if name != placed]
    if placed is None:
        return _Stage(Estimator(config, student, None, gpus, per_node, other_teachers=others), None)
    estimator = Estimator(alone[placed], student, teachers[placed].spec, gpus, per_node, other_teachers=others)
    return _Stage(estimator, section_of(placed))


def _open_stages(config: Config, gpus: int, per_node: int) -> list[_Stage]:
    return [_open_stage(resolve(stage_config), gpus, per_node) for stage_config in stage_configs(config)]


def estimators(config: Config, gpus: int, per_node: int) -> list[Estimator]:
    """Returns an estimator for each of the config's training stages."""
    return [stage.estimator for stage in _open_stages(config, gpus, per_node)]


def _largest_stage(config: Config, gpus: int, per_node: int) -> _Stage:
    """Returns the training stage that needs the most memory."""
    stages = _open_stages(config, gpus, per_node)
    if len(stages) == 1:
        return stages[0]
    return max(stages, key=lambda stage: sum(fullest_stage(stage.estimator, Layout()).values()))


def _overrides_for(layout: Layout, config: Config, teacher_section: str | None) -> list[str]:
    """Returns the `key=value` arguments that give `config` this layout."""
    keys: dict[str, Any] = {
        "parallel.tp": layout.tp,
        "parallel.pp": layout.pp,
        "parallel.cp": layout.cp,
        "parallel.ep": layout.ep,
        "parallel.zero": layout.zero,
        "parallel.virtual_stages": layout.virtual_stages,
        "model.recompute": f"[{','.join(layout.recompute)}]",
        "model.activation_offloading": str(layout.offload).lower(),
    }
    if teacher_section is not None:
        teacher_keys = {
            f"{teacher_section}.parallel.tp": layout.teacher_tp,
            f"{teacher_section}.parallel.ep": layout.teacher_ep,
            f"{teacher_section}.parallel.zero": layout.teacher_zero,
        }
        if all(teacher_section in map(section_of, teachers_of(stage)) for stage in stage_configs(config)):
            keys |= teacher_keys
        else:  # on the command line, they would be refused for a stage without that teacher
            entries = ", ".join(f"{key}: {value}" for key, value in teacher_keys.items())
            log.warning("Only some stages have this teacher. Add to their overrides: %s", entries)
    # The estimate is for balanced pipeline stages.
    if config.parallel.first_stage_layers is not None:
        keys["parallel.first_stage_layers"] = "null"
    if config.parallel.last_stage_layers is not None:
        keys["parallel.last_stage_layers"] = "null"
    return [f"{key}={value}" for key, value in keys.items()]


def _three_digits(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def _table_row(candidate: Candidate, estimator: Estimator, best_seconds: float) -> dict[str, Any]:
    layout = candidate.layout
    row: dict[str, Any] = {
        "tp": layout.tp,
        "cp": layout.cp,
        "pp": f"{layout.pp}×{layout.virtual_stages}" if layout.virtual_stages > 1 else f"{layout.pp}",
        "dp": layout.dp(estimator.gpus),
    }
    if estimator.student.experts:
        row["ep"] = layout.ep
    row["zero"] = layout.zero
    if estimator.teacher:
        row["teacher tp, ep"] = f"{layout.teacher_tp}, {layout.teacher_ep}"
        row["teacher zero"] = layout.teacher_zero
    savings = list(layout.recompute)
    if layout.offload:
        savings.append("offload")
    row["recompute"] = " ".join(savings)
    time = candidate.time.total
    sizes = candidate.memory | {"total": sum(candidate.memory.values())}
    sizes |= {"pinned": most_pinned_bytes(estimator, layout), "sent": time.bytes_sent}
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


def _smaller_student(config: Config) -> Iterator[list[str]]:
    """Yields overrides for LoRA, and then for LoRA on a quantized base."""
    lora = config.model.lora
    has_lora = lora != replace(lora, rank=0, path=None)
    if has_lora:
        yield ["model.quantize=nf4"]
    else:
        yield ["model.lora.rank=16"]
        yield ["model.lora.rank=16", "model.quantize=nf4"]


def _smaller_teacher(stage: _Stage) -> Iterator[list[str]]:
    if stage.teacher_section is not None:
        yield [f"{stage.teacher_section}.quantize=nf4"]


def _what_would_fit(source: str, overrides: list[str], stage: _Stage, room: float, device: GpuSpec) -> Iterator[str]:
    """Yields, of each kind of change, the mildest that is enough by itself."""
    gpus = stage.estimator.gpus
    per_node = stage.estimator.per_node

    def fits(more_overrides: list[str], gpu_count: int) -> bool:
        changed = load_config(source, overrides + more_overrides)
        return any_fits(JobTimer(_largest_stage(changed, gpu_count, per_node).estimator, device), room)

    def fits_with_host_memory(gib: float) -> bool:
        return any_fits(JobTimer(stage.estimator, replace(device, host_memory=gib)), room)

    if fits_with_host_memory(math.inf):
        larger_hosts = (device.host_memory * 2**doublings for doublings in count(1))
        yield f"--host-memory {next(filter(fits_with_host_memory, larger_hosts)):g}"
    for doublings in range(1, 8):
        if fits([], gpus * 2**doublings):
            yield f"--gpus {gpus * 2**doublings}"
            break
    config = load_config(source, overrides)
    for changes in (_shorter_sequences(config), _smaller_student(config), _smaller_teacher(stage)):
        for change in changes:
            if fits(change, gpus):
                yield " ".join(change)
                break


def plan(
    source: str, overrides: list[str], gpus: int, per_node: int, gib: float, device: GpuSpec = DEVICES[DEFAULT_DEVICE]
) -> Plan:
    """Ranks the config's layouts for GPUs of `gib` GiB that are as fast as `device`."""
    config = load_config(source, overrides)
    _warn_about_uncounted_teachers(config)
    room = gib * GIB * USABLE
    stage = _largest_stage(config, gpus, per_node)
    timer = JobTimer(stage.estimator, device)
    candidates = ranked_layouts(timer, room)
    if not candidates:
        needed_gib = least_bytes(timer) / USABLE / GIB * 1.005  # so that it is still enough when rounded
        if math.isinf(needed_gib):
            raise UserError(f"No layout of {gpus} GPUs suits the teachers' parallel.tp and parallel.ep. Unset them")
        options = [f"--memory {needed_gib:.3g}", *_what_would_fit(source, overrides, stage, room, device)]
        raise UserError(f"No layout fits {gpus} GPUs of {gib:g} GiB. Any one of these would: {'; '.join(options)}")
    best = candidates[0]
    arguments = [source, *overrides, *_overrides_for(best.layout, config, stage.teacher_section)]
    return Plan(
        rows=[_table_row(candidate, timer.estimator, best.seconds) for candidate in candidates],
        command=_launch_line(arguments, gpus, per_node),
        step_rows=_step_rows(best),
    )
