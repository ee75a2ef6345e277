"""A model's arithmetic, by the formula in docs/speed.md."""

import math
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from stillhouse.core.model.freezing import is_visual
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import weight_shapes


@dataclass(frozen=True)
class Flops:
    per_token: float
    per_target: float
    per_pair: dict[int | None, float]  # of a token and one that it sees, by attention window

    @staticmethod
    def of(spec: ModelSpec, trainable: Collection[str] = ()) -> "Flops":
        """With nothing trainable, forward only."""
        trainable, shapes = set(trainable), weight_shapes(spec)
        layers = {name: int(found[1]) for name in shapes if (found := re.search(r"\.(?:layers|h)\.(\d+)\.", name))}
        below = [name for name in trainable if re.search(r"\.(embed_tokens|wte|wpe)\.", name) or is_visual(spec, name)]
        lowest = 0 if below else min((layers[name] for name in trainable if name in layers), default=spec.layers)
        per_token, per_pair = 0.0, Counter[int | None]()
        for name, layer in layers.items():
            used = spec.experts.per_token / spec.experts.count if spec.experts and ".experts." in name else 1
            products = 1 + (layer >= lowest) + (name in trainable)
            per_token += 2 * math.prod(shapes[name]) * used * products * (len(shapes[name]) > 1)
        for layer in range(spec.layers):
            passes = 3 if layer >= lowest else 1
            if (shape := spec.recurrence) and spec.is_recurrent(layer):
                per_token += passes * 6 * shape.value_heads * shape.key_size * shape.value_size
            else:
                per_pair[spec.windows[layer]] += passes * 4 * spec.heads * spec.head_dim
        head_products = 1 + bool(trainable - {spec.head_name} or below) + (spec.head_name in trainable)
        return Flops(per_token, 2 * spec.vocab * spec.hidden * head_products, dict(per_pair))

    def count(self, lengths: np.ndarray, targets: float) -> float:
        total, lengths = self.per_token * float(lengths.sum()) + self.per_target * targets, lengths.astype(np.float64)
        for window, flops in self.per_pair.items():
            seen = lengths if window is None else np.minimum(lengths, window)
            total += flops * float((seen * (seen + 1) / 2 + (lengths - seen) * seen).sum())
        return total
