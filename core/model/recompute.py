"""Decides what becomes of each tensor that autograd saves: kept, recomputed or offloaded.

One rule covers every recompute flag: a named part keeps its inputs and nothing else. Whatever it
makes, inside or as its result, is made again when backward first asks for it. An input that an
earlier part made is recomputed in turn, so the flags combine freely.
"""

import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.weak import WeakIdKeyDictionary

from stillhouse.core.model.offload import Offloader

Result = TypeVar("Result", Tensor, tuple[Tensor, ...])
Restore = Callable[[], Tensor]


class Source(Protocol):
    def fetch(self) -> Tensor:
        """A tensor on a storage with the same contents as the one that was let go."""


def _restore_view(source: Source, like: Tensor) -> Restore:
    geometry, dtype = (like.storage_offset(), like.shape, like.stride()), like.dtype

    def restore() -> Tensor:
        base = source.fetch()
        return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), *geometry)

    return restore


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


class _Done(Exception):
    """Ends a replay once it has made all that is still needed."""


class _Dropped:
    """A tensor that its region can make again. It lives as long as some autograd node needs it."""

    def __init__(self, region: "_Region") -> None:
        self.region = region
        self.tensor: Tensor | None = None

    def fetch(self) -> Tensor:
        if self.tensor is None:
            self.region.replay()
        assert self.tensor is not None
        return self.tensor


class _Region:
    """One call of a recomputed part. Its tensors are numbered: those saved inside, then its results."""

    def __init__(self, stash: "Stash", part: Callable[..., Any], inputs: tuple[Tensor, ...]) -> None:
        self.stash, self.part = stash, part
        self.inputs = [(stash.save(tensor), tensor.requires_grad) for tensor in inputs]
        self.dropped: weakref.WeakValueDictionary[int, _Dropped] = weakref.WeakValueDictionary()
        self.count = 0

    def drop(self, index: int) -> _Dropped:
        return self.dropped.setdefault(index, _Dropped(self))

    def replay(self) -> None:
        inputs = [restore().detach().requires_grad_(needs_grad) for restore, needs_grad in self.inputs]
        self.inputs = []
        last, self.count = max(self.dropped), 0

        def refill(tensor: Tensor) -> None:
            if dropped := self.dropped.get(self.count):
                dropped.tensor = tensor.detach()
            self.count += 1
            if self.count > last:
                raise _Done

        with suppress(_Done), self.stash.inside_region(), torch.enable_grad(), saved_tensors_hooks(refill, lambda x: x):
            for result in _as_tuple(self.part(*inputs)):
                refill(result)


class Stash:
    """The saved tensors of one forward pass."""

    def __init__(self, recompute: Collection[str] = (), offloader: Offloader | None = None) -> None:
        self._recompute, self._offloader = recompute, offloader
        self._results = WeakIdKeyDictionary()  # storage -> the region that made it, and its number there
        self._nested = False

    @contextmanager
    def layer(self) -> Iterator[None]:
        """Brackets a layer, which is the unit of offloading."""
        active = torch.is_grad_enabled() and (self._recompute or self._offloader)
        with saved_tensors_hooks(self.save, lambda restore: restore()) if active else nullcontext():
            yield
        if active and self._offloader:
            self._offloader.end_layer()

    @contextmanager
    def inside_region(self) -> Iterator[None]:
        outer, self._nested = self._nested, True
        try:
            yield
        finally:
            self._nested = outer

    def save(self, tensor: Tensor) -> Restore:
        if made_by := self._results.get(tensor.untyped_storage()):
            return _restore_view(made_by[0].drop(made_by[1]), tensor)
        if self._offloader and (moved := self._offloader.take(tensor)):
            return _restore_view(moved, tensor)
        kept = tensor.detach()  # a node that held its own result would never be freed
        return lambda: kept

    def recomputes(self, name: str) -> bool:
        return name in self._recompute

    def finish(self) -> None:
        if self._offloader is not None:
            self._offloader.finish()

    def run(self, name: str, part: Callable[..., Result], *inputs: Tensor) -> Result:
        """Calls `part`. If `name` is recomputed, only the inputs are kept. An enclosing region covers inner ones."""
        if name not in self._recompute or self._nested or not torch.is_grad_enabled():
            return part(*inputs)
        region = _Region(self, part, inputs)
        # Weak, because autograd keeps the hook below for as long as it keeps the saved tensors.
        given = WeakIdKeyDictionary({tensor.untyped_storage(): True for tensor in inputs})

        def save_inside(tensor: Tensor) -> Restore:
            region.count += 1
            return self.save(tensor) if tensor.untyped_storage() in given else region.drop(region.count - 1).fetch

        with self.inside_region(), saved_tensors_hooks(save_inside, lambda restore: restore()):
            result = part(*inputs)
        if name != "layer":  # a layer's result is the next layer's kept input
            for index, tensor in enumerate(_as_tuple(result), region.count):
                self._results[tensor.untyped_storage()] = region, index
        return result
