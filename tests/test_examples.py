"""Every script in configs/examples runs as it is written, on tiny models, and its student learns."""

import runpy
import sys
from pathlib import Path

import pytest

from tests.support.oracle import load_reference, reference_loss
from tests.support.runs import KEPT_RANKS, assert_same_weights
from tests.support.tiny import token_rows

EXAMPLES = Path(__file__).parents[1] / "configs/examples"
PAGE_LINES = 60


def run_script(script, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [str(word) for word in (script, *arguments)])
        runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda script: script.stem)
def test_the_student_nears_its_teacher_on_one_rank_and_on_two(script, bench, zoo, tmp_path):
    """A script takes a student, a teacher and data, with `--steps`, `--lr` and `--output`."""
    rows = token_rows()
    arguments = script, zoo(), zoo(seed=1), bench.file(rows), "--steps", 4, "--lr", 1e-3, "--output"
    run_script(*arguments, tmp_path / "one")
    KEPT_RANKS.run(2, run_script, *arguments, tmp_path / "two")

    teacher = load_reference(zoo(seed=1))
    before, after = (reference_loss(load_reference(path), rows, teacher=teacher) for path in (zoo(), tmp_path / "one"))
    assert after < 0.95 * before
    assert_same_weights(tmp_path / "one", tmp_path / "two", atol=2e-4)  # a step moves a weight by 1e-3
    assert len(script.read_text().splitlines()) <= PAGE_LINES
