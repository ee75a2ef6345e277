"""Reads and checks all that `train` would, short of the weights, and compares tokenizers with each teacher."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from stillhouse.core.build.inputs import Inputs
from stillhouse.core.build.opening import image_check
from stillhouse.core.build.teacher import TeacherInputs, cache_folder
from stillhouse.core.config.data_sources import sources_of
from stillhouse.core.config.loading import stage_configs
from stillhouse.core.config.schema import Config, TeacherConfig
from stillhouse.core.config.teacher_rules import SELF, map_teachers, usual_top_k
from stillhouse.core.monitoring.trackers import check_trackers
from stillhouse.core.run.stages import Stage, read_stage, resume_from
from stillhouse.core.teacher.cache.manifest import read_manifest
from stillhouse.core.teacher.cache.reading import advice_on_missing, uncached
from stillhouse.core.teacher.cache.shards import ShardSet, shard_paths
from stillhouse.core.utils.errors import first_line
from stillhouse.core.utils.logging import log

ROWS_FOLLOWED = 200_000  # of the run's order, in search of steps without a target

TRIAL_CHAT = [
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "content": "Hi."},
    {"role": "user", "content": "Who are you?"},
    {"role": "assistant", "content": "A model."},
]


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Collects the block's warnings instead of showing them, each once."""
    warnings: list[str] = []

    def hold(record: logging.LogRecord) -> bool:
        is_warning = record.levelno >= logging.WARNING
        if is_warning and record.getMessage() not in warnings:
            warnings.append(record.getMessage())
        return not is_warning

    log.addFilter(hold)
    try:
        yield warnings
    finally:
        log.removeFilter(hold)


def dry_run_stages(config: Config, scan_limit: int | None) -> Iterator[Stage]:
    """Yields each stage. A source without a token store gives about `scan_limit` rows, or all if that is None."""
    check_trackers(config)
    run_has_images = image_check(config, "inspect", scan_limit)
    names: list[str | None] = [stage.name for stage in config.stages] or [None]
    stages = []
    for name, stage_config in zip(names, stage_configs(config), strict=True):
        stage_config = map_teachers(stage_config, _reachable_teacher)
        stage = read_stage(name, config, stage_config, "inspect", run_has_images, scan_limit)
        offloads = stage_config.model.activation_offloading or stage_config.model.visual_activation_offloading
        if offloads and stage.inputs.device.type == "cpu" and stage_config.run.device != "cuda":
            log.warning("On the CPU, offloading copies activations but frees no memory")
        for teacher in stage.inputs.teachers:
            _warn_about_uncached_samples(stage.inputs, teacher)
        stages.append(stage)
        yield stage
    for stage in resume_from(stages, index=0, step=0, position=None):
        _warn_about_order(stage)


def _reachable_teacher(config: Config) -> TeacherConfig:
    """Returns the teacher's settings, with the live model in place of a cache that has not been made yet."""
    teacher = config.teacher
    if teacher.cache is None or teacher.path is None or read_manifest(cache_folder(config)) is not None:
        return teacher
    log.warning("teacher.cache: %s holds no cache. Run `stillhouse cache` with this config first", teacher.cache)
    return replace(teacher, cache=None, min_prob=TeacherConfig().min_prob, top_k=teacher.top_k or usual_top_k(teacher))


def _warn_about_uncached_samples(inputs: Inputs, teacher: TeacherInputs) -> None:
    if teacher.manifest is None:
        return
    folder = cache_folder(teacher.config)
    shards = ShardSet(shard_paths(folder), teacher.manifest.identity)
    for split, dataset in inputs.datasets.items():
        missing = len(uncached(shards, teacher.manifest, dataset, inputs.teachers_data.samples(teacher, dataset)))
        if missing:
            fault = f"{folder} is missing {missing:,} of the {len(dataset):,} samples of data.{split} that were read"
            log.warning("%s, so train would refuse it. %s", fault, advice_on_missing(teacher.manifest))


def _warn_about_order(stage: Stage) -> None:
    dataset = stage.dataset
    if stage.is_reordered:
        log.warning(
            "Stage %s resumes the data of the stage before, but its samples or their order are not the same. Until "
            "that epoch ends, some may come again and others not at all. To avoid that, change where an epoch ends",
            stage.name,
        )
    kind = stage.inputs.kind
    if kind.has_pairs or kind.has_rollouts or dataset.is_scanned or dataset.target_counts.all():
        return
    steps = stage.steps[: ROWS_FOLLOWED // stage.order.batch_size]
    empty = [step for step in steps if not dataset.target_counts[stage.order.samples(step)].any()]
    if empty:
        message = "%s of the steps from %d to %d would have no target tokens and be skipped, starting with step %d"
        log.warning(message, f"{len(empty):,}", steps[0], steps[-1], empty[0])


def describe_agreement(inputs: Inputs, teacher: TeacherInputs) -> str:
    """Says whether the teacher reads the student's ids as the student does. A conflict was refused earlier."""
    if teacher.settings.path == SELF:
        return "The teacher is the student's own model, so vocabularies and chat templates agree."
    if teacher.is_aligned:
        return "Each model reads in its own tokens and chat template, and teacher.align maps the scores by their bytes."
    lines = [_compare_vocabularies(inputs, teacher), _compare_templates(inputs, teacher)]
    data = inputs.config.data
    for source in sources_of(data, "train"):
        if source.chat_template != data.chat_template:
            lines.append(f"{source.path} has its own chat_template, {source.chat_template}, which was not compared.")
    return "\n".join(lines)


def _compare_vocabularies(inputs: Inputs, teacher: TeacherInputs) -> str:
    student_tokenizer = inputs.text_format.tokenizer
    if student_tokenizer is None:
        return "The vocabularies cannot be compared: the student has no tokenizer."
    if teacher.manifest is not None:
        if not teacher.manifest.vocabularies:
            return "The vocabularies cannot be compared: the cache records none."
        return "The vocabularies agree: the cache was scored for this tokenizer."
    if teacher.tokenizer is None:
        return "The vocabularies cannot be compared: the teacher has no tokenizer."

    ours = student_tokenizer.get_vocab().keys()
    theirs = teacher.tokenizer.get_vocab().keys()
    sentence = f"The vocabularies agree: both have the same {len(ours):,} tokens."
    if ours != theirs:
        sentence = (
            f"The vocabularies agree on the {len(ours & theirs):,} tokens that they share. "
            f"{len(ours - theirs):,} are only the student's, and {len(theirs - ours):,} only the teacher's."
        )
    if inputs.student.spec.vocab != teacher.vocab:
        sentence += f" The heads differ in size, so the loss covers their first {inputs.scored_rows:,} rows."
    return sentence


def _rendering(tokenizer: Any, variables: dict[str, Any], template: str | dict[str, str]) -> str:
    text = template.get("default") if isinstance(template, dict) else template
    try:
        return repr(tokenizer.apply_chat_template(TRIAL_CHAT, chat_template=text, tokenize=False, **variables))
    except Exception as error:  # a template can raise anything
        return f"fails: {first_line(error)}"


def _compare_templates(inputs: Inputs, teacher: TeacherInputs) -> str:
    style = teacher.chat_style
    text_format = inputs.text_format
    if style is None and text_format.template is None:
        return "The chat templates agree: neither model uses one."
    if style is None:
        return "The chat templates differ: the samples have one, and the teacher has none."
    if text_format.template is None:
        return "The chat templates differ: the teacher has one, and the samples are made without any."

    tokenizer = text_format.tokenizer
    variables = inputs.config.data.chat_template_kwargs
    ours = _rendering(tokenizer, variables, tokenizer.chat_template)
    theirs = _rendering(tokenizer, style.special_tokens | variables, style.template)
    if ours != theirs:
        return (
            "The chat templates differ. The teacher scores the student's rendering, which it was not trained on; "
            f"data.chat_template takes a file with the teacher's.\n  student: {ours}\n  teacher: {theirs}"
        )
    if tokenizer.chat_template == style.template:
        return "The chat templates agree: the samples are made with the teacher's."
    return "The chat templates agree on a plain chat, though their texts are not the same."
