"""Describes a model's weights on a mesh, before any of them has storage."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from stillhouse.parallel.boxes import Box, Shape
from stillhouse.parallel.mesh import Group, Mesh
from stillhouse.parallel.weight import Weight


@dataclass(frozen=True)
class Adapter:
    """LoRA on one stored projection."""

    rank: int
    scale: float
    dropout: float = 0.0
    dora: bool = False


@dataclass(frozen=True)
class Part:
    """The features of a stored projection that this rank computes."""

    module: str  # the stored name, without .weight or .bias
    features: int  # how many the stored tensor has
    span: range
    replicas: Group = field(default_factory=Group)  # ranks that compute the same ones


@dataclass
class Builder:
    """Keeps the list of weights, in order of use."""

    mesh: Mesh
    is_trainable: Callable[[str], bool]
    input_major: bool = False  # matrices are stored [in, out], as GPT-2's are
    adapters: Mapping[str, Adapter] = field(default_factory=dict)  # by module
    peft_name: Callable[[str], str] = str  # PEFT goes by transformers' modules, which may not be the stored names
    replaced: Mapping[str, str] = field(default_factory=dict)  # an adapter's names for the tensors it holds whole
    always: Mapping[str, Any] = field(default_factory=dict)  # fields that every weight gets
    weights: list[Weight] = field(default_factory=list)
    projections: dict[str, Shape] = field(default_factory=dict)  # the modules that could take an adapter: out, in

    def trains(self, name: str) -> bool:
        return self.is_trainable(self.replaced.get(name, name))

    def add(self, shape: Shape, boxes: Sequence[Box], **sharing: Any) -> Weight:
        named = tuple(replace(box, name=self.replaced[box.name]) if box.name in self.replaced else box for box in boxes)
        self.weights.append(Weight(shape, named, self.trains(boxes[0].name), **{**sharing, **self.always}))
        return self.weights[-1]

    def unsplit(self) -> "Builder":
        """For a module that each tensor-parallel rank holds whole, and runs on inputs of its own."""
        always = {"replicas": self.mesh.tp, "partial_grad": True, "quantizable": False}
        return replace(self, mesh=Mesh(self.mesh.device), always=always)

    def replicated(self, name: str, shape: Shape, *, inside_shards: bool = False) -> Weight:
        """A weight that each tensor-parallel rank holds whole, and applies to its own heads or tokens."""
        partial = inside_shards or self.mesh.sequence_parallel
        return self.add(shape, [Box.whole(name, shape)], replicas=self.mesh.tp, partial_grad=partial)

    def fused(self, parts: Sequence[Part], suffix: str, axis: int, other: Shape, **kind: bool) -> list[Weight]:
        """`parts` side by side along `axis`: one weight, unless some are frozen, replicated or an adapter's."""

        def shape(along: int, across: Shape = other) -> Shape:
            return (*across[:axis], along, *across[axis:])

        def kind_of(part: Part) -> tuple[Group, bool, bool]:
            return part.replicas, self.trains(part.module + suffix), part.module + suffix in self.replaced

        weights, zeros = [], (0,) * len(other)
        for (replicas, *_), run in groupby(parts, kind_of):
            boxes, used = [], 0
            for part in run:
                offset, size = shape(part.span.start, zeros), shape(len(part.span))
                boxes.append(Box(part.module + suffix, shape(part.features), offset, size, shape(used, zeros)))
                used += len(part.span)
            weights.append(self.add(shape(used), boxes, replicas=replicas, partial_grad=True, **kind))
        return weights
