import sys

import numpy as np
import pytest

from stillhouse.core.data.step_plan import first_fit


def plain_first_fit(items, lengths, budget):
    packs = []
    for item in items:
        with_room = (members for members in packs if lengths[[*members, item]].sum() <= budget)
        members = next(with_room, None)
        if members is None:
            packs.append([item])
        else:
            members.append(item)
    return packs


@pytest.mark.parametrize("count", [0, 1, 2, 31, 32, 33, 150])
@pytest.mark.parametrize("budget", [0, 7, 40, 10**6])
def test_packs_are_those_of_first_fit(count, budget):
    generator = np.random.default_rng(count)
    lengths = generator.integers(0, 30, count)
    items = np.argsort(-lengths, kind="stable").tolist()
    assert first_fit(lengths, budget) == plain_first_fit(items, lengths, budget)


def lines_run(count):
    lengths = np.random.default_rng(0).integers(100, 500, count)
    events = []

    def trace(frame, event, argument):
        events.append(event)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        first_fit(lengths, 512)
    finally:
        sys.settrace(previous)
    return len(events)


def test_the_work_grows_in_line_with_the_samples():
    assert lines_run(3000) < 15 * lines_run(300)
