import sys
from types import SimpleNamespace

import pytest
import torch

from stillhouse.core.model.memory.quantize import import_quantizer
from tests.support.models import build_model
from tests.support.ranks import run_ranks
from tests.support.runs import metric_rows, stored


def _kernels_fetched_by_the_import():
    fetched = []
    kernels = sys.modules["kernels"] = SimpleNamespace(get_kernel=lambda name, **options: fetched.append(name))
    assert "bitsandbytes" not in sys.modules
    import_quantizer()
    assert sys.modules["kernels"] is kernels
    return fetched


def test_importing_bitsandbytes_fetches_no_code_from_the_hub():
    """By itself, it does so on a CPU with AVX-512's bf16."""
    assert run_ranks(1, _kernels_fetched_by_the_import) == [[]]


def test_each_expert_is_rounded_as_bitsandbytes_rounds_it_alone(zoo):
    """Each has 13 × 24 values, which is no multiple of a block."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    tensors = stored(zoo("qwen3_moe"))
    model = build_model(zoo("qwen3_moe"), is_trainable=lambda name: False, quantized=True)
    experts = [view for weight in model.weights if weight.is_expert for view in weight.views(weight.read())]
    assert len(experts) == 3 * 4 * 3
    for box, values in experts:
        expected = dequantize_4bit(*quantize_4bit(tensors[box.name].view(1, -1), blocksize=64, quant_type="nf4"))
        torch.testing.assert_close(values.flatten(), expected.flatten())


def test_four_bit_experts_are_the_same_at_any_ep(bench):
    settings = {"model.path": bench.zoo("qwen3_moe"), "model.quantize": "nf4", "model.lora.rank": 2}
    (alone,) = metric_rows(bench.train(settings))
    (shared,) = metric_rows(bench.train(settings | {"parallel.ep": 2}, world=2))
    for name in ("loss", "grad_norm"):
        assert shared[name] == pytest.approx(alone[name], rel=1e-5)
