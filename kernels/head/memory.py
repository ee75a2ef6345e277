"""Allocation of the head's large buffers.

The CPU has no caching allocator, so a large tensor is faulted in afresh each time it is made.
That would cost more than all the head's passes over the logits.
"""

import ctypes
import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

LARGE_BYTES = 2**24

# CPU scratch between calls: a student's chunk of logits and a teacher's.
spare_scratch: deque[Tensor] = deque(maxlen=2)


def _is_large_on_cpu(shape: Sequence[int], like: Tensor, dtype: torch.dtype) -> bool:
    is_real = type(like) in (Tensor, torch.nn.Parameter)  # a fake tensor has no memory
    return is_real and like.is_cpu and math.prod(shape) * dtype.itemsize >= LARGE_BYTES


def large_empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `like.new_empty`, with a request for huge pages on Linux."""
    tensor = like.new_empty(shape, dtype=dtype)
    if _is_large_on_cpu(shape, like, dtype) and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -tensor.data_ptr() % mmap.PAGESIZE  # madvise takes whole pages
        start = ctypes.c_void_p(tensor.data_ptr() + skip)
        length = ctypes.c_size_t(tensor.nbytes - skip)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)  # only a hint, so failure is harmless
    return tensor


def borrow_scratch(shape: Sequence[int], like: Tensor, borrower: object) -> Tensor:
    """Returns uninitialized room that is `borrower`'s alone for as long as that lives."""
    if not _is_large_on_cpu(shape, like, like.dtype):
        return like.new_empty(shape)
    size = math.prod(shape) * like.dtype.itemsize
    raw = None
    with suppress(IndexError):
        raw = spare_scratch.pop()
    if raw is None or len(raw) < size:
        with torch.inference_mode(False):  # or no later call outside that mode could write to it
            raw = large_empty((size,), like, torch.uint8)
    weakref.finalize(borrower, spare_scratch.append, raw)
    return raw[:size].view(like.dtype).view(*shape)
