"""The shapes among which `--parameters` chooses.

There is one for each combination of the dimensions that are free. All dimensions of a combination keep the same share
of their size: the largest at which the model fits. What rounding leaves over goes back into the feed-forward's width.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import combinations

from stillhouse.core.pruning.configs import ConfigCutter, PrunedShape
from stillhouse.core.pruning.expressible import keep_layers
from stillhouse.core.pruning.sizes import Dimension, Sizes, as_flags, count_parameters
from stillhouse.core.utils.errors import UserError

SHARES = [step / 256 for step in range(256, 31, -1)]  # of a dimension, from all of it down to an eighth
ROUND_STRIDES = (64, 8)  # matmuls are faster on multiples of these
FEWEST_STRIDES = 8  # a stride is used only in a dimension that has so many of it


def _strided(original: int, factor: int = 1) -> list[int]:
    """Round sizes up to `original`, all multiples of `factor` but for that one."""
    strides = (math.lcm(stride, factor) for stride in ROUND_STRIDES)
    stride = next((stride for stride in strides if original >= FEWEST_STRIDES * stride), factor)
    return [*range(stride, original, stride), original]


def _from_share(options: Sequence[int], share: float) -> list[int]:
    """Those within `share` of the last, largest first, and then the others."""
    within = [size for size in options if size <= share * options[-1]]
    return [*within[::-1], *options[len(within) :]]


class ShapeSearch:
    """`given` are the sizes that the user has fixed. `budget` is the most parameters that the spec may have."""

    def __init__(self, cutter: ConfigCutter, given: Sizes, budget: int, least_useful_layers: Sequence[int]) -> None:
        self._cutter = cutter
        self._given = given
        self._budget = budget
        self._least_useful_layers = least_useful_layers
        # Beside experts, dense MLPs hold too little to be worth cutting.
        self._width: Dimension = "expert_width" if "experts" in cutter.sizes else "mlp_width"
        dimensions: list[Dimension] = ["layers", "hidden", "heads", "experts", self._width]
        self._free = [dimension for dimension in dimensions if dimension in cutter.sizes and dimension not in given]
        self._kept_layers: dict[int, list[int]] = {}  # by how many were asked for
        self._counts: dict[str, int] = {}  # of parameters, by the flags of the sizes

    def _options(self, dimension: Dimension, sizes: Sizes) -> list[int]:
        original = self._cutter.sizes[dimension]
        if dimension == "hidden":  # many configs want the heads to divide it
            return _strided(original, (self._cutter.sizes | dict(sizes)).get("heads", 1))
        if dimension == "heads":
            kv_heads = max(attention.kv_heads for attention in self._cutter.spec.attention_specs)
            stride = kv_heads if kv_heads < original else 1
            return list(range(stride, original + 1, stride))
        return _strided(original) if dimension == self._width else list(range(1, original + 1))

    def _trials(self, sizes: Sizes, dimensions: Sequence[Dimension], share: float) -> Iterator[Sizes]:
        if not dimensions:
            yield sizes
            return
        for size in _from_share(self._options(dimensions[0], sizes), share):
            yield from self._trials({**sizes, dimensions[0]: size}, dimensions[1:], share)

    def _sizes_at(self, dimensions: Sequence[Dimension], share: float) -> Sizes:
        """Expressible sizes that keep about `share` of each of `dimensions`."""
        # A config may accept a number of heads only with some hidden sizes, so the two are chosen together.
        groups: list[list[Dimension]] = [["heads", "hidden"], ["experts"], [self._width], ["layers"]]
        sizes = self._given
        for group in groups:
            if members := [dimension for dimension in group if dimension in dimensions]:
                sizes = next(filter(self._cutter.expresses, self._trials(sizes, members, share)))
        return sizes

    def _shape(self, sizes: Sizes) -> PrunedShape:
        layers = sizes.get("layers", self._cutter.spec.layers)
        if layers not in self._kept_layers:
            self._kept_layers[layers] = keep_layers(self._cutter, layers, self._least_useful_layers)
        return self._cutter.cut(sizes, self._kept_layers[layers])

    def _count(self, sizes: Sizes) -> int:
        key = as_flags(sizes)
        if key not in self._counts:
            self._counts[key] = count_parameters(self._shape(sizes).spec)
        return self._counts[key]

    def _fits(self, sizes: Sizes) -> bool:
        return self._count(sizes) <= self._budget

    def _fitted(self, dimensions: Sequence[Dimension]) -> Sizes | None:
        """None if even the least share of `dimensions` is too large."""
        first_fit = bisect_left(SHARES, True, key=lambda share: self._fits(self._sizes_at(dimensions, share)))
        if first_fit == len(SHARES):
            return None
        sizes = self._sizes_at(dimensions, SHARES[first_fit])
        if self._width not in dimensions:
            return sizes
        wider = [{**sizes, self._width: width} for width in self._options(self._width, sizes)[::-1]]
        return wider[bisect_left(wider, True, key=self._fits)]

    def check_budget(self, other_parameters: int) -> None:
        """`other_parameters` are those that the model has beside the budget, and that no cut touches."""
        smallest = self._sizes_at(self._free, SHARES[-1])
        if not self._fits(smallest):
            raise UserError(
                f"--parameters {self._budget + other_parameters:,} is out of reach: the smallest shape that is tried, "
                f"{as_flags(smallest)}, has {self._count(smallest) + other_parameters:,}. Ask for at least that many"
            )

    def shapes(self) -> list[PrunedShape]:
        """All differ, and all fit the budget."""
        if self._fits(self._given):
            return [self._shape(self._given)]
        shapes: list[PrunedShape] = []
        for count in range(1, len(self._free) + 1):
            for dimensions in combinations(self._free, count):
                sizes = self._fitted(dimensions)
                if sizes is not None and (shape := self._shape(sizes)) not in shapes:
                    shapes.append(shape)
        return shapes
