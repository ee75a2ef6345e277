"""Pipeline schedules, as plain lists of actions, and the loop that runs one stage's list.

The model is cut into `pp * virtual_stages` chunks, and stage s holds chunks s, s + pp, and so on. With one chunk for
each stage, the schedule is 1F1B (PipeDream-Flush; Narayanan et al., 2020, arXiv:2006.09503). With more, it is
Megatron's interleaved 1F1B (Narayanan et al., 2021, arXiv:2104.04473). For 3 stages and 4 micro-batches, 1F1B runs:

             warm-up  steady state             cool-down
    stage 0  F0 F1    F2 B0 F3 B1              B2 B3
    stage 1  F0       F1 B0 F2 B1 F3 B2        B3
    stage 2           F0 B0 F1 B1 F2 B2 F3 B3

There a stage holds the activations of at most `pp - stage` micro-batches, however many the step has.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import torch.distributed as dist
from torch import Tensor

from stillhouse.parallel.collectives import AsyncTensor
from stillhouse.parallel.groups import Group, split_evenly

# Durations on the simulated clock. They decide only where transfers fall between computations.
FORWARD_COST = 1
BACKWARD_COST = 2


class Pass(NamedTuple):
    """Takes one micro-batch through one chunk, forward or backward."""

    backward: bool
    micro_batch: int
    chunk: int

    def feeds(self) -> "Pass":
        """Returns the pass that takes this one's result. Its chunk may not exist."""
        return self._replace(chunk=self.chunk - 1 if self.backward else self.chunk + 1)


class Action(NamedTuple):
    """Runs a pass, or moves the input of a pass from or to the `peer` stage."""

    kind: Literal["run", "send", "receive"]
    work: Pass
    peer: int = -1


class _Event(NamedTuple):
    """Gives an action's place in the one order that all stages follow."""

    time: int
    is_computation: bool  # at equal times, transfers come first
    stage: int  # the one that computes or sends


def _pass_order(stage: int, pp: int, virtual_stages: int, micro_batches: int, lowest_trained: int) -> deque[Pass]:
    """Returns one stage's passes in 1F1B order: the warm-up's forward passes, then forward and backward in turn."""
    local_chunks = range(stage, pp * virtual_stages, pp)
    # Interleaving takes a round of micro-batches through each chunk in turn. Leftovers are spread
    # over the rounds, because a last round shorter than the pipeline would block.
    rounds = split_evenly(micro_batches, max(1, micro_batches // pp))
    forwards = []
    backwards = []
    for batches in rounds:
        for chunk in local_chunks:
            forwards += [Pass(backward=False, micro_batch=batch, chunk=chunk) for batch in batches]
        for chunk in reversed(local_chunks):
            backwards += [Pass(backward=True, micro_batch=batch, chunk=chunk) for batch in batches]

    later_stages = pp - 1 - stage
    warmup = later_stages
    if virtual_stages > 1:
        warmup = 2 * later_stages + (virtual_stages - 1) * len(rounds[0])
    order = deque(forwards[:warmup])
    steady_forwards = deque(forwards[warmup:])
    for backward in backwards:
        if steady_forwards:
            order.append(steady_forwards.popleft())
        if backward.chunk >= lowest_trained:
            order.append(backward)
    return order


def _simulate(waiting: list[deque[Pass]], chunks: int) -> Iterator[tuple[Pass, int, int]]:
    """Plays each stage's passes out on one clock. Yields each pass, when its input is ready, and when it starts."""
    free_at = [0] * len(waiting)  # by stage
    ready_at = {work: 0 for work in waiting[0] if work.chunk == 0 and not work.backward}
    while any(waiting):
        runnable = [stage for stage, passes in enumerate(waiting) if passes and passes[0] in ready_at]
        assert runnable, "the order of passes has a cycle"
        for stage in runnable:
            work = waiting[stage].popleft()
            start = max(free_at[stage], ready_at[work])
            yield work, ready_at[work], start
            free_at[stage] = start + (BACKWARD_COST if work.backward else FORWARD_COST)
            following = work.feeds()
            if following.chunk == chunks:  # the last chunk has the loss, and turns round
                following = work._replace(backward=True)
            ready_at[following] = free_at[stage]


@lru_cache(maxsize=256)
def build_schedule(pp: int, virtual_stages: int, micro_batches: int, lowest_trained: int) -> list[list[Action]]:
    """Returns each stage's actions. Chunks below `lowest_trained` get no backward pass.

    Each transfer is placed on both of its stages at the simulated moment when its data is ready. All lists then follow
    one global order, which cannot deadlock even if every send blocks until it is received.
    """
    chunks = pp * virtual_stages
    orders = [_pass_order(stage, pp, virtual_stages, micro_batches, lowest_trained) for stage in range(pp)]
    timelines: list[list[tuple[_Event, Action]]] = [[] for _ in range(pp)]
    for work, ready, start in _simulate(orders, chunks):
        stage = work.chunk % pp
        timelines[stage].append((_Event(start, is_computation=True, stage=stage), Action("run", work)))
        source_chunk = work.chunk + 1 if work.backward else work.chunk - 1
        sender = source_chunk % pp
        if 0 <= source_chunk < chunks and sender != stage:
            moment = _Event(ready, is_computation=False, stage=sender)
            timelines[sender].append((moment, Action("send", work, peer=stage)))
            timelines[stage].append((moment, Action("receive", work, peer=sender)))
    return [[action for _, action in sorted(timeline)] for timeline in timelines]


SENDS_IN_FLIGHT = 2  # each holds on to its tensor


def _receive(buffer: Tensor, group: Group, peer: int) -> AsyncTensor:
    return AsyncTensor(buffer, dist.irecv(buffer, src=group.ranks[peer], group=group.handle))


def run_pipeline(
    actions: Sequence[Action],
    group: Group,
    run: Callable[[Pass, Tensor | None], Tensor | None],
    make_buffer: Callable[[Pass], Tensor],
) -> None:
    """Takes this rank through its `actions`. Every rank of the pipeline-parallel `group` must call this.

    `run` computes a pass. It gets what the pass before it returned, on whichever stage, and returns what the next one
    needs, if there is one. `make_buffer` gives an empty tensor to receive a pass's input in. Every stage knows the
    micro-batches' lengths, so no shapes are sent. A stage waits for a tensor only when it starts the pass that needs
    it.
    """
    inputs: dict[Pass, AsyncTensor] = {}  # by the pass that takes them, which may be another stage's
    sends: deque[AsyncTensor] = deque()  # a tensor must live until its send has been waited for
    for kind, work, peer in actions:
        if kind == "receive":
            inputs[work] = _receive(make_buffer(work), group, peer)
        elif kind == "send":
            tensor = inputs.pop(work).wait().contiguous()
            sends.append(AsyncTensor(tensor, dist.isend(tensor, dst=group.ranks[peer], group=group.handle)))
            if len(sends) > SENDS_IN_FLIGHT:
                sends.popleft().wait()
        else:
            result = run(work, inputs.pop(work).wait() if work in inputs else None)
            if result is not None:
                inputs[work.feeds()] = AsyncTensor(result)
    for send in sends:
        send.wait()
