"""All that changes as a run trains, and how it enters and leaves a checkpoint."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from stillhouse.core.checkpoint.index import Checkpoint
from stillhouse.core.checkpoint.tensors import load_boxes
from stillhouse.core.device import random_state, set_random_state
from stillhouse.core.training.guard import StepGuard
from stillhouse.core.training.optimizer import MappedOptimizer
from stillhouse.parallel.boxes import Box
from stillhouse.parallel.mesh import Mesh


def _random_box(mesh: Mesh, state: Tensor) -> Box:
    return Box.whole(f"random/{mesh.device.type}/{mesh.rank}-of-{mesh.world.size}", tuple(state.shape))


@dataclass
class TrainState:
    """The step is also the position in the data and in the schedule: both are functions of it."""

    optimizer: MappedOptimizer
    guard: StepGuard
    data_fingerprint: str
    step: int = 0

    def views(self) -> Iterator[tuple[Box, Tensor]]:
        """What this rank saves. Over all ranks, each element appears once."""
        model, mesh = self.optimizer.model, self.optimizer.model.mesh
        self.optimizer.buffers.wait()
        yield from self.optimizer.views(masters=True, moments=True, once=True)
        frozen = [weight for weight in model.weights if not weight.trainable and weight.replicas.index == 0]
        for weight in frozen[mesh.dp.index :: mesh.dp.size]:
            yield from weight.views(weight.data)
        state = random_state(mesh.device)
        yield _random_box(mesh, state), state

    def scalars(self) -> dict[str, Any]:
        return {"updates": self.optimizer.updates, "data_fingerprint": self.data_fingerprint, **asdict(self.guard)}

    def restore(self, checkpoint: Checkpoint) -> None:
        """All but the weights, which load as any model's do."""
        mesh, saved = self.optimizer.model.mesh, checkpoint.state
        load_boxes(checkpoint.tensors, self.optimizer.views(masters=False, moments=True))
        self.step, self.optimizer.updates = checkpoint.step, saved["updates"]
        self.guard = StepGuard(**{name: saved[name] for name in asdict(self.guard)})
        state = torch.empty_like(random_state(mesh.device))
        box = _random_box(mesh, state)
        # A rank's random stream has no counterpart in a world of another size; the seed stands in there.
        if box.name in checkpoint.tensors and checkpoint.tensors[box.name].shape == box.size:
            load_boxes(checkpoint.tensors, [(box, state)])
            set_random_state(state, mesh.device)
