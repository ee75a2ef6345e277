"""Runs one rank's list of pipeline actions."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from stillhouse.parallel.mesh import Group
from stillhouse.parallel.schedule import Action, Pass

SENDS_IN_FLIGHT = 2  # a sent tensor is held until its transfer has been waited for


def run_pipeline(
    actions: Sequence[Action],
    group: Group,
    run: Callable[[Pass, Tensor | None], Tensor | None],
    make_buffer: Callable[[Pass], Tensor],
) -> None:
    """`run` gets what the previous pass returned, and returns what the next one needs, if there is one.

    Every stage knows the micro-batches' lengths, so `make_buffer` gives exact shapes and none are sent.
    """
    inputs: dict[Pass, Tensor] = {}
    arrivals: dict[Pass, Any] = {}
    sends: deque[tuple[Any, Tensor]] = deque()
    for kind, work, peer in actions:
        if kind == "receive":
            inputs[work] = make_buffer(work)
            arrivals[work] = dist.irecv(inputs[work], group.ranks[peer], group.handle)
        elif kind == "send":
            tensor = inputs.pop(work).contiguous()
            sends.append((dist.isend(tensor, group.ranks[peer], group.handle), tensor))
            if len(sends) > SENDS_IN_FLIGHT:
                sends.popleft()[0].wait()
        else:
            if work in arrivals:
                arrivals.pop(work).wait()
            result = run(work, inputs.pop(work, None))
            if result is not None:
                inputs[work.feeds()] = result
    for transfer, _ in sends:
        transfer.wait()
