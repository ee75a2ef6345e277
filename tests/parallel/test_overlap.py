"""Transfers run beside the matmuls that do not need them: the order in which one step starts and awaits them."""

import pytest
import torch

from stillhouse.core.checkpoint.hf.models import open_model
from stillhouse.core.checkpoint.hf.pretrained import load_weights
from stillhouse.core.model.batch import MicroBatch, pack_documents
from stillhouse.core.model.passes import forward_backward
from stillhouse.core.model.transformer import Transformer, shard_weights
from stillhouse.parallel.mesh import open_mesh
from stillhouse.parallel.zero.buffers import GradientBuffers
from tests.support.ranks import run_ranks
from tests.support.traffic import overlaps, record_traffic

TOKENS = 14  # no weight has a side of this length
LAYERS = 3
MATMULS_PER_LAYER = 4  # in forward, and over twice as many in backward


def _record_step(folder, micro_batches, dtype=torch.float32, zero=1, **degrees):
    source = open_model(str(folder), None, "model.path")
    with open_mesh(torch.device("cpu"), **degrees) as mesh:
        model = Transformer(source.spec, mesh, dtype, is_trainable=lambda name: True)
        shard_weights(model, zero)
        buffers = GradientBuffers(model.weights, mesh, dtype)
        load_weights(model, source.weights())
        ids = torch.arange(TOKENS)
        batches = [MicroBatch([0], pack_documents([TOKENS], mesh), ids, target_rows=ids)] * micro_batches
        with record_traffic(matmuls=True) as events:
            buffers.begin_pass()
            forward_backward(model, buffers, batches, lambda index, hidden, grad: grad.fill_(1))
    return events


def _record_steps(folder):
    return {
        "sequence parallel": _record_step(folder, 1, tp=2),
        "tensor parallel": _record_step(folder, 1, tp=2, sequence_parallel=False),
        "zero 3": _record_step(folder, 2, torch.bfloat16, zero=3),
    }


@pytest.fixture(scope="module")
def records(zoo):
    return run_ranks(2, _record_steps, zoo("mistral", num_hidden_layers=LAYERS))[0]


def _matmuls_beside(events, group, kind):
    """For each asynchronous transfer of that kind: the operands' shapes of each matmul before its wait."""
    return [
        [event.detail for event in beside if event.kind == "matmul"]
        for start, beside in overlaps(events)
        if (start.group.name, start.kind) == (group, kind)
    ]


def _is_weight_gradient(shapes):
    (_, summed_over), _ = shapes
    return summed_over == TOKENS


def test_the_input_is_gathered_again_beside_the_matmul_for_its_gradient(records):
    beside = _matmuls_beside(records["sequence parallel"], "tp", "all_gather")
    assert [list(map(_is_weight_gradient, matmuls)) for matmuls in beside] == [[False]] * 2 * LAYERS


@pytest.mark.parametrize(
    ("layout", "kind"), [("sequence parallel", "reduce_scatter"), ("tensor parallel", "all_reduce")]
)
def test_the_inputs_gradient_is_summed_beside_the_matmul_for_the_weights(records, layout, kind):
    beside = _matmuls_beside(records[layout], "tp", kind)
    assert [list(map(_is_weight_gradient, matmuls)) for matmuls in beside] == [[True]] * 2 * LAYERS


def _has_a_layer_beside(events, kind):
    return [len(matmuls) >= MATMULS_PER_LAYER for matmuls in _matmuls_beside(events, "dp", kind)]


def test_zero_3_gathers_each_unit_beside_the_one_before(records):
    # Only layers have matmuls here. So the embedding, the first layer and, in backward, the last have none before them.
    forward = [False, False, *[True] * LAYERS]
    backward = [False, *[True] * (LAYERS - 1)]  # the head is still there, and the embedding is not needed
    assert _has_a_layer_beside(records["zero 3"], "all_gather") == 2 * (forward + backward)


def test_zero_3_reduces_each_gradient_in_fp32_beside_the_unit_below(records):
    events = records["zero 3"]
    backward = [*[True] * LAYERS, False, False]  # no layer lies below the first, or below the embedding
    assert _has_a_layer_beside(events, "reduce_scatter") == 2 * backward
    dtypes = {(event.kind, event.dtype) for event in events if event.dtype}
    assert dtypes == {("all_gather", "torch.bfloat16"), ("reduce_scatter", "torch.float32")}
