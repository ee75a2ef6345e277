"""The cosines and sines of rotary position embeddings (Su et al., 2021, arXiv:2104.09864)."""

from collections.abc import Iterable

import torch
from torch import Tensor

from stillhouse.core.model.batch import Pack
from stillhouse.core.model.spec import AttentionSpec, LayerSpec, ModelSpec, Rope
from stillhouse.core.utils.device import to_device
from stillhouse.core.utils.errors import UserError


def check_sampled_length(spec: ModelSpec, length: int) -> None:
    """Refuses to sample past the length at which the rope changes, since that would invalidate all cached keys."""
    limit = spec.short_length
    if limit is not None and length > limit:
        raise UserError(
            f"This model's rope (longrope) changes beyond {limit} tokens, so it samples up to that length, and prompts "
            f"with their answers reach {length}. Set model.max_seq_len={limit}"
        )


class _Rotary:
    """Holds one rope's constants on the device."""

    def __init__(self, rope: Rope, device: torch.device) -> None:
        self.frequencies = torch.tensor(rope.frequencies, device=device)  # [pairs]
        self.axes = torch.tensor(rope.axes, dtype=torch.long, device=device)  # [pairs], or empty
        self.magnitude = rope.magnitude
        self.short_length = rope.short_length
        self.long_frequencies = torch.tensor(rope.long_frequencies, device=device)  # [pairs], or empty

    def _frequencies(self, pack: Pack) -> Tensor:
        """Returns `[pairs]`, or `[tokens, pairs]` if some documents are long enough to take the long frequencies."""
        if self.short_length is None or pack.longest <= self.short_length:
            return self.frequencies
        is_long = to_device(torch.from_numpy(pack.whole_lengths_by_token() > self.short_length), pack.positions.device)
        return torch.where(is_long[:, None], self.long_frequencies, self.frequencies)

    def table(self, pack: Pack) -> Tensor:
        """Returns `[tokens, 2, pairs]` in fp32: cosines, then sines."""
        coordinates = pack.positions if pack.coordinates is None else pack.coordinates
        # [tokens, 1], or [tokens, pairs] where each pair of features goes by its own axis
        positions = coordinates[:, None] if coordinates.ndim == 1 else coordinates[self.axes].T
        angles = positions * self._frequencies(pack)
        table = torch.stack([angles.cos(), angles.sin()], 1).contiguous()
        if self.magnitude != 1:
            table.mul_(self.magnitude)
        return table


class RopeTables:
    """Makes a pass's tables for some layers: one for each distinct rope, however many layers use it."""

    def __init__(self, layers: Iterable[LayerSpec], device: torch.device) -> None:
        ropes = dict.fromkeys(layer.mixer.rope for layer in layers if isinstance(layer.mixer, AttentionSpec))
        self._rotaries = {rope: _Rotary(rope, device) for rope in ropes if rope is not None}

    def __call__(self, pack: Pack) -> dict[Rope, Tensor]:
        return {rope: rotary.table(pack) for rope, rotary in self._rotaries.items()}
