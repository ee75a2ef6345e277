"""`Model` and `Teacher`: which models a Python script trains with. An `Engine` loads their weights."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stillhouse.core.build.keywords import Settings, section_settings
from stillhouse.core.build.mesh import OpenMesh, checked_mesh
from stillhouse.core.build.student import open_student
from stillhouse.core.checkpoint.hf.folders import find_folder
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.config.loading import make_config
from stillhouse.core.config.teacher_rules import SELF
from stillhouse.core.data.tokens.text_format import TextFormat
from stillhouse.core.training.engine import BaseEngine
from stillhouse.core.utils.errors import UserError, on_every_rank
from stillhouse.core.utils.logging import silenced

PathName = str | os.PathLike[str]


@dataclass(eq=False)
class Model:
    """A student. Make one with `from_pretrained`, and give it to an `Engine`, which loads its weights.

    A later `Engine` on the same model continues from the weights that the one before has reached, and closes that one.
    `tokenizer` is the model's transformers tokenizer, or None if it has none.
    """

    mesh: OpenMesh = field(repr=False)
    settings: Settings
    tokenizer: Any = field(repr=False)
    engine: BaseEngine | None = field(default=None, repr=False)  # the one that holds its weights
    teacher_settings: Settings = field(default_factory=dict, repr=False)  # that engine's
    trained_weights: Tensors = field(default_factory=dict, repr=False)  # on their way from one engine to the next
    # What `read_samples` has found. Text is prompted, and an export is described, in the format that was trained on.
    text_format: TextFormat | None = field(default=None, repr=False)
    has_images: bool = field(default=False, repr=False)

    @staticmethod
    def from_pretrained(path: PathName, mesh: OpenMesh, **model: Any) -> "Model":
        """Opens a model's config and tokenizer, and checks them. All ranks must call it together.

        Args:
            path: A hub id, a Hugging Face folder, a PEFT adapter or a Stillhouse checkpoint.
            mesh: What `open_mesh` returned.
            **model: The keys of the config's `model`, such as `recompute=["mlp"]` or `lora={"rank": 16}`.
        """
        mesh = checked_mesh(mesh)
        settings = section_settings("model", {"path": path, **model})
        config = make_config(mesh.settings | settings)
        with silenced():  # the engine opens it again, and warns then
            student = on_every_rank(mesh.host, lambda: open_student(config))
        return Model(mesh, settings, student.tokenizer)


@dataclass(frozen=True, eq=False)
class Teacher:
    """A teacher of any kind. Make one with `from_pretrained`, and give it to an `Engine`, which loads it."""

    mesh: OpenMesh = field(repr=False)
    keys: Mapping[str, Any]

    @staticmethod
    def from_pretrained(path: PathName | None, mesh: OpenMesh, **teacher: Any) -> "Teacher":
        """Checks a teacher's keys, and finds its files. All ranks must call it together.

        Args:
            path: A hub id or a folder, `"self"` for the student's starting weights, or None beside a `cache`.
            mesh: What `open_mesh` returned.
            **teacher: The keys of the config's `teacher`, such as `top_k=64`, `cache=FOLDER`, `url=ADDRESS`,
                `ema=0.99` or `parallel={"tp": 4}`.
        """
        mesh = checked_mesh(mesh)
        keys = {"path": path, **teacher}
        if path is None and teacher.get("cache") is None:
            raise UserError("A Teacher needs a path, or a cache")
        settings = make_config(mesh.settings | section_settings("teacher", keys) | {"model.path": "none"}).teacher
        name = settings.path
        if name not in (None, SELF) and settings.cache is None and settings.init == "pretrained":
            on_every_rank(mesh.host, lambda: find_folder(str(name), settings.revision, "teacher.path"))
        return Teacher(mesh, keys)


Teachers = Teacher | Mapping[str, Teacher] | None


def checked_student(student: Any) -> Model:
    if not isinstance(student, Model):
        raise UserError(f"student must be what Model.from_pretrained() returns, not a {type(student).__name__}")
    checked_mesh(student.mesh)
    return student


def teacher_settings(teachers: Teachers, student: Model) -> Settings:
    """Returns the keys of `teacher` or, for a dict by name, of `teachers`."""
    if teachers is None:
        return {}
    by_section: Mapping[str, Any] = {"teacher": teachers}
    if isinstance(teachers, Mapping):
        by_section = {f"teachers.{name}": teacher for name, teacher in teachers.items()}
    settings: Settings = {}
    for section, teacher in by_section.items():
        if not isinstance(teacher, Teacher):
            raise UserError(f"{section} must be what Teacher.from_pretrained() returns, not a {type(teacher).__name__}")
        if teacher.mesh is not student.mesh:
            raise UserError(f"{section} is on another mesh than the student. Its own layout is its key `parallel`")
        settings |= section_settings(section, teacher.keys)
    return settings
