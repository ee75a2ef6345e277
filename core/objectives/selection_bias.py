"""Balances the experts without a loss, by moving each router's selection bias (Wang et al., 2024, arXiv:2408.15664)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from stillhouse.core.config.schema import FreezeConfig
from stillhouse.core.model.batch import place
from stillhouse.core.model.freezing import frozen_names
from stillhouse.core.model.spec import has_selection_bias, is_selection_bias
from stillhouse.core.model.transformer import Transformer, weight_shapes
from stillhouse.core.objectives.router_losses import tokens_per_expert
from stillhouse.core.objectives.step_loss import LossSums
from stillhouse.core.utils.logging import log


@dataclass(frozen=True)
class SelectionBiasUpdate:
    """After a step, raises the bias of each expert that got fewer tokens than the mean, and lowers the others'.

    The tokens are counted over the whole step and all ranks, so every rank that holds a bias moves it alike.
    """

    model: Transformer
    rate: float
    names: frozenset[str]  # of the biases that move, on all pipeline stages

    def __call__(self, calls: Sequence[LossSums]) -> None:
        spec = self.model.spec
        assert spec.experts is not None
        totals = np.sum([call.others["routers"] for call in calls], 0).tolist()
        tokens = tokens_per_expert(totals, spec.experts)  # [layers with experts, experts]
        # In whole numbers, so that an expert with exactly the mean stays where it is.
        directions = np.sign(tokens.sum(1, keepdims=True) - tokens * spec.experts.count)
        steps = place(self.rate * directions, self.model.mesh, torch.float32)
        steps_by_layer = dict(zip(spec.experts.layers, steps, strict=True))
        for weight in self.model.weights:
            name = weight.boxes[0].name
            if name in self.names and (layer := spec.names.layer_of(name)) is not None:
                weight.data.add_(steps_by_layer[layer])


def selection_bias_updates(model: Transformer, rate: float, freeze: FreezeConfig) -> list[SelectionBiasUpdate]:
    """The update, or none if no bias is to move."""
    if not rate or not has_selection_bias(model.spec.expert_specs.values()):
        return []
    biases = frozenset(filter(is_selection_bias, weight_shapes(model.spec))) - frozen_names(model.spec, freeze)
    if not biases:
        log.warning("loss.router_bias_rate has no effect: model.freeze covers every selection bias")
        return []
    return [SelectionBiasUpdate(model, rate, biases)]
