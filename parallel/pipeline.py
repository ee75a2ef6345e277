"""Runs one pipeline stage's list of actions, which `schedule.py` makes.

A stage sends the residual stream to the next one, and its gradient to the one before. Transfers are asynchronous: a
stage waits for a tensor only when it starts the pass that needs it.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from stillhouse.parallel.groups import Group
from stillhouse.parallel.schedule import Action, Pass

SENDS_IN_FLIGHT = 2  # each holds on to its tensor


class _Send(NamedTuple):
    transfer: Any
    tensor: Tensor  # must live until the transfer has been waited for


def run_pipeline(
    actions: Sequence[Action],
    group: Group,
    run: Callable[[Pass, Tensor | None], Tensor | None],
    make_buffer: Callable[[Pass], Tensor],
) -> None:
    """Takes this rank through its `actions`. Every rank of the pipeline-parallel `group` must call this.

    `run` computes a pass. It gets what the pass before it returned, on whichever stage, and returns what the next one
    needs, if there is one. `make_buffer` gives an empty tensor to receive a pass's input in. Every stage knows the
    micro-batches' lengths, so no shapes are sent.
    """
    inputs: dict[Pass, Tensor] = {}  # by the pass that takes them, which may be another stage's
    receives: dict[Pass, Any] = {}
    sends: deque[_Send] = deque()
    for kind, work, peer in actions:
        if kind == "receive":
            inputs[work] = make_buffer(work)
            receives[work] = dist.irecv(inputs[work], src=group.ranks[peer], group=group.handle)
        elif kind == "send":
            tensor = inputs.pop(work).contiguous()
            transfer = dist.isend(tensor, dst=group.ranks[peer], group=group.handle)
            sends.append(_Send(transfer, tensor))
            if len(sends) > SENDS_IN_FLIGHT:
                sends.popleft().transfer.wait()
        else:
            if work in receives:
                receives.pop(work).wait()
            result = run(work, inputs.pop(work, None))
            if result is not None:
                inputs[work.feeds()] = result
    for send in sends:
        send.transfer.wait()
