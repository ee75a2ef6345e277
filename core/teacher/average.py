"""A moving average of the student as its teacher (Tarvainen and Valpola 2017, arXiv 1703.01780).

There is no second model. Each rank averages its own slice of the trained weights, as it does an Adam moment, and the
average takes the weights' place while the teacher's pass runs. Frozen weights, and so a LoRA base, are simply shared.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from stillhouse.core.checkpoint.tensors import Tensors, load_boxes
from stillhouse.parallel.boxes import Box
from stillhouse.parallel.zero.buffers import GradientBuffers


def _prefix(teacher_name: str) -> str:
    """In a checkpoint, the average of the weight NAME is `ema/NAME`, or for one of several `ema.TEACHER/NAME`."""
    return f"ema.{teacher_name}/" if teacher_name else "ema/"


def stored_average(tensors: Tensors, teacher_name: str) -> Tensors:
    """Returns a teacher's averages among a checkpoint's tensors, under the names of their weights."""
    prefix = _prefix(teacher_name)
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


class MovingAverage:
    """The exponential moving average of the trained weights. All ranks must call each method together.

    Args:
        decay: The share of the average that an update keeps.
        teacher_name: That of its teacher, under which a checkpoint has it.
    """

    _buffers: GradientBuffers  # the student's, from `begin`
    _averages: list[Tensor]  # by bucket: this rank's slice, in fp32

    def __init__(self, decay: float, teacher_name: str) -> None:
        self._decay = decay
        self._teacher_name = teacher_name

    def begin(self, buffers: GradientBuffers) -> None:
        """Starts the average at the weights that the student has now."""
        self._buffers = buffers
        self._averages = [weights.to(torch.float32, copy=True) for weights in self._weights()]

    def _weights(self) -> list[Tensor]:
        return [bucket.local_data for bucket in self._buffers.buckets]

    def update(self, totals: object) -> None:
        """Moves the average towards the weights. The engine calls it after each update."""
        for average, weights in zip(self._averages, self._weights(), strict=True):
            average.lerp_(weights.float(), 1 - self._decay)

    def _set_weights(self, slices: Sequence[Tensor]) -> None:
        self._buffers.wait()  # an all-gather may still be reading them
        for bucket, weights, values in zip(self._buffers.buckets, self._weights(), slices, strict=True):
            weights.copy_(values)
            bucket.after_update()

    @contextmanager
    def in_place_of_weights(self) -> Iterator[None]:
        students = [weights.clone() for weights in self._weights()]
        self._set_weights(self._averages)
        try:
            yield
        except torch.OutOfMemoryError:  # a lone process tries the step again. After any other error the run ends
            self._set_weights(students)
            raise
        self._set_weights(students)

    def _views(self, once: bool) -> Iterator[tuple[Box, Tensor]]:
        for bucket, average in zip(self._buffers.buckets, self._averages, strict=True):
            if bucket.replicas.index == 0 or not once:
                yield from bucket.local_views(average)

    def views(self) -> Iterator[tuple[Box, Tensor]]:
        """Yields what this rank saves. Over all ranks, each element appears once."""
        for box, view in self._views(once=True):
            yield replace(box, name=_prefix(self._teacher_name) + box.name), view

    def restore(self, tensors: Tensors) -> None:
        """Loads the averages of a checkpoint of any layout. Those that it lacks stay as they began."""
        stored = stored_average(tensors, self._teacher_name)
        load_boxes(stored, [(box, view) for box, view in self._views(once=False) if box.name in stored])
