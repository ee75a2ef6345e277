"""A ZeRO-3 bucket: a rank keeps only its slice of the weights and of their gradient. `zero3.py` says when they move."""

from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from stillhouse.parallel.collectives import all_gather_into, reduce_scatter_into
from stillhouse.parallel.mesh import Mesh
from stillhouse.parallel.weight import Weight
from stillhouse.parallel.zero.flat_bucket import FlatBucket


class ShardedBucket(FlatBucket):
    """Every rank of `dp` must make the same calls. It takes no memory until its weights are loaded."""

    def __init__(self, weights: list[Weight], mesh: Mesh, dtype: torch.dtype) -> None:
        super().__init__(weights, mesh)
        self._device = mesh.device
        self._dtype = torch.uint8 if self.kind.is_packed else dtype
        self._whole: Tensor | None = None  # [numel], from `start_gather` until `free`
        self._whole_grad: Tensor | None = None  # [numel], from the first gradient until `finish_reduce`
        self._gather: dist.Work | None = None
        self._reduce: dist.Work | None = None

    @cached_property
    def local_data(self) -> Tensor:
        return torch.zeros(self.slice_numel, dtype=self._dtype, device=self._device)

    @cached_property
    def local_grad(self) -> Tensor:
        return torch.zeros(self.slice_numel, dtype=torch.float32, device=self._device)

    def after_update(self) -> None:
        """Nothing travels: the next pass gathers the new weights as it comes to them."""

    def start_gather(self) -> None:
        """Does nothing if the weights are here already, or on their way."""
        if self._whole is None:
            self._whole = self.local_data.new_empty(self.numel)
            self._gather = all_gather_into(self._whole, self.local_data, group=self.dp.handle, async_op=True)

    def _finish_gather(self) -> None:
        if self._gather is not None:
            self._gather.wait()
            self._gather = None

    def whole(self) -> Tensor:
        """All ranks' slices of the weights, `[numel]`."""
        self.start_gather()
        self._finish_gather()
        assert self._whole is not None
        return self._whole

    def free(self) -> None:
        self._finish_gather()
        self._whole = None

    def whole_grad(self) -> Tensor:
        """Where one backward pass adds up this rank's gradient, `[numel]`."""
        self.finish_reduce()
        if self._whole_grad is None:
            self._whole_grad = torch.zeros(self.numel, dtype=torch.float32, device=self._device)
        return self._whole_grad

    def start_reduce(self) -> None:
        """A rank that has no gradient, as one without images has none for the vision encoder, gives zeros."""
        grad = self.whole_grad()
        self._reduce = reduce_scatter_into(grad[self.local_slice], grad, group=self.dp.handle, async_op=True)

    def finish_reduce(self) -> None:
        """Adds the ranks' sum to `local_grad`, and frees the whole gradient."""
        if self._reduce is None:
            return
        assert self._whole_grad is not None
        self._reduce.wait()
        self._reduce = None
        self.local_grad.add_(self._whole_grad[self.local_slice])
        self._whole_grad = None
