"""The launch settings of `flash_triton`'s kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from stillhouse.kernels.attention.inputs import ScoreSettings
from stillhouse.kernels.launch import is_hopper, settings_for

MIN_DOT_SIDE = 16
TMA_BYTES = 16  # TMA reads only from multiples of this


class Tiles(NamedTuple):
    block: int  # the tokens that a program owns
    step: int  # the tokens that it pairs them with at a time
    warps: int
    stages: int
    tma: bool = False  # whether Hopper's copy engine loads the blocks. It needs a step of at least 32


class KernelTiles(NamedTuple):
    forward: Tiles
    grad_q: Tiles
    grad_k: Tiles
    grad_v: Tiles | None = None  # None if k's launch writes it too. Wide heads leave no registers for that


def _tma(block: int, step: int, warps: int, stages: int) -> Tiles:
    return Tiles(block, step, warps, stages, tma=True)


# Each table goes by the width of a head. This one is for 16 bits on Hopper, and was timed on an H100. Where two
# programs fit in an SM's 227 KiB of shared memory, one's softmax runs beside the other's matmuls.
HOPPER: dict[float, KernelTiles] = {
    64: KernelTiles(_tma(64, 64, 4, 3), _tma(64, 64, 4, 3), _tma(64, 64, 4, 3)),
    128: KernelTiles(_tma(64, 64, 4, 3), _tma(128, 64, 8, 3), _tma(64, 64, 4, 2)),
    256: KernelTiles(_tma(128, 64, 8, 2), _tma(128, 32, 8, 3), _tma(128, 32, 8, 2), _tma(128, 32, 8, 3)),
    512: KernelTiles(_tma(64, 32, 8, 2), _tma(32, 32, 8, 3), _tma(32, 32, 8, 3), _tma(64, 32, 8, 2)),
}
# A soft cap keeps each step's scores beside its weights.
HOPPER_WITH_CAP = HOPPER | {128: HOPPER[128]._replace(grad_k=_tma(64, 32, 4, 3))}
# These two fit every GPU: the 99 KiB of a consumer Ampere, and AMD's 64.
PORTABLE: dict[float, KernelTiles] = {
    64: KernelTiles(Tiles(64, 64, 4, 2), Tiles(64, 32, 4, 2), Tiles(64, 32, 4, 2)),
    128: KernelTiles(Tiles(64, 32, 4, 2), Tiles(64, 32, 4, 2), Tiles(64, 32, 8, 2)),
    256: KernelTiles(Tiles(64, 32, 8, 2), Tiles(32, 32, 8, 2), Tiles(32, 32, 8, 2)),
    512: KernelTiles(Tiles(32, 16, 8, 2), Tiles(16, 16, 8, 2), Tiles(16, 16, 8, 2)),
}
FP32: dict[float, KernelTiles] = {
    128: KernelTiles(Tiles(32, 16, 8, 2), Tiles(32, 16, 8, 2), Tiles(16, 16, 8, 2)),
    256: KernelTiles(Tiles(16, 16, 8, 2), Tiles(16, 16, 8, 2), Tiles(16, 16, 8, 2)),
}


def widest_head(dtype: torch.dtype) -> int:
    return int(max(FP32 if dtype == torch.float32 else PORTABLE))


def block_width(heads: Tensor) -> int:
    """Returns the features of a block that holds one of `[tokens, heads, features]`: a power of 2."""
    return max(1 << (heads.shape[2] - 1).bit_length(), MIN_DOT_SIDE)


def tiles_for(q: Tensor, v: Tensor, scores: ScoreSettings) -> KernelTiles:
    width = max(block_width(q), block_width(v))
    if q.dtype == torch.float32:
        return settings_for(FP32, width)
    suits_tma = all(heads.shape[2] * heads.itemsize % TMA_BYTES == 0 for heads in (q, v))
    if not (suits_tma and is_hopper(q.device)):
        return settings_for(PORTABLE, width)
    return settings_for(HOPPER if scores.softcap is None else HOPPER_WITH_CAP, width)
