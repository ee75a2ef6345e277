"""Samples that share prefixes are computed as trees, and give the gradients of the separate samples."""

import pytest

from tests.support.families import cases
from tests.support.runs import metric_rows
from tests.support.tiny import tree_rows

FAMILIES = sorted(name for name, case in cases().items() if case.shipped)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(bench, family):
    run = bench.check_parity(
        {"model.path": bench.zoo(family), "train.micro_batch_tokens": 45}, rows=tree_rows(), tolerance=1e-4
    )
    (row,) = metric_rows(run)
    assert row["computed_tokens"] < 0.5 * row["tokens"]
