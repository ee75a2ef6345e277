"""Parity over several unlike steps and a resume, for drawn runs. `--draws 0:300` runs those seeds; `--draws 17` one.

The seeds named here were chosen for what they draw. After a change to `draws.py`, they may have to be chosen again.
"""

import pprint
from dataclasses import replace

import pytest

from tests.support import step_faults
from tests.support.draws import draw
from tests.support.multi_step import check_draw

# GRPO with images, DPO under LoRA with several teachers, a cached teacher, and experts with a moving average.
CI_SEEDS = "64,58,92,16"


def test_a_drawn_run_equals_one_process(bench, seed):
    drawn = draw(seed)
    print(f"To run it alone: pytest tests/parallel/test_draws.py --draws {seed}")  # shown if it fails
    pprint.pp(drawn, width=120, compact=True)
    check_draw(drawn, bench)


@pytest.mark.parametrize(
    ("fault", "finding_seed"),
    [
        (step_faults.stale_hooks, 226),
        (step_faults.stale_expert_gradients, 202),
        (step_faults.forgotten_update_count, 123),
    ],
)
def test_a_draw_finds_a_fault_that_one_step_would_not_show(bench, pytestconfig, fault, finding_seed):
    if pytestconfig.getoption("--draws"):
        pytest.skip("only the seeds of --draws were asked for")
    drawn = draw(finding_seed)
    # Two of the faults lie in ZeRO-1's buffers, and need ranks with samples of their own.
    legs = tuple(replace(leg, settings=leg.settings | {"parallel.zero": 1, "parallel.cp": 1}) for leg in drawn.legs)
    with pytest.raises(AssertionError, match="that of one process"):
        check_draw(replace(drawn, legs=legs), bench, fault)
