"""Whole drawn runs, recorded on every rank and replayed under NCCL's blocking rules. `--draws 0:300` runs those seeds.

The draws are those of `test_draws.py`, each with evaluation, sampling and saving between its steps.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import pytest

from stillhouse.core.training import loop
from tests.support.draws import STEPS, draw, parse_seeds
from tests.support.multi_step import drawn_config, drawn_settings, train_leg
from tests.support.nccl_replay import HOST_GROUPS, replay
from tests.support.ranks import run_ranks
from tests.support.traffic import Event, record_traffic


class Kind(NamedTuple):
    world: int
    used: Sequence[str]  # keys that must be above 1
    unused: Sequence[str] = ()


# CI takes the first drawn layout of each kind, so these need no new seeds when `draws.py` changes.
KINDS = {
    "tp and pp, with a teacher": Kind(4, ["parallel.tp", "parallel.pp", "teacher.parallel.tp"]),
    "ep and dp, with rollouts": Kind(2, ["parallel.ep", "rollout.max_batch"], unused=["parallel.zero", "parallel.cp"]),
    "ZeRO-3 and ep, for the teacher too": Kind(
        2, ["parallel.zero", "parallel.ep", "teacher.parallel.zero"], unused=["parallel.cp"]
    ),
    "ZeRO-3 and interleaved pp": Kind(4, ["parallel.zero", "parallel.virtual_stages"], unused=["parallel.tp"]),
    "cp and ep, with rollouts": Kind(2, ["parallel.cp", "parallel.ep", "rollout.max_batch"], unused=["parallel.zero"]),
    "cp and ZeRO-3, for the teacher too": Kind(2, ["parallel.cp", "parallel.zero", "teacher.parallel.zero"]),
}
BETWEEN_STEPS = {"train.eval_every": 3, "eval.show_samples": 2, "eval.max_new_tokens": 3, "train.save_every": 3}


def _first_of_kind(kind):
    for seed in range(5000):
        drawn = draw(seed)
        for leg in drawn.legs:
            above_one = {key for key, value in leg.settings.items() if type(value) is int and value > 1}
            if leg.world == kind.world and above_one.issuperset(kind.used) and above_one.isdisjoint(kind.unused):
                return drawn, leg
    raise AssertionError(f"no draw has {kind}")


def pytest_generate_tests(metafunc):
    if seeds := metafunc.config.getoption("--draws"):
        metafunc.parametrize("case", parse_seeds(seeds))
    else:
        metafunc.parametrize("case", KINDS)


def _record_leg(config, leg):
    with record_traffic() as events:
        run = loop.Loop.run

        def note_and_run(self):
            events.append(Event("loop"))
            return run(self)

        loop.Loop.run = note_and_run
        train_leg(config, leg, steps=None, fault=None)
    return events


def _links(events):
    """What NCCL allocates at its first use: a communicator, its buffers for all-to-all, or those for a peer."""
    links = set()
    for event in events:
        if event.group is not None and event.group.name not in HOST_GROUPS and event.kind != "wait":
            use = (event.kind, event.peer) if event.kind in ("send", "recv", "all_to_all") else "collectives"
            links.add((event.group, use))
    return links


def test_a_drawn_run_does_not_deadlock_and_connects_before_its_first_step(bench, case):
    if case in KINDS:
        drawn, leg = _first_of_kind(KINDS[case])
    else:
        drawn = draw(case)
        leg = max(drawn.legs, key=lambda leg: leg.world)
    if leg.world == 1:
        pytest.skip("this seed draws no second rank")
    print(drawn.seed, leg)  # shown if it fails
    with drawn_settings(replace(drawn, has_val=True), bench) as settings:
        config = drawn_config(drawn, bench, settings | leg.settings | BETWEEN_STEPS)
        records = run_ranks(leg.world, _record_leg, config, leg)

    counts = replay(records)
    assert counts["saver", "all_gather"] and counts["world", "all_reduce"] > STEPS
    for events in records:
        first_step = events.index(Event("loop"))
        late_links = _links(events[first_step:]) - _links(events[:first_step])
        assert not late_links
