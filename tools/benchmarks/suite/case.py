"""What a case is: Stillhouse, its peers, and how to tell that they compute the same thing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from stillhouse.tools.benchmarks.suite.inputs import Inputs
from stillhouse.tools.benchmarks.suite.timing import Outcomes
from stillhouse.tools.benchmarks.turns import Workers

# The relative gap that rounding may leave between two results, by device. A GPU computes in bf16.
ROUNDING = {"cpu": 1e-4, "cuda": 3e-2}


def relative_gap(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Returns the mean gap between two lists of results, as a share of the size of ours."""
    return sum(abs(our - their) for our, their in zip(ours, theirs, strict=True)) / sum(map(abs, ours))


class Case(NamedTuple):
    time: Callable[[Inputs, Workers], Outcomes]
    compared: str  # what the contenders' results are
    tolerance: Mapping[str, float] = ROUNDING
    gap: Callable[[Any, Any], float] = relative_gap  # between our result and a peer's
    needs: tuple[str, ...] = ()  # the libraries without which it has no peer
