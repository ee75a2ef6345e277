"""Reads rows into samples as `stillhouse train` does (`read_samples`), and prompts for `Engine.generate`."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from stillhouse.core.build.keywords import Settings, section_settings
from stillhouse.core.build.opening import open_models
from stillhouse.core.build.pretrained import Model, Teachers, checked_student, teacher_settings
from stillhouse.core.build.teacher import warn_about_templates
from stillhouse.core.build.teacher_views import template_columns
from stillhouse.core.config.loading import make_config
from stillhouse.core.config.schema import RowConfig, SourceConfig
from stillhouse.core.data.dataset import Dataset, load_datasets
from stillhouse.core.data.rows.parsing import RowParser
from stillhouse.core.data.rows.types import RowError, last_answer
from stillhouse.core.data.sample import Sample, SampleChecker
from stillhouse.core.data.tokens.encoding import SampleBuilder
from stillhouse.core.data.tokens.prompts import TEACHER_COLUMN, Prompt, SourceRow, sampled_answer
from stillhouse.core.data.tokens.text_format import TextFormat
from stillhouse.core.episodes.toolbox import Toolbox
from stillhouse.core.utils.errors import UserError, on_every_rank
from stillhouse.core.utils.logging import silenced

DATA_KEYS = [*(key.name for key in fields(RowConfig)), "store_dir", "workers"]
SOURCE_KEYS = ["format", "subset", "split", "revision"]


def read_samples(
    source: Any, student: Model, teacher: Teachers = None, *, pairs: bool = False, prompts: bool = False, **rows: Any
) -> list[Sample]:
    """Returns the samples that `stillhouse train` would make of some rows, in their order and all in memory.

    All ranks must call it together.

    Args:
        source: What `data.train` takes: a file, a folder, a glob, a hub id or `task:NAME`, a dict with a `path` and
            its own keys, or a list of those. It may also be the rows themselves, such as a list of dicts.
        student: The model whose tokenizer and chat template are used, and whose `max_seq_len` cuts the samples.
        teacher: The teacher, whose chat template serves a student that has none. By default it is that of the
            student's engine, if there is one yet.
        pairs: Reads preference rows, for DPO. Each gives two samples: its chosen answer, and then its rejected one.
        prompts: Reads rows as prompts for `Engine.generate`, so that they need no answer.
        **rows: The row settings of the config's `data`, such as `prompt_key`, `train_on`, `system` or `max_samples`,
            and a source's `format`, `subset`, `split` and `revision`.
    """
    student = checked_student(student)
    if pairs and prompts:
        raise UserError("Rows are read as pairs or as prompts, and not as both")
    settings = student.mesh.settings | student.settings
    settings |= student.teacher_settings if teacher is None else teacher_settings(teacher, student)
    section_settings("data", rows, [*DATA_KEYS, *SOURCE_KEYS], "read_samples")
    source_keys = {key: rows.pop(key) for key in SOURCE_KEYS if key in rows}

    def read() -> list[Sample]:
        with tempfile.TemporaryDirectory() as scratch:
            sources = _as_sources(source)
            if sources is None:
                sources = [{"path": _write_rows(source, Path(scratch) / "rows.jsonl")}]
                rows.setdefault("store_dir", scratch)
            data = {**rows, "train": [{**source_keys, **entry} for entry in sources]}
            dataset = _load_dataset(settings | section_settings("data", data), student, pairs, prompts)
            return _samples_in(dataset, prompts)

    return on_every_rank(student.mesh.host, read)


def _as_sources(source: Any) -> list[Mapping[str, Any]] | None:
    """Returns the entries of `data.train`, or None if `source` is the rows themselves."""
    if isinstance(source, str | os.PathLike | Mapping):
        return [source if isinstance(source, Mapping) else {"path": source}]
    source_keys = {key.name for key in fields(SourceConfig)}

    def is_source(entry: Any) -> bool:
        return isinstance(entry, str | os.PathLike) or (
            isinstance(entry, Mapping) and "path" in entry and source_keys.issuperset(entry)
        )

    if isinstance(source, list | tuple) and source and all(map(is_source, source)):
        return [entry if isinstance(entry, Mapping) else {"path": entry} for entry in source]
    return None


def _write_rows(rows: Any, path: Path) -> Path:
    """Writes rows from memory to a file, so that they are read by the very code that reads files."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else os.fspath(value)

    if not isinstance(rows, Iterable):
        raise UserError(f"source must be a path or a list of rows, not a {type(rows).__name__}")
    with path.open("w", encoding="utf-8") as file:
        for index, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise UserError(f"source[{index}] must be a dict of columns, not a {type(row).__name__}")
            try:
                file.write(json.dumps(dict(row), default=plain) + "\n")
            except TypeError as error:
                raise UserError(f"source[{index}] must hold text, numbers, lists and dicts: {error}") from None
    return path


def _load_dataset(settings: Settings, student: Model, pairs: bool, prompts: bool) -> Dataset:
    with silenced():  # the engine opens them again, and warns then
        models = open_models(make_config(settings), "engine")
    (dataset,) = load_datasets(
        models.config,
        ["train"],
        models.text_format,
        models.scored_rows,
        prompt_only=prompts,
        pairs=pairs,
        keeps_rows=True,
        read_columns={TEACHER_COLUMN}.union(*(template_columns(teacher.settings) for teacher in models.teachers)),
    ).values()
    for teacher in models.teachers:
        warn_about_templates(teacher, [dataset])
    student.text_format = models.text_format
    student.has_images |= dataset.has_images
    return dataset


def _samples_in(dataset: Dataset, with_prompts: bool) -> list[Sample]:
    return [
        Sample(
            dataset.ids(index).tolist(),
            dataset.labels(index).tolist(),
            teacher=dataset.teacher_names[index],
            images=dataset.images(index),
            row=dataset.row(index),
            prompt=dataset.prompt(index) if with_prompts else None,
        )
        for index in range(len(dataset))
    ]


class GivenPrompt(NamedTuple):
    """A prompt, with what its rollouts need in order to be shown to a teacher."""

    prompt: Prompt
    row: SourceRow | None = None
    teacher: str = ""


def read_prompt(
    given: Any, name: str, text_format: TextFormat, checker: SampleChecker, toolbox: Toolbox | None = None
) -> GivenPrompt:
    """Reads ids, a `Sample`, a text, a list of messages or a row. `name` says where it is, for a message."""
    if isinstance(given, str):
        given = {"prompt": given}
    elif isinstance(given, list | tuple) and given and isinstance(given[0], Mapping):
        given = {"messages": list(given)}
    if isinstance(given, Sample):
        found = _prompt_of_sample(given, name, checker)
    elif isinstance(given, Mapping):
        found = _prompt_of_row(given, name, text_format, checker, toolbox)
    else:
        found = GivenPrompt(Prompt(checker.token_ids(given, name).tolist(), given=None, reference=None, columns={}))
    if toolbox is not None:
        found = _as_opening(found, name, toolbox)
    if len(found.prompt.ids) >= checker.max_length:
        raise UserError(f"{name} leaves no room for an answer in {checker.max_length:,} tokens. Raise max_seq_len")
    checker.check_images(found.prompt.images, name)
    return found


def _as_opening(found: GivenPrompt, name: str, toolbox: Toolbox) -> GivenPrompt:
    """Returns the prompt with the chat from which its episodes start."""
    row = found.row
    if row is None or row.chat is None or row.text_format is None:
        raise UserError(f"{name} is ids or plain text, and an episode starts from a text, messages or a row's sample")
    chat = replace(found.prompt.chat or row.chat, tools=toolbox.schemas or None)  # a rollout's row has its episode
    prompt = replace(found.prompt, chat=chat.opening, text_format=row.text_format)
    return GivenPrompt(prompt, replace(row, chat=chat), found.teacher)


def _prompt_of_row(
    row: Mapping[str, Any], name: str, text_format: TextFormat, checker: SampleChecker, toolbox: Toolbox | None
) -> GivenPrompt:
    source = SourceConfig(path=name)
    needs_prompt = not (toolbox and toolbox.environment)
    parser = RowParser(
        source, prompt_only=True, needs_prompt=needs_prompt, trains=False, template=text_format.template_text
    )
    builder = SampleBuilder(
        source, parser, text_format, checker.max_length, checker.vocab_rows, keeps_prompts=True, keeps_rows=True
    )
    try:
        samples, notices = builder.row_samples(dict(row), Path())
    except RowError as error:
        raise UserError(f"{name}: {error}") from None
    if not samples:
        raise UserError(f"{name} is a row that training would leave out: {notices[0].what}")
    (sample,) = samples
    return GivenPrompt(Prompt.from_bytes(sample.prompt), SourceRow.from_bytes(sample.row, text_format), sample.teacher)


def _prompt_of_sample(sample: Sample, name: str, checker: SampleChecker) -> GivenPrompt:
    """Returns the prompt that `read_samples` found, or else all that comes before the sample's last answer."""
    if sample.prompt is not None:
        return GivenPrompt(sample.prompt, sample.row, sample.teacher)
    ids, labels = checker.ids_and_labels(sample, name)
    length = last_answer(labels.tolist()).start
    row = sample.row
    if row is not None and row.chat is not None:
        row = replace(row, sampled=sampled_answer(row.chat, row.answers, length, is_cut=bool(row.answers)))
    images = [image for image in sample.images if image.stop <= length]
    return GivenPrompt(Prompt(ids[:length].tolist(), None, None, sample.columns, images), row, sample.teacher)
