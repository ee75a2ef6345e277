"""The mapped optimizer: each data-parallel rank updates its slice of the flat buffers, in fp32."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from stillhouse.core.config.schema import OptimConfig
from stillhouse.core.errors import UserError
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import Transformer, weight_shapes
from stillhouse.core.names import matching_names
from stillhouse.parallel.boxes import Box
from stillhouse.parallel.buffers import ALIGNMENT, Bucket, GradientBuffers

MOMENTS = ("exp_avg", "exp_avg_sq")


class Rates(NamedTuple):
    lr: float
    weight_decay: float


def assign_rates(spec: ModelSpec, trainable: Sequence[str], optim: OptimConfig) -> dict[str, Rates]:
    """The first group that matches a name decides. Norms and biases decay only in a group of their own."""
    shapes, rates = weight_shapes(spec), dict[str, Rates]()
    for group in optim.groups:
        members = matching_names(group.pattern, list(shapes), spec.aliases, "optim.groups")
        members = (members & set(trainable)) - set(rates)
        if not members:
            raise UserError(f"optim.groups: all that {group.pattern!r} matches is frozen or in an earlier group")
        decay = optim.weight_decay if group.weight_decay is None else group.weight_decay
        decays_vectors = group.weight_decay is not None and all(len(shapes[name]) == 1 for name in members)
        for name in members:
            decays = len(shapes[name]) > 1 or decays_vectors
            rates[name] = Rates(optim.lr if group.lr is None else group.lr, decay if decays else 0.0)
    return {name: rates.get(name, Rates(optim.lr, optim.weight_decay * (len(shapes[name]) > 1))) for name in trainable}


@dataclass(frozen=True)
class _Slice:
    """This rank's part of one bucket."""

    bucket: Bucket
    master: Tensor | None  # None where the weights are their own master
    moments: tuple[Tensor, ...]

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
        self._groups: dict[Rates, list[list[Tensor]]] = {}  # runs of weights, gradients and moments

    def allocate_state(self) -> None:
        """Master weights and moments, to be filled through `views`."""
        if self.config.name == "none":
            return
        for index, part in enumerate(self._slices):
            master = None if self.model.dtype == torch.float32 else torch.zeros_like(part.grad)
            moments = tuple(torch.zeros_like(part.grad) for _ in MOMENTS if self.config.name == "adamw")
            part = self._slices[index] = _Slice(part.bucket, master, moments)
            for rates, run in self._runs(part):
                self._groups.setdefault(rates, []).append([flat[run] for flat in (part.weights, part.grad, *moments)])

    def _runs(self, part: _Slice) -> list[tuple[Rates, slice]]:
        """The slice cut wherever the rates change. Padding goes with its neighbour: it is zero, and stays so."""
        starts: list[tuple[int, Rates]] = []
        for box, view in part.bucket.owned_views(part.grad):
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
                total += torch.linalg.vector_norm(part.grad.view(-1, ALIGNMENT), dim=1).double().square().sum()
        return total

    def update(self, lr_factor: float, grad_factor: float) -> None:
        """`grad_factor` undoes the loss scale and clips. New weights travel while the next step starts."""
        self.updates += 1
        if self.config.name == "none":
            return
        for rates, runs in self._groups.items():
            self._update_group(
                rates.lr * lr_factor, rates.weight_decay, grad_factor, *map(list, zip(*runs, strict=True))
            )
        for part in self._slices:
            if part.master is not None:
                part.bucket.data[part.bucket.owned] = part.master
            part.bucket.start_gather()

    def _update_group(
        self, lr: float, decay: float, grad_factor: float, weights: list[Tensor], grads: list[Tensor], *moments: list
    ) -> None:
        if self.config.name == "sgd":
            for weight, grad in zip(weights, grads, strict=True):
                (weight.mul_(1 - lr * decay) if decay else weight).add_(grad, alpha=-lr * grad_factor)
            return
        device = weights[0].device
        counts = list(torch.full((len(weights),), self.updates - 1.0, device=device).unbind())  # adamw adds the 1
        adamw(
            weights, grads, moments[0], moments[1], [], counts,
            fused=True, grad_scale=None if grad_factor == 1 else torch.full((), 1 / grad_factor, device=device),
            amsgrad=False, beta1=self.config.betas[0], beta2=self.config.betas[1], lr=lr, weight_decay=decay,
            eps=self.config.eps, maximize=False,
        )  # fmt: skip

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
