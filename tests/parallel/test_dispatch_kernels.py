"""Dispatch between ranks through the Triton kernels, against a float64 formula."""

import pytest
import torch

from stillhouse.kernels import backends
from stillhouse.parallel.dispatch import plan_dispatch
from stillhouse.parallel.mesh import open_mesh
from tests.support.heads import interpreted
from tests.support.ranks import run_ranks

EXPERTS = 4


def _found_and_expected(method, ep, tokens, lowest_expert):
    """Expert e multiplies its rows by e + 1."""
    torch.manual_seed(ep.index)
    chosen = lowest_expert + torch.rand(tokens, EXPERTS - lowest_expert).argsort(1)[:, :3]
    x = torch.randn(tokens, 6, requires_grad=True)
    weights = torch.rand(chosen.shape, requires_grad=True)
    grad = torch.randn(tokens, 6)

    plan = plan_dispatch(method, chosen, weights, EXPERTS, ep, waves=2)
    with plan.sending(x):
        for wave, ends in enumerate(plan.ends):
            rows = plan.receive(wave, x)
            experts = ep.share(EXPERTS).start + torch.bucketize(torch.arange(len(rows)), ends.long(), right=True)
            plan.send_back(wave, rows * (experts[:, None] + 1))
        found = plan.combine()
    expected = (x.double() * (weights.double() * (chosen + 1)).sum(1, keepdim=True)).float()
    return [(out.detach(), *torch.autograd.grad(out, (x, weights), grad)) for out in (found, expected)]


def _dispatch_on_a_rank():
    with open_mesh(torch.device("cpu"), ep=2) as mesh, pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "auto_backend", lambda device: "triton")
        # Ranks have unlike numbers of tokens. From expert 3 on, one rank and one wave get no rows.
        cases = [(method, lowest) for method in ("alltoall", "allgather") for lowest in (0, 3)]
        return [_found_and_expected(method, mesh.ep, 1 + 4 * mesh.rank, lowest) for method, lowest in cases]


@interpreted
def test_each_token_gets_its_experts_results_and_gradients():
    for by_case in run_ranks(2, _dispatch_on_a_rank):
        for found, expected in by_case:
            torch.testing.assert_close(found, expected)
