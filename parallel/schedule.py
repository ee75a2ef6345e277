"""Pipeline schedules, as plain lists of actions.

The model is cut into `pp * virtual_stages` chunks, and rank r runs chunks r, r + pp, and so on.
"""

from collections import deque
from functools import lru_cache
from typing import Literal, NamedTuple

from stillhouse.parallel.mesh import split_evenly

BACKWARD_COST = 2  # in forward passes; decides only where transfers fall between computations


class Pass(NamedTuple):
    """One micro-batch through one chunk."""

    backward: bool
    micro_batch: int
    chunk: int

    def feeds(self) -> "Pass":
        """The pass that takes this one's result. Its chunk may not exist."""
        return self._replace(chunk=self.chunk + (-1 if self.backward else 1))


class Action(NamedTuple):
    """Runs a pass, or moves the input of a pass from or to the `peer` stage."""

    kind: Literal["run", "send", "receive"]
    work: Pass
    peer: int = -1


def _pass_order(rank: int, pp: int, virtual_stages: int, micro_batches: int, lowest_trained: int) -> deque[Pass]:
    """1F1B: some forward passes, then one backward for each further forward."""
    chunks = range(rank, pp * virtual_stages, pp)
    # Interleaving takes a round of micro-batches through each chunk in turn. Leftovers are spread
    # over the rounds, because a last round shorter than the pipeline would block.
    rounds = split_evenly(micro_batches, max(1, micro_batches // pp))
    forwards = [Pass(False, batch, chunk) for batches in rounds for chunk in chunks for batch in batches]
    backwards = [Pass(True, batch, chunk) for batches in rounds for chunk in reversed(chunks) for batch in batches]
    later_stages = pp - 1 - rank
    warmup = later_stages if virtual_stages == 1 else 2 * later_stages + (virtual_stages - 1) * len(rounds[0])
    order = forwards[:warmup]
    for index, backward in enumerate(backwards, warmup):
        order += [*forwards[index : index + 1], backward]
    return deque(work for work in order if not work.backward or work.chunk >= lowest_trained)


@lru_cache(maxsize=256)
def build_schedule(pp: int, virtual_stages: int, micro_batches: int, lowest_trained: int) -> list[list[Action]]:
    """Each rank's actions. Chunks below `lowest_trained` get no backward pass, so a large value means forward only.

    The passes are played out on one clock, and each transfer is placed on both of its ranks at the
    moment its data is ready. All lists then follow one global order, which cannot deadlock even if
    every send blocks until it is received.
    """
    chunks = pp * virtual_stages
    waiting = [_pass_order(rank, pp, virtual_stages, micro_batches, lowest_trained) for rank in range(pp)]
    ready = {Pass(False, batch, 0): 0 for batch in range(micro_batches)}
    clocks = [0] * pp
    timed: list[list[tuple[tuple[int, int, int], Action]]] = [[] for _ in range(pp)]
    while any(waiting):
        runnable = [rank for rank in range(pp) if waiting[rank] and waiting[rank][0] in ready]
        assert runnable, "the order of passes has a cycle"
        for rank in runnable:
            work = waiting[rank].popleft()
            start = max(clocks[rank], ready[work])
            end = clocks[rank] = start + (BACKWARD_COST if work.backward else 1)
            timed[rank].append(((start, 1, rank), Action("run", work)))
            fed = work.feeds()
            if fed.chunk == chunks:
                ready[work._replace(backward=True)] = end
            elif not fed.backward or fed.chunk >= lowest_trained:
                ready[fed], peer = end, fed.chunk % pp
                if peer != rank:
                    timed[rank].append(((end, 0, rank), Action("send", fed, peer)))
                    timed[peer].append(((end, 0, rank), Action("receive", fed, rank)))
    return [[action for _, action in sorted(actions)] for actions in timed]
