"""`stillhouse plan`: the layouts that fit, as text."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from stillhouse.core.config.loading import load_config, stage_configs
from stillhouse.core.config.schema import AUTO, Config
from stillhouse.core.config.validation import resolve
from stillhouse.core.errors import UserError
from stillhouse.core.planning.layouts import USABLE, Estimate, Estimator, Layout
from stillhouse.core.training.student import open_student
from stillhouse.core.training.teacher_inputs import open_teacher


def estimators(config: Config, gpus: int, per_node: int) -> list[Estimator]:
    """One for each stage."""
    found = []
    for own in map(resolve, stage_configs(config)):
        elsewhere = own.teacher.cache or (own.rollout.mode == "async" and own.teacher.top_k)
        teacher = open_teacher(own).spec if own.teacher.path and not elsewhere else None
        found.append(Estimator(own, open_student(own)[0].spec, teacher, gpus, per_node))
    return found


def ranked(config: Config, gpus: int, per_node: int, room: float) -> tuple[Estimator, list[Estimate]]:
    """Those that fit come first. With stages, for the one that needs the most."""
    plans = [(own, list(own.candidates(room))) for own in estimators(config, gpus, per_node)]
    estimator, found = max(plans, key=lambda plan: plan[0].estimate(Layout()).total)
    return estimator, sorted(found, key=lambda e: (0, e.cost) if e.total <= room else (1, e.total))


def overrides_for(layout: Layout, config: Config, with_teacher: bool) -> list[str]:
    keys: dict[str, Any] = {f"parallel.{name}": getattr(layout, name) for name in ("tp", "pp", "ep", "virtual_stages")}
    keys |= {
        "model.recompute": f"[{','.join(layout.recompute)}]",
        "model.activation_offloading": str(layout.offload).lower(),
    }
    keys |= {"teacher.parallel.tp": layout.teacher_tp, "teacher.parallel.ep": layout.teacher_ep} if with_teacher else {}
    keys |= {
        f"parallel.{end}_stage_layers": "null"
        for end in ("first", "last")
        if getattr(config.parallel, f"{end}_stage_layers") is not None
    }
    return [f"{key}={value}" for key, value in keys.items()]


def table_row(estimate: Estimate, estimator: Estimator, best: float) -> dict[str, Any]:
    layout = estimate.layout
    row: dict[str, Any] = {
        "tp": layout.tp,
        "pp": f"{layout.pp}" + f"×{layout.virtual_stages}" * (layout.virtual_stages > 1),
    }
    row |= {"dp": estimator.gpus // (layout.tp * layout.pp)} | ({"ep": layout.ep} if estimator.student.experts else {})
    row |= {"teacher tp, ep": f"{layout.teacher_tp}, {layout.teacher_ep}"} if estimator.teacher else {}
    row["recompute"] = " ".join([*layout.recompute, *["offload"] * layout.offload])
    sizes = estimate.memory | {"total": estimate.total, "sent": estimate.bytes_sent}
    row |= {name: f"{size / 2**30:.3g}" for name, size in sizes.items()}
    return row | {"bubble": f"{estimate.bubble:.0%}", "cost": f"{estimate.cost / best:.2f}"}


def launch_line(arguments: Sequence[str], gpus: int, per_node: int) -> str:
    nodes = f"--nnodes {gpus // per_node} --rdzv-backend c10d --rdzv-endpoint HOST:29500 " * (gpus > per_node)
    return f"torchrun {nodes}--nproc-per-node {min(gpus, per_node)} -m stillhouse.tools.train {shlex.join(arguments)}"


def _what_would_fit(source: str, overrides: list[str], gpus: int, per_node: int, room: float) -> Iterator[str]:
    def fits(more: list[str], count: int = gpus) -> bool:
        return ranked(load_config(source, overrides + more), count, per_node, room)[1][0].total <= room

    config = load_config(source, overrides)
    if count := next((gpus * 2**n for n in range(1, 8) if fits([], gpus * 2**n)), None):
        yield f"--gpus {count}"
    tokens = config.train.micro_batch_tokens
    longest = config.model.max_seq_len if tokens == AUTO else max(tokens, config.model.max_seq_len)
    shorter = (
        [f"train.micro_batch_tokens={n}"] * (tokens != AUTO) + [f"model.max_seq_len={min(n, config.model.max_seq_len)}"]
        for n in (longest >> halvings for halvings in range(1, 6))
        if n > 1
    )
    lora = [] if config.model.lora != replace(config.model.lora, rank=0, path=None) else ["model.lora.rank=16"]
    teacher = [["teacher.quantize=nf4"]] * bool(config.teacher.path and not config.teacher.cache)
    for options in (shorter, [lora, [*lora, "model.quantize=nf4"]], teacher):
        if more := next((more for more in options if more and fits(more)), None):
            yield " ".join(more)


def plan(source: str, overrides: list[str], gpus: int, per_node: int, gib: float) -> tuple[list[dict[str, Any]], str]:
    """A table row for each layout that fits, and the command for the best."""
    config, room = load_config(source, overrides), gib * 2**30 * USABLE
    estimator, found = ranked(config, gpus, per_node, room)
    if found[0].total > room:
        options = [
            f"--memory {found[0].total / USABLE / 2**30 * 1.005:.3g}",
            *_what_would_fit(source, overrides, gpus, per_node, room),
        ]
        raise UserError(f"No layout fits {gpus} GPUs of {gib:g} GiB. Any one of these would: {'; '.join(options)}")
    best = overrides_for(found[0].layout, config, bool(estimator.teacher and config.teacher.path))
    rows = [table_row(estimate, estimator, found[0].cost) for estimate in found if estimate.total <= room]
    return rows, launch_line([source, *overrides, *best], gpus, per_node)
