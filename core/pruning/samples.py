"""Which samples rank a model's parts, and which measure the result."""

from collections.abc import Mapping
from typing import NamedTuple

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.utils.logging import log

DEFAULT_SAMPLES = 256
DEFAULT_HELD_OUT = 32
LEAST_HELD_OUT_SHARE = 1 / 4  # of a file that is too short for the defaults


class PruningSamples(NamedTuple):
    ranking: list[int]  # of the training split
    measured_on: Dataset
    measured: list[int]  # of `measured_on`
    is_held_out: bool


def _with_targets(dataset: Dataset, start: int, most: int) -> list[int]:
    return (dataset.target_counts[start:].nonzero()[0][:most] + start).tolist()


def choose_samples(datasets: Mapping[str, Dataset], samples: int | None, held_out: int) -> PruningSamples:
    """The data's first `samples` rank. The KL is on `data.val` if there is one, or else on those that follow."""
    train = datasets["train"]
    if samples is None:
        spared = 0 if "val" in datasets else min(held_out, int(len(train) * LEAST_HELD_OUT_SHARE))
        samples = min(DEFAULT_SAMPLES, len(train) - spared)
    elif samples > len(train):
        log.warning("--samples is %d, but the data has only %d", samples, len(train))
    ranking = list(range(min(samples, len(train))))

    if "val" in datasets:
        return PruningSamples(ranking, datasets["val"], _with_targets(datasets["val"], 0, held_out), is_held_out=True)
    if following := _with_targets(train, len(ranking), held_out):
        return PruningSamples(ranking, train, following, is_held_out=True)
    log.warning(
        "No sample is left to hold out, so the KL is on those that ranked, and will be too low. "
        "Lower --samples, or pass data.val=FILE"
    )
    return PruningSamples(ranking, train, _with_targets(train, 0, held_out), is_held_out=False)
