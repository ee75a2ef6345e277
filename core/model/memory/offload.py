"""Moves saved activations to host memory during forward, and fetches them a layer ahead during backward.

Copies run beside the computation: a layer's activations leave while the next layer runs, and in backward they come back
while the layer above runs.
"""

import math
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stillhouse.core.utils.device import HostPiece, OffloadStream


class OffloadedStorage:
    """Moves one storage to the host and back, as bytes. It lives as long as some autograd node needs it."""

    def __init__(self, offloader: "Offloader", layer: int, tensor: Tensor) -> None:
        self.offloader = offloader
        self.layer = layer
        self.on_device: Tensor | None = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self.on_host: list[HostPiece] | None = None
        self.copy_done: object = None  # the event of the latest copy, in either direction

    def start_offload(self) -> None:
        assert self.on_device is not None
        self.on_host, self.copy_done = self.offloader.stream.to_host(self.on_device)

    def finish_offload(self) -> None:
        self.offloader.stream.wait(self.copy_done)
        self.on_device = None

    def start_fetch(self) -> None:
        if self.on_device is None:
            assert self.on_host is not None
            self.on_device, self.copy_done = self.offloader.stream.to_device(self.on_host)
            self.offloader.arriving.append(self)

    def fetch(self) -> Tensor:
        """Returns the bytes, back on the device."""
        self.offloader.prefetch(self.layer)
        self.offloader.stream.wait(self.copy_done)
        assert self.on_device is not None
        return self.on_device


class Offloader:
    """Tracks the offloaded storages of one forward pass, by layer. At most two layers' worth are on the device.

    Args:
        stream: Runs the copies.
        resident: Tensors that stay on the device in any case, such as weights. Moving them would free nothing.
    """

    def __init__(self, stream: OffloadStream, resident: Iterable[Tensor]) -> None:
        self.stream = stream
        # Storages with a copy in flight are held here, so that none is freed before its copy has been waited for.
        self.arriving: list[OffloadedStorage] = []
        self._leaving: list[OffloadedStorage] = []
        self._by_layer: list[list[weakref.ref[OffloadedStorage]]] = [[]]  # the last is the layer that is running
        self._lowest_fetched_layer = math.inf
        self._resident = WeakIdKeyDictionary({tensor.untyped_storage(): True for tensor in resident})
        self._by_storage = WeakIdKeyDictionary()  # storage -> a weak reference to its `OffloadedStorage`

    def take(self, tensor: Tensor) -> OffloadedStorage | None:
        """Marks a saved tensor's storage to leave when the current layer ends. Returns None if it should stay."""
        storage = tensor.untyped_storage()
        if storage in self._resident or tensor.device.type != self.stream.device.type or tensor.ndim == 0:
            return None
        offloaded = self._by_storage[storage]() if storage in self._by_storage else None
        # What several layers save, such as shared keys, leaves and comes back with each of them.
        if offloaded is None or offloaded.layer != len(self._by_layer) - 1:
            offloaded = OffloadedStorage(self, len(self._by_layer) - 1, tensor)
            self._by_storage[storage] = weakref.ref(offloaded)
            self._by_layer[-1].append(weakref.ref(offloaded))
        return offloaded

    def _still_needed(self, layer: int) -> list[OffloadedStorage]:
        referents = (reference() for reference in self._by_layer[layer])
        return [offloaded for offloaded in referents if offloaded is not None]

    def end_layer(self) -> None:
        """Frees the layer before, whose copies ran beside this one, and starts this one's copies."""
        for offloaded in self._leaving:
            offloaded.finish_offload()
        self._leaving = self._still_needed(-1)
        for offloaded in self._leaving:
            offloaded.start_offload()
        self._by_layer.append([])

    def prefetch(self, layer: int) -> None:
        """Waits for the storages of `layer`, which backward has reached, and starts on those of the layer below."""
        if self._lowest_fetched_layer <= layer:
            return
        self._lowest_fetched_layer = layer
        for offloaded in self._still_needed(layer):
            offloaded.start_fetch()
        for offloaded in self.arriving:
            self.stream.wait(offloaded.copy_done)
        self.arriving = []
        if layer > 0:
            for offloaded in self._still_needed(layer - 1):
                offloaded.start_fetch()
