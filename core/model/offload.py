"""Moves saved activations to host memory during forward, and fetches them a layer ahead during backward."""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stillhouse.core.device import HostLink


class Offloaded:
    """One storage, as bytes. It lives as long as some autograd node needs it."""

    def __init__(self, owner: "Offloader", layer: int, tensor: Tensor) -> None:
        self.owner, self.layer = owner, layer
        self.on_device: Tensor | None = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self.on_host: Tensor | None = None
        self.event: object = None

    def start_offload(self) -> None:
        assert self.on_device is not None
        self.on_host, self.event = self.owner.link.to_host(self.on_device)

    def finish_offload(self) -> None:
        self.owner.link.wait(self.event)
        self.on_device = None

    def prefetch(self) -> None:
        if self.on_device is None:
            assert self.on_host is not None
            self.on_device, self.event = self.owner.link.to_device(self.on_host)
            self.owner.arriving.append(self)

    def fetch(self) -> Tensor:
        self.owner.prefetch(self.layer)
        self.owner.link.wait(self.event)
        assert self.on_device is not None
        return self.on_device


class Offloader:
    """The offloaded storages of one forward pass, by layer. At most two layers' worth are on the device."""

    def __init__(self, link: HostLink, resident: Iterable[Tensor]) -> None:
        self.link = link
        self.arriving: list[Offloaded] = []  # held until their copies have been waited for
        self._leaving: list[Offloaded] = []  # likewise
        self._layers: list[list[weakref.ref[Offloaded]]] = [[]]
        self._fetched_layer: int | None = None
        # Weights and position tables stay on the device whatever happens, so moving them would free nothing.
        self._resident = WeakIdKeyDictionary({tensor.untyped_storage(): True for tensor in resident})
        self._taken = WeakIdKeyDictionary()

    def take(self, tensor: Tensor) -> Offloaded | None:
        storage = tensor.untyped_storage()
        if storage in self._resident or tensor.device.type != self.link.device.type or tensor.ndim == 0:
            return None
        moved = self._taken[storage]() if storage in self._taken else None
        if moved is None:
            moved = Offloaded(self, len(self._layers) - 1, tensor)
            self._taken[storage] = weakref.ref(moved)
            self._layers[-1].append(weakref.ref(moved))
        return moved

    def _alive(self, layer: int) -> list[Offloaded]:
        return [moved for reference in self._layers[layer] if (moved := reference())]

    def end_layer(self) -> None:
        """Frees the layer before, whose copies ran beside this one, and starts this one's."""
        for moved in self._leaving:
            moved.finish_offload()
        self._leaving = self._alive(-1)
        for moved in self._leaving:
            moved.start_offload()
        self._layers.append([])

    def finish(self) -> None:
        """Frees the last layer too: under a pipeline, other micro-batches run before its backward."""
        self.end_layer()

    def prefetch(self, layer: int) -> None:
        """Called as backward reaches `layer`: makes sure of it, and starts on the one below."""
        if self._fetched_layer is not None and self._fetched_layer <= layer:
            return
        self._fetched_layer = layer
        for moved in self._alive(layer):
            moved.prefetch()
        for moved in self.arriving:
            self.link.wait(moved.event)
        self.arriving = []
        for moved in self._alive(layer - 1) if layer else ():
            moved.prefetch()
