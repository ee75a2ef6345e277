"""Gives each trainable weight its optimizer, learning rate and weight decay, by `optim.groups`."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import nn

from stillhouse.core.config.schema import BUILT_IN_OPTIMIZERS, OptimConfig
from stillhouse.core.model.freezing import is_visual
from stillhouse.core.model.moe.experts import is_stacked_bias
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import weight_shapes
from stillhouse.core.optim.matrices import is_layer_matrix
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.names import matching_names
from stillhouse.core.utils.user_code import import_function

OptimizerFunction = Callable[[dict[str, nn.Parameter]], torch.optim.Optimizer]


class ParamGroup(NamedTuple):
    """Says how one weight is updated.

    Args:
        optimizer: One of `BUILT_IN_OPTIMIZERS`, or the name of the user's function.
        lr: The peak learning rate, which the schedule scales. None stands for the run's own.
        weight_decay: The decoupled weight decay.
    """

    optimizer: str
    lr: float | None
    weight_decay: float


def assign_groups(spec: ModelSpec, trainable: Collection[str], optim: OptimConfig) -> dict[str, ParamGroup]:
    """Returns the group of each weight in `trainable`, by name. The first of `optim.groups` that matches decides.

    Vectors, which are the norms and biases, decay only in a group that holds nothing else and sets a weight decay.
    `muon` stands for Muon on the layers' matrices, and for AdamW on all other weights.
    """
    shapes = weight_shapes(spec)
    vectors = {name for name, shape in shapes.items() if len(shape) == 1 or is_stacked_bias(name)}
    matrices = {name for name, shape in shapes.items() if is_layer_matrix(spec, name, shape)}

    def optimizer_of(name: str, chosen: str) -> str:
        return "adamw" if chosen == "muon" and name not in matrices else chosen

    groups = {
        name: ParamGroup(
            optimizer=optimizer_of(name, optim.name),
            lr=optim.visual_lr if is_visual(spec, name) else None,
            weight_decay=0.0 if name in vectors else optim.weight_decay,
        )
        for name in trainable
    }
    ungrouped = set(trainable)
    for group in optim.groups:
        members = matching_names(group.pattern, list(shapes), spec.aliases, "optim.groups") & ungrouped
        if not members:
            raise UserError(f"optim.groups: all that {group.pattern!r} matches is frozen or in an earlier group")
        if group.name == "muon" and not members & matrices:
            raise UserError(
                f"optim.groups: muon updates only the layers' matrices, and {group.pattern!r} matches none. "
                "For Muon on other weights, name a function of your own that returns torch.optim.Muon"
            )
        ungrouped -= members
        only_vectors = members <= vectors
        for name in members:
            if group.name is not None:
                groups[name] = groups[name]._replace(optimizer=optimizer_of(name, group.name))
            if group.lr is not None:
                groups[name] = groups[name]._replace(lr=group.lr)
            if group.weight_decay is not None and (only_vectors or name not in vectors):
                groups[name] = groups[name]._replace(weight_decay=group.weight_decay)
    return groups


def import_optimizers(optim: OptimConfig) -> dict[str, OptimizerFunction]:
    """Returns the user's functions that the config names as optimizers, by those names."""
    keys = {group.name: "optim.groups.name" for group in optim.groups if group.name} | {optim.name: "optim.name"}
    return {name: import_function(name, key) for name, key in keys.items() if name not in BUILT_IN_OPTIMIZERS}
