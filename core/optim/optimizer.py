"""The distributed optimizer: updates fp32 master weights, of which each data-parallel rank has a shard.

This is ZeRO (Rajbhandari et al., 2019, arXiv:1910.02054). A rank has the reduced gradient, the master weights and the
moments of only its own shard of each bucket. AdamW and SGD work element by element, so they update that shard where it
lies. Muon and the user's optimizers need whole tensors, which `mapped.py` gathers for them. Under ZeRO-1 the ranks then
all-gather the new weights, and under ZeRO-3 each pass does.

A shard is cut with no regard for where a weight begins. Its views map it back to boxes of named tensors, which is how
checkpoints see it.

With `model.quantize_aware`, a projection's master weights are rounded to the four-bit grid on their way into the model.
The gradient of the rounded weights then updates the masters, which is the straight-through estimator (Bengio et al.,
2013, arXiv:1308.3432).
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from stillhouse.core.checkpoint.hf.pretrained import load_weights
from stillhouse.core.checkpoint.tensors import Tensors, load_boxes
from stillhouse.core.config.schema import OptimConfig
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.optim.mapped import MappedOptimizer
from stillhouse.core.optim.muon import Muon
from stillhouse.core.optim.param_groups import OptimizerFunction, ParamGroup
from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.optim.update_torch import AdamStep
from stillhouse.parallel.boxes import Box
from stillhouse.parallel.collectives import broadcast, gather_objects
from stillhouse.parallel.zero.buckets import FlatBucket
from stillhouse.parallel.zero.buffers import GradientBuffers

NORM_ROW = 4096  # elements that the gradient norm sums in fp32
ELEMENTWISE = ("adamw", "sgd", "none")  # the optimizers that are not mapped
MOMENTS = ("exp_avg", "exp_avg_sq")  # AdamW's. In a checkpoint, those of the weight NAME are `exp_avg/NAME` and so on
# In a checkpoint, NAME is a rounded weight's value on the grid, and these two prefixes give the rest of it.
MASTER = "master/"
SCALE = "scale/"


@dataclass
class _Segment:
    """Covers a stretch of a shard whose weights are in one group, so that one kernel call updates it."""

    span: slice  # within the shard
    group: ParamGroup
    moments: dict[str, Tensor] = field(default_factory=dict)  # `[span]` in fp32, by name. Only AdamW has any


class _Shard:
    """This data-parallel rank's part of one bucket. Every tensor is flat, `[shard elements]`."""

    def __init__(self, bucket: FlatBucket, groups: Mapping[str, ParamGroup], has_master: bool) -> None:
        self.bucket = bucket
        self.grad = bucket.local_grad
        self.weights = bucket.local_data  # in the training precision
        self.has_master = has_master or bucket.kind.is_rounded  # otherwise the weights are their own master
        self.master = torch.zeros_like(self.grad) if self.has_master else self.weights
        self.scales = torch.zeros_like(self.grad, dtype=torch.bfloat16) if bucket.kind.is_rounded else None
        self.moment_views: list[tuple[Box, Tensor]] = []  # the segments' moments, as a checkpoint's tensors
        self.segments = list(self._cut_into_segments(groups))
        # Some weights, such as a norm's under tensor parallelism, have equal copies on several ranks. Only the first
        # of those counts towards the gradient's norm, goes into a checkpoint, and meets a mapped optimizer.
        self.is_first_replica = bucket.replicas.index == 0
        names = [box.name for weight in bucket.weights for box in weight.boxes]
        self.has_mapped_weights = any(groups[name].optimizer not in ELEMENTWISE for name in names)

    def grid_views(self) -> Iterator[tuple[Box, Tensor]]:
        """Yields the masters and the scales of rounded weights, as a checkpoint's tensors."""
        if self.scales is not None:
            for prefix, values in ((MASTER, self.master), (SCALE, self.scales)):
                for box, view in self.bucket.local_views(values):
                    yield replace(box, name=prefix + box.name), view

    def _cut_into_segments(self, groups: Mapping[str, ParamGroup]) -> Iterator[_Segment]:
        """Yields the segments. The padding between two weights of one group lies inside theirs, and stays zero."""

        def start_of(view: Tensor) -> int:
            return int(view.storage_offset() - self.grad.storage_offset())

        def stop_of(view: Tensor) -> int:
            last = sum((extent - 1) * stride for extent, stride in zip(view.shape, view.stride(), strict=True))
            return start_of(view) + last + 1

        # A fused weight has a box for each of its parts, and their groups can differ.
        views = sorted(self.bucket.local_views(self.grad), key=lambda pair: start_of(pair[1]))
        for group, neighbours in groupby(views, key=lambda pair: groups[pair[0].name]):
            members = list(neighbours)
            start = start_of(members[0][1])
            segment = _Segment(slice(start, max(stop_of(view) for _, view in members)), group)
            for kind in MOMENTS if group.optimizer == "adamw" else ():
                moment = segment.moments[kind] = torch.zeros_like(self.grad[segment.span])
                for box, view in members:
                    in_moment = moment.as_strided(view.shape, view.stride(), start_of(view) - start)
                    self.moment_views.append((replace(box, name=f"{kind}/{box.name}"), in_moment))
            yield segment


class DistributedOptimizer:
    """Updates this rank's shards. It gives the trainable weights their storage, so it also loads the model.

    Args:
        model: The student, whose weights have no storage yet.
        config: Gives AdamW's `betas` and `eps`.
        groups: The group of each trainable weight, by name.
        weights: The values that the model starts from.
        functions: The user's optimizer functions, by the names that `groups` have for them.
    """

    def __init__(
        self,
        model: Transformer,
        config: OptimConfig,
        groups: dict[str, ParamGroup],
        weights: Tensors,
        functions: Mapping[str, OptimizerFunction],
    ) -> None:
        self.model = model
        self.config = config
        self.groups = groups
        self.buffers = GradientBuffers(model.weights, model.mesh, model.dtype)
        self.updates = 0  # steps taken, which leaves out those that were skipped. AdamW's bias correction goes by it
        self._has_updates = any(group.optimizer != "none" for group in groups.values())
        load_weights(model, weights)  # before the state takes its room, since quantizing needs some for a while
        has_masters = self._has_updates and model.dtype != torch.float32
        self._shards = [_Shard(bucket, groups, has_masters) for bucket in self.buffers.buckets]
        self._load_masters(weights)
        self._first_replicas = [shard for shard in self._shards if shard.is_first_replica]
        self._moment_views = [pair for shard in self._shards for pair in shard.moment_views]

        # There is a mapped optimizer for each function and learning rate. All ranks have the same.
        weight_decays: dict[tuple[str, float | None], dict[str, float]] = defaultdict(dict)
        for name, group in groups.items():
            if group.optimizer not in ELEMENTWISE:
                weight_decays[group.optimizer, group.lr][name] = group.weight_decay
        functions = {"muon": Muon, **functions}
        self._mapped = [
            (MappedOptimizer(name, functions[name], decays, model, self.master_views(), self.gradient_views()), lr)
            for (name, lr), decays in weight_decays.items()
        ]

    def restart(self, weights: Tensors) -> None:
        """Loads the model and the master weights, and forgets all state. Weights that `weights` lacks stay."""
        self.buffers.wait()
        load_weights(self.model, weights)
        self._load_masters(weights)
        self.reset()

    def reset(self) -> None:
        """Forgets all state. The mapped optimizers start from the present master weights."""
        self.updates = 0
        for _, moment in self._moment_views:
            moment.zero_()
        for mapped, _ in self._mapped:
            mapped.reset()

    @cached_property
    def _grid_views(self) -> list[tuple[Box, Tensor]]:
        return [pair for shard in self._shards for pair in shard.grid_views()]

    def has_grid_in(self, tensors: Tensors) -> bool:
        """Returns whether `tensors` have the masters and the scales of all rounded weights that train, on any rank."""
        return all(gather_objects(all(box.name in tensors for box, _ in self._grid_views), self.model.mesh.host))

    def load_grid(self, tensors: Tensors) -> None:
        """Loads the masters and the scales that `tensors` have of rounded weights. `reset` must follow."""
        load_boxes(tensors, [(box, view) for box, view in self._grid_views if box.name in tensors])

    def _load_masters(self, weights: Tensors) -> None:
        """Reads the masters from the files, which may hold more digits than the training precision does."""
        for shard in self._shards:
            if shard.has_master:
                load_boxes(
                    weights, [pair for pair in shard.bucket.local_views(shard.master) if pair[0].name in weights]
                )

    def squared_norm(self) -> Tensor:
        """Returns this rank's share of the squared gradient norm, `[1]` in float64. The ranks' sum is the whole."""
        total = torch.zeros(1, dtype=torch.float64, device=self.model.mesh.device)
        for shard in self._first_replicas:
            # Rows in fp32 and then their sum in float64: one fp32 sum over millions of squares loses digits on the CPU.
            in_full_rows = len(shard.grad) // NORM_ROW * NORM_ROW
            full_rows = shard.grad[:in_full_rows].view(-1, NORM_ROW)
            last_row = shard.grad[None, in_full_rows:]  # [1, fewer than NORM_ROW]
            for rows in (full_rows, last_row):
                total += torch.linalg.vector_norm(rows, dim=1).double().square().sum()
        return total

    def step(self, *, lr: float, group_factor: float, grad_scale: float, keeps_gradient: bool = False) -> None:
        """Updates this rank's shards. The new weights travel as the next step begins.

        Args:
            lr: The run's learning rate.
            group_factor: Multiplies the rates that groups have of their own.
            grad_scale: Multiplies the gradient. It clips, and undoes the loss scale.
            keeps_gradient: Without it, the gradient may be overwritten.
        """
        self.updates += 1
        if not self._has_updates:
            return

        def rate(own_lr: float | None) -> float:
            return lr if own_lr is None else own_lr * group_factor

        failures = [mapped.step(rate(own_lr), grad_scale) for mapped, own_lr in self._mapped]
        for shard in self._shards:
            if shard.has_mapped_weights:  # only the first replica has their new values
                broadcast(shard.master, shard.bucket.replicas)
        for shard in self._shards:
            kept = shard.grad.clone() if keeps_gradient else None
            for segment in shard.segments:
                self._update(shard, segment, rate(segment.group.lr), grad_scale)
            if kept is not None:
                shard.grad.copy_(kept)
            shard.bucket.after_update()
        if any(not mapped.is_built_in for mapped, _ in self._mapped):
            local_failure = next(filter(None, failures), None)
            for failure in [local_failure, *gather_objects(local_failure, self.model.mesh.host)]:
                if failure is not None:
                    raise failure

    def _update(self, shard: _Shard, segment: _Segment, lr: float, grad_scale: float) -> None:
        """Updates a segment's master weights, unless a mapped optimizer has, and rounds them into the model's."""
        device = self.model.mesh.device
        master = shard.master[segment.span]
        grad = shard.grad[segment.span]
        weights = shard.weights[segment.span]
        rounded = weights if shard.has_master and shard.scales is None else None  # only to the training precision
        weight_decay = segment.group.weight_decay
        if segment.group.optimizer == "adamw":
            beta1, beta2 = self.config.betas
            step = AdamStep(self.updates, lr, weight_decay, beta1, beta2, self.config.eps, grad_scale)
            kernels = select_twin("optim.update", "auto", device)
            kernels.adamw_update(master, grad, **segment.moments, rounded=rounded, step=step)
        else:
            if segment.group.optimizer == "sgd":
                if weight_decay:
                    master.mul_(1 - lr * weight_decay)
                master.add_(grad, alpha=-lr * grad_scale)
            if rounded is not None:
                rounded.copy_(master)
        if shard.scales is not None:
            select_twin("int4.grid", "auto", device).round_to_grid(master, shard.scales[segment.span], weights)

    def trained_views(self) -> Iterator[tuple[Box, Tensor]]:
        """Yields this rank's part of what has been trained: the masters or, of rounded weights, the grid's values."""
        for shard in self._first_replicas:
            yield from shard.bucket.local_views(shard.master if shard.scales is None else shard.weights)

    def master_views(self) -> Iterator[tuple[Box, Tensor]]:
        """Yields this rank's part of the master weights. Over all ranks, each element comes once."""
        for shard in self._first_replicas:
            yield from shard.bucket.local_views(shard.master)

    def gradient_views(self) -> Iterator[tuple[Box, Tensor]]:
        """Yields this rank's part of the reduced gradient. Over all ranks, each element comes once."""
        for shard in self._first_replicas:
            yield from shard.bucket.local_views(shard.grad)

    def state_views(self) -> Iterator[tuple[Box, Tensor]]:
        """Yields this rank's part of all the optimizers' state. Over all ranks, each element comes once."""
        for shard in self._first_replicas:
            yield from shard.moment_views
            yield from shard.grid_views()
        for mapped, _ in self._mapped:
            yield from mapped.state_views()

    def load_state(self, tensors: Tensors, updates: int) -> bool:
        """Loads the state from a checkpoint's tensors, and returns whether it did. All ranks must call it together.

        All weights share one count of updates, so if any lacks its state, none is loaded.
        """
        has_moments = all(box.name in tensors for box, _ in self._moment_views)
        is_complete = has_moments and all(mapped.state.is_in(tensors) for mapped, _ in self._mapped)
        if not all(gather_objects(is_complete, self.model.mesh.host)):
            return False
        load_boxes(tensors, self._moment_views)
        for mapped, _ in self._mapped:
            mapped.state.load(tensors)
        self.updates = updates
        return True
