"""Chooses between a module of Triton kernels and its PyTorch twin."""

import importlib
from types import ModuleType

import torch


def select_twin(name: str, backend: str, device: torch.device) -> ModuleType:
    """`NAME_triton` or `NAME_torch`. A back end that cannot run is an error, never a fallback."""
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be auto, triton or torch, not {backend!r}")
    if backend == "torch" or (backend == "auto" and device.type != "cuda"):
        return importlib.import_module(f"stillhouse.kernels.{name}_torch")
    try:
        import triton
    except ImportError as error:
        raise ImportError("The Triton kernels need `pip install triton`; or pass backend='torch'") from error
    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise ValueError("backend='triton' needs CUDA tensors, or TRITON_INTERPRET=1 set before Triton is imported")
    return importlib.import_module(f"stillhouse.kernels.{name}_triton")
