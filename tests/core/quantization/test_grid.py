"""The grid, its kernels, and GPTQ."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stillhouse.core.quantization.gptq import InputMoments, gptq
from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.int4.grid_torch import nearest_scale, round_to_grid
from tests.support.int4 import is_on_grid, through_q4_0

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def correlated(tokens, inputs=96):
    mixing = torch.randn(inputs, inputs, generator=torch.Generator().manual_seed(1)).double()
    return torch.randn(tokens, inputs).double() * 0.9 ** torch.arange(inputs) @ mixing


def moments_of(x, original=None):
    drift = None if original is None else ((original - x).T @ x)[None]
    return InputMoments(torch.tensor([float(len(x))]).double(), (x.T @ x)[None], drift)


@given(st.floats(-1000, 1000, width=32), st.integers(-8, 7))
def test_each_value_of_the_grid_is_exact_in_both_16_bit_formats(wanted, code):
    scale = nearest_scale(torch.tensor(wanted))
    assert scale != 0 and abs(scale - wanted) <= max(abs(wanted) / 32, 2**-24)
    for dtype in (torch.float16, torch.bfloat16):
        assert scale.to(dtype) == scale and (scale * code).to(dtype).float() == scale * code


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rounding_takes_the_nearest_code_and_leaves_pinned_values(backend, dtype):
    torch.manual_seed(0)
    scales = nearest_scale(torch.randn(2500) * 0.03)
    master = torch.randn(2500) * 5 * scales
    master[:20] = (torch.arange(20) - 10.5) * scales[:20]  # ties, and values beyond both ends
    scales[30::7] = 0
    before = torch.randn(2500).to(dtype)
    with np.errstate(divide="ignore", invalid="ignore"):
        expected = np.rint(master.numpy() / scales.numpy()).clip(-8, 7) * scales.numpy()
    rounded = before.to(DEVICE, copy=True)
    select_twin("int4.grid", backend, DEVICE).round_to_grid(master.to(DEVICE), scales.to(DEVICE).bfloat16(), rounded)
    assert torch.equal(rounded.cpu().float(), torch.where(scales == 0, before.float(), torch.from_numpy(expected)))


def test_gptq_is_far_nearer_than_plain_rounding_on_other_inputs_of_the_same_kind():
    torch.manual_seed(0)
    matrix, held_out = torch.randn(40, 96), correlated(500).float()
    grid = gptq(matrix[None], moments_of(correlated(8000)))
    errors = [(held_out @ (rounded - matrix).T).square().sum() for rounded in (grid.rounded[0], through_q4_0(matrix))]
    assert errors[0] < 0.2 * errors[1]
    assert is_on_grid(grid.rounded)
    assert ((grid.scales == 0).unflatten(2, (-1, 32)).sum(3) == 1).all()

    from_masters = torch.where(grid.scales == 0, grid.rounded, 99.0).flatten()
    round_to_grid(grid.master.flatten(), grid.scales.flatten().bfloat16(), from_masters)
    assert torch.equal(from_masters, grid.rounded.flatten())


def test_a_projection_makes_up_for_the_error_in_its_inputs():
    torch.manual_seed(0)
    matrix, original = torch.randn(40, 96), correlated(4000)
    x = original * 0.8
    rounded = (gptq(matrix[None], moments).rounded[0].double() for moments in (moments_of(x, original), moments_of(x)))
    with_drift, without = ((x @ each.T - original @ matrix.double().T).square().sum() for each in rounded)
    assert with_drift < 0.1 * without


@pytest.mark.parametrize("tokens", [0, 1, 3])
def test_few_tokens_or_none_are_no_worse_than_plain_rounding(tokens):
    torch.manual_seed(0)
    matrix = torch.randn(200, 96)
    matrix[0, :32] = 0
    rounded = gptq(matrix[None], moments_of(torch.randn(tokens, 96).double())).rounded[0]
    assert is_on_grid(rounded)
    assert (rounded - matrix).square().sum() < 1.05 * (through_q4_0(matrix) - matrix).square().sum()


def test_weights_on_the_grid_stay_and_a_batch_equals_its_matrices_alone():
    torch.manual_seed(0)
    matrices, moments = torch.randn(2, 8, 96), [moments_of(correlated(300)), moments_of(torch.randn(50, 96).double())]
    both = InputMoments(*(torch.cat(parts) for parts in zip(*(each[:2] for each in moments), strict=True)))
    rounded = gptq(matrices, both).rounded
    assert torch.equal(rounded, torch.cat([gptq(matrices[[index]], moments[index]).rounded for index in range(2)]))
    assert torch.equal(gptq(rounded.flip(0), both).rounded, rounded.flip(0))
