"""Seeded properties of the sample order and of packing."""

from collections import Counter
from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stillhouse.core.data.order import SampleOrder
from stillhouse.core.data.step_plan import first_fit, spread

SIZES = st.lists(st.integers(1, 12), min_size=1, max_size=4).map(tuple)
SEEDS = st.none() | st.integers(0, 2**32 - 1)
LENGTHS = st.lists(st.integers(1, 50), max_size=30).map(np.array)


def stream(order):
    return [sample for step in range(1, order.steps + 1) for sample in order.samples(step)]


@given(SIZES, st.integers(1, 9), SEEDS)
def test_each_epoch_holds_each_sample_once_at_any_batch_size(sizes, batch_size, seed):
    total = sum(sizes)
    order = SampleOrder(sizes, None, batch_size, 3 * total, seed)
    drawn = stream(order)
    assert [sorted(drawn[start : start + total]) for start in (0, total, 2 * total)] == [list(range(total))] * 3
    assert drawn == stream(replace(order, batch_size=1))
    assert drawn[:total] == stream(replace(order, total_rows=total))
    assert all(len(order.samples(step)) == batch_size for step in range(1, order.steps))


@given(SIZES, st.lists(st.floats(0.01, 10), min_size=4, max_size=4), SEEDS, st.integers(1, 5))
def test_a_mixture_keeps_its_shares_and_repeats_no_sample_early(sizes, weights, seed, epochs):
    weights = tuple(weights[: len(sizes)])
    counts = Counter(stream(SampleOrder(sizes, weights, 4, epochs * sum(sizes), seed)))
    assert set(counts) <= set(range(sum(sizes)))
    for source, (size, weight) in enumerate(zip(sizes, weights, strict=True)):
        own = [counts[sum(sizes[:source]) + index] for index in range(size)]
        assert max(own) - min(own) <= 1
        assert abs(sum(own) - epochs * sum(sizes) * weight / sum(weights)) <= len(sizes) / 2


def test_the_order_for_a_seed_never_changes():
    """Checkpoints store only the step, so a later release must draw the same samples."""
    expected = [int(n) for epoch in (0, 1) for n in np.random.RandomState([7, epoch]).permutation(6)]
    assert stream(SampleOrder((6,), None, 4, 12, 7)) == expected != stream(SampleOrder((6,), None, 4, 12, 8))


@given(LENGTHS, st.integers(0, 80))
def test_packs_hold_every_sample_whole_within_the_budget(lengths, budget):
    packs = first_fit(lengths, budget)
    totals = [lengths[members].sum() for members in packs]
    assert sorted(sample for members in packs for sample in members) == list(range(len(lengths)))
    assert all(total <= budget or len(members) == 1 for total, members in zip(totals, packs, strict=True))
    assert len(packs) < 2 or sum(sorted(totals)[:2]) > budget  # no two could have been one


@given(LENGTHS, st.integers(1, 8))
def test_ranks_differ_by_at_most_one_sample_of_tokens(lengths, ranks):
    shares = spread(range(len(lengths)), lengths, ranks)
    loads = [sum(lengths[sample] for sample in share) for share in shares]
    assert sorted(sample for share in shares for sample in share) == list(range(len(lengths)))
    assert max(loads) - min(loads) <= max(lengths, default=0)
