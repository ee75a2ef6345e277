"""Where CUDA lets a host tensor into an operation on the device. tests/test_devices.py holds these to a real GPU."""

import torch

aten = torch.ops.aten

COPIES = {aten.copy_, aten._foreach_copy_}
# Their second argument is a list of index tensors, which may be the host's if the indexed tensor is the device's.
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# These read a 0-dim tensor on the host as a number, as pointwise operations do.
TAKE_SCALARS = INDEXING | {aten.fill_, aten.masked_fill, aten.masked_fill_, aten.floor_divide, aten.floor_divide_}
SHAPE_ONLY = {aten.is_same_size, aten._has_same_storage_numel, aten.resize_as_}


class WrongDevice(BaseException):
    """No `except Exception` may hide it, as one that falls back to another path would."""


def _is_written(operation, name):
    (argument,) = (argument for argument in operation._schema.arguments if argument.name == name)
    return argument.alias_info is not None and argument.alias_info.is_write


def _may_lie_on_host(operation, name, tensor):
    packet = operation.overloadpacket
    if packet in COPIES or packet in SHAPE_ONLY:
        return True
    if packet in INDEXING and name in ("self", "indices"):
        return name == "indices"
    takes_scalars = torch.Tag.pointwise in operation.tags or packet in TAKE_SCALARS
    return takes_scalars and tensor.ndim == 0 and not _is_written(operation, name)


def check_mixture(operation, on_host):
    """For an operation with a tensor on the device. `on_host` has the others, each with the name of its argument."""
    for name, tensor in on_host:
        if not _may_lie_on_host(operation, name, tensor):
            raise WrongDevice(f"{operation} got `{name}` {list(tensor.shape)} on the host, and others on the device")
