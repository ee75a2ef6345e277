"""What a DeltaNet mixer moves and holds on a GPU's path, at published widths."""

import pytest
import torch

from stillhouse.core.model.families.named_sizes import SIZES
from stillhouse.core.planning.activations import Activations
from stillhouse.tools.benchmarks.counts import deltanet_rows, meta_model, micro_batch_work, training_context
from stillhouse.tools.benchmarks.fit import _PeakTracker
from stillhouse.tools.benchmarks.op_counter import OpCounter


def one_layer(monkeypatch, **changes):
    monkeypatch.setitem(SIZES, "one-layer", SIZES["qwen3.5-2b"] | {"num_hidden_layers": 1} | changes)
    return meta_model("one-layer")


def test_the_convolution_and_the_decode_step_move_each_tensor_once(monkeypatch):
    model = one_layer(monkeypatch)
    rows = list(deltanet_rows("qwen3.5-2b", model, tokens=8192, rows=64))
    convolution, _, mixer, decode = rows
    qkv_bytes = 2 * 6144
    assert convolution["forward_bytes_per_token"] == pytest.approx(2 * qkv_bytes, rel=0.01)
    assert convolution["backward_bytes_per_token"] == pytest.approx(3 * qkv_bytes, rel=0.1)
    assert mixer["bytes_per_token"] < 290_000 and mixer["kernels"] < 40
    assert 2 < decode["state_moves"] < 2.2 and decode["kernels"] == 3
    assert [row["host_syncs"] for row in rows] == [0, 0, 0, 0]
    assert OpCounter().count(micro_batch_work(model, 300)).syncs == 0


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("heads", "dtype"), [(16, torch.bfloat16), (48, torch.bfloat16), (32, torch.float32)])
def test_the_planner_counts_what_the_mixer_holds(monkeypatch, heads, dtype, backward):
    model = one_layer(monkeypatch, linear_num_value_heads=heads)
    mixer = model.chunks[0].layers[0].mixer

    def kept_and_peak(tokens):
        context, tracker, kept = training_context(model, tokens), _PeakTracker(), []

        def work():
            with tracker, torch.set_grad_enabled(backward):
                projected = torch.empty(tokens, sum(mixer.local_widths), device="meta", dtype=dtype, requires_grad=True)
                out = mixer.mix(context, projected)
                kept.append(tracker._live)
                if backward:
                    torch.autograd.grad(out, projected, torch.empty_like(out))

        OpCounter().count(work)
        return torch.tensor([*kept, tracker.peak])

    kept, peak = ((kept_and_peak(256) - kept_and_peak(128)) / 128).tolist()  # the weights drop out
    layout = {"tp": 1, "sequence_parallel": False, "longest_document": 256, "keeps_scores": False}
    sizes = Activations(hidden=2048, element_bytes=dtype.itemsize, on_gpu=True, **layout)
    working = sizes.delta_net_working(mixer.spec, backward=backward)
    if backward:
        assert sum(sizes.delta_net(mixer.spec).values()) == pytest.approx(kept, rel=0.01)
    assert working == pytest.approx(peak - kept if backward else peak, rel=0.12)
