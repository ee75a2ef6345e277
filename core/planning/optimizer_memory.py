"""The bytes that the optimizers take on one rank, between steps and during an update."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace

from stillhouse.core.model.transformer import weight_shapes
from stillhouse.core.optim.matrices import expert_parts
from stillhouse.core.optim.optimizer import ELEMENTWISE
from stillhouse.core.optim.param_groups import assign_groups
from stillhouse.core.planning.weights import FP32_BYTES
from stillhouse.core.planning.workload import Workload
from stillhouse.parallel.zero.owners import ROUND_ELEMENTS

MOMENTS = {"adamw": 2, "muon": 1, "sgd": 0, "none": 0}  # fp32 values for each trained element
USERS_MOMENTS = 2  # a user's optimizer is taken to keep as many as AdamW
NEWTON_SCHULZ_COPIES = 3  # Muon's temporaries, as a multiple of one fp32 matrix


class OptimizerMemory:
    """Counts by the share of a pipeline stage's trained elements that each optimizer has.

    In each method, `layers` are the stage's, with None for the weights outside the layers. `elements` is how many a
    rank of the stage updates, and `ranks` how many ranks the stage has.
    """

    def __init__(self, job: Workload) -> None:
        spec = job.student
        optim = job.config.optim
        if not job.trainable or not any(group.name for group in optim.groups):
            optim = replace(optim, groups=[])
        shapes = weight_shapes(spec)
        parts = expert_parts(spec)
        self._elements: dict[int | None, Counter[str]] = defaultdict(Counter)  # by layer, and then by optimizer
        self._largest: Counter[str] = Counter()  # by optimizer: the elements of the largest tensor that it gets
        for name, group in assign_groups(spec, job.trainable & shapes.keys(), optim).items():
            elements = math.prod(shapes[name])
            self._elements[spec.names.layer_of(name)][group.optimizer] += elements
            one_part = elements // len(parts[name]) if name in parts else elements
            self._largest[group.optimizer] = max(self._largest[group.optimizer], one_part)
        self._has_masters = job.dtype.itemsize < FP32_BYTES and set(self._largest) != {"none"}

    def _updated(self, layers: Collection[int | None], elements: float) -> dict[str, float]:
        """Returns the elements that each optimizer updates on a rank. Some rank must own its largest tensor whole."""
        on_stage = sum((self._elements[layer] for layer in layers), Counter[str]())
        updated = {name: elements * (count / on_stage.total()) for name, count in on_stage.items()}
        return {name: even if name in ELEMENTWISE else max(even, self._largest[name]) for name, even in updated.items()}

    def resident_bytes(self, layers: Collection[int | None], elements: float, ranks: int) -> float:
        values = elements if self._has_masters else 0.0
        for name, updated in self._updated(layers, elements).items():
            values += updated * MOMENTS.get(name, USERS_MOMENTS)
            if name not in ELEMENTWISE and ranks > 1:
                values += updated  # the owner's copy of the weights
        return FP32_BYTES * values

    def update_bytes(self, layers: Collection[int | None], elements: float, ranks: int) -> float:
        """Returns what an update needs on top. Mapped optimizers take turns, and the others need nothing."""
        most = 0.0
        for name, owned in self._updated(layers, elements).items():
            if name in ELEMENTWISE:
                continue
            one_round = min(owned, max(ROUND_ELEMENTS, self._largest[name]))
            gradients = one_round if name == "muon" else owned
            # On a GPU, torch.optim's `foreach` updates make a temporary for all their tensors at once.
            temporaries = NEWTON_SCHULZ_COPIES * self._largest[name] if name == "muon" else owned
            buffers = 2 * one_round if ranks > 1 else 0  # of the all-to-all
            most = max(most, gradients + max(temporaries, buffers))
        return FP32_BYTES * most
