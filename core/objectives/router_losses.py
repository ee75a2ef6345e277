"""A step's router losses and expert load. Each mixture-of-experts layer computes its own, in `model/moe/router.py`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.model.batch import MicroBatch, Routing, place
from stillhouse.core.model.spec import ExpertLayers
from stillhouse.parallel.mesh import Mesh

LOSS_COLUMNS = 2  # a layer's sums are its balance loss, its z-loss, and then each expert's tokens


def tokens_per_expert(totals: Sequence[float], experts: ExpertLayers) -> np.ndarray:
    """`[layers, experts]`, from the sum of all ranks' `RouterLosses.local_sums`."""
    return np.reshape(totals, (len(experts.layers), -1))[:, LOSS_COLUMNS:]


@dataclass(frozen=True)
class RouterLosses:
    experts: ExpertLayers
    mesh: Mesh
    balance_weight: float
    z_weight: float

    def attach(self, batches: Sequence[MicroBatch], targets: int, loss_scale: float) -> None:
        """Asks the routers for their losses. A sample weighs as much as its share of the step's `targets`."""
        layer_scale = loss_scale / len(self.experts.layers)
        for batch in batches:
            lengths = batch.pack.lengths
            samples = len(batch.samples)  # filler follows them
            shares = np.pad(batch.target_counts, (0, len(lengths) - samples)) / max(targets, 1)
            batch.pack.routing = Routing(
                place(shares, self.mesh, torch.float32),
                real_tokens=sum(lengths[:samples]),
                balance_scale=self.balance_weight * layer_scale,
                z_scale=self.z_weight * layer_scale,
            )

    def local_sums(self, batches: Sequence[MicroBatch]) -> Tensor:
        """Once the forward passes have run. The layers of other pipeline stages stay at zero."""
        layers = sorted(self.experts.layers)
        sums = torch.zeros(len(layers), LOSS_COLUMNS + self.experts.count, dtype=torch.float64, device=self.mesh.device)
        for batch in batches:
            assert batch.pack.routing is not None
            for layer, layer_sums in batch.pack.routing.metrics.items():
                sums[layers.index(layer)] += layer_sums
        return sums.flatten()

    def metrics(self, totals: Sequence[float]) -> dict[str, float]:
        """With `loss`, the weighted sum of both."""
        by_layer = np.reshape(totals, (len(self.experts.layers), -1))
        balance_loss, z_loss = by_layer[:, :LOSS_COLUMNS].mean(0).tolist()
        tokens = tokens_per_expert(totals, self.experts)
        load = tokens / tokens.mean(1, keepdims=True)
        return {
            "loss": self.balance_weight * balance_loss + self.z_weight * z_loss,
            "router_balance_loss": balance_loss,
            "router_z_loss": z_loss,
            "unused_experts": int((load == 0).sum()),
            "expert_load_max": float(load.max()),
            "expert_load_min": float(load.min()),
        }
