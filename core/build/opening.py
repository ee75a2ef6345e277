"""Opens a command's models and datasets. No weight is read.

An optional vision encoder is built only if the data has images. So a run on text spends no memory on one, and weight
decay and `all-linear` do not reach it.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from stillhouse.core.build.kind import Command, RunKind, decide_kind, teacher_kind
from stillhouse.core.build.student import Student, open_student
from stillhouse.core.build.teacher import TeacherInputs, with_cached_top_k
from stillhouse.core.build.teacher_kinds import open_teacher_inputs
from stillhouse.core.build.teacher_views import template_columns
from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.checkpoint.hf.surgery import with_vision
from stillhouse.core.checkpoint.hf.tokenizer_files import TokenizerFiles
from stillhouse.core.config.loading import stage_configs
from stillhouse.core.config.schema import SPLITS, Config
from stillhouse.core.config.teacher_rules import (
    DEFAULT_TOP_K,
    about_teacher,
    check_sources_name_teachers,
    is_exact,
    map_teachers,
    needs_rows,
    teacher_configs,
    teachers_of,
)
from stillhouse.core.config.validation import resolve, without_environment_reward
from stillhouse.core.data.dataset import Dataset, load_datasets
from stillhouse.core.data.rows.unread import columns_of_scorers
from stillhouse.core.data.tokens.images import ImageReader
from stillhouse.core.data.tokens.prompts import TEACHER_COLUMN
from stillhouse.core.data.tokens.text_format import TextFormat, choose_format
from stillhouse.core.episodes.toolbox import Toolbox
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import silenced


@dataclass(frozen=True)
class Models:
    """A command's models, as their small files describe them."""

    config: Config  # resolved
    kind: RunKind
    student: Pretrained
    tokenizer_files: TokenizerFiles | None  # those that the student's tokenizer came from
    teachers: list[TeacherInputs]
    scored_rows: int  # the rows of the vocabulary that the student and its teachers all have
    text_format: TextFormat
    toolbox: Toolbox | None

    @property
    def unread_new_tokens(self) -> list[int]:
        """The ids of the student's tokens that a teacher lacks, and is not yet set up to read."""
        teachers = [teacher for teacher in self.teachers if not teacher.reads_new_tokens]
        return [token for teacher in teachers for token in teacher.new_tokens if token < self.student.spec.vocab]

    @property
    def data_rows(self) -> int:
        """The data's ids must be below this. If a new token is among them, the models are opened again for it."""
        return max([self.scored_rows, *(token + 1 for token in self.unread_new_tokens)])


def _open_teachers(config: Config, kind: RunKind, student: Student) -> list[TeacherInputs]:
    check_sources_name_teachers(config)
    teachers = []
    for name, alone in teacher_configs(config).items():
        own_kind = teacher_kind(alone.teacher, config, kind.command)
        with about_teacher(name):
            teachers.append(open_teacher_inputs(name, alone, own_kind, student))
    return teachers


def _with_top_k(given: Config) -> Config:
    """Returns the config with a sparse loss, for a student whose new tokens have no row in a teacher's head."""
    if is_exact(given) or given.loss.hidden_weight:
        key = "teacher.top_k=0" if is_exact(given) else "loss.hidden_weight"
        raise UserError(
            f"{key} compares the two models row by row and token by token, but the student has tokens that the "
            "teacher lacks. Leave that key out"
        )
    return map_teachers(given, lambda alone: replace(alone.teacher, top_k=DEFAULT_TOP_K))


def open_models(given: Config, command: Command, for_images: bool = False, for_new_tokens: bool = False) -> Models:
    """Opens the student, the teachers and the tokenizer.

    With `for_images`, the models have their vision encoders. With `for_new_tokens`, or with `model.add_tokens`, the
    teachers are shown the tokens that only the student has.
    """
    toolbox = Toolbox.load(given.rollout)
    if toolbox and toolbox.environment and not toolbox.has_hook("get_reward"):
        given = without_environment_reward(given)
    config = with_cached_top_k(resolve(given))
    kind = decide_kind(config, command)
    if not any(teacher.trust_remote_code for teacher in teachers_of(config).values()):
        # transformers would download kernels for a quantized teacher. It reads this switch only once.
        os.environ.setdefault("USE_HUB_KERNELS", "NO")
    opened = open_student(config, for_images)
    student, tokenizer, tokenizer_files = opened
    teachers = _open_teachers(config, kind, opened)

    if for_new_tokens or config.model.add_tokens:
        teachers = [replace(each, reads_new_tokens=True) if each.new_tokens else each for each in teachers]
    if any(teacher.reads_new_tokens for teacher in teachers) and (is_exact(config) or config.loss.hidden_weight):
        with silenced():
            return open_models(_with_top_k(given), command, for_images, for_new_tokens)
    # `teacher.align` rules out the exact loss as a default. Only the tokenizers tell whether it had to.
    if not is_exact(config) and not any(teacher.is_mapped for teacher in teachers):
        unaligned = map_teachers(given, lambda alone: replace(alone.teacher, align=None))
        if is_exact(resolve(unaligned)):
            with silenced():
                return open_models(unaligned, command, for_images, for_new_tokens)

    if for_images:
        teachers = [replace(each, model=with_vision(each.native)) if each.native else each for each in teachers]
    scored_rows = min([student.spec.vocab, *(teacher.vocab for teacher in teachers if not teacher.is_mapped)])
    for teacher in teachers:
        if teacher.manifest is not None:
            with about_teacher(teacher.name):
                teacher.manifest.check(teacher.config, scored_rows, tokenizer)
    styles = (teacher.chat_style for teacher in teachers if teacher.chat_style)
    text_format = choose_format(tokenizer, next(styles, None), config.data)
    vision = student.spec.with_vision().vision
    if vision and student.folder:
        reader = ImageReader(vision, student.folder.path, is_optional=student.spec.optional_vision is not None)
        text_format = replace(text_format, images=reader)
    return Models(config, kind, student, tokenizer_files, teachers, scored_rows, text_format, toolbox)


def open_datasets(
    models: Models, splits: list[str], scan_limit: int | None = None, scorers: Sequence[Callable[..., Any]] = ()
) -> dict[str, Dataset]:
    """Returns the tokenized data of each of `splits` that the config provides."""
    config = models.config
    read_columns = {TEACHER_COLUMN} if config.teachers else set()
    for teacher in models.teachers:
        with about_teacher(teacher.name):
            read_columns |= template_columns(teacher.settings)
    toolbox = models.toolbox
    if toolbox and toolbox.environment:
        scorers = [*scorers, toolbox.environment.hooks["reset"]]  # it reads the row as they do
    return load_datasets(
        config,
        splits,
        models.text_format,
        models.data_rows,
        prompt_only=models.kind.rows_are_prompts,
        pairs=models.kind.has_pairs,
        scan_limit=scan_limit,
        keeps_rows=needs_rows(config),
        read_columns=read_columns | columns_of_scorers(scorers),
        trains=models.kind.command != "generate",
        episode_tools=toolbox.schemas if toolbox else None,
    )


def image_check(run_config: Config, command: Command, scan_limit: int | None = None) -> Callable[[], bool]:
    """Returns a function that says whether any of a run's stages has images. Only its first call reads the data."""

    @cache
    def any_stage_has_images() -> bool:
        if len(run_config.stages) < 2:
            return False
        for config in stage_configs(run_config):
            with suppress(UserError):  # it is reported when that stage is read, if this command has any use for it
                with silenced():
                    models = open_models(config, command)
                if any(dataset.has_images for dataset in open_datasets(models, list(SPLITS), scan_limit).values()):
                    return True
        return False

    return any_stage_has_images


def needs_vision(models: Models, datasets: Mapping[str, Dataset], run_has_images: Callable[[], bool]) -> bool:
    """Returns whether `models` leave out a vision encoder that this stage's data needs, or another stage's."""
    natives = [models.student, *(teacher.native for teacher in models.teachers if teacher.native is not None)]
    if models.text_format.images is None or not any(model.spec.leaves_out_vision for model in natives):
        return False
    return any(dataset.has_images for dataset in datasets.values()) or run_has_images()


def has_new_tokens(models: Models, datasets: Mapping[str, Dataset]) -> bool:
    """Returns whether the data uses a token that only the student has. Such tokens have the highest ids."""
    if not models.unread_new_tokens:
        return False
    highest = max(
        (part.store.arrays["ids"].max() for dataset in datasets.values() for part in dataset.parts), default=0
    )
    return highest >= min(models.unread_new_tokens)
