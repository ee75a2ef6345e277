"""The stopwatch on a GPU, whose events are stood in for."""

import weakref

import pytest
import torch

from stillhouse.core.utils.device import Stopwatch


@pytest.fixture
def events(monkeypatch):
    """The class of CUDA events. Each ends a second after the last, and the device has finished `finished` of them."""

    class Event:
        recorded = 0
        finished = float("inf")

        def __init__(self, enable_timing):
            Event.alive.add(self)

        def record(self):
            Event.recorded += 1
            self.number = Event.recorded

        def query(self):
            return self.number <= Event.finished

        def elapsed_time(self, end):
            assert end.query(), "CUDA raises for an event that is still queued"
            return 1000 * (end.number - self.number)

    Event.alive = weakref.WeakSet()
    monkeypatch.setattr(torch.cuda, "Event", Event)
    return Event


def test_events_do_not_pile_up_in_a_script_that_never_reads_the_times(events):
    stopwatch = Stopwatch(torch.device("cuda"))
    for _ in range(100):
        stopwatch.lap("forward_backward")
        stopwatch.lap("optimizer")
    assert len(events.alive) == 1
    assert stopwatch.read() == {"forward_backward": 100, "optimizer": 100}
    assert stopwatch.read() == {}


def test_a_lap_that_the_device_has_not_finished_goes_into_a_later_reading(events):
    events.finished = 2
    stopwatch = Stopwatch(torch.device("cuda"))
    stopwatch.lap("forward_backward")
    stopwatch.lap("optimizer")
    assert stopwatch.read() == {"forward_backward": 1}
    events.finished = 3
    assert stopwatch.read() == {"optimizer": 1}
