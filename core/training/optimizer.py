"""The mapped optimizer: each data-parallel rank updates its slice of the flat buffers, in fp32."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from stillhouse.core.config.schema import OptimConfig
from stillhouse.core.errors import UserError
from stillhouse.core.model.freezing import is_visual
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import Transformer, weight_shapes
from stillhouse.core.names import matching_names
from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.optim.update_torch import AdamStep
from stillhouse.parallel.boxes import Box
from stillhouse.parallel.buffers import Bucket, GradientBuffers

MOMENTS = ("exp_avg", "exp_avg_sq")
NORM_ROW = 4096  # elements that the gradient norm sums in fp32


class Rates(NamedTuple):
    lr: float
    weight_decay: float


def assign_rates(spec: ModelSpec, trainable: Sequence[str], optim: OptimConfig) -> dict[str, Rates]:
    """The first group that matches a name decides. Norms and biases decay only in a group of their own."""
    shapes, rates = weight_shapes(spec), dict[str, Rates]()

    def usual_lr(name: str) -> float:
        return optim.visual_lr if optim.visual_lr is not None and is_visual(spec, name) else optim.lr

    for group in optim.groups:
        members = matching_names(group.pattern, list(shapes), spec.aliases, "optim.groups")
        members = (members & set(trainable)) - set(rates)
        if not members:
            raise UserError(f"optim.groups: all that {group.pattern!r} matches is frozen or in an earlier group")
        decay = optim.weight_decay if group.weight_decay is None else group.weight_decay
        decays_vectors = group.weight_decay is not None and all(len(shapes[name]) == 1 for name in members)
        for name in members:
            decays = len(shapes[name]) > 1 or decays_vectors
            rates[name] = Rates(usual_lr(name) if group.lr is None else group.lr, decay if decays else 0.0)
    return {
        name: rates.get(name, Rates(usual_lr(name), optim.weight_decay * (len(shapes[name]) > 1))) for name in trainable
    }


@dataclass(frozen=True)
class _Slice:
    """This rank's part of one bucket."""

    bucket: Bucket
    master: Tensor | None  # None where the weights are their own master
    moments: tuple[Tensor, ...]
    runs: Sequence[tuple[Rates, slice]] = ()

    @property
    def weights(self) -> Tensor:
        return self.bucket.data[self.bucket.owned] if self.master is None else self.master

    @property
    def grad(self) -> Tensor:
        return self.bucket.grad[self.bucket.owned]


class MappedOptimizer:
    """Gives the model's trainable weights their storage, so it is made before they are loaded."""

    def __init__(self, model: Transformer, config: OptimConfig, rates: dict[str, Rates]) -> None:
        self.model, self.config = model, config
        self.buffers = GradientBuffers(model.weights, model.mesh, model.dtype)
        self.updates = 0
        self._rates = rates
        self._slices = [_Slice(bucket, None, ()) for bucket in self.buffers.buckets]

    def allocate_state(self) -> None:
        """Master weights and moments, to be filled through `views`."""
        if self.config.name == "none":
            return
        for index, part in enumerate(self._slices):
            master = None if self.model.dtype == torch.float32 else torch.zeros_like(part.grad)
            moments = tuple(torch.zeros_like(part.grad) for _ in MOMENTS if self.config.name == "adamw")
            self._slices[index] = _Slice(part.bucket, master, moments, self._runs(part))

    def _runs(self, part: _Slice) -> list[tuple[Rates, slice]]:
        """The slice cut wherever the rates change. Padding goes with its neighbour: it is zero, and stays so."""
        starts: list[tuple[int, Rates]] = []
        for box, view in sorted(part.bucket.owned_views(part.grad), key=lambda pair: pair[1].storage_offset()):
            if not starts or starts[-1][1] != self._rates[box.name]:
                starts.append((int(view.storage_offset()) - part.bucket.owned.start, self._rates[box.name]))
        stops = [start for start, _ in starts[1:]] + [len(part.grad)]
        return [(rates, slice(start, stop)) for (start, rates), stop in zip(starts, stops, strict=False)]

    def squared_norm(self) -> Tensor:
        """This rank's share of the squared gradient norm. A replicated weight counts once."""
        total = torch.zeros((), dtype=torch.float64, device=self.model.mesh.device)
        for part in self._slices:
            if part.bucket.replicas.index == 0:
                # In two stages, because one fp32 sum over millions of squares loses digits on the CPU.
                whole = len(part.grad) // NORM_ROW * NORM_ROW
                for rows in (part.grad[:whole].view(-1, NORM_ROW), part.grad[None, whole:]):
                    total += torch.linalg.vector_norm(rows, dim=1).double().square().sum()
        return total

    def update(self, lr_factor: float, grad_factor: float) -> None:
        """`grad_factor` undoes the loss scale and clips. New weights travel while the next step starts."""
        self.updates += 1
        if self.config.name == "none":
            return
        config = self.config
        fused = select_twin("optim.update", "auto", self.model.mesh.device).adamw_update
        for part in self._slices:
            for (lr, decay), run in part.runs:
                weights, grad, lr = part.weights[run], part.grad[run], lr * lr_factor
                rounded = None if part.master is None else part.bucket.data[part.bucket.owned][run]
                if config.name == "adamw":
                    step = AdamStep(self.updates, lr, decay, config.betas[0], config.betas[1], config.eps, grad_factor)
                    fused(weights, grad, part.moments[0][run], part.moments[1][run], rounded, step)
                    continue
                (weights.mul_(1 - lr * decay) if decay else weights).add_(grad, alpha=-lr * grad_factor)
                if rounded is not None:
                    rounded.copy_(weights)
            part.bucket.start_gather()

    def views(self, *, masters: bool, moments: bool, once: bool = False) -> Iterator[tuple[Box, Tensor]]:
        """This rank's state by checkpoint name. With `once`, only what no earlier replica holds too."""
        for part in self._slices:
            if once and part.bucket.replicas.index:
                continue
            if masters and (once or part.master is not None):
                yield from part.bucket.owned_views(part.weights)
            for kind, moment in zip(MOMENTS, part.moments if moments else (), strict=False):
                for box, view in part.bucket.owned_views(moment):
                    yield replace(box, name=f"{kind}/{box.name}"), view
