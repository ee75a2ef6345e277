"""Decides what becomes of each tensor that autograd saves: it is kept, recomputed or offloaded.

One rule covers every recompute flag: a named part keeps its inputs and nothing else. Whatever it makes, inside or as
its result, is made again when backward first asks for it (Chen et al., 2016, arXiv:1604.06174). An input that an
earlier part made is recomputed in turn, so the flags combine freely.

All of this goes through saved-tensor hooks: in place of each tensor, autograd holds a function that restores it.
"""

import itertools
import operator
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.weak import WeakIdKeyDictionary

from stillhouse.core.model.memory.offload import Offloader
from stillhouse.parallel.collectives import ReplayComplete

Result = TypeVar("Result", Tensor, tuple[Tensor, ...])
Restore = Callable[[], Tensor]  # what autograd holds in place of a saved tensor
Save = Callable[[Tensor], Any]  # the hook that gets each tensor that autograd saves

# The part that gathers a tree's branches. It is recomputed even inside another part, whose replay would otherwise hold
# all of a layer's branches at once.
BRANCHES = "branches"


def _restore_view(fetch: Restore, view: Tensor) -> Restore:
    """Returns a function that restores `view`, whose storage `fetch` brings back. Only the view's geometry is kept."""
    offset = view.storage_offset()
    shape = view.shape
    stride = view.stride()
    dtype = view.dtype

    def restore() -> Tensor:
        base = fetch()
        return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), offset, shape, stride)

    return restore


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


class _Dropped:
    """Stands for a tensor that its region can make again. It lives as long as some autograd node needs it."""

    def __init__(self, region: "_Region") -> None:
        self.region = region
        self.tensor: Tensor | None = None

    def fetch(self) -> Tensor:
        if self.tensor is None:
            self.region.replay()
        assert self.tensor is not None
        return self.tensor


class _Region:
    """Records one call of a recomputed part.

    Its tensors are numbered as they appear: those that autograd saves inside it, and then its results. A replay makes
    them in the same order, and so knows which is which.
    """

    def __init__(
        self, saved_tensors: "SavedTensors", part: Callable[..., Any], inputs: tuple[Tensor, ...], save: Save
    ) -> None:
        self.saved_tensors = saved_tensors
        self.part = part
        self.inputs = [(save(tensor), tensor.requires_grad) for tensor in inputs]
        self.dropped: weakref.WeakValueDictionary[int, _Dropped] = weakref.WeakValueDictionary()  # by number
        self.numbers = itertools.count()

    def drop(self, number: int) -> _Dropped:
        return self.dropped.setdefault(number, _Dropped(self))

    def replay(self) -> None:
        """Runs the part again, and fills in each dropped tensor that backward still needs."""
        inputs = [restore().detach().requires_grad_(requires_grad) for restore, requires_grad in self.inputs]
        self.inputs = []  # a region is replayed once, so they can be freed
        last_needed = max(self.dropped)
        self.numbers = itertools.count()

        def refill(tensor: Tensor) -> None:
            number = next(self.numbers)
            if dropped := self.dropped.get(number):
                dropped.tensor = tensor.detach()
            if number >= last_needed:
                raise ReplayComplete

        # The replay's own graph never runs backward, so nothing asks for what `refill` returns.
        with suppress(ReplayComplete), torch.enable_grad(), self.saved_tensors.inside_region(refill):
            for result in _as_tuple(self.part(*inputs)):
                refill(result)


class SavedTensors:
    """Holds the tensors that one forward pass saves for backward.

    Args:
        recompute: The names of the parts that keep only their inputs.
        offloader: Moves all other saved tensors to the host, if it is given.
    """

    def __init__(self, recompute: Collection[str] = (), offloader: Offloader | None = None) -> None:
        self._recompute = recompute
        self._offloader = offloader
        self._region_results = WeakIdKeyDictionary()  # a result's storage -> a function that drops it
        self._region_hook: Save | None = None  # that of the innermost region that is running

    def recomputes(self, name: str) -> bool:
        return name in self._recompute

    @contextmanager
    def layer(self) -> Iterator[None]:
        """Brackets a layer, which is the unit of offloading. Inside, whatever autograd saves goes through `save`."""
        if not (torch.is_grad_enabled() and (self._recompute or self._offloader)):
            yield
            return
        with saved_tensors_hooks(self.save, operator.call):
            yield
        if self._offloader is not None:
            self._offloader.end_layer()

    def finish(self) -> None:
        """Frees the last layer too, since a pipeline runs other micro-batches before this one's backward."""
        if self._offloader is not None:
            self._offloader.end_layer()

    @contextmanager
    def inside_region(self, hook: Save) -> Iterator[None]:
        """Sends whatever autograd saves within the block to a region's `hook`."""
        outer_hook = self._region_hook
        self._region_hook = hook
        try:
            with saved_tensors_hooks(hook, operator.call):
                yield
        finally:
            self._region_hook = outer_hook

    def save(self, tensor: Tensor) -> Restore:
        """Drops a tensor that a recomputed part made. Any other is offloaded if it can be, or else kept."""
        if drop := self._region_results.get(tensor.untyped_storage()):
            return _restore_view(drop().fetch, tensor)
        offloaded = None if self._offloader is None else self._offloader.take(tensor)
        if offloaded is not None:
            return _restore_view(offloaded.fetch, tensor)
        kept = tensor.detach()  # a node that held its own result would never be freed
        return lambda: kept

    def run(self, name: str, part: Callable[..., Result], *inputs: Tensor) -> Result:
        """Calls `part`. If `name` is recomputed, only the inputs are kept. An enclosing region covers inner ones."""
        is_covered = self._region_hook is not None and name != BRANCHES
        if name not in self._recompute or is_covered or not torch.is_grad_enabled():
            return part(*inputs)
        save_outside = self._region_hook or self.save
        region = _Region(self, part, inputs, save_outside)
        # Weak, because autograd keeps the hook below for as long as it keeps the saved tensors.
        input_storages = WeakIdKeyDictionary({tensor.untyped_storage(): True for tensor in inputs})

        def save_inside(tensor: Tensor) -> Restore:
            number = next(region.numbers)
            storage = tensor.untyped_storage()
            if storage in input_storages:
                return save_outside(tensor)
            if storage in self._region_results:  # an inner region has made it
                return self.save(tensor)
            return region.drop(number).fetch

        with self.inside_region(save_inside):
            result = part(*inputs)
        if name != "layer":  # a layer's result is the next layer's kept input
            for tensor in _as_tuple(result):
                self._region_results[tensor.untyped_storage()] = partial(region.drop, next(region.numbers))
        return result
