"""Marks each storage as the device's or the host's, and makes Python see the device's as `cuda:0`.

Two modes share the work. The function mode sees what Python asks for, such as `device=`. The dispatch mode sees every
operation, those of backward too, checks it, and passes the marks on from its inputs to its results.
"""

import enum
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.fake_gpu.rules import WrongDevice, aten, check_mixture

GPU = torch.device("cuda", 0)
CPU = torch.device("cpu")


class Place(enum.Enum):
    HOST = "host"
    DEVICE = "device"
    # C++ made it to lie beside some other tensor, as backward makes zeros. It gets its place from its first operation.
    UNDECIDED = "undecided"


class GpuGenerator(torch.Generator):
    device = GPU


def _storage(tensor):
    """None for a tensor that holds no memory, such as one on the meta device."""
    with torch._C.DisableTorchFunction():
        if tensor.is_cpu and tensor.layout == torch.strided:
            return tensor.untyped_storage()
    return None


def place_of(tensor):
    """What no operation has made, such as a tensor from numpy or from a file, is the host's."""
    return getattr(_storage(tensor), "place", Place.HOST)


def is_on_device(tensor):
    return place_of(tensor) is not Place.HOST


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    if isinstance(value, dict):
        return tensors_in(list(value.values()))
    return []


def _mark(tensor, place):
    if (storage := _storage(tensor)) is not None:
        storage.place = place
    return tensor


def _place_for(device):
    """None for the meta device."""
    return {"cuda": Place.DEVICE, "cpu": Place.HOST}.get(torch.device(device).type)


class _Crossing(torch.autograd.Function):
    """A copy to the other place. Its gradient goes back."""

    @staticmethod
    def forward(ctx, tensor, place):
        ctx.origin = place_of(tensor)
        return _mark(tensor.clone(), place)

    @staticmethod
    def backward(ctx, grad):
        return _mark(grad.clone(), ctx.origin), None


def _moved(tensor, place):
    return tensor if is_on_device(tensor) == (place is Place.DEVICE) else _Crossing.apply(tensor, place)


# What Python's calls do on a GPU, where that is not what they do on the CPU.


def _to(tensor, *arguments, copy=False, **keywords):
    if arguments and isinstance(arguments[0], Tensor):
        arguments = (GPU if is_on_device(arguments[0]) else CPU, arguments[0].dtype, *arguments[1:])
    device, dtype, _, memory_format = torch._C._nn._parse_to(*arguments, **keywords)
    if device is not None:
        place = _place_for(device)
        tensor = tensor.to(device) if place is None else _moved(tensor, place)
    return tensor.to(dtype=dtype, copy=copy, memory_format=memory_format or torch.preserve_format)


def _only_on_host(function):
    def checked(tensor, *arguments, **keywords):
        if is_on_device(tensor):
            raise WrongDevice(f"{function.__name__} got a tensor on the device")
        return function(tensor, *arguments, **keywords)

    return checked


def _pin_memory(tensor):
    return tensor.clone()


def _deepcopy(tensor, memo):
    return _mark(tensor.detach().clone(), place_of(tensor)).requires_grad_(tensor.requires_grad)


def _with_out_dtype(matmul):
    """The CPU has no matmul whose result is wider than its operands."""

    def widened(*operands, out_dtype=None, **keywords):
        return matmul(*(operand.to(out_dtype) if out_dtype else operand for operand in operands), **keywords)

    return widened


ON_A_GPU = {
    Tensor.device.__get__: lambda tensor: GPU if is_on_device(tensor) else tensor.device,
    Tensor.is_cuda.__get__: is_on_device,
    Tensor.is_cpu.__get__: lambda tensor: tensor.is_cpu and not is_on_device(tensor),
    Tensor.get_device: lambda tensor: 0 if is_on_device(tensor) else -1,
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.cpu: lambda tensor: _moved(tensor, Place.HOST),
    Tensor.cuda: lambda tensor: _moved(tensor, Place.DEVICE),
    Tensor.numpy: _only_on_host(Tensor.numpy),
    Tensor.__array__: _only_on_host(Tensor.__array__),
    Tensor.pin_memory: _only_on_host(_pin_memory),
    Tensor.record_stream: lambda tensor, stream: None,
    Tensor.__deepcopy__: _deepcopy,
    torch.addmm: _with_out_dtype(torch.addmm),
    torch.mm: _with_out_dtype(torch.mm),
    torch.bmm: _with_out_dtype(torch.bmm),
}


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        if function in ON_A_GPU:
            return ON_A_GPU[function](*arguments, **keywords)
        asked = None if keywords.get("device") is None else _place_for(keywords["device"])
        if asked is not None and function is not torch._C._nn._parse_to:
            keywords["device"] = CPU
        if keywords.pop("pin_memory", False) and asked is Place.DEVICE:
            raise WrongDevice("Only host memory can be pinned")
        result = function(*arguments, **keywords)
        if isinstance(result, Tensor):
            result = self._placed(result, asked, arguments)
            generator = keywords.get("generator")
            if generator is not None and isinstance(generator, GpuGenerator) != is_on_device(result):
                raise WrongDevice(f"{function.__name__} got a generator of the other device")
        return result

    @staticmethod
    def _placed(result, asked, arguments):
        if asked is None and place_of(result) is not Place.UNDECIDED:
            return result
        inputs = tensors_in(arguments)
        if asked is None:
            is_beside_input = bool(arguments) and isinstance(arguments[0], Tensor)
            return _mark(result, place_of(arguments[0]) if is_beside_input else Place.HOST)
        if any(_storage(tensor) is _storage(result) for tensor in inputs):  # as `as_tensor` may give
            return _moved(result, asked)
        return _mark(result if _storage(result).resizable() else result.clone(), asked)  # numpy's is not resizable


class Operations(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):  # nothing is compiled here, and the guard against that is slow
        return False

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        with torch._C.DisableTorchFunction():
            if operation is aten.lift_fresh.default:  # of numbers in Python, or else of numpy's memory
                (tensor,) = arguments
                return _mark(tensor, Place.UNDECIDED) if tensor.untyped_storage().resizable() else tensor
            if operation.is_view or operation.overloadpacket is aten.set_ or operation.namespace == "c10d":
                return operation(*arguments, **keywords)  # runtime.py checks the collectives
            inputs = tensors_in((arguments, keywords))
            place = _common_place(operation, arguments, keywords, inputs)
            result = operation(*arguments, **keywords)
            for tensor in tensors_in(result):
                is_new = not any(tensor is given for given in inputs)
                if is_new or place_of(tensor) is Place.UNDECIDED:
                    _mark(tensor, place)
            return result


def _common_place(operation, arguments, keywords, inputs):
    """Where the operation's results lie. It raises if CUDA would."""
    places = {place_of(tensor) for tensor in inputs}
    if Place.DEVICE in places and Place.HOST in places:
        names = (argument.name for argument in operation._schema.arguments)
        named = dict(zip(names, arguments, strict=False)) | keywords
        by_name = [(name, tensor) for name, value in named.items() for tensor in tensors_in(value)]
        check_mixture(operation, [(name, tensor) for name, tensor in by_name if not is_on_device(tensor)])
    if Place.DEVICE in places:
        return Place.DEVICE
    if places == {Place.HOST} or any(tensor.ndim and not is_on_device(tensor) for tensor in inputs):
        return Place.HOST
    return Place.UNDECIDED


@contextmanager
def marking():
    """For the calling thread."""
    with Operations(), Functions():
        yield
