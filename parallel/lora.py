"""LoRA (Hu et al., 2021, arXiv:2106.09685) on one rank's shard of a linear layer, which may fuse several projections.

An adapter adds `scale * dropout(x) @ A.T @ B.T` to its projection's output. A, `[rank, in]`, projects down, and B,
`[out, rank]`, projects up. Each is sharded only along the features that the layer itself shards, so LoRA adds no
collective to a forward or backward pass:

    layer            A                           B
    column-parallel  whole on every rank         this rank's output features
    row-parallel     this rank's input features  whole on every rank

Each rank sees only a part of the whole matrix's gradient, and the gradient buffers sum those once a step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from stillhouse.kernels.matmul import add_matmul, linear
from stillhouse.parallel.builder import WeightBuilder, WeightSlice
from stillhouse.parallel.collectives import all_reduce
from stillhouse.parallel.dropout import ForwardMode
from stillhouse.parallel.groups import Group
from stillhouse.parallel.weight import Weight

# PEFT's names.
LORA_DOWN = ".lora_A.weight"
LORA_UP = ".lora_B.weight"
LORA_MAGNITUDE = ".lora_magnitude_vector"
EMBEDDING_DOWN = ".lora_embedding_A"  # [rank, vocabulary]
EMBEDDING_UP = ".lora_embedding_B"
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # [tokens, width]: the rows themselves, despite the name


@dataclass(frozen=True)
class UpProjection:
    """Holds one stored projection's B."""

    weight: Weight  # [out, rank]
    scale: float
    down_rows: slice  # its rows of the stacked A
    features: slice  # its columns of the fused output
    magnitude: Weight | None  # [out]: under DoRA, the length of each row of the adapted matrix


@dataclass(frozen=True)
class AdapterStack:
    """Runs adapters that read the same input. Their As lie one above the other, so one matmul serves them all."""

    down: Weight  # [sum of ranks, in]
    ups: list[UpProjection]
    dropout: float
    site: str  # names the dropout mask

    @property
    def weights(self) -> list[Weight]:
        return [self.down, *(up.weight for up in self.ups)]

    def forward(self, x: Tensor, out: Tensor, mode: ForwardMode) -> Tensor:
        """Adds to `out` in place. Returns the low-rank activations `[tokens, sum of ranks]`, for backward."""
        low_rank = linear(mode.drop(x, self.dropout, self.site), self.down.read())
        for up in self.ups:
            out[:, up.features].addmm_(low_rank[:, up.down_rows], up.weight.read().T, alpha=up.scale)
        return low_rank

    def low_rank_grad(self, grad: Tensor) -> Tensor:
        """Returns the gradient of the low-rank activations, `[tokens, sum of ranks]`, from that of the output."""
        grad_low_rank = grad.new_empty(len(grad), self.down.shape[0])
        for up in self.ups:
            grad_low_rank[:, up.down_rows].addmm_(grad[:, up.features], up.weight.read(), beta=0, alpha=up.scale)
        return grad_low_rank

    def add_input_grad(self, grad_x: Tensor, grad_low_rank: Tensor, mode: ForwardMode) -> None:
        if self.dropout:
            grad_x.add_(mode.drop(grad_low_rank @ self.down.read(), self.dropout, self.site))
        else:
            grad_x.addmm_(grad_low_rank, self.down.read())

    def add_weight_grads(
        self, x: Tensor, low_rank: Tensor, grad: Tensor, grad_low_rank: Tensor, mode: ForwardMode
    ) -> None:
        for up in self.ups:
            if up.weight.trainable:
                add_matmul(up.weight.grad, grad[:, up.features].T, low_rank[:, up.down_rows], alpha=up.scale)
                up.weight.after_grad()
        if self.down.trainable:
            add_matmul(self.down.grad, grad_low_rank.T, mode.drop(x, self.dropout, self.site))
            self.down.after_grad()

    def dora_scales(self, up: UpProjection, base: Tensor, input_shards: Group) -> Tensor:
        """Returns DoRA's `magnitude / |W + scale * B @ A|` for `up`'s features (Liu et al., 2024, arXiv:2402.09353).

        `base` is the layer's local `[out, in]` matrix. Each rank of `input_shards` holds a part of every row, so here
        DoRA does need a collective. As in PEFT, the norms count as constants.
        """
        assert up.magnitude is not None
        adapted = base[up.features].addmm(up.weight.read(), self.down.read()[up.down_rows], alpha=up.scale)
        local_squares = torch.linalg.vector_norm(adapted, dim=1, dtype=torch.float32).square()
        return up.magnitude.tracked() * all_reduce(local_squares, input_shards).rsqrt()


@dataclass(frozen=True)
class _FusedModule:
    """Describes one of the stored projections in a column-parallel layer."""

    name: str  # as PEFT calls it
    parts: list[WeightSlice]  # this rank's output features of it, under that name
    features: slice  # its columns of the fused output


def _fused_modules(build: WeightBuilder, parts: Sequence[WeightSlice]) -> list[_FusedModule]:
    modules = []
    start = 0
    for name, neighbours in groupby(parts, lambda part: build.peft_name(part.module)):
        renamed = [replace(part, module=name) for part in neighbours]
        stop = start + sum(len(part.span) for part in renamed)
        modules.append(_FusedModule(name, renamed, features=slice(start, stop)))
        start = stop
    return modules


def _column_parallel_stack(build: WeightBuilder, modules: Sequence[_FusedModule], inputs: int) -> AdapterStack:
    down_parts = []
    for module in modules:
        rank = build.adapters[module.name].rank
        down_parts.append(WeightSlice(module.name, features=rank, span=range(rank), replicas=build.mesh.tp))
    (down,) = build.fused(down_parts, LORA_DOWN, axis=0, other=(inputs,))

    ups = []
    for module, down_box in zip(modules, down.boxes, strict=True):
        adapter = build.adapters[module.name]
        (weight,) = build.fused(module.parts, LORA_UP, axis=0, other=(adapter.rank,))
        magnitude = None
        if adapter.dora:
            magnitude = build.fused(module.parts, LORA_MAGNITUDE, axis=0, other=())[0]
        first_row = down_box.local_offset[0]
        down_rows = slice(first_row, first_row + adapter.rank)
        ups.append(UpProjection(weight, adapter.scale, down_rows, module.features, magnitude))
    # All tensor-parallel ranks hold the same input, so they share a site, and with it a mask.
    first = modules[0].name
    return AdapterStack(down, ups, build.adapters[first].dropout, site=first)


def column_parallel_adapters(build: WeightBuilder, parts: Sequence[WeightSlice], inputs: int) -> list[AdapterStack]:
    """Returns the adapters of a column-parallel layer, and lists its modules in `build.projections`."""
    modules = _fused_modules(build, parts)
    for module in modules:
        build.projections[module.name] = (module.parts[0].features, inputs)

    def stack_key(module: _FusedModule) -> tuple[bool, str | None]:
        # As in PEFT, each module draws its own dropout mask, and then none shares its input with another.
        mask_name = module.name if build.adapters[module.name].dropout else None
        return build.trains(module.name + LORA_DOWN), mask_name

    adapted = [module for module in modules if module.name in build.adapters]
    return [_column_parallel_stack(build, list(stack), inputs) for _, stack in groupby(adapted, stack_key)]


def row_parallel_adapters(build: WeightBuilder, part: WeightSlice, outputs: int) -> list[AdapterStack]:
    """Returns the adapter of a row-parallel layer, if it has one, and lists its module in `build.projections`."""
    module = build.peft_name(part.module)
    build.projections[module] = (outputs, part.features)
    adapter = build.adapters.get(module)
    if adapter is None:
        return []
    (down,) = build.fused([replace(part, module=module)], LORA_DOWN, axis=1, other=(adapter.rank,))
    weight = build.replicated(module + LORA_UP, (outputs, adapter.rank), inside_shards=True)
    magnitude = None
    if adapter.dora:
        magnitude = build.replicated(module + LORA_MAGNITUDE, (outputs,), inside_shards=True)
    up = UpProjection(weight, adapter.scale, down_rows=slice(None), features=slice(None), magnitude=magnitude)
    # Each tensor-parallel rank holds other input features, so each has a site of its own.
    return [AdapterStack(down, [up], adapter.dropout, site=f"{module} {part.span}")]
