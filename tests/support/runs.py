"""Drives whole runs through the public API, and compares them with transformers."""

import itertools
import json
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from stillhouse.core.api import UserError, evaluate, load_config, train
from stillhouse.core.checkpoint.index import open_checkpoint
from tests.support.gradients import by_checkpoint_name, recorded_gradients, their_gradients
from tests.support.oracle import load_reference, reference_loss
from tests.support.ranks import KeptRanks
from tests.support.tiny import token_rows, write_rows

ON_GPU = {"run.device": "cuda", "run.precision": "fp32"}  # held to 1e-3, as its sums run in another order
PROBE_LR = 1024.0  # one SGD step this large shows the gradient in an export, with no loss of digits
PROBE = {"optim.name": "sgd", "optim.lr": PROBE_LR, "optim.max_grad_norm": 0, "run.export_dtype": "fp32"}
PROBE |= {"train.callbacks": ["tests.support.gradients:record"]}

KEPT_RANKS = KeptRanks()


def train_file(path):
    return train(load_config(path))


def refusal(function, *arguments):
    with pytest.raises(UserError) as caught:
        function(*arguments)
    return str(caught.value)


def metric_rows(run, key="loss"):
    rows = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if key in row]


def stored(folder):
    return {name: value for path in Path(folder).glob("*.safetensors") for name, value in load_file(path).items()}


def whole_tensors(folder):
    tensors = open_checkpoint(folder).tensors
    return {name: torch.cat(list(t.blocks(t.dtype))) for name, t in tensors.items() if not name.startswith("random/")}


def assert_same_weights(first, second, atol=0.0):
    first, second = stored(first), stored(second)
    assert first and first.keys() == second.keys()
    for name in first:
        torch.testing.assert_close(first[name], second[name], atol=atol, rtol=0, msg=lambda m, n=name: f"{n}: {m}")


class Workbench:
    """Settings are dotted keys, on top of a tiny Llama and seven rows of ids."""

    def __init__(self, folder, zoo):
        self.folder, self.zoo, self.numbers = folder, zoo, itertools.count()

    def file(self, rows):
        return write_rows(self.folder / f"rows-{next(self.numbers)}.jsonl", rows)

    def config(self, settings=()):
        number = next(self.numbers)
        flat = {"run.dir": self.folder / f"run-{number}", "run.device": "cpu", "run.peak_tflops": 1.0}
        flat |= {"data.shuffle": False}
        flat |= {"model.path": self.zoo(), "train.batch_size": 7, "train.micro_batch_tokens": 30} | dict(settings)
        if "data.train" not in flat:
            flat["data.train"] = self.file(token_rows())
        tree = {}
        for key, value in flat.items():
            *sections, name = key.split(".")
            node = tree
            for section in sections:
                node = node.setdefault(section, {})
            node[name] = json.loads(json.dumps(value, default=str))
        path = self.folder / f"config-{number}.yaml"
        path.write_text(yaml.safe_dump(tree))
        return path

    def train(self, settings=(), world=1):
        """The run's folder."""
        config = load_config(self.config(settings))
        train(config) if world == 1 else KEPT_RANKS.run(world, train, config)
        return Path(config.run.dir)

    def evaluate(self, settings=(), world=1):
        config = load_config(self.config(settings))
        return evaluate(config) if world == 1 else KEPT_RANKS.run(world, evaluate, config)[0]

    def refused(self, settings=()):
        return refusal(train_file, self.config(settings))

    def check_parity(self, settings=(), world=1, rows=None, frozen=None, tolerance=2e-5, oracle=()):
        """One step's loss, gradient norm and every gradient equal transformers'. `frozen` is a regex of names."""
        rows, settings = rows or token_rows(), {"model.path": self.zoo()} | dict(settings)
        run = self.train({"data.train": self.file(rows), "train.batch_size": len(rows)} | PROBE | settings, world)
        model = load_start(settings)
        options = {key[5:]: value for key, value in settings.items() if key.startswith("loss.")}
        if "teacher.path" in settings:
            options |= {"teacher": load_reference(settings["teacher.path"]), "top_k": settings.get("teacher.top_k", 0)}
        assert_step_matches(run, model, reference_loss(model, rows, **options | dict(oracle)), frozen, tolerance)
        return run


def load_start(settings):
    return load_reference(settings.get("model.lora.path", settings["model.path"]))


def assert_close_tensors(found, expected, tolerance=2e-5):
    """The floor is for gradients that are zero but for rounding, such as a key bias's."""
    assert found.keys() == expected.keys()
    largest = max(float(tensor.detach().norm()) for tensor in expected.values())
    for name, tensor in expected.items():
        error = float((found[name] - tensor.detach()).norm())
        assert error <= tolerance * max(float(tensor.detach().norm()), 0.01 * largest), name


def assert_step_matches(run, model, loss, frozen=None, tolerance=2e-5):
    """`run` took one step under `PROBE`, from the weights that `model` has."""
    loss.backward()
    expected = their_gradients(model, frozen)
    found = recorded_gradients(run)
    for name in found.keys() - expected.keys():  # such as a vision encoder's, in a step of text
        assert not found.pop(name).any(), f"{name} is frozen or unused, yet it has a gradient"
    assert_close_tensors(found, expected, tolerance)
    (row,) = metric_rows(run)
    assert row["loss"] == pytest.approx(loss.item(), rel=tolerance, abs=1e-6)
    squares = sum(float(grad.double().square().sum()) for grad in expected.values())
    assert row["grad_norm"] == pytest.approx(squares**0.5, rel=tolerance)


def assert_export_has_the_step(run, start):
    """transformers opens the export, and finds the model in `start` after an update by the recorded gradients."""
    models = load_reference(start), load_reference(run / "final")
    before, after = (by_checkpoint_name(model, dict(model.named_parameters())) for model in models)
    gradients = recorded_gradients(run)
    assert gradients.keys() <= before.keys() == after.keys()
    for name, weight in before.items():
        expected = weight - PROBE_LR * gradients[name] if name in gradients else weight
        torch.testing.assert_close(after[name], expected, atol=0, rtol=0, msg=name)
