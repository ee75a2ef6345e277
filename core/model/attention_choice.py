"""Which attention path a model takes: the one that the config names, or else the fastest that can run."""

import importlib
import importlib.metadata
from typing import NamedTuple

import torch

from stillhouse.core.errors import UserError, first_line
from stillhouse.core.model.attention import FLASH_MODULES, PATHS
from stillhouse.core.model.spec import ModelSpec

# Versions 2 and 4 share the `flash_attn` folder, and 2 ships an early copy of 4 that does not run without further
# packages. So only the distribution's name says which is there.
FLASH_PACKAGES = {"flash-attn-4": "flash-attn-4", "flash-attn-3": "flash-attn-3", "flash-attn-2": "flash-attn"}


class Need(NamedTuple):
    paths: tuple[str, ...]
    is_met: bool
    wording: str


def _is_installed(package: str) -> bool:
    return any(importlib.metadata.distributions(name=package))


def _needs(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> list[Need]:
    on_gpu = device.type == "cuda"
    generation = torch.cuda.get_device_capability(device)[0] if on_gpu else 0
    nvidia_generation = 0 if torch.version.hip else generation
    has_cap = spec.attention_softcap is not None
    has_dropout = spec.dropout.attention > 0
    head_dim = spec.head_dim
    flash = (*FLASH_PACKAGES, "varlen")  # torch's varlen attention is FlashAttention 2 as well
    fits_flash_4 = head_dim <= 128 or (head_dim == 256 and generation == 9)
    return [
        Need((*flash, "flex"), on_gpu, "a GPU"),  # flex attention has no backward pass on the CPU
        Need(flash, dtype != torch.float32, "run.precision bf16 or fp16"),
        Need(flash, generation >= 8, "an Ampere GPU or a later one"),
        Need(("flash-attn-4",), nvidia_generation in (9, 10, 11), "a Hopper or a data-centre Blackwell GPU"),
        Need(("flash-attn-3",), nvidia_generation == 9, "a Hopper GPU"),
        Need(flash, head_dim % 8 == 0 and head_dim <= 256, f"heads of a multiple of 8 up to 256, not {head_dim}"),
        Need(("flash-attn-4",), fits_flash_4, f"heads of at most 128, or 256 on Hopper, not {head_dim}"),
        Need(("flex",), head_dim >= 16, f"heads of at least 16, not {head_dim}"),
        Need(("varlen", "sdpa"), not has_cap, "a model without a soft cap on attention"),
        Need(("flash-attn-4", "flash-attn-3", "varlen", "flex"), not has_dropout, "model.dropout.attention=0"),
        Need(("flash-attn-2",), not (has_cap and has_dropout), "model.dropout.attention=0 beside a soft cap"),
    ]


def _unmet_need(path: str, needs: list[Need]) -> str | None:
    unmet = next((need.wording for need in needs if path in need.paths and not need.is_met), None)
    if unmet is None and path in FLASH_PACKAGES and not _is_installed(FLASH_PACKAGES[path]):
        return f"the package {FLASH_PACKAGES[path]}, which is not installed"
    return unmet


def choose_path(
    spec: ModelSpec, device: torch.device, dtype: torch.dtype, wanted: str = "auto", key: str = "model.attention"
) -> str:
    """A key of `PATHS`. `wanted` is one too, or `auto`, and `key` is the config key that gave it."""
    needs = _needs(spec, device, dtype)
    usable = [path for path in PATHS if _unmet_need(path, needs) is None]
    path = usable[0] if wanted == "auto" else wanted
    if path not in usable:
        raise UserError(f"{key}={path} needs {_unmet_need(path, needs)}. These can run: {', '.join(usable)}")
    if path in FLASH_MODULES:
        try:
            importlib.import_module(FLASH_MODULES[path])
        except Exception as error:  # a build for another release of torch or CUDA fails in many ways
            raise UserError(
                f"{FLASH_PACKAGES[path]} is installed but does not import ({first_line(error)}). "
                f"Install it again, or set {key}={usable[usable.index(path) + 1]}"
            ) from error
    return path
