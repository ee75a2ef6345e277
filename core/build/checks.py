"""Refuses models, layouts and data that do not go together, before any weight is read."""

import math
from collections.abc import Sequence

import torch

from stillhouse.core.build.kind import RunKind
from stillhouse.core.build.teacher import TeacherInputs, teacher_degrees
from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.config.schema import Config
from stillhouse.core.config.teacher_rules import about_teacher
from stillhouse.core.config.validation import generates
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.evaluation.evaluator import held_out_metric_names, parts_by_suffix
from stillhouse.core.evaluation.scoring import Scoring
from stillhouse.core.model.attention.paths import choose_path
from stillhouse.core.model.layout import check_layout
from stillhouse.core.model.memory.quantize import import_quantizer
from stillhouse.core.model.spec import ModelSpec, has_selection_bias
from stillhouse.core.objectives.interface import Term
from stillhouse.core.rewards.completions import CompletionGenerator
from stillhouse.core.utils.device import DTYPES
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log
from stillhouse.parallel.mesh import launched_world_size


def generates_on(config: Config, split: str) -> bool:
    """Returns whether evaluation samples answers for this split."""
    return generates(config) and split in config.eval.splits


def check_adapters(config: Config, kind: RunKind, spec: ModelSpec) -> None:
    if config.model.quantize and not spec.adapters and (kind.trains or kind.command == "actor"):
        raise UserError("model.quantize freezes the model, so training needs an adapter. Set model.lora.rank")
    if config.loss.router_bias_rate and spec.adapters and has_selection_bias(spec.expert_specs.values()):
        raise UserError("loss.router_bias_rate changes the base model, which an adapter leaves as it is. Set it to 0")
    if not config.eval.adapters and not spec.adapters:
        raise UserError("eval.adapters=false needs a model with an adapter. Set model.lora.path")
    if not config.eval.adapters and spec.replaced:
        raise UserError("eval.adapters=false cannot undo an adapter that replaces whole tensors. Evaluate its base")


def _check_quantization(section: str, quantize: str | None, tp: int) -> None:
    if not quantize:
        return
    if tp > 1:
        raise UserError(
            f"{section}.quantize cannot serve tp={tp}: the blocks that are quantized would depend on the split. "
            "Use pp, ep or dp"
        )
    import_quantizer()


def _smallest_world(config: Config, teachers: Sequence[TeacherInputs]) -> int:
    parallel = config.parallel
    degrees = [teacher_degrees(teacher.config, teacher.native.spec) for teacher in teachers if teacher.native]
    return (
        math.lcm(parallel.tp * parallel.ep, parallel.tp * parallel.cp, *(tp * ep for tp, ep in degrees)) * parallel.pp
    )


def check_layouts(
    config: Config, student: ModelSpec, teachers: Sequence[TeacherInputs], is_dry_run: bool = False
) -> None:
    """Checks that the models fit the mesh. A dry run assumes that enough processes will be started."""
    parallel = config.parallel
    world = _smallest_world(config, teachers) if is_dry_run else launched_world_size()
    specs = {"model": student}
    for teacher in teachers:
        given = teacher.settings.parallel
        if teacher.native and given.tp is None and given.ep is None:  # it shares the student's layout
            specs[teacher.role] = teacher.native.spec
    check_layout(world, parallel.tp, parallel.pp, parallel.ep, parallel.virtual_stages, specs, cp=parallel.cp)
    _check_quantization("model", config.model.quantize, parallel.tp)
    for teacher in teachers:
        assert teacher.native is not None
        spec = teacher.native.spec
        degrees = teacher_degrees(teacher.config, spec)
        with about_teacher(teacher.name):
            check_layout(world, degrees.tp, parallel.pp, degrees.ep, 1, {"teacher": spec}, "teacher.parallel")
            _check_quantization("teacher", teacher.settings.quantize, degrees.tp)


def check_attention(spec: ModelSpec, device: torch.device, precision: str, wanted: str, key: str) -> None:
    choose_path(spec, device, DTYPES[precision], wanted, key)
    if spec.vision:
        choose_path(spec.vision.tower, device, DTYPES[precision], wanted, key)


def check_length(model: Pretrained, longest: int) -> None:
    limit = model.spec.max_positions
    if longest <= limit:
        return
    if model.spec.names.positions:  # a learned table, which has no rows for them
        raise UserError(
            f"Samples reach {longest} tokens, but {model.name} has {limit} positions. Set model.max_seq_len={limit}"
        )
    log.warning("Samples reach %d tokens, but %s was made for %d", longest, model.name, limit)


def check_split(
    config: Config, kind: RunKind, split: str, dataset: Dataset, generator: CompletionGenerator, scoring: Scoring
) -> int:
    """Checks a split, and returns the length of its longest sample, with the answer that may be generated."""
    longest = int(dataset.lengths.max())
    is_train = split == "train"
    if generates_on(config, split) or (is_train and kind.rows_are_prompts):
        max_length = config.model.max_seq_len
        new_tokens = config.rollout.max_new_tokens
        if not is_train and config.eval.max_new_tokens:
            new_tokens = config.eval.max_new_tokens
        longest = max(longest, min(max_length, int(dataset.prompt_lengths.max()) + new_tokens))
        if dataset.prompt_lengths.min() >= max_length:
            raise UserError(f"Every prompt of data.{split} fills model.max_seq_len. Raise it")
        scoring.check_fit(split, dataset, generator, with_metrics=not is_train or kind.command == "generate")
    elif not is_train and not dataset.target_counts.any():
        raise UserError(f"data.{split} has prompts but no answers, so nothing can be measured. Set eval.metrics")
    if is_train and config.loss.gold_ce_weight and not dataset.target_counts.any():
        raise UserError("loss.gold_ce_weight needs rows with an answer, and data.train has only prompts")
    return longest


def check_teacher_sees_images(student: Pretrained, teacher: Pretrained) -> None:
    def patches(spec: ModelSpec) -> object:
        return spec.vision and (spec.vision.patch_shape, spec.vision.merge)

    if patches(student.spec) != patches(teacher.spec):
        raise UserError(f"The data has images, so {teacher.name} needs a vision encoder with the student's patches")


def check_best_metric(
    config: Config, val: Dataset | None, terms: list[Term], scoring: Scoring, compares_with_teacher: bool
) -> None:
    """Refuses an `eval.best_metric` that evaluation, with its loss `terms`, will not report."""
    wanted = config.eval.best_metric
    if wanted is None:
        return
    if val is None:
        raise UserError("eval.best_metric needs data.val or data.val_fraction")
    names = scoring.names if generates_on(config, "val") else []
    if val.target_counts.any():
        names += held_out_metric_names(terms, compares_with_teacher)
    known = [f"val_{name}{suffix}" for suffix in parts_by_suffix(val) for name in names]
    if wanted not in known:
        raise UserError(f"eval.best_metric cannot be {wanted!r}. Evaluation gives: {', '.join(known)}")
