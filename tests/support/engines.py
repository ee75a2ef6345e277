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


def their_gradients(model):
    """By the names of a checkpoint, for a model whose parameters have those."""
    return {
        name.removeprefix("base_model.model.").replace(".default", ""): parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }


def assert_close_tensors(found, expected, tolerance=2e-5):
    """The floor is for gradients that are zero but for rounding, such as a key bias's."""
    assert found.keys() == expected.keys()
    largest = max(float(tensor.detach().norm()) for tensor in expected.values())
    for name, tensor in expected.items():
        error = float((found[name] - tensor.detach()).norm())
        assert error <= tolerance * max(float(tensor.detach().norm()), 0.01 * largest), name


def assert_same_everywhere(results):
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], atol=0, rtol=0)
