"""All that changes as a run trains, and how it enters and leaves a checkpoint."""

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from stillhouse.core.checkpoint.index import Checkpoint
from stillhouse.core.checkpoint.tensors import load_boxes
from stillhouse.core.device import random_state, set_random_state
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.training.guard import StepGuard
from stillhouse.core.training.optimizer import MappedOptimizer
from stillhouse.core.training.stages import Stage
from stillhouse.parallel.boxes import Box
from stillhouse.parallel.mesh import Mesh
from stillhouse.parallel.weight import Weight


def _random_box(mesh: Mesh, state: Tensor) -> Box:
    return Box.whole(f"random/{mesh.device.type}/{mesh.rank}-of-{mesh.world.size}", tuple(state.shape))


def weight_views(model: Transformer, wanted: Callable[[Weight], bool]) -> Iterator[tuple[Box, Tensor]]:
    """This rank's share of the weights as they are computed with. Under LoRA the base is left out: it never changes."""
    mesh, spec = model.mesh, model.spec
    own = [w for w in model.weights if not spec.adapters or spec.in_adapter(w.boxes[0].name)]
    for number, weight in enumerate(w for w in own if wanted(w) and w.replicas.index == 0):
        if number % (ranks := weight.data_ranks(mesh)).size == ranks.index:
            yield from weight.views(weight.read())


@dataclass
class TrainState:
    """The step is also the position in the data and in the schedule: both are functions of it."""

    optimizer: MappedOptimizer
    guard: StepGuard
    data_fingerprint: str
    step: int = 0
    best: tuple[int, float] | None = None  # the step and value of the best evaluation
    began: float = field(default_factory=time.monotonic)  # when the stage would have, had it never been stopped

    def views(self) -> Iterator[tuple[Box, Tensor]]:
        """What this rank saves. Over all ranks, each element appears once."""
        model = self.optimizer.model
        self.optimizer.buffers.wait()
        yield from self.optimizer.views(masters=True, moments=True, once=True)
        yield from weight_views(model, lambda weight: not weight.trainable)
        state = random_state(model.mesh.device)
        yield _random_box(model.mesh, state), state

    def scalars(self) -> dict[str, Any]:
        progress = {"updates": self.optimizer.updates, "best": self.best, "seconds": time.monotonic() - self.began}
        return progress | {"data_fingerprint": self.data_fingerprint, **asdict(self.guard)}

    def restore(self, checkpoint: Checkpoint, stage: Stage) -> None:
        """All but the weights, which load as any model's do."""
        mesh, saved = self.optimizer.model.mesh, checkpoint.state
        self.step, self.best = checkpoint.step, saved.get("best") and tuple(saved["best"])  # type: ignore[assignment]
        if self.step in stage.steps:
            self.began -= saved.get("seconds", 0.0)
        if self.step in stage.schedule:
            load_boxes(checkpoint.tensors, self.optimizer.views(masters=False, moments=True))
            self.optimizer.updates = saved["updates"]
        self.guard = StepGuard(**{name: saved[name] for name in asdict(self.guard)})
        state = torch.empty_like(random_state(mesh.device))
        box = _random_box(mesh, state)
        # A rank's random stream has no counterpart in a world of another size; the seed stands in there.
        if box.name in checkpoint.tensors and checkpoint.tensors[box.name].shape == box.size:
            load_boxes(checkpoint.tensors, [(box, state)])
            set_random_state(state, mesh.device)
