"""Optimizer functions as a user writes them, good ones and faulty ones."""

from collections import deque

import torch
import torch.distributed as dist


class Awkward(torch.optim.Optimizer):
    """Its update needs whole matrices, and depends on state of every kind that a checkpoint must keep."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 4.0})
        self.calls = 0

    def step(self):
        self.calls += 1
        self.state["total"] = self.state.get("total", 0.0) + 0.5
        for group in self.param_groups:
            group["k"] = group.get("k", 0) + 1
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state["count"] = torch.tensor(0, dtype=torch.int16)
                    state["nested"] = {1: (torch.zeros(parameter.shape[-1], dtype=torch.float64), "text", None)}
                    state["last"] = deque(maxlen=2)
                    state["odd"] = [torch.empty(0, 3), float("inf"), torch.ones(2, 3).T]
                assert state["count"].dtype == torch.int16 and state["nested"][1][1:] == ("text", None)
                assert state["odd"][0].shape == (0, 3) and state["odd"][1] == float("inf")
                state["count"] += 1
                state["last"].append(parameter.grad)  # not a copy
                columns = state["nested"][1][0].add_(parameter.grad.reshape(-1, parameter.shape[-1]).square().sum(0))
                update = sum(state["last"]) / (columns.sqrt().float() + 1e-2)
                steps = self.calls + group["k"] + self.state["total"] + int(state["count"])
                parameter.data = parameter.data - group["lr"] * update * steps / 10


def awkward(tensors):
    assert tensors and all(tensor.dtype == torch.float32 for tensor in tensors.values())
    fast = [tensor for name, tensor in tensors.items() if "mlp" in name]
    slow = [tensor for name, tensor in tensors.items() if "mlp" not in name]
    return Awkward([{"params": fast}, {"params": slow, "lr": 1.0}])


class Chained(torch.optim.Optimizer):
    def __init__(self, optimizers):
        self.optimizers = optimizers
        self.param_groups = [group for optimizer in optimizers for group in optimizer.param_groups]

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


def chained(tensors):
    matrices = [tensor for tensor in tensors.values() if tensor.ndim == 2]
    others = [tensor for tensor in tensors.values() if tensor.ndim != 2]
    kinds = [(torch.optim.Adafactor, matrices), (torch.optim.RMSprop, others)]
    return Chained([kind(members, lr=0.01) for kind, members in kinds if members])


def adafactor(tensors):
    return torch.optim.Adafactor(tensors.items())


def _on_last_rank():
    return dist.get_rank() == dist.get_world_size() - 1


def raises(tensors):
    return 1 / 0 if _on_last_rank() else adafactor(tensors)


def returns_nothing(tensors):
    return None if _on_last_rank() else adafactor(tensors)


def leaves_out(tensors):
    return torch.optim.SGD(list(tensors.values())[_on_last_rank() :])


def copies(tensors):
    return torch.optim.SGD(tensor.detach().clone() if _on_last_rank() else tensor for tensor in tensors.values())


def needs_closure(tensors):
    return torch.optim.LBFGS(tensors.values()) if _on_last_rank() else adafactor(tensors)


def has_no_rate(tensors):
    return torch.optim.SGD([{"params": list(tensors.values()), "lr": None if _on_last_rank() else 1.0}])


def fails_in_step(tensors):
    return torch.optim.SparseAdam(tensors.values()) if _on_last_rank() else adafactor(tensors)


def keeps_an_object(tensors):
    optimizer = torch.optim.SGD(tensors.values(), momentum=0.9)
    optimizer.state["projector"] = object()
    return optimizer
