"""All that changes as a run trains, and how it enters and leaves a checkpoint."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stillhouse.core.checkpoint.index import Checkpoint
from stillhouse.core.checkpoint.tensors import load_boxes
from stillhouse.core.model.spec import STREAM_PROJECTIONS
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.optim.loss_scaler import LossScaler
from stillhouse.core.optim.optimizer import MappedOptimizer
from stillhouse.core.teacher.average import MovingAverage
from stillhouse.core.utils.device import random_state, set_random_state
from stillhouse.core.utils.logging import log
from stillhouse.parallel.boxes import Box
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Mesh
from stillhouse.parallel.weight import Weight


def _random_box(mesh: Mesh, state: Tensor) -> Box:
    return Box.whole(f"random/{mesh.device.type}/{mesh.rank}-of-{mesh.world.size}", tuple(state.shape))


def weight_views(model: Transformer, wanted: Callable[[Weight], bool]) -> Iterator[tuple[Box, Tensor]]:
    """This rank's share of the weights as they are computed with. Under LoRA the base is left out: it never changes."""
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
    """The positions in the data and in the schedule follow from the step and from the stage's plan."""

    optimizer: MappedOptimizer
    loss_scaler: LossScaler
    step: int = 0
    best: Best | None = None
    source_state: dict[str, Any] = field(default_factory=dict)  # what the batch source must remember, as JSON
    averages: Sequence[MovingAverage] = ()  # of the weights, for teachers with `ema`
    began: float = field(default_factory=time.monotonic)  # when the stage would have, had it never been stopped

    def views(self) -> Iterator[tuple[Box, Tensor]]:
        """What this rank saves. Over all ranks, each element appears once."""
        model = self.optimizer.model
        self.optimizer.buffers.wait()
        yield from self.optimizer.views(masters=True, moments=True, once=True)
        yield from weight_views(model, lambda weight: not weight.trainable)
        for average in self.averages:
            yield from average.views()
        state = random_state(model.mesh.device)
        yield _random_box(model.mesh, state), state

    def scalars(self) -> dict[str, Any]:
        return {
            "updates": self.optimizer.updates,
            "best": self.best,
            "seconds": time.monotonic() - self.began,
            "source_state": dict(self.source_state),  # a copy, since the save goes on in the background
            **asdict(self.loss_scaler),
        }

    def restore(self, checkpoint: Checkpoint, stage_steps: range, optimizer_steps: range) -> None:
        """All but the best and the weights, which load as any model's do. An earlier stage's state starts afresh."""
        saved = checkpoint.state
        self.step = checkpoint.step
        self.source_state = dict(saved.get("source_state", {}))
        if self.step in stage_steps:
            self.began -= saved.get("seconds", 0.0)
        if self.step in optimizer_steps:
            self._restore_optimizer(checkpoint)
        if saved["dynamic"] == self.loss_scaler.dynamic:  # a branch may have another precision
            self.loss_scaler = LossScaler(**{name: saved[name] for name in asdict(self.loss_scaler)})
        for average in self.averages:
            average.restore(checkpoint.tensors)
        self._restore_random_state(checkpoint)

    def _restore_optimizer(self, checkpoint: Checkpoint) -> None:
        moments = list(self.optimizer.views(masters=False, moments=True))  # this rank's
        has_local_moments = all(box.name in checkpoint.tensors for box, _ in moments)
        if not all(gather_objects(has_local_moments, self.optimizer.model.mesh.host)):
            # All weights share one count of updates, so none can go on with its moments while others have none.
            log.warning(
                "%s lacks moments for weights that are trained now, so the optimizer starts anew. "
                "To keep its state, leave optim.name and model.freeze as they were",
                checkpoint.folder,
            )
            return
        load_boxes(checkpoint.tensors, moments)
        self.optimizer.updates = checkpoint.state["updates"]

    def _restore_random_state(self, checkpoint: Checkpoint) -> None:
        mesh = self.optimizer.model.mesh
        state = torch.empty_like(random_state(mesh.device))
        box = _random_box(mesh, state)
        # A rank's random stream has no counterpart in a world of another size; the seed stands in there.
        if box.name in checkpoint.tensors and checkpoint.tensors[box.name].shape == box.size:
            load_boxes(checkpoint.tensors, [(box, state)])
            set_random_state(state, mesh.device)
