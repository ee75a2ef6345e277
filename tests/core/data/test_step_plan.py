"""Finding shared prefixes, and planning a step by its distinct tokens."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillhouse.core.data.step_plan import TARGETS_PER_TOKEN, Budget, plan_step
from stillhouse.core.data.trie import Trie
from stillhouse.core.model.batch import Image

# 256 and 257 differ from 0 and 1 only in their second byte.
SEQUENCES = st.lists(st.lists(st.sampled_from([0, 1, 256, 257]), max_size=9), min_size=1, max_size=14)


def trie_of(sequences):
    return Trie.of([np.array(ids, np.int64) for ids in sequences], [()] * len(sequences))


def distinct(sequences):
    return len({tuple(ids[: place + 1]) for ids in sequences for place in range(len(ids))})


def planned(sequences, ranks=1, budget=Budget(10**6), samples_per_row=1, targets=None):  # noqa: B008
    lengths = np.array(list(map(len, sequences)))
    targets = np.ones_like(lengths) if targets is None else np.array(targets)
    return plan_step(trie_of(sequences), lengths, targets, samples_per_row, ranks, budget)


def groups(count, size, prompt, answer, system=0):
    """In a shuffled order, with each one's group."""
    rng = random.Random(0)
    opening = [7] * system
    prompts = [[*opening, 100 + group, *[3] * (prompt - 1)] for group in range(count)]
    samples = [
        (group, [*ids, number, *[4] * rng.randrange(answer)])
        for group, ids in enumerate(prompts)
        for number in range(size)
    ]
    rng.shuffle(samples)
    return zip(*samples, strict=True)


@given(SEQUENCES, st.integers(1, 4), st.integers(1, 30), st.sampled_from([1, 2]))
def test_a_plan_has_each_sample_once_and_counts_the_distinct_tokens(sequences, ranks, budget, samples_per_row):
    sequences = sequences[: len(sequences) // samples_per_row * samples_per_row] or [[1], [1]]
    plan = planned(sequences, ranks, Budget(budget), samples_per_row)
    assert sorted(index for share in plan.shares for index in share) == list(range(len(sequences)))
    for share, micro_batches in zip(plan.shares, plan.micro_batches, strict=True):
        assert sorted(share) == sorted(index for members in micro_batches for index in members)
        assert {index // samples_per_row * samples_per_row for index in share} <= set(share)
        for members in micro_batches:
            own = [sequences[index] for index in members]
            computed = plan.computed_tokens[members].sum()
            assert computed == (distinct(own) if plan.trie.shared.any() else sum(map(len, own)))
            assert computed <= max(budget, *map(len, sequences))
            if samples_per_row == 2 and not plan.splits_a_row:
                assert [index + 1 for index in members[::2]] == members[1::2]


@pytest.mark.parametrize("system", [0, 300])
def test_a_group_goes_to_one_rank_and_one_micro_batch(system):
    group_of, sequences = groups(12, 8, prompt=200, answer=30, system=system)
    plan = planned(sequences, ranks=3, budget=Budget(800 + system))
    in_each = [{group_of[index] for index in members} for own in plan.micro_batches for members in own]
    assert sorted(map(len, in_each)) == [2] * 6
    loads = [plan.computed_tokens[share].sum() for share in plan.shares]
    assert max(loads) < 1.05 * min(loads)


def test_one_group_is_split_where_ranks_would_be_idle():
    _, sequences = groups(1, 8, prompt=20, answer=100)
    assert all(planned(sequences, ranks=4).shares)


def test_two_long_prompts_are_not_both_on_both_ranks():
    sequences = [[prompt] * 500 + [number] * (20 + 3 * prompt) for number in range(10, 26) for prompt in (1, 2)]
    assert planned(sequences, ranks=2).computed_tokens.sum() == distinct(sequences)


def test_only_a_long_prefix_lets_a_tree_outgrow_the_budget():
    def sizes(prompt):
        plan = planned(list(groups(1, 40, prompt, answer=100))[1], budget=Budget(300, tree_tokens=1000))
        return [plan.computed_tokens[members].sum() for members in plan.micro_batches[0]]

    assert max(sizes(10)) <= 300 and 900 < max(sizes(200)) <= 1000


def test_equal_samples_cost_one_until_their_targets_fill_the_head():
    (micro_batches,) = planned([[5] * 50] * 9, budget=Budget(20), targets=[50] * 9).micro_batches
    assert sorted(map(len, micro_batches)) == [1, TARGETS_PER_TOKEN, TARGETS_PER_TOKEN]


def test_a_prefix_that_saves_next_to_nothing_is_not_shared():
    assert not trie_of([[1, 2, number, *[0] * 200] for number in range(9)]).shared.any()


def test_images_and_ropes_part_sequences_with_equal_ids():
    ids = [np.array([1, 2, 60, 60, 3, 4])] * 3
    images = [[Image("", digest, 1, 2, start=2)] for digest in ("aa", "bb", "aa")]
    assert sorted(Trie.of(ids, images).shared) == [0, 2, 6]
    assert sorted(Trie.of(ids, [()] * 3, is_apart=[False, True, False]).shared) == [0, 0, 6]
