"""Saves the state of a `torch.optim.Optimizer` under its parameters' names, so that any rank can take any of them over.

The state of the parameter NAME is described in JSON, whose bytes are the checkpoint's tensor `optimizer/NAME`. The
tensors in that state are `optimizer/NAME/0`, `optimizer/NAME/1` and so on. Nothing is pickled.

`state_dict` would not do: it goes by the parameters' positions, and `load_state_dict` casts integer tensors to floats.
"""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stillhouse.core.checkpoint.tensors import DTYPE_CODES, Tensors

PREFIX = "optimizer/"
SET_BY_THE_RUN = ("params", "param_names", "lr")  # these entries of a parameter group are never saved
CPU = torch.device("cpu")


class UnsavableError(Exception):
    """The state holds a value that only pickle could store. The message is that value's type."""


def _as_stored(tensor: Tensor) -> Tensor:
    """Returns the tensor or, if the file format lacks its dtype, a view of its bytes."""
    return tensor if tensor.dtype in DTYPE_CODES else tensor.flatten().view(torch.uint8)


def _encode(value: Any, tensors: list[Tensor]) -> Any:
    """Returns `value` for JSON. Its tensors are appended to `tensors`, and are referred to by their places there."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case np.generic():
            return _encode(value.item(), tensors)
        case dict() if not isinstance(value, defaultdict):
            return {"dict": [[_encode(key, tensors), _encode(item, tensors)] for key, item in value.items()]}
        case list():
            return [_encode(item, tensors) for item in value]
        case tuple() if not hasattr(value, "_fields"):
            return {"tuple": _encode(list(value), tensors)}
        case deque():
            return {"deque": _encode(list(value), tensors), "maxlen": value.maxlen}
        case Tensor() if type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided:
            tensors.append(_as_stored(value.detach()))
            dtype = str(value.dtype).removeprefix("torch.")
            return {"tensor": len(tensors) - 1, "shape": list(value.shape), "dtype": dtype, "on_cpu": value.is_cpu}
    raise UnsavableError(type(value).__name__)


class _StateDecoder:
    """Undoes `_encode` for one parameter, which may now lie on another kind of device."""

    def __init__(self, tensors: Tensors, key: str, device: torch.device, was_on_cpu: bool, group: dict) -> None:
        self._tensors = tensors
        self._key = key
        self._device = device
        self._was_on_cpu = was_on_cpu
        self._counts_on_device = group.get("fused") or group.get("capturable")

    def __call__(self, value: Any) -> Any:
        match value:
            case list():
                return [self(item) for item in value]
            case {"dict": pairs}:
                return {self(key): self(item) for key, item in pairs}
            case {"tuple": items}:
                return tuple(self(items))
            case {"deque": items, "maxlen": maxlen}:
                return deque(self(items), maxlen)
            case {"tensor": number, "shape": shape, "dtype": dtype, "on_cpu": on_cpu}:
                if self._was_on_cpu:
                    # A CPU run's record cannot tell which tensors belong on a GPU. torch.optim keeps only its step
                    # counts, which are scalars, on the CPU.
                    on_cpu = not shape and not self._counts_on_device
                tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=CPU if on_cpu else self._device)
                stored = self._tensors[f"{self._key}/{number}"]
                stored.read_into(_as_stored(tensor), (0,) * len(stored.shape))
                return tensor
        return value


def _with_inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Returns the optimizer and those that it steps, as one does that chains Muon and AdamW."""
    found = [optimizer]
    for value in vars(optimizer).values():
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        found += [item for item in items if isinstance(item, Optimizer) and item not in found]
    return found


def _changed(entries: Mapping[str, Any], initial: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries that steps may have changed. The others are settings, which the user's function decides."""
    return {
        key: value
        for key, value in entries.items()
        if key not in initial or value is not initial[key] or isinstance(value, Tensor | list | dict | deque)
    }


class NamedState:
    """Saves and loads the state of an optimizer, and of those inside it. It must be made before the first step.

    With each parameter go its entry in `optimizer.state`, and copies of what it shares with others: further entries of
    `optimizer.state`, and the entries of its group and the optimizer's numeric attributes that steps have changed.

    Args:
        optimizer: What the user's function returned, or None on a rank that owns no parameter.
        parameters: Its parameters, by name.
    """

    def __init__(self, optimizer: Optimizer | None, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = parameters
        # By parameter, and then by the name of an optimizer's class: that optimizer, and the parameter's group in it.
        self._holders: dict[Tensor, dict[str, tuple[Optimizer, dict]]] = {each: {} for each in parameters.values()}
        self._initial: dict[int, dict[str, Any]] = {}  # by the id of an optimizer or group
        for holder in _with_inner_optimizers(optimizer) if optimizer else ():
            self._initial[id(holder)] = dict(vars(holder))
            for group in holder.param_groups:
                self._initial[id(group)] = dict(group)
                for parameter in group["params"]:
                    self._holders.get(parameter, {})[type(holder).__name__] = (holder, group)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the checkpoint's tensors, with their names. Raises `UnsavableError` if the state cannot be stored."""
        for name, parameter in self._parameters.items():
            tensors: list[Tensor] = []
            states = {
                kind: _encode(self._state_of(parameter, holder, group), tensors)
                for kind, (holder, group) in self._holders[parameter].items()
            }
            text = json.dumps({"on_cpu": parameter.is_cpu, "optimizers": states})
            yield PREFIX + name, torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
            for number, tensor in enumerate(tensors):
                yield f"{PREFIX}{name}/{number}", tensor

    def _state_of(self, parameter: Tensor, holder: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
        state = getattr(holder, "state", {})  # one that only chains others may have none
        entries = {key: value for key, value in group.items() if key not in SET_BY_THE_RUN}
        numbers = {key: value for key, value in vars(holder).items() if isinstance(value, int | float)}
        return {
            "own": state.get(parameter),
            "shared": {key: state[key] for key in sorted(state.keys() - self._holders.keys(), key=str)},
            "group": _changed(entries, self._initial[id(group)]),
            "attributes": _changed(numbers, self._initial[id(holder)]),
        }

    def is_in(self, tensors: Tensors) -> bool:
        """Returns whether a checkpoint has the state of every parameter, and from the same class of optimizer."""
        return all(
            PREFIX + name in tensors
            and _read_json(tensors, name)["optimizers"].keys() == self._holders[parameter].keys()
            for name, parameter in self._parameters.items()
        )

    def load(self, tensors: Tensors) -> None:
        for name, parameter in self._parameters.items():
            record = _read_json(tensors, name)
            for kind, (holder, group) in self._holders[parameter].items():
                decode = _StateDecoder(tensors, PREFIX + name, parameter.device, record["on_cpu"], group)
                saved = decode(record["optimizers"][kind])
                if saved["own"] is not None:
                    holder.state[parameter] = saved["own"]
                if saved["shared"]:
                    holder.state.update(saved["shared"])
                group.update(saved["group"])
                vars(holder).update(saved["attributes"])


def _read_json(tensors: Tensors, name: str) -> dict[str, Any]:
    stored = tensors[PREFIX + name]
    return json.loads(stored.read_block((0,), stored.shape, CPU).numpy().tobytes())
