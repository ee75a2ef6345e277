"""Chooses between a module of Triton kernels and its twin: a PyTorch module with the same functions."""

import importlib
from functools import cache
from types import ModuleType

import torch


def auto_backend(device: torch.device) -> str:
    """Returns `triton` for a GPU, and else `torch`. The meta device stands for a GPU, in `stillhouse bench counts`."""
    return "triton" if device.type in ("cuda", "meta") else "torch"


def select_twin(name: str, backend: str, device: torch.device) -> ModuleType:
    """Returns the module `NAME_triton` or `NAME_torch`, for a name such as "layer.norm".

    A back end that cannot run is an error, never a fallback.
    """
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be auto, triton or torch, not {backend!r}")
    if backend == "auto":
        backend = auto_backend(device)
    return _import_twin(name, backend, device)


@cache
def _import_twin(name: str, backend: str, device: torch.device) -> ModuleType:
    if backend == "triton":
        try:
            import triton
        except ImportError as error:
            raise ImportError("The Triton kernels need `pip install triton`; or pass backend='torch'") from error
        if device.type not in ("cuda", "meta") and not triton.knobs.runtime.interpret:
            raise ValueError("backend='triton' needs CUDA tensors, or TRITON_INTERPRET=1 set before Triton is imported")
    return importlib.import_module(f"stillhouse.kernels.{name}_{backend}")
