"""A stand-in for CUDA graphs on the CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stillhouse.core.inference import graphs
from stillhouse.kernels.experts import matmul_torch


class Recorder(TorchDispatchMode):
    """Records operations, and replays them on the very same tensors and Python values, as a graph does."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.has_just_run = True  # a real capture runs nothing, so this one's run counts as the first replay

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        assert function not in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default), "a sync"
        result = function(*arguments, **keywords or {})
        self.calls.append((function, arguments, keywords or {}, result))
        return result

    def replay(self):
        for function, arguments, keywords, result in () if self.has_just_run else self.calls:
            fresh = function(*arguments, **keywords)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        self.has_just_run = False


def multiply_without_the_host(x, matrices, ends, bias=None, bias_start=0):
    """Stands in for the Triton grouped matmul, since its twin loops over the experts on the host."""
    experts = torch.searchsorted(ends, torch.arange(len(x), dtype=ends.dtype), right=True)
    out = (x[:, None] @ matrices[experts])[:, 0]
    if bias is not None:
        out[:, bias_start : bias_start + bias.shape[1]] += bias[experts]
    return out


def record_instead_of_capturing(patch):
    """Returns the list that each capture is added to."""
    captures = []

    def capture(self, work):
        with Recorder() as recorder:
            captures.append(work())
        return graphs.CapturedGraph(recorder.replay, captures[-1])

    patch.setattr(matmul_torch, "multiply", multiply_without_the_host)
    patch.setattr(graphs, "GRAPHED_DEVICES", ("cpu",))
    patch.setattr(graphs.CudaGraphRunner, "_capture", capture)
    return captures
