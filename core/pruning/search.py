"""Chooses a pruned model's shape: the one that was asked for, or those among which `--parameters` chooses.

The search has a shape for each combination of the dimensions that are free. All dimensions of a combination keep the
same share of their size: the largest at which the model fits. What rounding leaves over goes back into the
feed-forward's width.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations

from stillhouse.core.planning.weights import count_parameters
from stillhouse.core.pruning.configs import (
    ConfigCutter,
    Dimension,
    ModelSizes,
    PrunedShape,
    UnsupportedCutError,
    as_flags,
    flag_of,
)
from stillhouse.core.utils.errors import UserError

COUPLED: tuple[Dimension, ...] = ("hidden", "heads")  # a config may tie one to the other
WIDTHS: tuple[Dimension, ...] = ("hidden", "mlp_width", "expert_width")  # each is some projection's inputs
PARTS = {"heads": "attention layers", "mlp_width": "dense MLP", "experts": "experts", "expert_width": "experts"}
MOST_TRIES = 256  # for one size. Configs ask for multiples of heads or groups, which are never further apart

SHARES = [step / 256 for step in range(256, 31, -1)]  # of a dimension, from all of it down to an eighth
ROUND_STRIDES = (64, 8)  # matmuls are faster on multiples of these
FEWEST_STRIDES = 8  # a stride is used only in a dimension that has so many of it


def keep_layers(cutter: ConfigCutter, count: int, least_useful_first: Sequence[int] = ()) -> list[int]:
    """Drops layers in that order, or else from the last, and passes over those that the config cannot do without.

    More than `count` are returned if no further one can go.
    """
    kept = list(range(cutter.spec.layers))
    order = least_useful_first or kept[::-1]
    while len(kept) > count:
        trials = ([layer for layer in kept if layer != dropped] for dropped in order if dropped in kept)
        fewer = next((trial for trial in trials if cutter.expresses({}, trial)), None)
        if fewer is None:
            break
        kept = fewer
    return kept


def _outwards(size: int, original: int) -> list[int]:
    """Returns sizes below `original`, the nearest to `size` first. Of two equally near, the larger is first."""
    nearby = range(max(1, size - MOST_TRIES), min(original, size + MOST_TRIES))
    return sorted(nearby, key=lambda other: (abs(other - size), -other))[:MOST_TRIES]


def _single_trials(cutter: ConfigCutter, asked: ModelSizes) -> Iterator[ModelSizes]:
    """Yields cuts of one of the dimensions at a time, each from the nearest to the size that was asked for."""
    for dimension, size in asked.items():
        yield from ({dimension: other} for other in _outwards(size, cutter.sizes[dimension]))


def _coupled_trials(cutter: ConfigCutter, asked: ModelSizes) -> Iterator[ModelSizes]:
    """Yields cuts of only the sizes that were asked for, then cuts whose heads keep their share of `hidden`."""
    original = cutter.sizes
    if len(asked) == 1:
        yield from _single_trials(cutter, asked)
    if "heads" not in original:
        return
    hidden_per_head = original["hidden"] // original["heads"]
    wanted_heads = asked.get("heads") or round(asked["hidden"] / hidden_per_head)
    for heads in _outwards(wanted_heads, original["heads"]):
        if len(asked) == 2:
            multiple = min(max(1, round(asked["hidden"] / heads)), original["hidden"] // heads)
            yield {"hidden": asked["hidden"], "heads": heads}
            yield {"hidden": multiple * heads, "heads": heads}
        yield {"hidden": hidden_per_head * heads, "heads": heads}
    if len(asked) == 2:  # one of the two cannot be cut at all
        yield from _single_trials(cutter, asked)


def nearest_sizes(cutter: ConfigCutter, asked: ModelSizes) -> dict[Dimension, int]:
    """Returns the nearest sizes that the config can express. A dimension that cannot be cut at all is left out."""
    cuts = {dimension: size for dimension, size in asked.items() if size < cutter.sizes[dimension]}
    nearest: dict[Dimension, int] = {}
    if "layers" in cuts:
        nearest["layers"] = len(keep_layers(cutter, cuts.pop("layers")))
    coupled = {dimension: cuts.pop(dimension) for dimension in COUPLED if dimension in cuts}
    groups = [_coupled_trials(cutter, coupled)] if coupled else []
    groups += [_single_trials(cutter, {dimension: size}) for dimension, size in cuts.items()]
    for trials in groups:
        nearest |= next((sizes for sizes in trials if cutter.expresses(sizes)), {})
    return {dimension: size for dimension, size in nearest.items() if size < cutter.sizes[dimension]}


def _check_within_model(cutter: ConfigCutter, asked: ModelSizes) -> None:
    for dimension, size in asked.items():
        flag = flag_of(dimension)
        if dimension not in cutter.sizes:
            raise UserError(f"{flag}: this {cutter.spec.family} model has no {PARTS[dimension]}")
        if not 0 < size <= cutter.sizes[dimension]:
            raise UserError(f"{flag} must be from 1 to the model's {cutter.sizes[dimension]}, not {size}")


def shape_for(cutter: ConfigCutter, asked: ModelSizes, least_useful_first: Sequence[int] = ()) -> PrunedShape:
    """Returns the shape that was asked for, or refuses and names the nearest. By default the last layers go."""
    _check_within_model(cutter, asked)
    layers = asked.get("layers", cutter.spec.layers)
    kept_layers = keep_layers(cutter, layers, least_useful_first)
    try:
        if len(kept_layers) > layers:
            raise UnsupportedCutError("the layers that stay would not keep their settings")
        return cutter.cut(asked, kept_layers)
    except UnsupportedCutError as reason:
        nearest = nearest_sizes(cutter, {**asked, "layers": len(kept_layers)})
        uncut = [flag_of(name) for name, size in asked.items() if size < cutter.sizes[name] and name not in nearest]
        advice = [f"Leave out {' and '.join(uncut)}"] if uncut else []
        if nearest:
            advice.append(f"The nearest that it can: {as_flags(nearest)}")
        family = cutter.spec.family
        raise UserError(f"A {family} config cannot express {as_flags(asked)}: {reason}. {'. '.join(advice)}") from None


def _strided(largest: int, factor: int) -> list[int]:
    """Returns round multiples of `factor` below `largest`, and then `largest`."""
    strides = (math.lcm(stride, factor) for stride in ROUND_STRIDES)
    stride = next((stride for stride in strides if largest >= FEWEST_STRIDES * stride), factor)
    return [*range(stride, largest, stride), largest]


def _stride(cutter: ConfigCutter, dimension: Dimension, multiple: int) -> int:
    """Returns the step of a dimension at which the projections that read it have inputs that `multiple` divides."""
    if dimension != "heads":
        return multiple if dimension in WIDTHS else 1
    attentions = cutter.spec.attention_specs
    kv_heads = max(attention.kv_heads for attention in attentions)
    # The output projection reads each head's values.
    features = (attention.latent.value_dim if attention.latent else attention.head_dim for attention in attentions)
    strides = (multiple // math.gcd(multiple, each) for each in features)
    return math.lcm(*strides, kv_heads if kv_heads < cutter.sizes["heads"] else 1)


def rounded_down(cutter: ConfigCutter, asked: ModelSizes, multiple: int) -> ModelSizes:
    """Returns the sizes that were asked for and any of the model's own, lowered until `multiple` divides each width."""
    _check_within_model(cutter, asked)
    sizes = dict(asked)
    for dimension, size in (cutter.sizes | sizes).items() if multiple > 1 else ():
        stride = _stride(cutter, dimension, multiple)
        if size < stride:
            raise UserError(f"--multiple-of {multiple} needs {flag_of(dimension)} of at least {stride}, not {size}")
        if size % stride:
            sizes[dimension] = size - size % stride
    return sizes


def _from_share(options: Sequence[int], share: float) -> list[int]:
    """Returns the options within `share` of the last, largest first, and then the others."""
    within = [size for size in options if size <= share * options[-1]]
    return [*within[::-1], *options[len(within) :]]


class ShapeSearch:
    """Finds the shapes among which `--parameters` chooses.

    Args:
        cutter: The original's.
        given: The sizes that the user has fixed.
        budget: The most parameters of a shape, with the `carried` ones, which no cut touches.
        multiple: It divides the widths that are not given.
        least_useful_first: The order in which layers go. By default the last go first.
    """

    def __init__(
        self,
        cutter: ConfigCutter,
        given: ModelSizes,
        budget: int,
        carried: int,
        multiple: int,
        least_useful_first: Sequence[int] = (),
    ) -> None:
        self._cutter = cutter
        self._given: ModelSizes = {**rounded_down(cutter, {}, multiple), **given}  # the largest shape
        self._budget = budget
        self._carried = carried
        self._multiple = multiple
        self._kept_layers = cache(lambda count: keep_layers(cutter, count, least_useful_first))
        # Beside experts, dense MLPs hold too little to be worth cutting.
        self._width: Dimension = "expert_width" if "experts" in cutter.sizes else "mlp_width"
        dimensions: list[Dimension] = ["layers", "hidden", "heads", "experts", self._width]
        self._free = [dimension for dimension in dimensions if dimension in cutter.sizes and dimension not in given]
        self._counts: dict[str, int] = {}  # of parameters, by the flags of the sizes

    def _options(self, dimension: Dimension, sizes: ModelSizes) -> list[int]:
        largest = self._given.get(dimension, self._cutter.sizes[dimension])
        stride = _stride(self._cutter, dimension, self._multiple)
        if dimension == "hidden":  # many configs want the heads to divide it
            return _strided(largest, math.lcm(stride, (self._cutter.sizes | dict(sizes)).get("heads", 1)))
        return _strided(largest, stride) if dimension == self._width else [*range(stride, largest, stride), largest]

    def _trials(self, sizes: ModelSizes, dimensions: Sequence[Dimension], share: float) -> Iterator[ModelSizes]:
        if not dimensions:
            yield sizes
            return
        for size in _from_share(self._options(dimensions[0], sizes), share):
            yield from self._trials({**sizes, dimensions[0]: size}, dimensions[1:], share)

    def _sizes_at(self, dimensions: Sequence[Dimension], share: float) -> ModelSizes:
        """Returns expressible sizes that keep about `share` of each of `dimensions`."""
        # A config may accept a number of heads only with some hidden sizes, so the two are chosen together.
        groups: list[list[Dimension]] = [["heads", "hidden"], ["experts"], [self._width], ["layers"]]
        sizes = self._given
        for group in groups:
            if members := [dimension for dimension in group if dimension in dimensions]:
                sizes = next(filter(self._cutter.expresses, self._trials(sizes, members, share)))
        return sizes

    def _shape(self, sizes: ModelSizes) -> PrunedShape:
        return self._cutter.cut(sizes, self._kept_layers(sizes.get("layers", self._cutter.spec.layers)))

    def _count(self, sizes: ModelSizes) -> int:
        key = as_flags(sizes)
        if key not in self._counts:
            self._counts[key] = count_parameters(self._shape(sizes).spec) + self._carried
        return self._counts[key]

    def _fits(self, sizes: ModelSizes) -> bool:
        return self._count(sizes) <= self._budget

    def _fitted(self, dimensions: Sequence[Dimension]) -> ModelSizes | None:
        """Returns the largest sizes that fit by cutting `dimensions`, or None if none do."""
        first_fit = bisect_left(SHARES, True, key=lambda share: self._fits(self._sizes_at(dimensions, share)))
        if first_fit == len(SHARES):
            return None
        sizes = self._sizes_at(dimensions, SHARES[first_fit])
        if self._width not in dimensions:
            return sizes
        wider = [{**sizes, self._width: width} for width in self._options(self._width, sizes)[::-1]]
        return wider[bisect_left(wider, True, key=self._fits)]

    def check_budget(self) -> None:
        """Refuses a budget that no shape meets."""
        shape_for(self._cutter, self._given)
        smallest = self._sizes_at(self._free, SHARES[-1])
        if not self._fits(smallest):
            raise UserError(
                f"--parameters {self._budget:,} is out of reach: the smallest shape that is tried, "
                f"{as_flags(smallest)}, has {self._count(smallest):,}. Ask for at least that many"
            )

    def shapes(self) -> list[PrunedShape]:
        """Returns the distinct shapes that fit the budget."""
        self.check_budget()
        if self._fits(self._given):
            return [self._shape(self._given)]
        shapes: list[PrunedShape] = []
        for count in range(1, len(self._free) + 1):
            for dimensions in combinations(self._free, count):
                sizes = self._fitted(dimensions)
                if sizes is not None and (shape := self._shape(sizes)) not in shapes:
                    shapes.append(shape)
        return shapes
