from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stillhouse.core.data.order import SampleOrder
from stillhouse.core.data.sample import Sample
from stillhouse.core.model.batch import Image
from stillhouse.core.rollout.actors.prompts import PendingPrompts, PromptQueue, PromptStream
from stillhouse.core.rollout.groups import PromptGroup
from tests.support.ranks import run_ranks

IMAGE = Image("/learner/cat.png", digest="ab", height=1, width=1)
DATASET = SimpleNamespace(
    prompt=lambda row: SimpleNamespace(ids=[row, 5], images=[IMAGE], given=None),
    images=lambda row: [IMAGE],
    keeps_rows=False,
)
STREAM = PromptStream(DATASET, SampleOrder((3,), None, 2, total_rows=7, seed=None), "rows", range(1, 5))


@given(st.integers(0, 9), st.integers(0, 30), st.lists(st.lists(st.integers(0, 35), max_size=6), max_size=6))
def test_wanted_behaves_as_a_set(start, stop, steps):
    pending = PendingPrompts([[0, start]], stop)
    expected = set(range(start, stop))
    for positions in steps:
        pending = pending.without(positions)
        expected -= set(positions)
    assert list(pending) == sorted(expected) == [position for position in range(40) if position in pending]


def test_the_spans_stay_few():
    assert PendingPrompts([[0, 0]], 99).without([1, 2, 5]).without([0, 3]).trained == [[0, 4], [5, 6]]


def _take_all(folder):
    positions = []
    while taken := PromptQueue(folder).take(2, lambda held: None):
        positions += taken
    return positions


def test_no_two_actors_get_one_prompt_and_one_that_is_offered_again_comes_first(tmp_path):
    queue = PromptQueue(tmp_path)
    queue.post(PendingPrompts([[0, 5], [7, 8]], stop=120))
    assert sorted(place for own in run_ranks(3, _take_all, tmp_path) for place in own) == [5, 6, *range(8, 120)]
    queue.post(PendingPrompts([[0, 5], [7, 8]], stop=130))
    queue.requeue([9])
    assert queue.take(2, lambda held: None) == [9, 120]


def test_an_id_is_a_position_only_if_the_prompt_is_there():
    assert STREAM.position_of("4", [1, 5]) == 4
    assert [STREAM.position_of(identity, [1, 5]) for identity in ("3", "a", "-2", 4, None, "4" * 40)] == [None] * 6


def test_a_checkpoints_prompts_hold_only_at_its_place_in_the_same_data():
    state = STREAM.state_after(2, [[0, 3], [4, 5]])
    assert list(STREAM.pending_after(2, state)) == [3, 5, 6]
    assert (
        list(STREAM.pending_after(2, {})) == list(replace(STREAM, fingerprint="x").pending_after(2, state)) == [4, 5, 6]
    )
    assert list(STREAM.pending_after(3, state)) == [6]


def test_an_actors_images_are_read_from_the_learners_paths():
    theirs = [replace(IMAGE, path="/actor/cat.png")]
    group = STREAM.localize(PromptGroup([1, 5], [], np.empty(0), images=theirs, gold=Sample([], [], images=theirs)), 1)
    assert group.images == group.gold.images == [IMAGE]
