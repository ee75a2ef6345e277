"""Whole jobs on a fake GPU, which fail if a tensor lies in the wrong place. `--draws 0:300` runs those seeds.

The seeds named here were chosen for what they draw. After a change to the draws, they may have to be chosen again.
"""

import pprint

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from stillhouse.core.model.attention import rope
from stillhouse.parallel import groups, mesh
from tests.support.fake_gpu.jobs import draw_job, run_job
from tests.support.fake_gpu.rules import WrongDevice
from tests.support.fake_gpu.runtime import fake_gpu
from tests.support.ranks import run_ranks

# GRPO with a teacher's hidden states, Gemma 2 with a cached teacher, and a hybrid with images.
CI_SEEDS = "95,92,138"
CPU = torch.device("cpu")


def test_a_drawn_job_keeps_each_tensor_in_its_place(bench, seed):
    job = draw_job(seed)
    print(f"To run it alone: pytest tests/test_devices.py --draws {seed}")  # shown if it fails
    pprint.pp(job, width=120, compact=True)
    if job.is_quantized:
        pytest.importorskip("bitsandbytes")
    run_job(job, bench)


def _rope_on_the_host():
    build = rope._Rotary.__init__
    rope._Rotary.__init__ = lambda self, spec, device: build(self, spec, CPU)


def _no_copy_to_the_host():
    torch.Tensor.cpu = lambda tensor: tensor


def _connecting_on_the_host():
    mesh.connect_collectives = lambda group, device: groups.connect_collectives(group, CPU)


@pytest.mark.parametrize(
    ("fault", "finding_seed", "message"),
    [
        (_rope_on_the_host, 132, "aten.mul.Tensor got `other` .* on the host"),
        (_no_copy_to_the_host, 132, "numpy got a tensor on the device"),
        (_connecting_on_the_host, 41, "NCCL's allreduce got a tensor .* on the host"),
    ],
)
def test_a_job_finds_a_fault_that_the_cpu_forgives(bench, fault, finding_seed, message):
    with pytest.raises(AssertionError, match=message):
        run_job(draw_job(finding_seed), bench, fault)


class _HostTensorInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.ones(len(grad))


def _gradient(function, x):
    x = x.requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)[0]


# Each takes `x`, three floats on the device, and `i`, two indices on the host.
ALLOWED = {
    "a host scalar": lambda x, i: x * torch.tensor(2.0),
    "a host scalar first": lambda x, i: torch.tensor(2.0) - x,
    "a host scalar in where": lambda x, i: torch.where(x > 0, x, torch.tensor(0.0)),
    "a host scalar to fill with": lambda x, i: x.masked_fill(x > 0, torch.tensor(0.0)),
    "host indices": lambda x, i: x[i],
    "host indices to write at": lambda x, i: x.index_put_((i,), x[:2].clone()),
    "a list of indices": lambda x, i: x[[0, 2]],
    "a copy to the device": lambda x, i: x[:2].copy_(i),
    "a copy from the device": lambda x, i: x + torch.zeros(3).copy_(x).to(x),
    "numpy by way of the host": lambda x, i: x + torch.as_tensor(x.cpu().numpy(), device=x.device),
    "new tensors beside another": lambda x, i: x + x.new_tensor([1, 2, 3]) + F.one_hot(i.to(x.device), 3).sum(0),
    "the zeros of backward": lambda x, i: x + _gradient(lambda y: y[i].cumsum(0)[1:].cpu(), x.clone()),
    "the device's generator": lambda x, i: x.normal_(generator=torch.Generator(x.device)),
}
REFUSED = {
    "a host vector": lambda x, i: x + torch.ones(3),
    "a host vector of one": lambda x, i: x + torch.ones(1),
    "a host vector from numpy": lambda x, i: x + torch.from_numpy(np.ones(3)),
    "a host vector in backward": lambda x, i: _gradient(_HostTensorInBackward.apply, x),
    "writing to a host scalar": lambda x, i: torch.tensor(1.0).add_(x.sum()),
    "stacking a host scalar": lambda x, i: torch.stack([x.sum(), torch.tensor(1.0)]),
    "device indices into the host": lambda x, i: torch.ones(3)[i.to(x.device)],
    "host values to write": lambda x, i: x.index_put_((i,), torch.ones(2)),
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x.gather(0, i),
    "embedding": lambda x, i: F.embedding(i, x[:, None]),
    "a matmul": lambda x, i: x[None] @ torch.ones(3, 2),
    "numpy": lambda x, i: x.numpy(),
    "asarray": lambda x, i: np.asarray(x),
    "pinning the device's memory": lambda x, i: x.pin_memory(),
    "the host's generator": lambda x, i: x.normal_(generator=torch.Generator()),
}


def _refused_on(device):
    refused = set()
    for name, operation in (ALLOWED | REFUSED).items():
        try:
            result = operation(torch.ones(3, device=device), torch.tensor([0, 2]))
        except (WrongDevice, RuntimeError, TypeError):
            refused.add(name)
        else:
            assert name in REFUSED or result.is_cuda, name
    return refused


def _refused_on_the_fake_gpu():
    with fake_gpu() as device:
        return _refused_on(device)


def test_what_the_fake_gpu_refuses():
    assert run_ranks(1, _refused_on_the_fake_gpu) == [set(REFUSED)]


@pytest.mark.cuda
def test_a_real_gpu_refuses_the_same():
    assert _refused_on(torch.device("cuda")) == set(REFUSED)
