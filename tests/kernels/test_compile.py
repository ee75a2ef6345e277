import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]
SOURCES = "".join(path.read_text() for path in (ROOT / "kernels").rglob("*.py"))
# For one program. Consumer Ampere has the least of the GPUs that sm_80 serves.
SHARED_BYTES = {"sm_80": 99 * 1024, "sm_90": 227 * 1024, "gfx942": 64 * 1024}


def without_interpreter(*arguments):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    return subprocess.run([sys.executable, *arguments], env=environment, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_every_kernel_compiles_and_no_new_length_compiles_it_again(target):
    done = without_interpreter("-m", "tests.kernels.compile_kernels", target)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert {row["kernel"] for row in results} == set(re.findall(r"def (\w+_kernel)\(", SOURCES))
    assert all(row["bytes"] > 0 for row in results)
    assert [row for row in results if row["is_late"]] == []
    assert [row for row in results if row["shared"] > SHARED_BYTES[target]] == []
    assert [row for row in results if row["kernel"].startswith("rule_") and row["has_wgmma"]] == [], "see rule_triton"
    if target != "gfx942":
        assert [row for row in results if row["stack"] or row["local"]] == [], "registers spill"


def test_triton_on_the_cpu_is_an_error_not_a_fallback():
    code = (
        "import torch, stillhouse.kernels.losses as l; l.linear_topk(torch.eye(2), torch.eye(2), 1, backend='triton')"
    )
    assert "TRITON_INTERPRET" in without_interpreter("-c", code).stderr
