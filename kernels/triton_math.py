# mypy: allow-untyped-defs
# (Triton reads a kernel's annotations as its own types, so run-time arguments carry none.)
"""Small functions that several Triton kernels call."""

import triton
import triton.language as tl


@triton.jit
def load_fp32(pointers, mask):
    """Loads as fp32, with 0 where `mask` is false."""
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def store_rounded(pointers, values, mask):
    """Stores in the dtype that the pointers point to."""
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)


@triton.jit
def soft_cap(logits, CAP: tl.constexpr):
    """Returns `CAP * tanh(logits / CAP)`. A cap of 0 means none, and -inf stays -inf."""
    if CAP > 0:
        # tanh from exp, which every back end and the interpreter have.
        decay = tl.exp(tl.abs(logits) * (-2.0 / CAP))
        magnitude = CAP * (1.0 - decay) / (1.0 + decay)
        capped = tl.where(logits < 0, -magnitude, magnitude)
        logits = tl.where(logits == float("-inf"), logits, capped)
    return logits
