"""Gives each sharded tensor one rank that owns it whole, for optimizers that cannot work on a slice.

ZeRO and tensor parallelism leave each rank some boxes of a tensor. `gather` brings the boxes of a gradient to its
owner, and `scatter` takes the new weights back. Both go in rounds, of one all-to-all each, so that their buffers stay
small. Every rank works out the same owners and rounds from the boxes alone.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stillhouse.parallel.boxes import Box, Shape, slices
from stillhouse.parallel.collectives import all_to_all
from stillhouse.parallel.groups import Group, connect_all_to_all

ROUND_ELEMENTS = 2**26  # the most that a rank holds or owns of one round's tensors, unless one of them is larger


class ExchangeRound(NamedTuple):
    """Describes this rank's part in one all-to-all."""

    owned: list[str]
    held: list[list[int]]  # by the rank that owns their tensor: the numbers of this rank's boxes
    wanted: list[list[Box]]  # by the rank that holds them: the boxes of the tensors in `owned`
    is_local: bool  # on every rank, the owners hold all their boxes already


def _assign_owners(holdings: Mapping[str, Counter[int]], ranks: int) -> dict[str, int]:
    """Returns each tensor's owner, from the largest tensor down. `holdings` has its elements on each rank.

    A tensor stays with the rank that holds most of it, while that rank owns no more than an even share. Otherwise it
    goes to the rank that owns least.
    """
    even_share = sum(held.total() for held in holdings.values()) / ranks
    loads = [0] * ranks
    owners = {}
    for name in sorted(holdings, key=lambda name: -holdings[name].total()):
        held = holdings[name]
        owner = min(held, key=lambda rank: (-held[rank], loads[rank]))
        if loads[owner] + held.total() > even_share:
            owner = loads.index(min(loads))
        owners[name] = owner
        loads[owner] += held.total()
    return owners


def _split_into_rounds(holdings: Mapping[str, Counter[int]], owners: Mapping[str, int]) -> list[list[str]]:
    """Puts each tensor into the first round in which its owner and its holders have room."""
    rounds: list[list[str]] = []
    loads: list[Counter[tuple[str, int]]] = []
    for name, owner in owners.items():
        held = holdings[name]
        needs = Counter({("holds", rank): count for rank, count in held.items()})
        needs["owns", owner] = held.total()
        limit = max(ROUND_ELEMENTS, held.total())
        for names, load in zip(rounds, loads, strict=True):
            if all(load[use] + count <= limit for use, count in needs.items()):
                names.append(name)
                load.update(needs)
                break
        else:
            rounds.append([name])
            loads.append(needs)
    return rounds


def _unflattened(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    pieces = flat.split([tensor.numel() for tensor in like])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, like, strict=True)]


class OwnerExchange:
    """Moves fp32 tensors between the ranks that hold their boxes and their owners. All ranks make the same calls.

    Args:
        boxes_by_rank: The boxes that each rank of `group` holds. Each element of a tensor is in exactly one.
        group: The ranks that share out the tensors.
        device: Where the tensors lie.
    """

    def __init__(self, boxes_by_rank: Sequence[Sequence[Box]], group: Group, device: torch.device) -> None:
        self._group = group
        self._device = device
        connect_all_to_all(group, device)
        holdings: dict[str, Counter[int]] = defaultdict(Counter)
        shapes = {}
        for rank, boxes in enumerate(boxes_by_rank):
            for box in boxes:
                holdings[box.name][rank] += box.numel
                shapes[box.name] = box.global_shape
        assert all(held.total() == math.prod(shapes[name]) for name, held in holdings.items())
        owners = _assign_owners(holdings, group.size)
        self.owned: dict[str, Shape] = {name: shape for name, shape in shapes.items() if owners[name] == group.index}

        self.rounds: list[ExchangeRound] = []
        round_of: dict[str, ExchangeRound] = {}
        for names in _split_into_rounds(holdings, owners):
            exchange_round = ExchangeRound(
                owned=[name for name in names if name in self.owned],
                held=[[] for _ in group.ranks],
                wanted=[[] for _ in group.ranks],
                is_local=all(holdings[name].keys() == {owners[name]} for name in names),
            )
            self.rounds.append(exchange_round)
            round_of |= dict.fromkeys(names, exchange_round)
        # A holder and an owner list the boxes between them in the same order: the holder's.
        for number, box in enumerate(boxes_by_rank[group.index]):
            round_of[box.name].held[owners[box.name]].append(number)
        for rank, boxes in enumerate(boxes_by_rank):
            for box in boxes:
                if box.name in self.owned:
                    round_of[box.name].wanted[rank].append(box)

    def gather(self, exchange_round: ExchangeRound, views: Sequence[Tensor], wholes: Mapping[str, Tensor]) -> None:
        """Fills the owners' `wholes` from `views`, which has a view for each box that this rank holds."""
        in_shards, in_wholes = self._both_ends(exchange_round, views, wholes)
        self._move(in_shards, in_wholes, exchange_round.is_local)

    def scatter(self, exchange_round: ExchangeRound, views: Sequence[Tensor], wholes: Mapping[str, Tensor]) -> None:
        """Fills `views` from the owners' `wholes`."""
        in_shards, in_wholes = self._both_ends(exchange_round, views, wholes)
        self._move(in_wholes, in_shards, exchange_round.is_local)

    @staticmethod
    def _both_ends(
        exchange_round: ExchangeRound, views: Sequence[Tensor], wholes: Mapping[str, Tensor]
    ) -> tuple[list[list[Tensor]], list[list[Tensor]]]:
        """Returns the views of the round's boxes in the shards and in the whole tensors, each by the other rank."""
        in_shards = [[views[number] for number in numbers] for numbers in exchange_round.held]
        in_wholes = [
            [wholes[box.name][slices(box.offset, box.size)] for box in boxes] for boxes in exchange_round.wanted
        ]
        return in_shards, in_wholes

    def _move(self, sources: list[list[Tensor]], targets: list[list[Tensor]], is_local: bool) -> None:
        """Sends `sources[rank]` to each rank, and fills `targets[rank]` with what that rank sends."""
        here = self._group.index
        for source, target in zip(sources[here], targets[here], strict=True):
            target.copy_(source)
        if is_local:
            return
        sources[here] = []
        targets[here] = []
        send_counts = [sum(map(torch.numel, tensors)) for tensors in sources]
        receive_counts = [sum(map(torch.numel, tensors)) for tensors in targets]
        all_sources = [tensor for tensors in sources for tensor in tensors]
        all_targets = [tensor for tensors in targets for tensor in tensors]

        sent = torch.empty(sum(send_counts), dtype=torch.float32, device=self._device)
        for source, slot in zip(all_sources, _unflattened(sent, all_sources), strict=True):
            slot.copy_(source)
        received = all_to_all(sent, send_counts, receive_counts, self._group)
        for target, slot in zip(all_targets, _unflattened(received, all_targets), strict=True):
            target.copy_(slot)
