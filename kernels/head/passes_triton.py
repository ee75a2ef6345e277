# mypy: allow-untyped-defs
# (Triton reads a kernel's annotations as its own types, so run-time arguments carry none.)
"""The head's passes over a chunk of logits, in Triton. `passes_torch` is its twin and documents them.

One program walks one row. The row width is a compile-time constant: a model has only one.
A soft cap of 0 means none.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stillhouse.kernels.head import divergence as maths
from stillhouse.kernels.launch import launch, settings_for
from stillhouse.kernels.triton_math import soft_cap

LOG_ZERO = tl.constexpr(maths.LOG_ZERO)
FORWARD_KL = tl.constexpr(maths.DIVERGENCES.index("forward_kl"))
REVERSE_KL = tl.constexpr(maths.DIVERGENCES.index("reverse_kl"))

# By the row's width. BLOCK is the columns of one loop step: a narrow shard would leave most of a long one idle.
SPARSE_LAUNCH: dict[float, dict[str, int]] = {
    1024: {"BLOCK": 256, "num_warps": 1},
    16_384: {"BLOCK": 2048, "num_warps": 4},
    math.inf: {"BLOCK": 4096, "num_warps": 8},
}
# The dense kernels hold two rows and more sums, so they take fewer columns for each thread.
DENSE_LAUNCH: dict[float, dict[str, int]] = {
    1024: {"BLOCK": 256, "num_warps": 1},
    16_384: {"BLOCK": 1024, "num_warps": 4},
    math.inf: {"BLOCK": 2048, "num_warps": 8},
}


@triton.jit
def _row_start(base, stride):
    # 14,135 rows of 151,936 logits already overflow a 32-bit offset.
    return base + tl.program_id(0).to(tl.int64) * stride


@triton.jit
def _figure(figures, index: tl.constexpr):
    return figures + index * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def _load_capped(row, columns, WIDTH: tl.constexpr, CAP: tl.constexpr):
    return soft_cap(tl.load(row + columns, mask=columns < WIDTH, other=float("-inf")).to(tl.float32), CAP)


@triton.jit
def _store_gradient(row, columns, gradient, capped, WIDTH: tl.constexpr, CAP: tl.constexpr):
    if CAP > 0:
        ratio = capped * (1.0 / CAP)
        gradient *= tl.maximum(1.0 - ratio * ratio, 0.0)
    tl.store(row + columns, gradient.to(row.dtype.element_ty), mask=columns < WIDTH)


@triton.jit
def row_sums_kernel(
    logits, stride, sums, scale_a, scale_b, scale_c,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CAP: tl.constexpr, SCALES: tl.constexpr,
):  # fmt: skip
    row = _row_start(logits, stride)
    peak = tl.full((), LOG_ZERO, tl.float32)
    # The sums stay spread over the lanes, so a step has only one reduction: the peak.
    sum_a = tl.zeros((BLOCK,), tl.float32)
    sum_b = tl.zeros((BLOCK,), tl.float32)
    sum_c = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        capped = _load_capped(row, start + tl.arange(0, BLOCK), WIDTH, CAP)
        raised = tl.maximum(peak, tl.max(capped, 0))
        sum_a = sum_a * tl.exp((peak - raised) * scale_a) + tl.exp((capped - raised) * scale_a)
        if SCALES > 1:
            sum_b = sum_b * tl.exp((peak - raised) * scale_b) + tl.exp((capped - raised) * scale_b)
        if SCALES > 2:
            sum_c = sum_c * tl.exp((peak - raised) * scale_c) + tl.exp((capped - raised) * scale_c)
        peak = raised
    tl.store(_figure(sums, 0), peak)
    tl.store(_figure(sums, 1), tl.sum(sum_a, 0))
    if SCALES > 1:
        tl.store(_figure(sums, 2), tl.sum(sum_b, 0))
    if SCALES > 2:
        tl.store(_figure(sums, 3), tl.sum(sum_c, 0))


@triton.jit
def sparse_gradient_kernel(
    logits, stride, peaks, factors, scale_a, scale_b, scale_c,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CAP: tl.constexpr, SCALES: tl.constexpr,
):  # fmt: skip
    row = _row_start(logits, stride)
    peak = tl.load(_figure(peaks, 0))
    factor_a = tl.load(_figure(factors, 0))
    if SCALES > 1:
        factor_b = tl.load(_figure(factors, 1))
    if SCALES > 2:
        factor_c = tl.load(_figure(factors, 2))
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        capped = _load_capped(row, columns, WIDTH, CAP)
        gradient = factor_a * tl.exp((capped - peak) * scale_a)
        if SCALES > 1:
            gradient += factor_b * tl.exp((capped - peak) * scale_b)
        if SCALES > 2:
            gradient += factor_c * tl.exp((capped - peak) * scale_c)
        _store_gradient(row, columns, gradient, capped, WIDTH, CAP)


@triton.jit
def _log_probs(capped, peak, log_sum, scale):
    return tl.maximum((capped - peak) * scale - log_sum, LOG_ZERO, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _divergence_terms(log_p, log_q, beta, DIVERGENCE: tl.constexpr):
    p = tl.exp(log_p)
    q = tl.exp(log_q)
    if DIVERGENCE == FORWARD_KL:
        terms = p * (log_p - log_q)
        pull = -p
    elif DIVERGENCE == REVERSE_KL:
        terms = q * (log_q - log_p)
        pull = terms
    else:
        # Where m underflows, so do the p and q that multiply its logarithm.
        log_m = tl.log(tl.maximum(beta * p + (1.0 - beta) * q, 1e-37))
        pull = (1.0 - beta) * q * (log_q - log_m)
        terms = beta * p * (log_p - log_m) + pull
    return terms, pull


@triton.jit
def dense_sums_kernel(
    student, student_stride, teacher, teacher_stride, norms, sums, scale, beta,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CAP: tl.constexpr, TEACHER_CAP: tl.constexpr, DIVERGENCE: tl.constexpr,
):  # fmt: skip
    our_row, their_row = _row_start(student, student_stride), _row_start(teacher, teacher_stride)
    our_peak, our_log_sum = tl.load(_figure(norms, 0)), tl.load(_figure(norms, 1))
    their_peak, their_log_sum = tl.load(_figure(norms, 2)), tl.load(_figure(norms, 3))
    total = tl.zeros((BLOCK,), tl.float32)
    total_pull = tl.zeros((BLOCK,), tl.float32)
    entropy = tl.zeros((BLOCK,), tl.float32)
    shared_peaks = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        ours = _load_capped(our_row, columns, WIDTH, CAP)
        theirs = _load_capped(their_row, columns, WIDTH, TEACHER_CAP)
        log_p = _log_probs(theirs, their_peak, their_log_sum, scale)
        terms, pull = _divergence_terms(log_p, _log_probs(ours, our_peak, our_log_sum, scale), beta, DIVERGENCE)
        total += terms
        total_pull += pull
        entropy -= tl.exp(log_p) * log_p
        shared_peaks += ((ours >= our_peak) & (theirs >= their_peak)).to(tl.float32)
    tl.store(_figure(sums, 0), tl.sum(total, 0))
    tl.store(_figure(sums, 1), tl.sum(total_pull, 0))
    tl.store(_figure(sums, 2), tl.sum(entropy, 0))
    tl.store(_figure(sums, 3), tl.sum(shared_peaks, 0))


@triton.jit
def dense_gradient_kernel(
    student, student_stride, teacher, teacher_stride, norms, factors, label_columns, scale, beta, scale_a, scale_b,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CAP: tl.constexpr, TEACHER_CAP: tl.constexpr, DIVERGENCE: tl.constexpr,
    LABEL_SCALES: tl.constexpr,
):  # fmt: skip
    our_row, their_row = _row_start(student, student_stride), _row_start(teacher, teacher_stride)
    our_peak, our_log_sum = tl.load(_figure(norms, 0)), tl.load(_figure(norms, 1))
    their_peak, their_log_sum = tl.load(_figure(norms, 2)), tl.load(_figure(norms, 3))
    pull_factor, q_factor = tl.load(_figure(factors, 0)), tl.load(_figure(factors, 1))
    if LABEL_SCALES > 0:
        label_factor, factor_a = tl.load(_figure(factors, 2)), tl.load(_figure(factors, 3))
    if LABEL_SCALES > 1:
        factor_b = tl.load(_figure(factors, 4))
    label = tl.load(_figure(label_columns, 0)).to(tl.int32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        ours = _load_capped(our_row, columns, WIDTH, CAP)
        theirs = _load_capped(their_row, columns, WIDTH, TEACHER_CAP)
        log_q = _log_probs(ours, our_peak, our_log_sum, scale)
        _, pull = _divergence_terms(_log_probs(theirs, their_peak, their_log_sum, scale), log_q, beta, DIVERGENCE)
        gradient = pull_factor * pull + q_factor * tl.exp(log_q)
        if LABEL_SCALES > 0:
            gradient += factor_a * tl.exp((ours - our_peak) * scale_a) + tl.where(columns == label, label_factor, 0.0)
        if LABEL_SCALES > 1:
            gradient += factor_b * tl.exp((ours - our_peak) * scale_b)
        _store_gradient(our_row, columns, gradient, ours, WIDTH, CAP)


@triton.jit
def block_peaks_kernel(logits, stride, peaks, WIDTH: tl.constexpr, BLOCK: tl.constexpr, SIZE: tl.constexpr):
    row, count = _row_start(logits, stride), (WIDTH + SIZE - 1) // SIZE
    for start in range(0, WIDTH, BLOCK):
        blocks = start // SIZE + tl.arange(0, BLOCK // SIZE)
        values = _load_capped(row, blocks[:, None] * SIZE + tl.arange(0, SIZE)[None, :], WIDTH, 0.0)
        tl.store(_row_start(peaks, count) + blocks, tl.max(values, 1), mask=blocks < count)


def _launch(kernel: Any, table: dict[float, dict[str, int]], logits: Tensor, *arguments: Any, **constants: Any) -> None:
    rows, width = logits.shape
    launch(
        kernel, (rows,), logits, logits.stride(0), *arguments, WIDTH=width, **settings_for(table, width), **constants
    )


def _filled(scales: tuple[float, ...], count: int) -> tuple[float, ...]:
    return scales + (1.0,) * (count - len(scales))


def _sparse_constants(scales: tuple[float, ...], softcap: float | None) -> dict[str, Any]:
    return {"CAP": float(softcap or 0), "SCALES": len(scales)}


def _dense_constants(softcaps: tuple[float | None, float | None], divergence: str) -> dict[str, Any]:
    cap, teacher_cap = (float(softcap or 0) for softcap in softcaps)
    return {"CAP": cap, "TEACHER_CAP": teacher_cap, "DIVERGENCE": maths.DIVERGENCES.index(divergence)}


def row_sums(logits: Tensor, scales: tuple[float, ...], softcap: float | None, consume: bool = False) -> Tensor:
    # Writing the exponentials back would cost more than taking them again, so nothing is consumed.
    sums = logits.new_empty(1 + len(scales), len(logits), dtype=torch.float32)
    _launch(row_sums_kernel, SPARSE_LAUNCH, logits, sums, *_filled(scales, 3), **_sparse_constants(scales, softcap))
    return sums


def sparse_gradient(
    logits: Tensor, peak: Tensor, factors: Tensor, scales: tuple[float, ...], softcap: float | None
) -> None:
    arguments = peak.contiguous(), factors.contiguous(), *_filled(scales, 3)
    _launch(sparse_gradient_kernel, SPARSE_LAUNCH, logits, *arguments, **_sparse_constants(scales, softcap))


def dense_sums(
    student: Tensor,
    teacher: Tensor,
    norms: Tensor,
    scale: float,
    softcaps: tuple[float | None, float | None],
    divergence: str,
    beta: float,
) -> Tensor:
    sums = norms.new_empty(4, len(student))
    arguments = teacher, teacher.stride(0), norms.contiguous(), sums, scale, beta
    _launch(dense_sums_kernel, DENSE_LAUNCH, student, *arguments, **_dense_constants(softcaps, divergence))
    return sums


def dense_gradient(
    student: Tensor,
    teacher: Tensor,
    norms: Tensor,
    factors: Tensor,
    label_columns: Tensor,
    scale: float,
    softcaps: tuple[float | None, float | None],
    divergence: str,
    beta: float,
    label_scales: tuple[float, ...],
) -> None:
    figures = norms.contiguous(), factors.contiguous(), label_columns.contiguous(), scale, beta
    constants = _dense_constants(softcaps, divergence) | {"LABEL_SCALES": len(label_scales)}
    _launch(
        dense_gradient_kernel,
        DENSE_LAUNCH,
        student,
        teacher,
        teacher.stride(0),
        *figures,
        *_filled(label_scales, 2),
        **constants,
    )


def block_peaks(logits: Tensor, block: int) -> Tensor:
    peaks = logits.new_empty(len(logits), triton.cdiv(logits.shape[1], block), dtype=torch.float32)
    _launch(block_peaks_kernel, SPARSE_LAUNCH, logits, peaks, SIZE=block)
    return peaks
