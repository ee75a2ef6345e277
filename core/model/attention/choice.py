"""Which attention path a model takes: the one that the config names, or else the fastest that can run."""

import importlib
import importlib.metadata
import os
from typing import NamedTuple

import torch

from stillhouse.core.model.attention.paths import FLASH_MODULES
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.utils.errors import UserError, first_line
from stillhouse.kernels.attention.tiles import widest_head

# Versions 2 and 4 share the `flash_attn` folder, and 2 ships an early copy of 4 that does not run without further
# packages. So only the distribution's name says which is there.
FLASH_PACKAGES = {"flash-attn-4": "flash-attn-4", "flash-attn-3": "flash-attn-3", "flash-attn-2": "flash-attn"}
FLASH_PATHS = (*FLASH_PACKAGES, "varlen")  # torch's varlen attention is FlashAttention 2 as well
WITHOUT_DROPOUT = ("flash-attn-4", "flash-attn-3", "varlen", "triton", "blocked")

# The orders in which `auto` tries the paths, with the fastest first.
ON_CPU = ("blocked", "sdpa", "maths")
ON_HOPPER = ("flash-attn-4", "flash-attn-3", "triton", "flash-attn-2", "varlen", "sdpa", "blocked", "maths")
ON_GPU = (*FLASH_PATHS, "triton", "sdpa", "blocked", "maths")
ON_GPU_IN_FP32 = ("sdpa", "triton", "blocked", "maths")  # in fp32, only SDPA uses the tensor cores


class Need(NamedTuple):
    """A condition without which some paths cannot run."""

    paths: tuple[str, ...]
    is_met: bool
    wording: str  # completes "this path needs ..."


def _is_installed(package: str) -> bool:
    return any(importlib.metadata.distributions(name=package))


def _nvidia_generation(device: torch.device) -> int:
    """Returns 8 for Ampere, 9 for Hopper and so on, or 0 for any other device."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" and not torch.version.hip else 0


def _interprets_triton() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _head_needs(head_dim: int, generation: int, dtype: torch.dtype) -> list[Need]:
    fits_flash = head_dim % 8 == 0 and head_dim <= 256
    fits_flash_4 = head_dim <= 128 or (head_dim == 256 and generation == 9)
    return [
        Need(FLASH_PATHS, fits_flash, f"heads of a multiple of 8 up to 256, not {head_dim}"),
        Need(("flash-attn-4",), fits_flash_4, f"heads of at most 128, or 256 on Hopper, not {head_dim}"),
        Need(("triton",), head_dim <= widest_head(dtype), f"heads of at most {widest_head(dtype)}, not {head_dim}"),
    ]


def _needs(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> list[Need]:
    """One path serves all layers of a model, so it must suit each of them."""
    on_gpu = device.type == "cuda"
    generation = torch.cuda.get_device_capability(device)[0] if on_gpu else 0
    nvidia_generation = _nvidia_generation(device)
    needs = [
        Need(FLASH_PATHS, on_gpu, "a GPU"),
        Need(("triton",), generation >= 8 if on_gpu else _interprets_triton(), "an Ampere GPU or a later one"),
        Need(FLASH_PATHS, dtype != torch.float32, "run.precision bf16 or fp16"),
        Need(FLASH_PATHS, generation >= 8, "an Ampere GPU or a later one"),
        Need(("flash-attn-4",), nvidia_generation in (9, 10, 11), "a Hopper or a data-centre Blackwell GPU"),
        Need(("flash-attn-3",), nvidia_generation == 9, "a Hopper GPU"),
    ]
    for head_dim in sorted({max(attention.head_dim, attention.value_dim) for attention in spec.attention_specs}):
        needs += _head_needs(head_dim, generation, dtype)
    has_softcap = any(attention.softcap is not None for attention in spec.attention_specs)
    has_sinks = any(attention.sinks for attention in spec.attention_specs)
    has_dropout = spec.dropout.attention > 0
    needs += [
        Need(("varlen", "sdpa"), not has_softcap, "a model without a soft cap on attention"),
        Need(WITHOUT_DROPOUT, not has_dropout, "model.dropout.attention=0"),
        Need(("flash-attn-2",), not (has_softcap and has_dropout), "model.dropout.attention=0 beside a soft cap"),
        # Asked for its log-sum-exp, it would also return a whole dropout mask.
        Need(("flash-attn-2",), not (has_sinks and has_dropout), "model.dropout.attention=0 beside attention sinks"),
    ]
    return needs


def _unmet_need(path: str, needs: list[Need]) -> str | None:
    for need in needs:
        if path in need.paths and not need.is_met:
            return need.wording
    if path in FLASH_PACKAGES and not _is_installed(FLASH_PACKAGES[path]):
        return f"the package {FLASH_PACKAGES[path]}, which is not installed"
    return None


def _fastest_first(device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    if device.type != "cuda":
        return ON_CPU
    if dtype == torch.float32:
        return ON_GPU_IN_FP32
    return ON_HOPPER if _nvidia_generation(device) == 9 else ON_GPU


def usable_paths(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> list[str]:
    """Returns the paths that can run every layer of the model, with the fastest first."""
    needs = _needs(spec, device, dtype)
    return [path for path in _fastest_first(device, dtype) if _unmet_need(path, needs) is None]


def choose_path(
    spec: ModelSpec, device: torch.device, dtype: torch.dtype, wanted: str = "auto", key: str = "model.attention"
) -> str:
    """A key of `PATHS`. `wanted` is one too, or `auto`, and `key` is the config key that gave it."""
    usable = usable_paths(spec, device, dtype)
    path = usable[0] if wanted == "auto" else wanted
    if need := _unmet_need(path, _needs(spec, device, dtype)):
        raise UserError(f"{key}={path} needs {need}. These can run: {', '.join(usable)}")
    if path in FLASH_MODULES:
        try:
            importlib.import_module(FLASH_MODULES[path])
        except Exception as error:  # a build for another release of torch or CUDA fails in many ways
            next_best = usable[usable.index(path) + 1]
            raise UserError(
                f"{FLASH_PACKAGES[path]} is installed but does not import ({first_line(error)}). "
                f"Install it again, or set {key}={next_best}"
            ) from error
    return path
