"""Chooses between a module of Triton kernels and its PyTorch twin."""

import importlib
from functools import cache
from types import ModuleType

import torch


def auto_backend(device: torch.device) -> str:
    """The meta device stands for a GPU: `stillhouse bench counts` follows a GPU's path on it."""
    return "triton" if device.type in ("cuda", "meta") else "torch"


def select_twin(name: str, backend: str, device: torch.device) -> ModuleType:
    """`NAME_triton` or `NAME_torch`. A back end that cannot run is an error, never a fallback."""
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be auto, triton or torch, not {backend!r}")
    return _import_twin(name, auto_backend(device) if backend == "auto" else backend, device)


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
