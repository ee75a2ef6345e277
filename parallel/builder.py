"""Describes the weights that this rank holds of a model, before any of them has storage."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from stillhouse.parallel.boxes import Box, Shape
from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import Mesh
from stillhouse.parallel.weight import Unit, Weight


@dataclass(frozen=True)
class Adapter:
    """Holds the LoRA settings of one stored projection."""

    rank: int
    scale: float  # multiplies B @ A
    dropout: float = 0.0
    dora: bool = False


@dataclass(frozen=True)
class WeightSlice:
    """Names this tensor-parallel rank's features of a stored projection, along the axis that is sharded."""

    module: str  # the stored name, without .weight or .bias
    features: int  # how many the stored tensor has
    span: range  # the ones on this rank
    replicas: Group = field(default_factory=Group)  # ranks that hold the same ones, as when they share a KV head


def _insert(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis:])


def side_by_side(parts: Sequence[WeightSlice], suffix: str, axis: int, other: Shape) -> tuple[Shape, list[Box]]:
    """Returns the shape and the boxes of a local tensor that holds `parts` one after another along `axis`."""
    origin = (0,) * len(other)
    boxes = []
    local_start = 0
    for part in parts:
        box = Box(
            name=part.module + suffix,
            global_shape=_insert(other, axis, part.features),
            offset=_insert(origin, axis, part.span.start),
            size=_insert(other, axis, len(part.span)),
            local_offset=_insert(origin, axis, local_start),
        )
        boxes.append(box)
        local_start += len(part.span)
    return _insert(other, axis, local_start), boxes


@dataclass
class WeightBuilder:
    """Makes the weights that a model's layers ask for, and keeps the list of them in order of use."""

    mesh: Mesh
    is_trainable: Callable[[str], bool]  # by a tensor's name
    input_major: bool = False  # matrices are stored [in, out], as GPT-2's are
    adapters: Mapping[str, Adapter] = field(default_factory=dict)  # by module
    peft_name: Callable[[str], str] = str  # PEFT goes by transformers' modules, which may not be the stored names
    replaced: Mapping[str, str] = field(default_factory=dict)  # an adapter's names for the tensors it holds whole
    overrides: Mapping[str, Any] = field(default_factory=dict)  # fields of `Weight` that every weight gets
    weights: list[Weight] = field(default_factory=list)
    units: list[Unit] = field(default_factory=list)
    projections: dict[str, Shape] = field(default_factory=dict)  # the modules that could take an adapter: (out, in)

    def trains(self, name: str) -> bool:
        return self.is_trainable(self.replaced.get(name, name))

    def _renamed(self, box: Box) -> Box:
        return replace(box, name=self.replaced[box.name]) if box.name in self.replaced else box

    def start_unit(self, *, is_read_in_backward: bool = True) -> Unit:
        """Starts the unit of the weights that are made from now on. A pass must enter the units in this order."""
        self.units.append(Unit(is_read_in_backward=is_read_in_backward))
        return self.units[-1]

    def add(self, shape: Shape, boxes: Sequence[Box], **weight_fields: Any) -> Weight:
        """Adds a weight whose local tensor has `shape` and consists of `boxes`."""
        weight = Weight(
            shape=shape,
            boxes=tuple(self._renamed(box) for box in boxes),
            trainable=self.trains(boxes[0].name),
            **{**weight_fields, **self.overrides},
        )
        self.weights.append(weight)
        if self.units:
            self.units[-1].weights.append(weight)
        return weight

    def unsplit(self) -> "WeightBuilder":
        """Returns a builder for a module that each tensor-parallel rank holds whole, and runs on its own inputs."""
        overrides = {"replicas": self.mesh.tp, "partial_grad": True, "quantizable": False}
        return replace(self, mesh=Mesh(self.mesh.device), overrides=overrides)

    def replicated(self, name: str, shape: Shape, *, inside_shards: bool = False) -> Weight:
        """Adds a weight that each tensor-parallel rank holds whole, such as a norm's.

        A rank sees only a part of its gradient if it applies the weight to its own heads or features (`inside_shards`),
        or to its own tokens (under sequence parallelism). Otherwise all ranks compute the same, whole gradient.
        """
        partial_grad = inside_shards or self.mesh.sequence_parallel
        return self.add(shape, [Box.whole(name, shape)], replicas=self.mesh.tp, partial_grad=partial_grad)

    def buffer(self, name: str, shape: Shape) -> Weight:
        """Adds a small fp32 tensor that no gradient trains, such as a selection bias. All ranks hold it whole."""
        weight = self.add(shape, [Box.whole(name, shape)], replicas=self.mesh.tp, is_buffer=True)
        weight.trainable = False
        return weight

    def fused(
        self, parts: Sequence[WeightSlice], suffix: str, axis: int, other: Shape, **weight_fields: bool
    ) -> list[Weight]:
        """Adds `parts` side by side along `axis`, so that one matmul serves them all.

        They become one weight, unless only some of them are frozen, replicated or an adapter's. `other` is the shape
        without `axis`.
        """

        def fusion_key(part: WeightSlice) -> tuple[Group, bool, bool]:
            name = part.module + suffix
            return part.replicas, self.trains(name), name in self.replaced

        weights = []
        for (replicas, *_), neighbours in groupby(parts, fusion_key):
            shape, boxes = side_by_side(list(neighbours), suffix, axis, other)
            # Replicas of a slice, such as a KV head, each use it for their own query heads, so their gradients add up.
            weights.append(self.add(shape, boxes, replicas=replicas, partial_grad=True, **weight_fields))
        return weights

    def projection(self, parts: Sequence[WeightSlice], axis: int, other: int) -> list[Weight]:
        """Adds the matrices of a linear layer, as `fused` does. `other` is their size along the other axis."""
        return self.fused(parts, ".weight", axis, (other,), quantizable=True, input_major=self.input_major)
