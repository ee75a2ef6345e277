from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from stillhouse.core.checkpoint.hf.folders import Folder
from stillhouse.core.checkpoint.hf.models import open_model
from stillhouse.core.model.families import read_spec
from stillhouse.core.model.families.named_sizes import SIZES
from stillhouse.core.model.layout import share_heads, split_layers
from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import open_mesh
from tests.support.ranks import run_ranks
from tests.support.runs import refusal, train_file


@pytest.fixture
def spec(zoo):
    return open_model(str(zoo()), None, "model.path").spec


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (15, 5), (8, 1), (4, 4)])
def test_every_query_head_is_held_once_beside_its_kv_head(spec, heads, kv_heads):
    attention = replace(spec.layer_specs[0].mixer, heads=heads, kv_heads=kv_heads)
    for tp in range(1, heads + 1):
        shares = [share_heads(attention, Group(tuple(range(tp)), index)) for index in range(tp)]
        assert [head for share in shares for head in share.queries] == list(range(heads))
        assert all({head * kv_heads // heads for head in share.queries} == set(share.kv) != set() for share in shares)


def test_stages_are_balanced_with_the_head_counted():
    smollm2 = read_spec(SIZES["smollm2-135m"], "the test")
    assert [len(stage) for stage in split_layers(smollm2, 2)] == [19, 11]  # the head costs 8 layers
    assert [len(stage) for stage in split_layers(smollm2, 4)] == [9, 9, 10, 2]
    assert [len(stage) for stage in split_layers(smollm2, 4, first=4, last=6)] == [4, 10, 10, 6]
    assert "do not divide" in refusal(split_layers, smollm2, 2, 4, 6)
    assert "do not divide" in refusal(split_layers, smollm2, 4, 15, 15)


def _groups():
    with open_mesh(torch.device("cpu"), tp=2, pp=2) as mesh:
        groups = mesh.tp, mesh.dp, mesh.pp, mesh.pipeline_ends
        assert all(tuple(dist.get_process_group_ranks(group.handle)) == group.ranks for group in groups)
        return [group.ranks for group in groups]


def test_tensor_parallelism_is_innermost():
    assert run_ranks(8, _groups)[5] == [(4, 5), (5, 7), (1, 5), (1, 5)]


def _refusal_before_weights(path):
    Folder.tensors = None
    return refusal(train_file, path)


@pytest.mark.parametrize(
    ("world", "parallel", "reason", "nearest"),
    [
        (3, {"tp": 2}, "does not divide the world size of 3", "parallel.tp=3 parallel.pp=1"),
        (1, {"pp": 2}, "world size of 1", "--nproc-per-node 2"),
        (4, {"tp": 4}, "only 3 attention heads", "parallel.tp=2 parallel.pp=1 (dp=2)"),
        (5, {"pp": 5}, "only 4 layers", "parallel.tp=1 parallel.pp=1 (dp=5)"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused_on_every_rank(bench, world, parallel, reason, nearest):
    path = bench.config({"model.path": bench.zoo("gpt2"), "parallel": parallel})
    assert all(reason in message and nearest in message for message in run_ranks(world, _refusal_before_weights, path))
