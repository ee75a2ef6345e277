"""Stops a run in this process, and watches what a run reads and writes."""

import pytest

from stillhouse.core.data.order import SampleOrder
from stillhouse.core.training import loop
from stillhouse.core.training.batch_source import DatasetSource


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def interrupt_after(monkeypatch, last):
    step = loop.train_step

    def failing(trainer, wants_stop):
        if trainer.engine.step == last:
            monkeypatch.setattr(loop, "train_step", step)
            raise KeyboardInterrupt
        return step(trainer, wants_stop)

    monkeypatch.setattr(loop, "train_step", failing)


def interrupted(bench, monkeypatch, settings, after_step):
    interrupt_after(monkeypatch, after_step)
    with pytest.raises(KeyboardInterrupt):
        bench.train(settings)


def watch_samples(monkeypatch):
    """A list that gets the samples of each step that is taken from a dataset."""
    steps = []
    take = DatasetSource.take

    def watched(source, step, wants_stop):
        steps.append(SampleOrder.samples(source.order, step))
        return take(source, step, wants_stop)

    monkeypatch.setattr(DatasetSource, "take", watched)
    return steps
