"""Token dispatch for expert parallelism (Lepikhin et al., 2020, arXiv:2006.16668).

Each rank of `ep` holds its own tokens, and an equal, consecutive share of the experts. A dispatcher takes tokens to the
ranks that hold their experts, and the results back. A row is one token's copy for one of its k experts. Experts have no
capacity, so no token is dropped (Gale et al., 2022, arXiv:2211.15841).

Rows travel in waves, so that the experts work on one wave while the other is on its way:

    link      out 0 | out 1     | back 0    | back 1
    experts         | wave 0    | wave 1    |

Backward runs the same picture from right to left (see `AsyncCollective`).
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.kernels.experts.permutation import Permutation
from stillhouse.parallel.collectives import (
    AsyncCollective,
    DifferentiableCollective,
    Launch,
    ReplayComplete,
    all_gather,
    all_to_all,
    launch_all_gather,
    launch_all_to_all,
    launch_reduce_scatter,
    reduce_scatter,
)
from stillhouse.parallel.groups import Group, split_evenly


class TokenDispatcher(ABC):
    """Moves one layer's tokens. Within `sending`, call `receive` and `send_back` for each wave, then `combine`."""

    ends: list[Tensor]  # by wave, [local experts] in int32: where each expert's rows end

    @contextmanager
    def sending(self, x: Tensor) -> Iterator[None]:
        """Starts to send this rank's `[tokens, hidden]`."""
        yield

    @abstractmethod
    def receive(self, wave: int, x: Tensor) -> Tensor:
        """Returns all ranks' `[rows, hidden]` for this rank's experts, sorted by expert.

        If the wave is not on its way, as when it is recomputed, it is sent from `x` now.
        """

    @abstractmethod
    def send_back(self, wave: int, rows: Tensor) -> None:
        """Starts to send the experts' results for the wave's rows back to their tokens' ranks."""

    @abstractmethod
    def combine(self) -> Tensor:
        """Returns this rank's `[tokens, hidden]`: the weighted sum of each token's results."""


class LocalDispatcher(TokenDispatcher):
    """Only sorts the tokens, since all experts are on this rank."""

    def __init__(self, chosen: Tensor, weights: Tensor, experts: int) -> None:
        self._weights = weights
        self._by_expert = Permutation(chosen, experts)
        self._results: list[Tensor] = []
        self.ends = [self._by_expert.ends]

    def receive(self, wave: int, x: Tensor) -> Tensor:
        return self._by_expert.permute(x)

    def send_back(self, wave: int, rows: Tensor) -> None:
        self._results.append(rows)

    def combine(self) -> Tensor:
        return self._by_expert.unpermute(self._results.pop(), self._weights)


class _ExpertParallelDispatcher(TokenDispatcher):
    """Keeps each wave's transfers from their start to their finish."""

    def __init__(self) -> None:
        self._outbound: dict[int, AsyncCollective] = {}
        self._inbound: dict[int, AsyncCollective] = {}

    @abstractmethod
    def _start_wave(self, wave: int, x: Tensor) -> AsyncCollective: ...

    @contextmanager
    def sending(self, x: Tensor) -> Iterator[None]:
        try:
            for wave in range(len(self.ends)):
                self._outbound[wave] = self._start_wave(wave, x)
            yield
        except ReplayComplete:
            # Every rank's replay ends at this same point. After any other exception, a peer might never answer.
            for transfer in (*self._outbound.values(), *self._inbound.values()):
                transfer.finish()
            raise

    def _arrived(self, wave: int, x: Tensor) -> Tensor:
        if wave in self._outbound:
            return self._outbound.pop(wave).finish()
        return self._start_wave(wave, x).finish()

    def _returned(self) -> list[Tensor]:
        return [self._inbound.pop(wave).finish() for wave in range(len(self.ends))]


def _wave_of_rows(chosen: Tensor, local_experts: int, waves: int) -> Tensor:
    """Returns each row's wave, `[tokens, k]`. Where it can, a wave takes whole experts, so that no matmul is cut."""
    if local_experts >= waves:
        return chosen % local_experts * waves // local_experts
    tokens = torch.arange(len(chosen), device=chosen.device)
    return (tokens % waves)[:, None].expand_as(chosen)


class AllToAllDispatcher(_ExpertParallelDispatcher):
    """Sends each token once for each of its experts. Best when k is small beside the number of ranks.

    This is Megatron's `MoEAlltoAllTokenDispatcher`.
    """

    def __init__(self, chosen: Tensor, weights: Tensor, experts: int, ep: Group, waves: int) -> None:
        super().__init__()
        self._weights = weights
        local_experts = experts // ep.size
        wave_of_choice = _wave_of_rows(chosen, local_experts, waves)
        # Each wave leaves out the other waves' choices. Sorted by expert, its rows are sorted by target rank too.
        self._by_target = [
            Permutation(chosen.masked_fill(wave_of_choice != wave, experts), experts) for wave in range(waves)
        ]
        ends = torch.stack([by_target.ends for by_target in self._by_target])
        sent = F.pad(ends, (1, 0)).diff().view(waves, ep.size, -1)  # [wave, target rank, its expert]
        one_each = [1] * ep.size
        received = all_to_all(sent.transpose(0, 1), one_each, one_each, ep).transpose(0, 1)  # by source rank
        send_counts, receive_counts = torch.stack([sent.sum(2), received.sum(2)]).tolist()  # the one host sync

        self._sent_rows = [sum(counts) for counts in send_counts]
        self._to_experts: list[Launch] = []
        self._from_experts: list[Launch] = []
        self._by_expert = []
        expert_ids = torch.arange(local_experts, device=chosen.device).repeat(ep.size)
        for counts, sends, receives in zip(received, send_counts, receive_counts, strict=True):
            self._to_experts.append(partial(launch_all_to_all, send_counts=sends, receive_counts=receives, group=ep))
            self._from_experts.append(partial(launch_all_to_all, send_counts=receives, receive_counts=sends, group=ep))
            # Rows arrive sorted by source rank first, and the experts need them sorted by expert first.
            expert_of_row = expert_ids.repeat_interleave(counts.flatten(), output_size=sum(receives))
            self._by_expert.append(Permutation(expert_of_row[:, None], local_experts))
        self.ends = [by_expert.ends for by_expert in self._by_expert]

    def _start_wave(self, wave: int, x: Tensor) -> AsyncCollective:
        rows = self._by_target[wave].permute(x, self._sent_rows[wave])
        return AsyncCollective(rows, self._to_experts[wave], self._from_experts[wave])

    def receive(self, wave: int, x: Tensor) -> Tensor:
        return self._by_expert[wave].permute(self._arrived(wave, x))

    def send_back(self, wave: int, rows: Tensor) -> None:
        rows = self._by_expert[wave].unpermute(rows)
        self._inbound[wave] = AsyncCollective(rows, self._from_experts[wave], self._to_experts[wave])

    def combine(self) -> Tensor:
        waves = zip(self._by_target, self._returned(), strict=True)
        return reduce(torch.add, [by_target.unpermute(rows, self._weights) for by_target, rows in waves])


class AllGatherDispatcher(_ExpertParallelDispatcher):
    """Sends every token to every rank once, whatever k is. Each rank picks out the rows for its own experts.

    This is Megatron's `MoEAllGatherTokenDispatcher`. A wave is a range of each rank's tokens.
    """

    def __init__(self, chosen: Tensor, weights: Tensor, experts: int, ep: Group, waves: int) -> None:
        super().__init__()
        self._ranks = ep.size
        self._gather = partial(launch_all_gather, group=ep)
        self._scatter = partial(launch_reduce_scatter, group=ep)
        self._tokens = len(chosen)
        # An all-gather needs equal shapes, so every rank pads its tokens to the largest count.
        self._padded_tokens = max(waves, int(all_gather(chosen.new_full((1,), self._tokens), ep).max()))
        self._spans = split_evenly(self._padded_tokens, waves)
        all_chosen = all_gather(self._pad(chosen, value=-1), ep)  # [ranks * padded tokens, k]
        all_weights = DifferentiableCollective.apply(self._pad(weights), ep, all_gather, reduce_scatter)

        local_experts = ep.share(experts)
        elsewhere = len(local_experts)  # an id for padding and other ranks' experts, whose choices get no row
        local_ids = all_chosen - local_experts.start
        local_ids = local_ids.masked_fill((local_ids < 0) | (local_ids >= elsewhere), elsewhere)
        self._by_expert = [Permutation(self._tokens_in(span, local_ids), elsewhere) for span in self._spans]
        self._weights = [self._tokens_in(span, all_weights) for span in self._spans]
        self.ends = [by_expert.ends for by_expert in self._by_expert]
        self._row_counts = torch.stack(self.ends)[:, -1].tolist()  # by wave

    def _pad(self, x: Tensor, value: int = 0) -> Tensor:
        return F.pad(x, (0, 0, 0, self._padded_tokens - self._tokens), value=value)

    def _tokens_in(self, span: range, gathered: Tensor) -> Tensor:
        """Cuts `[ranks * padded tokens, k]` down to `[ranks * len(span), k]`."""
        return gathered.unflatten(0, (self._ranks, -1))[:, span.start : span.stop].flatten(0, 1)

    def _start_wave(self, wave: int, x: Tensor) -> AsyncCollective:
        span = self._spans[wave]
        tokens = x[span.start : span.stop]
        return AsyncCollective(F.pad(tokens, (0, 0, 0, len(span) - len(tokens))), self._gather, self._scatter)

    def receive(self, wave: int, x: Tensor) -> Tensor:
        return self._by_expert[wave].permute(self._arrived(wave, x), self._row_counts[wave])

    def send_back(self, wave: int, rows: Tensor) -> None:
        # Each rank sums its own experts' terms for all ranks' tokens, and the reduce-scatter adds up the ranks.
        sums = self._by_expert[wave].unpermute(rows, self._weights[wave])
        self._inbound[wave] = AsyncCollective(sums, self._scatter, self._gather)

    def combine(self) -> Tensor:
        return torch.cat(self._returned())[: self._tokens]


def plan_dispatch(method: str, chosen: Tensor, weights: Tensor, experts: int, ep: Group, waves: int) -> TokenDispatcher:
    """Returns a dispatcher for the `chosen` experts and their `weights`, both `[tokens, k]`. All of `ep` must call.

    `method` is allgather or alltoall, and `experts` counts those of all ranks.
    """
    if ep.size == 1:
        return LocalDispatcher(chosen, weights, experts)
    dispatcher = AllGatherDispatcher if method == "allgather" else AllToAllDispatcher
    return dispatcher(chosen, weights, experts, ep, waves)
