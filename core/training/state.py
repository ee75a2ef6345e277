"""The training state: all that changes as a run trains, and how it enters and leaves a checkpoint."""

import difflib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stillhouse.core.checkpoint.hf.peft_format import PEFT_PREFIX
from stillhouse.core.checkpoint.index import CARRIED, QUANTIZATION, Checkpoint
from stillhouse.core.checkpoint.tensors import Tensors, load_boxes
from stillhouse.core.model.spec import STREAM_PROJECTIONS
from stillhouse.core.model.transformer import Transformer, weight_shapes
from stillhouse.core.optim.loss_scaler import LossScaler
from stillhouse.core.optim.optimizer import DistributedOptimizer
from stillhouse.core.teacher.average import MovingAverage
from stillhouse.core.utils.device import random_state, set_random_state
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log
from stillhouse.parallel.boxes import Box, Shape, slices
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Mesh
from stillhouse.parallel.weight import Weight


def _random_box(mesh: Mesh, state: Tensor) -> Box:
    return Box.whole(f"random/{mesh.device.type}/{mesh.rank}-of-{mesh.world.size}", tuple(state.shape))


def weight_views(model: Transformer, wanted: Callable[[Weight], bool]) -> Iterator[tuple[Box, Tensor]]:
    """Yields this rank's share of the weights in the training precision. Under LoRA it leaves out the base."""
    spec = model.spec
    weights = [weight for weight in model.weights if wanted(weight) and weight.replicas.index == 0]
    # The hidden-state loss's projections are no part of the model. Checkpoints get them from the optimizer.
    weights = [weight for weight in weights if not weight.boxes[0].name.startswith(STREAM_PROJECTIONS)]
    if spec.adapters:
        weights = [weight for weight in weights if spec.in_adapter(weight.boxes[0].name)]
    for number, weight in enumerate(weights):
        holders = weight.dp_group(model.mesh)  # unless it is sharded they all have it, so they take turns
        if weight.shard is not None:
            yield from weight.shard.views()
        elif number % holders.size == holders.index:
            yield from weight.views(weight.read())


class Best(NamedTuple):
    """The best evaluation so far. A checkpoint stores it as a pair."""

    step: int
    value: float


@dataclass
class TrainState:
    """Holds what a checkpoint stores. The positions in the data and in the schedule follow from the step.

    Args:
        optimizer: The optimizer, which has the student.
        loss_scaler: The loss scale, and the counts of good and failed steps.
        step: The number of steps taken, with those that were skipped.
        best: The best evaluation so far.
        source_state: What the batch source must remember, as JSON.
        averages: The moving averages of the weights, for teachers with `ema`.
        uncalibrated: With `model.quantize_aware`, the weights that the student has until it is calibrated.
        began: The time at which the stage would have begun, had it never been stopped.
    """

    optimizer: DistributedOptimizer
    loss_scaler: LossScaler
    step: int = 0
    best: Best | None = None
    source_state: dict[str, Any] = field(default_factory=dict)
    averages: Sequence[MovingAverage] = ()
    uncalibrated: Tensors | None = None
    began: float = field(default_factory=time.monotonic)

    def views(self) -> Iterator[tuple[Box, Tensor]]:
        """Yields what this rank saves. Over all ranks, each element appears once."""
        model = self.optimizer.model
        self.optimizer.buffers.wait()
        yield from self.optimizer.trained_views()
        yield from self.optimizer.state_views()
        yield from weight_views(model, lambda weight: not weight.trainable)
        for average in self.averages:
            yield from average.views()
        state = random_state(model.mesh.device)
        yield _random_box(model.mesh, state), state

    @cached_property
    def _shapes(self) -> dict[str, Shape]:
        return weight_shapes(self.optimizer.model.spec)

    @property
    def weight_names(self) -> list[str]:
        return list(self._shapes)

    @property
    def stored_names(self) -> list[str]:
        """The names of the weights that an export holds. Under LoRA the base is left out: it never changes."""
        spec = self.optimizer.model.spec
        names = [name for name in self._shapes if not name.startswith(STREAM_PROJECTIONS)]
        return [name for name in names if spec.in_adapter(name)] if spec.adapters else names

    def whole_weight(self, name: str) -> Tensor:
        """Gathers a weight from the ranks that hold it. All ranks must call it together."""
        name = self._own_name(name)
        model = self.optimizer.model
        self.optimizer.buffers.wait()
        if name in self.optimizer.groups:
            return self._gather(name, self.optimizer.trained_views())
        views: list[tuple[Box, Tensor]] = []
        for weight in model.weights:
            if not any(box.name == name for box in weight.boxes):
                continue
            if weight.shard is not None and not weight.packed_bytes:
                views += weight.shard.views()
                continue
            values = weight.read()  # under ZeRO-3, all holders of a quantized weight must read it
            if weight.dp_group(model.mesh).index == 0:
                views += weight.views(values)
        return self._gather(name, views)

    def whole_gradient(self, name: str) -> Tensor:
        """Gathers what the buffers hold of a weight's gradient. All ranks must call it together."""
        name = self._own_name(name)
        if name not in self.optimizer.groups:
            raise UserError(f"{name} is frozen, so it has no gradient. `trainable_names` lists those that have one")
        return self._gather(name, self.optimizer.gradient_views())

    def _own_name(self, name: str) -> str:
        """Returns the model's name for a weight. A tied weight has a second, and PEFT prefixes an adapter's."""
        spec = self.optimizer.model.spec
        name = str(name).removeprefix(PEFT_PREFIX)
        name = spec.aliases.get(name, name)
        if name not in self._shapes:
            nearest = difflib.get_close_matches(name, [*self._shapes, *spec.aliases], n=3, cutoff=0)
            raise UserError(f"The model has no weight {name!r}. The nearest names are {', '.join(nearest)}")
        return name

    def _gather(self, name: str, views: Iterable[tuple[Box, Tensor]]) -> Tensor:
        model = self.optimizer.model
        local = [(box, view.to("cpu", torch.float32).numpy()) for box, view in views if box.name == name]
        pieces = [piece for of_rank in gather_objects(local, model.mesh.host) for piece in of_rank]
        whole = torch.empty(pieces[0][0].global_shape)
        for box, values in pieces:
            whole[slices(box.offset, box.size)] = torch.from_numpy(values)
        return whole

    def export_views(self) -> Iterator[tuple[Box, Tensor]]:
        """Yields this rank's share of what an export holds."""
        self.optimizer.buffers.wait()
        for box, view in self.optimizer.trained_views():
            if not box.name.startswith(STREAM_PROJECTIONS):
                yield box, view
        yield from weight_views(self.optimizer.model, lambda weight: not weight.trainable)

    def scalars(self) -> dict[str, Any]:
        return {
            "updates": self.optimizer.updates,
            "best": self.best,
            QUANTIZATION: "int4" if self.optimizer.model.rounded else None,
            "seconds": time.monotonic() - self.began,
            "source_state": dict(self.source_state),  # a copy, since the save goes on in the background
            **asdict(self.loss_scaler),
        }

    def load(self, checkpoint: Checkpoint) -> None:
        """Takes the weights and the optimizer's state from any checkpoint of this model."""
        weights = {name: tensor for name, tensor in checkpoint.tensors.items() if name in self._shapes}
        faults = [f"it lacks {name}" for name in self.stored_names if name not in weights]
        for name, tensor in checkpoint.weights.items():
            if not name.startswith(CARRIED) and tensor.shape != self._shapes.get(name):
                here = list(self._shapes[name]) if name in self._shapes else "no such weight"
                faults.append(f"its {name} is {list(tensor.shape)}, and this model has {here}")
        if faults:
            raise UserError(f"{checkpoint.folder} is a checkpoint of another model: {faults[0]}")
        self.optimizer.restart(weights)
        self.uncalibrated = weights if self.optimizer.model.rounded else None
        self._restore_grid(checkpoint)
        for average in self.averages:
            average.begin(self.optimizer.buffers)  # for a checkpoint that has none
        self.step = checkpoint.step
        if checkpoint.state:  # a model that was only imported has none
            self._restore_updates(checkpoint, with_optimizer=True)

    def restore(self, checkpoint: Checkpoint, stage_steps: range, optimizer_steps: range) -> None:
        """Resumes a run whose weights are loaded. It takes the optimizer's state only within `optimizer_steps`."""
        self.step = checkpoint.step
        self.source_state = dict(checkpoint.state.get("source_state", {}))
        if self.step in stage_steps:
            self.began -= checkpoint.state.get("seconds", 0.0)
        self._restore_grid(checkpoint)
        self._restore_updates(checkpoint, with_optimizer=self.step in optimizer_steps)
        self._restore_random_state(checkpoint)

    def _restore_grid(self, checkpoint: Checkpoint) -> None:
        """Takes a calibrated checkpoint's masters and scales. If it lacks any, the student is calibrated again."""
        optimizer = self.optimizer
        if optimizer.model.rounded and checkpoint.is_int4 and optimizer.has_grid_in(checkpoint.tensors):
            optimizer.load_grid(checkpoint.tensors)
            optimizer.reset()
            self.uncalibrated = None

    def _restore_updates(self, checkpoint: Checkpoint, with_optimizer: bool) -> None:
        saved = checkpoint.state
        if with_optimizer and not self.optimizer.load_state(checkpoint.tensors, saved["updates"]):
            log.warning(
                "%s lacks this optimizer's state for weights that are trained now, so the optimizer starts anew. "
                "To keep its state, leave optim.name, the names in optim.groups and model.freeze as they were",
                checkpoint.folder,
            )
        if saved["dynamic"] == self.loss_scaler.dynamic:  # a branch may have another precision
            self.loss_scaler = LossScaler(**{name: saved[name] for name in asdict(self.loss_scaler)})
        for average in self.averages:
            average.restore(checkpoint.tensors)

    def _restore_random_state(self, checkpoint: Checkpoint) -> None:
        mesh = self.optimizer.model.mesh
        state = torch.empty_like(random_state(mesh.device))
        box = _random_box(mesh, state)
        # A rank's random stream has no counterpart in a world of another size; the seed stands in there.
        if box.name in checkpoint.tensors and checkpoint.tensors[box.name].shape == box.size:
            load_boxes(checkpoint.tensors, [(box, state)])
            set_random_state(state, mesh.device)
