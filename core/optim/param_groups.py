"""Gives each trainable weight its learning rate and weight decay, by `optim.groups`."""

from collections.abc import Sequence
from typing import NamedTuple

from stillhouse.core.config.schema import OptimConfig
from stillhouse.core.model.freezing import is_visual
from stillhouse.core.model.moe.experts import is_stacked_bias
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import weight_shapes
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.names import matching_names


class ParamGroup(NamedTuple):
    lr: float | None  # the peak, which the schedule scales; None for the run's own
    weight_decay: float


def assign_groups(spec: ModelSpec, trainable: Sequence[str], optim: OptimConfig) -> dict[str, ParamGroup]:
    """The rates of each weight in `trainable`, by name. The first group that matches a weight decides.

    Vectors, which are the norms and biases, decay only in a group that holds nothing else and sets a weight decay.
    """
    shapes = weight_shapes(spec)
    vectors = {name for name, shape in shapes.items() if len(shape) == 1 or is_stacked_bias(name)}

    rates = {}
    for name in trainable:
        lr = None
        if optim.visual_lr is not None and is_visual(spec, name):
            lr = optim.visual_lr
        rates[name] = ParamGroup(lr=lr, weight_decay=0.0 if name in vectors else optim.weight_decay)

    ungrouped = set(trainable)
    for group in optim.groups:
        members = matching_names(group.pattern, list(shapes), spec.aliases, "optim.groups") & ungrouped
        if not members:
            raise UserError(f"optim.groups: all that {group.pattern!r} matches is frozen or in an earlier group")
        ungrouped -= members
        if group.lr is not None:
            for name in members:
                rates[name] = rates[name]._replace(lr=group.lr)
        if group.weight_decay is not None:
            decaying = members if members <= vectors else members - vectors
            for name in decaying:
                rates[name] = rates[name]._replace(weight_decay=group.weight_decay)
    return rates
