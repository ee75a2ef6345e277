"""The parts of the asynchronous exchange, each alone."""

import random

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from stillhouse.core.rollout.records import BadRecord, Terms, decode_record
from stillhouse.core.rollout.registry import Registry, Version
from stillhouse.core.rollout.store import TrajectoryStore, read_verified
from stillhouse.core.rollout.versions import VersionPolicy
from tests.support.ranks import run_ranks
from tests.support.records import FIXTURE, record_bytes

TERMS = Terms(2, 1.0, 16, 61, ["low_ids"], 2, 1.0)


def test_a_format_1_record_still_reads():
    """Never regenerate the fixture."""
    (path,) = FIXTURE.iterdir()
    group = decode_record(read_verified(path), TERMS)
    assert (group.prompt, [done.ids for done in group.completions]) == ([5, 6], [[7, 2], [8, 9, 10]])
    assert group.rewards.tolist() == [[1], [0]] and group.teacher["ids"].tolist() == [[3, 4]] * 5
    assert [done.truncated for done in group.completions] == [False, True] and group.completions[0].logprobs == [-4, -4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": np.array([7, 2, 8, 9, 61])}, "ids are out of range"),
        ({"ids": np.array([7.0, 2, 8, 9, 10])}, "its ids is float64"),
        ({"lengths": np.array([5])}, "its lengths is"),
        ({"lengths": np.array([5, 0])}, "empty or too long"),
        ({"prompt_ids": np.arange(14)}, "empty or too long"),
        ({"logprobs": np.full(5, np.nan)}, "no log-probabilities"),
        ({"logprobs": np.full(5, 0.3)}, "no log-probabilities"),
        ({"rewards": None}, "has no rewards"),
        ({"rewards": np.array([[1], [np.inf]])}, "infinite"),
        ({"teacher_ids": np.full((5, 2), 3)}, "repeated"),
        ({"teacher_tail_logprob": np.full(5, -0.1)}, "do not sum to one"),
        ({"gold_ids": np.array([5, 6])}, "has no gold_labels"),
        ({"about": {"temperature": 0.7}}, "temperature is 0.7"),
        ({"about": {"version": 2}}, "version is 2"),
        ({"about": {"rewards": ["other"]}}, "rewards is"),
    ],
)
def test_the_learner_validates_records(change, message):
    with pytest.raises(BadRecord, match=message):
        decode_record(record_bytes(**change), TERMS)


@pytest.mark.parametrize(
    "content", [b"", b"{}", record_bytes()[:-3], safetensors.numpy.save({"a": np.ones(1)})], ids=len
)
def test_other_files_are_not_records(content):
    with pytest.raises(BadRecord, match="not a safetensors file"):
        decode_record(content, TERMS)


def test_claims_past_the_checkpoint_come_back_and_the_others_never_do(tmp_path):
    store = TrajectoryStore(tmp_path)
    store.create()
    for step in (1, 2, 10):
        store.put(0, bytes([step]))
        store.claim(store.ready()[0], step)
    for _ in range(2):
        store.recover(2)
        assert list(map(read_verified, store.ready())) == [bytes([10])]


def _take_prompts(root):
    return [place for _ in range(20) for place in Registry(root).take_prompts(Version(0, 0, 0, 5, {}, {}), 2)]


def test_no_two_actors_get_one_prompt(tmp_path):
    assert sorted(place for own in run_ranks(3, _take_prompts, tmp_path) for place in own) == list(range(5, 125))


def test_strict_mode_moves_on_at_the_threshold_once_the_new_version_fills_a_step():
    def chosen(old, new):
        versions = [1] * old + [2] * new
        return [versions[index] for index in VersionPolicy(2, 5, True, 3, 9).choose(versions)]

    assert [chosen(*counts) for counts in ((4, 2), (3, 2), (3, 1), (1, 2), (1, 1))] == [
        [1, 1],
        [2, 2],
        [1, 1],
        [2, 2],
        [],
    ]


@given(
    st.integers(1, 5),
    st.integers(0, 3),
    st.booleans(),
    st.integers(0, 9),
    st.integers(0, 6),
    st.integers(1, 3),
    st.integers(0, 99),
)
def test_no_setting_starves_the_learner(size, staleness, strict, threshold, spare, publish_every, seed):
    """Three actors take turns with the learner at random, and may finish a record long after its version."""
    policy, rng = VersionPolicy(size, staleness, strict, threshold, size + spare), random.Random(seed)
    ready, in_flight, steps = [], {}, 0
    for _ in range(1500):
        latest, turn = steps // publish_every, rng.randrange(4)
        usable = [version for version in ready if version >= policy.oldest_usable(latest, 0)]
        if turn in in_flight:
            ready.append(in_flight.pop(turn))
        elif turn < 3 and not policy.is_full(usable):
            in_flight[turn] = latest
        elif turn == 3 and (chosen := policy.choose(usable)):
            versions = {usable[index] for index in chosen}
            assert len(chosen) == size and min(versions) >= latest - staleness and (len(versions) == 1 or not strict)
            ready, steps = [version for index, version in enumerate(usable) if index not in chosen], steps + 1
        assert len(usable) <= max(policy.max_backlog, (staleness + 1) * size) + 3
    assert steps > 20
