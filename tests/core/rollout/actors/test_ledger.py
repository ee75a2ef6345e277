from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from stillhouse.core.data.order import SampleOrder
from stillhouse.core.inference.groups import PromptGroup
from stillhouse.core.model.batch import Image
from stillhouse.core.rollout.actors.ledger import PromptStream

IMAGE = Image("/learner/cat.png", digest="ab", height=1, width=1)
DATASET = SimpleNamespace(prompt=lambda row: SimpleNamespace(ids=[row, 5], images=[IMAGE]), images=lambda row: [IMAGE])
STREAM = PromptStream(DATASET, SampleOrder((3,), None, 2, total_rows=7, seed=None), "rows", range(1, 5))


def test_an_id_is_a_position_only_if_the_prompt_is_there():
    assert STREAM.position_of("4", [1, 5]) == 4
    assert [STREAM.position_of(identity, [1, 5]) for identity in ("3", "a", "-2", 4, None, "4" * 40)] == [None] * 6


def test_a_checkpoints_prompts_hold_only_at_its_place_in_the_same_data():
    state = STREAM.state_after(2, [[0, 3], [4, 5]])
    assert list(STREAM.wanted_after(2, state)) == [3, 5, 6]
    assert (
        list(STREAM.wanted_after(2, {})) == list(replace(STREAM, fingerprint="x").wanted_after(2, state)) == [4, 5, 6]
    )
    assert list(STREAM.wanted_after(3, state)) == [6]


def test_an_actors_images_are_read_from_the_learners_paths():
    theirs = [replace(IMAGE, path="/actor/cat.png")]
    group = STREAM.with_local_images(PromptGroup([1, 5], [], np.empty(0), images=theirs, gold_images=theirs), 1)
    assert group.images == group.gold_images == [IMAGE]
