"""Allocation of the head's large buffers."""

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

HUGE_PAGE = 2**21


def large_empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, with a request for huge pages on Linux.

    The CPU has no caching allocator, so each call faults its buffers in afresh. In 4 KiB pages,
    that costs more than all the head's passes over the logits.
    """
    tensor = like.new_empty(shape, dtype=dtype)
    if tensor.is_cpu and type(tensor) is Tensor and hasattr(mmap, "MADV_HUGEPAGE") and tensor.nbytes >= 8 * HUGE_PAGE:
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(tensor.nbytes - skip)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)  # only a hint, so failure is harmless
    return tensor
