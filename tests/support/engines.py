"""Drives the engine as a user's script does, and holds it to transformers."""

import torch

from stillhouse.core.api import Sample
from tests.support.runs import KEPT_RANKS


def as_samples(rows, **tensors):
    """`tensors` have a value for each row."""
    return [
        Sample(row["input_ids"], row["labels"], {name: values[index] for name, values in tensors.items()})
        for index, row in enumerate(rows)
    ]


def on_ranks(world, function, *arguments):
    """Every rank's result."""
    return [function(*arguments)] if world == 1 else KEPT_RANKS.run(world, function, *arguments)


def gradients_of(engine):
    return {name: engine.gradient(name) for name in engine.trainable_names}


def weights_of(engine):
    return {name: engine.weight(name) for name in engine.weight_names}


def assert_same_everywhere(results):
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], atol=0, rtol=0)
