import json
import os
from pathlib import Path

import pytest

from stillhouse.core.checkpoint.index import saved_steps
from tests.support.checkpoints import SETTINGS, rewound
from tests.support.runs import Workbench, assert_same_weights


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, zoo):
    return Workbench(tmp_path_factory.mktemp("unbroken"), zoo).train(SETTINGS)


def test_keep_last(bench):
    assert saved_steps(bench.train(SETTINGS | {"train.keep_last": 2}) / "checkpoints") == [4, 6]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["shard-00000.safetensors", "index.json", "tokenizer.json"])
@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda path: os.truncate(path, 20)])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(bench, unbroken, caplog, name, damage):
    cut = rewound(unbroken, bench.folder / "cut", 4)
    damage(cut / "checkpoints/step-4" / name)
    bench.train(SETTINGS | {"run.dir": cut})
    assert f"step-4/{name} is" in caplog.text and f"Resuming from {cut}/checkpoints/step-2" in caplog.text
    assert (cut / "checkpoints/damaged-step-4-1").is_dir()
    assert_same_weights(cut / "final", unbroken / "final")


def test_damage_that_another_rank_finds(bench):
    unbroken = bench.train(SETTINGS, 2)
    for shard in (0, 1):
        cut = rewound(unbroken, bench.folder / f"cut-{shard}", 4)
        flip_a_bit(cut / f"checkpoints/step-4/shard-0000{shard}.safetensors")
        assert_same_weights(bench.train(SETTINGS | {"run.dir": cut}, 2) / "final", unbroken / "final")


def test_with_no_whole_checkpoint_the_run_does_not_start_over(bench, unbroken):
    cut = rewound(unbroken, bench.folder / "cut", 2)
    flip_a_bit(cut / "checkpoints/step-2/shard-00000.safetensors")
    assert "No checkpoint can be resumed" in bench.refused(SETTINGS | {"run.dir": cut})
    assert saved_steps(cut / "checkpoints") == [2]


def test_a_later_format_is_refused_not_set_aside(bench, unbroken):
    cut = rewound(unbroken, bench.folder / "cut", 4)
    index = cut / "checkpoints/step-4/index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"version": 99}))
    assert "version 99" in bench.refused(SETTINGS | {"run.dir": cut})
