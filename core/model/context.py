"""What all layers of one forward pass share."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from stillhouse.core.model.attention.paths import Attend
from stillhouse.core.model.memory.recompute import SavedTensors
from stillhouse.core.model.pack import Pack
from stillhouse.core.model.spec import Rope
from stillhouse.kernels.layer.ops import Kernels


@dataclass(frozen=True, kw_only=True)
class Context:
    """Activations are `[tokens, features]`: the pack's documents lie end to end, and there is no batch axis."""

    pack: Pack
    rope_tables: Mapping[Rope, Tensor]  # [tokens, 2, pairs] for each distinct rope of the layers
    attend: Attend
    saved_tensors: SavedTensors
    kernels: Kernels
