"""Which of a run's teachers scores which sample."""

from collections.abc import Collection, Sequence

import numpy as np

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.sample import Samples
from stillhouse.core.utils.errors import UserError


def route(dataset: Samples, samples: Sequence[int], teachers: Collection[str]) -> dict[str, list[int]]:
    """For each teacher that has any: the places in `samples` of its own. A run's only teacher has all."""
    if len(teachers) == 1:
        return {name: list(range(len(samples))) for name in teachers}
    names = dataset.teacher_names[np.asarray(samples, np.int64)]
    routes = {name: np.flatnonzero(names == name).tolist() for name in teachers}
    return {name: places for name, places in routes.items() if places}


def samples_of(teacher: str, dataset: Dataset, teachers: Collection[str]) -> np.ndarray:
    """The indices of all the dataset's samples that go to `teacher`."""
    if len(teachers) == 1:
        return np.arange(len(dataset))
    return np.flatnonzero(dataset.teacher_names == teacher)


def check_routes(dataset: Dataset, teachers: Collection[str]) -> None:
    """`teachers` are the names under `teachers`."""
    allowed = [*teachers, ""] if len(teachers) == 1 else list(teachers)
    strays = np.flatnonzero(~np.isin(dataset.teacher_names, allowed))
    if not len(strays):
        return
    first = int(strays[0])
    name = str(dataset.teacher_names[first])
    fault = f"names the teacher {name!r}" if name else "names no teacher"
    raise UserError(
        f"{dataset.describe(first)} {fault}, and teachers has {', '.join(teachers)}. "
        f"Name one of them in the row's teacher column, or as its source's teacher ({len(strays):,} samples lack that)"
    )
