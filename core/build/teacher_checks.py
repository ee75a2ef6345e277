"""Gives each teacher its view, and refuses data that a teacher cannot score, before any weight is read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from stillhouse.core.build import checks
from stillhouse.core.build.teacher import TeacherInputs
from stillhouse.core.build.teacher_views import Side, check_view, open_view
from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.teacher.hf_model import HFModel
from stillhouse.core.teacher.interface import samples_of
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log


def with_view(teacher: TeacherInputs, student: Side) -> TeacherInputs:
    if teacher.model is None:  # a cache holds what the view gave
        return teacher
    side = Side(teacher.tokenizer, teacher.model.stop_ids, teacher.vocab)
    return replace(teacher, view=open_view(teacher.settings, student, side, teacher.is_aligned))


@dataclass(frozen=True)
class TeachersData:
    """What a run's teachers will be asked to score."""

    datasets: Mapping[str, Dataset]
    teacher_names: list[str]
    has_rollouts: bool

    def samples(self, teacher: TeacherInputs, dataset: Dataset) -> np.ndarray:
        return samples_of(teacher.name, dataset, self.teacher_names)

    def longest(self, teacher: TeacherInputs) -> int:
        """The most tokens that the teacher will read. A rollout's answer counts in the student's tokens."""
        config = teacher.config
        longest = 0
        for split, dataset in self.datasets.items():
            samples = self.samples(teacher, dataset)
            is_rollout = self.has_rollouts and split == "train"
            if not is_rollout:
                samples = samples[dataset.target_counts[samples] > 0]
            if not len(samples):
                continue
            length = int((dataset.prompt_lengths if is_rollout else dataset.lengths)[samples].max())
            new_tokens = min(config.rollout.max_new_tokens, config.model.max_seq_len - length) if is_rollout else 0
            if teacher.view is not None:
                length = check_view(teacher.view, dataset, samples.tolist(), is_rollout)
            longest = max(longest, length + new_tokens)
        return longest

    def has_images(self, teacher: TeacherInputs) -> bool:
        with_images = (dataset for dataset in self.datasets.values() if dataset.has_images)
        return any(dataset.images(sample) for dataset in with_images for sample in self.samples(teacher, dataset))


def check_teacher_fits_data(teacher: TeacherInputs, student: Pretrained, data: TeachersData) -> int:
    """Returns the most tokens that it will read, for a server's limit, which is known only later."""
    train = data.datasets.get("train")
    if teacher.name and train is not None and not len(data.samples(teacher, train)):
        log.warning("teachers.%s has no effect on training: no sample of data.train names it", teacher.name)
    if teacher.model is None:
        return 0
    if data.has_images(teacher):
        if teacher.native is None or teacher.is_aligned:
            key = "teacher.url" if teacher.engine == "server" else "teacher.engine=transformers"
            raise UserError(
                f"The data has images, and {'teacher.align' if teacher.is_aligned else key} takes only text"
            )
        checks.check_teacher_sees_images(student, teacher.native)
    longest = data.longest(teacher)
    if teacher.native is not None:
        checks.check_length(teacher.native, longest)
    elif isinstance(teacher.model, HFModel) and longest > (teacher.model.max_length or longest):
        log.warning(
            "Samples reach %d tokens, but %s was made for %d", longest, teacher.model.name, teacher.model.max_length
        )
    return longest


def check_context(teacher: str, longest: int, max_length: int | None, cure: str) -> None:
    if max_length is not None and longest > max_length:
        raise UserError(f"Samples reach {longest:,} tokens, but {teacher} reads at most {max_length:,}. {cure}")
