"""Refuses models that do not fit the layout, the device or the samples, before any weight is read."""

import math
from collections.abc import Sequence

import torch

from stillhouse.core.build.kind import RunKind
from stillhouse.core.build.teacher import TeacherInputs, teacher_degrees
from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.config.schema import Config
from stillhouse.core.config.teacher_rules import about_teacher
from stillhouse.core.model.attention.paths import choose_path
from stillhouse.core.model.layout import check_layout
from stillhouse.core.model.memory.quantize import import_quantizer
from stillhouse.core.model.spec import ModelSpec, has_selection_bias
from stillhouse.core.model.transformer import quantizable_weights
from stillhouse.core.utils.device import DTYPES
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log
from stillhouse.kernels.int4.grid_torch import BLOCK
from stillhouse.parallel.mesh import launched_world_size


def _check_adapters(config: Config, kind: RunKind, spec: ModelSpec) -> None:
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


def _check_quantize_aware(config: Config, spec: ModelSpec) -> None:
    if spec.adapters:
        raise UserError(
            "model.quantize_aware trains the weights themselves, so it cannot go with an adapter. Remove model.lora, "
            "or merge an adapter first with `stillhouse convert to-hf SRC DST --merge`"
        )
    weights = quantizable_weights(spec)
    misfits = [name for name, weight in weights.items() if not weight.is_rounded]
    if not misfits:
        return
    example = f"{misfits[0]}, with {weights[misfits[0]].whole_inputs}"
    fix = f"`stillhouse prune --multiple-of {BLOCK}` makes widths that fit"
    if len(misfits) == len(weights):
        raise UserError(
            f"model.quantize_aware needs projections whose inputs are a multiple of {BLOCK}, and {config.model.path} "
            f"has only others, such as {example}. {fix}"
        )
    log.warning(
        "%d of %d projections stay in 16 bits, or in the export's dtype: blocks of %d do not divide their inputs. "
        "One is %s. %s",
        *(len(misfits), len(weights), BLOCK, example, fix),
    )


def check_models(
    config: Config, kind: RunKind, device: torch.device, student: ModelSpec, teachers: Sequence[TeacherInputs]
) -> None:
    """Checks the models that run in Stillhouse's layers against the mesh and the device."""

    def check_attention(spec: ModelSpec, wanted: str, key: str) -> None:
        if kind.is_dry_run and device.type == "cpu":  # the run itself may have a GPU, and other attention paths with it
            return
        choose_path(spec, device, DTYPES[config.run.precision], wanted, key)
        if spec.vision:
            choose_path(spec.vision.tower, device, DTYPES[config.run.precision], wanted, key)

    parallel = config.parallel
    natives = [(teacher, teacher.native.spec) for teacher in teachers if teacher.native and teacher.has_own_layers]
    world = launched_world_size()
    if kind.is_dry_run:  # it assumes that enough processes will be started
        teacher_ranks = [math.prod(teacher_degrees(teacher.config, spec)) for teacher, spec in natives]
        world = math.lcm(parallel.tp * parallel.ep, parallel.tp * parallel.cp, *teacher_ranks) * parallel.pp
    same_layout = {"model": student}
    for teacher, spec in natives:
        if teacher.settings.parallel.tp is None and teacher.settings.parallel.ep is None:
            same_layout[teacher.role] = spec

    if config.model.quantize_aware and kind.trains:
        _check_quantize_aware(config, student)
    _check_adapters(config, kind, student)
    check_layout(world, parallel.tp, parallel.pp, parallel.ep, parallel.virtual_stages, same_layout, cp=parallel.cp)
    _check_quantization("model", config.model.quantize, parallel.tp)
    check_attention(student, config.model.attention, "model.attention")
    for teacher, spec in natives:
        degrees = teacher_degrees(teacher.config, spec)
        with about_teacher(teacher.name):
            check_layout(world, degrees.tp, parallel.pp, degrees.ep, 1, {"teacher": spec}, "teacher.parallel")
            _check_quantization("teacher", teacher.settings.quantize, degrees.tp)
            check_attention(spec, teacher.settings.attention, "teacher.attention")


def warn_about_costs(config: Config, kind: RunKind, student: ModelSpec, runs_on_cpu: bool) -> None:
    """Warns of settings that cost time here without the gain that they are for."""
    if config.parallel.cp > 1 and student.dropout.attention and kind.trains:
        log.warning("With attention dropout, each context-parallel rank runs all of attention, to draw the same masks")
    if (config.model.activation_offloading or config.model.visual_activation_offloading) and runs_on_cpu:
        log.warning("On the CPU, offloading copies activations but frees no memory")


def check_length(model: Pretrained, longest: int) -> None:
    limit = model.spec.max_positions
    if longest <= limit:
        return
    if model.spec.names.positions:  # a learned table, which has no rows for them
        raise UserError(
            f"Samples reach {longest} tokens, but {model.name} has {limit} positions. Set model.max_seq_len={limit}"
        )
    log.warning("Samples reach %d tokens, but %s was made for %d", longest, model.name, limit)


def check_teacher_sees_images(student: Pretrained, teacher: Pretrained) -> None:
    def patches(spec: ModelSpec) -> object:
        return spec.vision and (spec.vision.patch_shape, spec.vision.merge)

    if patches(student.spec) != patches(teacher.spec):
        raise UserError(f"The data has images, so {teacher.name} needs a vision encoder with the student's patches")
