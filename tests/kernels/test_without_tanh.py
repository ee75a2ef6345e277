"""The twins that avoid `tanh`, against it in float64, from tiny inputs to those far beyond saturation."""

import torch
import torch.nn.functional as F

from stillhouse.kernels.head.passes_torch import apply_cap
from stillhouse.kernels.layer import gate_torch

MAGNITUDES = torch.logspace(-6, 6, 97)
INPUTS = torch.cat([-MAGNITUDES, torch.zeros(1), MAGNITUDES])


def test_the_soft_cap_keeps_its_relative_precision_and_the_blanked_columns():
    expected = 30 * torch.tanh(INPUTS.double() / 30)
    torch.testing.assert_close(apply_cap(INPUTS, 30.0).double(), expected, rtol=5e-7, atol=0)
    assert apply_cap(torch.tensor([-torch.inf, torch.inf]), 30.0).tolist() == [-torch.inf, 30.0]


def test_a_logit_is_capped_to_the_same_bits_wherever_it_lies():
    """A picked logit is capped apart from its row, and then compared with the row's maximum."""
    one_by_one = torch.cat([apply_cap(logit, 30.0) for logit in INPUTS.split(1)])
    assert torch.equal(one_by_one, apply_cap(INPUTS, 30.0))


def test_gelu_and_its_derivative():
    gate = INPUTS.double().requires_grad_()
    expected = F.gelu(gate, approximate="tanh")
    (derivative,) = torch.autograd.grad(expected.sum(), gate)
    gate_up = torch.stack([INPUTS, torch.ones_like(INPUTS)], 1)
    out, saved = gate_torch.forward(gate_up, "gelu_tanh", needs_grad=True)
    grad = gate_torch.backward(torch.ones_like(out), saved, "gelu_tanh")
    torch.testing.assert_close(out[:, 0].double(), expected.detach(), rtol=1e-6, atol=1e-7)
    torch.testing.assert_close(grad[:, 0].double(), derivative, rtol=1e-6, atol=3e-6)
