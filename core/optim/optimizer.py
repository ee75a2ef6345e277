"""The mapped optimizer: AdamW or SGD, in fp32, on this rank's shard of the flat buffers.

This is ZeRO (Rajbhandari et al., 2019, arXiv:1910.02054). A data-parallel rank has the reduced gradient, the fp32
master weights and the moments of only its own shard of each bucket, and updates that shard. Under ZeRO-1 the ranks then
all-gather the new weights, and under ZeRO-3 each pass does. A shard is cut with no regard for where a weight begins;
`DistributedOptimizer.views` maps it back to boxes of named tensors, which is how checkpoints see it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from stillhouse.core.checkpoint.hf.pretrained import load_weights
from stillhouse.core.checkpoint.tensors import Tensors, load_boxes
from stillhouse.core.config.schema import OptimConfig
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.optim.param_groups import ParamGroup
from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.optim.update_torch import AdamStep
from stillhouse.parallel.boxes import Box
from stillhouse.parallel.zero.buckets import FlatBucket
from stillhouse.parallel.zero.buffers import GradientBuffers

NORM_ROW = 4096  # elements that the gradient norm sums in fp32


class _Segment(NamedTuple):
    """A stretch of a shard whose weights have the same rates, so that one kernel call updates it."""

    span: slice  # within the shard
    rates: ParamGroup


@dataclass
class _Shard:
    """This data-parallel rank's part of one bucket. Every tensor is flat, `[shard elements]`."""

    bucket: FlatBucket
    master: Tensor | None = None  # fp32. None where the model's weights are fp32, and so their own master
    exp_avg: Tensor | None = None  # fp32; only AdamW has moments
    exp_avg_sq: Tensor | None = None
    segments: Sequence[_Segment] = ()

    @property
    def model_weights(self) -> Tensor:
        """The weights that the model computes with, in the training precision."""
        return self.bucket.local_data

    @property
    def fp32_weights(self) -> Tensor:
        """The weights that a step updates."""
        return self.model_weights if self.master is None else self.master

    @property
    def grad(self) -> Tensor:
        return self.bucket.local_grad

    @property
    def is_first_replica(self) -> bool:
        """Whether this rank speaks for the shard.

        Some weights, such as a norm's under tensor parallelism, have equal copies on several ranks. Each rank updates
        its copy, but only the first may count towards a norm or go into a checkpoint.
        """
        return self.bucket.replicas.index == 0


class DistributedOptimizer:
    """The optimizer of one rank. It gives the trainable weights their storage, so it is also what loads the model."""

    def __init__(
        self, model: Transformer, config: OptimConfig, groups: dict[str, ParamGroup], weights: Tensors
    ) -> None:
        self.model = model
        self.config = config
        self.groups = groups  # by the name of each trainable weight
        self.buffers = GradientBuffers(model.weights, model.mesh, model.dtype)
        self.updates = 0  # steps taken, which leaves out those that were skipped. AdamW's bias correction goes by it
        self._shards = [_Shard(bucket) for bucket in self.buffers.buckets]
        load_weights(model, weights)  # before the state takes its room, since quantizing needs some for a while
        self._allocate_state()
        self._load_masters(weights)

    def load_weights(self, weights: Tensors) -> None:
        """Loads the model and the master weights. Weights that `weights` lacks stay as they are."""
        self.buffers.wait()
        load_weights(self.model, weights)
        self._load_masters(weights)

    def _load_masters(self, weights: Tensors) -> None:
        """Reads them from the files, which may hold more digits than the training precision does."""
        load_boxes(
            weights, [(box, view) for box, view in self.views(masters=True, moments=False) if box.name in weights]
        )

    def _allocate_state(self) -> None:
        if self.config.name == "none":
            return
        for shard in self._shards:
            if self.model.dtype != torch.float32:
                shard.master = torch.zeros_like(shard.grad)
            if self.config.name == "adamw":
                shard.exp_avg = torch.zeros_like(shard.grad)
                shard.exp_avg_sq = torch.zeros_like(shard.grad)
            shard.segments = _cut_where_rates_change(shard, self.groups)

    def reset(self) -> None:
        """Forgets the moments, and how many updates there have been."""
        self.updates = 0
        for _, moment in self.views(masters=False, moments=True):
            moment.zero_()

    def gradient_views(self) -> Iterator[tuple[Box, Tensor]]:
        """Yields this rank's part of the reduced gradient. Over all ranks, each element comes once."""
        for shard in self._shards:
            if shard.is_first_replica:
                yield from shard.bucket.local_views(shard.grad)

    def squared_norm(self) -> Tensor:
        """Returns this rank's share of the squared gradient norm, `[1]` in float64. The ranks' sum is the whole."""
        total = torch.zeros(1, dtype=torch.float64, device=self.model.mesh.device)
        for shard in self._shards:
            if not shard.is_first_replica:
                continue
            # Rows in fp32 and then their sum in float64: one fp32 sum over millions of squares loses digits on the CPU.
            in_full_rows = len(shard.grad) // NORM_ROW * NORM_ROW
            full_rows = shard.grad[:in_full_rows].view(-1, NORM_ROW)
            last_row = shard.grad[None, in_full_rows:]  # [1, fewer than NORM_ROW]
            for rows in (full_rows, last_row):
                total += torch.linalg.vector_norm(rows, dim=1).double().square().sum()
        return total

    def step(self, *, lr: float, group_factor: float, grad_scale: float, keeps_gradient: bool = False) -> None:
        """Updates this rank's shards. The new weights travel as the next step begins.

        `lr` is the run's learning rate, and `group_factor` multiplies those that groups have of their own. `grad_scale`
        multiplies the gradient: it clips, and undoes the loss scale. Without `keeps_gradient`, that may be overwritten.
        """
        self.updates += 1
        if self.config.name == "none":
            return
        update = self._adamw_update if self.config.name == "adamw" else self._sgd_update
        for shard in self._shards:
            kept = shard.grad.clone() if keeps_gradient else None
            for segment in shard.segments:
                own_lr = segment.rates.lr
                update(shard, segment, lr=lr if own_lr is None else own_lr * group_factor, grad_scale=grad_scale)
            if kept is not None:
                shard.grad.copy_(kept)
            shard.bucket.after_update()

    def _adamw_update(self, shard: _Shard, segment: _Segment, *, lr: float, grad_scale: float) -> None:
        """AdamW (Loshchilov and Hutter, 2017, arXiv:1711.05101)."""
        assert shard.exp_avg is not None and shard.exp_avg_sq is not None
        span = segment.span
        beta1, beta2 = self.config.betas
        step = AdamStep(
            number=self.updates,
            lr=lr,
            weight_decay=segment.rates.weight_decay,
            beta1=beta1,
            beta2=beta2,
            eps=self.config.eps,
            grad_scale=grad_scale,
        )
        rounded = None if shard.master is None else shard.model_weights[span]  # the kernel writes the new weights here
        kernels = select_twin("optim.update", "auto", self.model.mesh.device)
        kernels.adamw_update(
            shard.fp32_weights[span], shard.grad[span], shard.exp_avg[span], shard.exp_avg_sq[span], rounded, step
        )

    def _sgd_update(self, shard: _Shard, segment: _Segment, *, lr: float, grad_scale: float) -> None:
        """SGD with decoupled weight decay and no momentum."""
        span = segment.span
        weights = shard.fp32_weights[span]
        if segment.rates.weight_decay:
            weights.mul_(1 - lr * segment.rates.weight_decay)
        weights.add_(shard.grad[span], alpha=-lr * grad_scale)
        if shard.master is not None:
            shard.model_weights[span].copy_(weights)

    def views(self, *, masters: bool, moments: bool, once: bool = False) -> Iterator[tuple[Box, Tensor]]:
        """This rank's state, as boxes of the checkpoint's named tensors, each with its view.

        `once` is for saving: over all ranks, every element then comes exactly once. Replicas after the first give
        nothing, and weights that are their own master count among the masters.
        """
        for shard in self._shards:
            if once and not shard.is_first_replica:
                continue
            if masters and (once or shard.master is not None):
                yield from shard.bucket.local_views(shard.fp32_weights)
            if moments:
                yield from _moment_views(shard.bucket, "exp_avg", shard.exp_avg)
                yield from _moment_views(shard.bucket, "exp_avg_sq", shard.exp_avg_sq)


def _moment_views(bucket: FlatBucket, prefix: str, moment: Tensor | None) -> Iterator[tuple[Box, Tensor]]:
    """The boxes of one moment. In a checkpoint, that of the weight NAME is called `prefix/NAME`."""
    if moment is None:
        return
    for box, view in bucket.local_views(moment):
        yield replace(box, name=f"{prefix}/{box.name}"), view


def _cut_where_rates_change(shard: _Shard, rates: dict[str, ParamGroup]) -> list[_Segment]:
    """The shard's segments. Padding goes with the weight before it: it is zero, and stays so."""
    # A fused weight has a box for each of its parts, and their rates can differ.
    rates_from: dict[int, ParamGroup] = {}  # by the box's offset in the shard
    for box, view in shard.bucket.local_views(shard.grad):
        offset = int(view.storage_offset() - shard.grad.storage_offset())
        rates_from[offset] = rates[box.name]

    starts: list[int] = []
    for offset in sorted(rates_from):
        if not starts or rates_from[offset] != rates_from[starts[-1]]:
            starts.append(offset)
    return [_Segment(slice(start, stop), rates_from[start]) for start, stop in pairwise([*starts, len(shard.grad)])]
