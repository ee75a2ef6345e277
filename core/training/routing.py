"""A step's router losses and expert load, from the layers of every stage."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.config.schema import LossConfig
from stillhouse.core.model.batch import MicroBatch, place
from stillhouse.core.model.pack import Routing
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.training.metrics import Row


class RouterLosses:
    """For a dense model, nothing."""

    def __init__(
        self, model: Transformer, loss: LossConfig, batches: Sequence[MicroBatch], targets: int, scale: float
    ) -> None:
        experts, self._loss, self._mesh = model.spec.experts, loss, model.mesh
        self._layers = sorted(experts.layers) if experts else []
        self._width, self._routings = 2 + experts.count if experts else 0, []
        for batch in batches if experts else ():
            lengths, real = batch.pack.lengths, len(batch.samples)
            shares = place(
                np.pad(batch.target_counts, (0, len(lengths) - real)) / max(targets, 1), model.mesh, torch.float32
            )
            scales = (
                weight * scale / len(self._layers) for weight in (loss.router_balance_weight, loss.router_z_weight)
            )
            batch.pack.routing = Routing(shares, sum(lengths[:real]), next(scales), next(scales))
            self._routings.append(batch.pack.routing)

    def sums(self) -> Tensor:
        """This rank's, once the forward passes have run."""
        sums = torch.zeros(len(self._layers), self._width, dtype=torch.float64, device=self._mesh.device)
        for routing in self._routings:
            for layer, figures in routing.figures.items():
                sums[self._layers.index(layer)] += figures
        return sums.flatten()

    def add_to(self, row: Row, totals: list[float]) -> None:
        if not self._layers:
            return
        table = np.reshape(totals, (len(self._layers), -1))
        (balance, z), load = table[:, :2].mean(0).tolist(), table[:, 2:] / table[:, 2:].mean(1, keepdims=True)
        row["loss"] += self._loss.router_balance_weight * balance + self._loss.router_z_weight * z
        row |= {"router_balance_loss": balance, "router_z_loss": z, "unused_experts": int((load == 0).sum())}
        row |= {"expert_load_max": float(load.max()), "expert_load_min": float(load.min())}
