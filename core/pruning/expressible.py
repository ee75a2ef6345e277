"""Finds cuts that a family's config can express, near those that were asked for."""

from collections.abc import Iterator, Sequence

from stillhouse.core.pruning.configs import ConfigCutter, Inexpressible, PrunedShape
from stillhouse.core.pruning.sizes import Dimension, Sizes, as_flags, flag_of
from stillhouse.core.utils.errors import UserError

COUPLED: tuple[Dimension, ...] = ("hidden", "heads")  # a config may tie one to the other
PARTS = {"heads": "attention layers", "mlp_width": "dense MLP", "experts": "experts", "expert_width": "experts"}
MOST_TRIES = 256  # for one size. Configs ask for multiples of heads or groups, which are never further apart


def keep_layers(cutter: ConfigCutter, count: int, least_useful_first: Sequence[int]) -> list[int]:
    """Drops layers in that order, and passes over those that the config cannot do without.

    More than `count` are returned if no further one can go.
    """
    kept = list(range(cutter.spec.layers))
    while len(kept) > count:
        trials = ([layer for layer in kept if layer != dropped] for dropped in least_useful_first if dropped in kept)
        fewer = next((trial for trial in trials if cutter.expresses({}, trial)), None)
        if fewer is None:
            break
        kept = fewer
    return kept


def _outwards(size: int, original: int) -> list[int]:
    """Sizes below `original`, the nearest to `size` first. Of two equally near, the larger is first."""
    nearby = range(max(1, size - MOST_TRIES), min(original, size + MOST_TRIES))
    return sorted(nearby, key=lambda other: (abs(other - size), -other))[:MOST_TRIES]


def _coupled_trials(cutter: ConfigCutter, asked: Sizes) -> Iterator[Sizes]:
    """First with only the sizes that were asked for, and then with heads that keep their share of the hidden size."""
    original = cutter.sizes
    if len(asked) == 1:
        ((dimension, size),) = asked.items()
        yield from ({dimension: other} for other in _outwards(size, original[dimension]))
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
        for dimension, size in asked.items():
            yield from ({dimension: other} for other in _outwards(size, original[dimension]))


def _first_expressible(cutter: ConfigCutter, trials: Iterator[Sizes]) -> Sizes:
    return next((sizes for sizes in trials if cutter.expresses(sizes)), {})


def nearest_sizes(cutter: ConfigCutter, asked: Sizes) -> dict[Dimension, int]:
    """The nearest that the config can express. A dimension that cannot be cut at all is left out."""
    cuts = {dimension: size for dimension, size in asked.items() if size < cutter.sizes[dimension]}
    nearest: dict[Dimension, int] = {}
    if "layers" in cuts:
        last_first = range(cutter.spec.layers - 1, -1, -1)
        nearest["layers"] = len(keep_layers(cutter, cuts.pop("layers"), last_first))
    if coupled := {dimension: cuts.pop(dimension) for dimension in COUPLED if dimension in cuts}:
        nearest |= _first_expressible(cutter, _coupled_trials(cutter, coupled))
    for dimension, size in cuts.items():
        trials = ({dimension: other} for other in _outwards(size, cutter.sizes[dimension]))
        nearest |= _first_expressible(cutter, trials)
    return {dimension: size for dimension, size in nearest.items() if size < cutter.sizes[dimension]}


def _check_within_model(cutter: ConfigCutter, asked: Sizes) -> None:
    for dimension, size in asked.items():
        flag = flag_of(dimension)
        if dimension not in cutter.sizes:
            raise UserError(f"{flag}: this {cutter.spec.family} model has no {PARTS[dimension]}")
        if not 0 < size <= cutter.sizes[dimension]:
            raise UserError(f"{flag} must be from 1 to the model's {cutter.sizes[dimension]}, not {size}")


def shape_for(cutter: ConfigCutter, asked: Sizes, least_useful_first: Sequence[int] | None = None) -> PrunedShape:
    """The shape that was asked for, or else a refusal that names the nearest. Without a ranking, the last layers go."""
    _check_within_model(cutter, asked)
    layers = asked.get("layers", cutter.spec.layers)
    kept_layers = keep_layers(cutter, layers, least_useful_first or range(cutter.spec.layers - 1, -1, -1))
    try:
        if len(kept_layers) > layers:
            raise Inexpressible("the layers that stay would not keep their settings")
        return cutter.cut(asked, kept_layers)
    except Inexpressible as reason:
        nearest = nearest_sizes(cutter, {**asked, "layers": len(kept_layers)})
        uncut = [flag_of(name) for name, size in asked.items() if size < cutter.sizes[name] and name not in nearest]
        advice = [f"Leave out {' and '.join(uncut)}"] if uncut else []
        if nearest:
            advice.append(f"The nearest that it can: {as_flags(nearest)}")
        family = cutter.spec.family
        raise UserError(f"A {family} config cannot express {as_flags(asked)}: {reason}. {'. '.join(advice)}") from None
