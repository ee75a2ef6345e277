"""What the parts of a layer share, and the two that every family has: norms and the MLP."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.model.attention import Attend
from stillhouse.core.model.pack import Pack
from stillhouse.core.model.recompute import Stash
from stillhouse.core.model.spec import ACTIVATIONS, FUSED_GATES, ModelSpec, Rope
from stillhouse.kernels.layer.norm_torch import NormSettings
from stillhouse.kernels.layer.ops import Kernels, add_rms_norm, gated, rms_norm
from stillhouse.parallel.builder import Builder, Part
from stillhouse.parallel.layers import ColumnLinear, RowLinear


@dataclass(frozen=True)
class Context:
    """What every layer of one forward pass shares. Activations are `[tokens, features]`."""

    pack: Pack
    rotation: Tensor | None  # [tokens, 2, pairs]: cosines and sines
    attend: Attend
    stash: Stash
    kernels: Kernels


class Rotary:
    def __init__(self, rope: Rope, device: torch.device) -> None:
        self.frequencies, self.magnitude = torch.tensor(rope.frequencies, device=device), rope.magnitude
        self.axes = torch.tensor(rope.axes, dtype=torch.long, device=device)

    def __call__(self, pack: Pack) -> Tensor:
        where = pack.positions if pack.coordinates is None else pack.coordinates
        angles = (where[:, None] if where.ndim == 1 else where[self.axes].T) * self.frequencies
        rotation = torch.stack([angles.cos(), angles.sin()], 1).contiguous()
        return rotation if self.magnitude == 1 else rotation.mul_(self.magnitude)


def norm_settings(spec: ModelSpec) -> NormSettings:
    return NormSettings(spec.norm_eps, offset=float(spec.norm == "rms_plus_one"))


class Norm:
    def __init__(self, build: Builder, spec: ModelSpec, module: str, head_size: int | None = None) -> None:
        shape = (head_size or spec.hidden,)
        self.settings = norm_settings(spec)
        self.weight = build.replicated(f"{module}.weight", shape, inside_shards=head_size is not None)
        self.bias = build.replicated(f"{module}.bias", shape) if spec.norm == "layer" else None

    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        if self.bias is not None:
            return F.layer_norm(x, self.weight.shape, self.weight.tracked(), self.bias.tracked(), self.settings.eps)
        return rms_norm(x, self.weight.tracked(), self.settings, kernels)

    def of(self, x: Tensor, context: Context) -> Tensor:
        return context.stash.run("norm", lambda h: self(h, context.kernels), x)

    def after_adding(self, x: Tensor, added: Tensor | None, context: Context) -> tuple[Tensor, Tensor]:
        """The residual stream, and its norm. Recomputed, the fused kernel would keep both terms and not their sum."""
        if added is None or self.bias is not None or context.stash.recomputes("norm"):
            x = x if added is None else x + added
            return x, self.of(x, context)
        return add_rms_norm(x, added, self.weight.tracked(), self.settings, context.kernels)


def activate(wide: Tensor, activation: str, kernels: Kernels) -> Tensor:
    """The gate's features come first."""
    if activation in FUSED_GATES:
        return gated(wide, FUSED_GATES[activation], kernels)
    gate, up = wide.chunk(2, 1)
    return ACTIVATIONS[activation](gate) * up


class MLP:
    def __init__(self, build: Builder, spec: ModelSpec, modules: list[str], width: int) -> None:
        *inputs, output = (Part(module, width, build.mesh.tp.share(width)) for module in modules)
        self.up = ColumnLinear(build, inputs, spec.hidden, spec.mlp_bias)
        self.down = RowLinear(build, output, spec.hidden, spec.mlp_bias)
        self.activation, self.gated = spec.activation, len(inputs) == 2

    def features(self, x: Tensor, context: Context, entered: Tensor | None = None) -> Tensor:
        def act(wide: Tensor) -> Tensor:
            return (
                activate(wide, self.activation, context.kernels) if self.gated else ACTIVATIONS[self.activation](wide)
            )

        return context.stash.run("mlp_act", act, self.up(x, context.pack.mode, entered))

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        return self.down(self.features(x, context), context.pack.mode)
