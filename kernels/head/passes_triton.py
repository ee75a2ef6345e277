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
from stillhouse.kernels.head.row_statistics import DenseFactors, DenseSettings, DenseSums, Normalizers, RowSums
from stillhouse.kernels.launch import launch, settings_for
from stillhouse.kernels.triton_math import load_fp32, soft_cap, store_rounded

LOG_ZERO = tl.constexpr(maths.LOG_ZERO)
FORWARD_KL = tl.constexpr(maths.DIVERGENCES.index("forward_kl"))
REVERSE_KL = tl.constexpr(maths.DIVERGENCES.index("reverse_kl"))
TOTAL_VARIATION = tl.constexpr(maths.DIVERGENCES.index("total_variation"))
MAX_EXPONENT = tl.constexpr(15.0)  # of a kept exponential, which `sparse._factor_out` needs below 1 / eps

# By the row's width. BLOCK is the columns of one loop step: a narrow shard would leave most of a long one idle.
SPARSE_LAUNCH: dict[float, dict[str, int]] = {
    1024: {"BLOCK": 256, "num_warps": 1},
    math.inf: {"BLOCK": 2048, "num_warps": 4},
}
# The dense kernels hold two rows and more sums, so they take fewer columns for each thread.
DENSE_LAUNCH: dict[float, dict[str, int]] = {
    1024: {"BLOCK": 256, "num_warps": 1},
    16_384: {"BLOCK": 1024, "num_warps": 4},
    math.inf: {"BLOCK": 2048, "num_warps": 8},
}
ELEMENTWISE_BLOCK = 1024


@triton.jit
def _row_start(base, stride):
    # 14,135 rows of 151,936 logits already overflow a 32-bit offset.
    return base + tl.program_id(0).to(tl.int64) * stride


@triton.jit
def _row_value(values, index: tl.constexpr):
    """The address of this program's entry in `values[index]`, for `values` `[n, rows]`."""
    return values + index * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def _load_capped(row, columns, WIDTH: tl.constexpr, CAP: tl.constexpr):
    return soft_cap(tl.load(row + columns, mask=columns < WIDTH, other=float("-inf")).to(tl.float32), CAP)


@triton.jit
def _store_gradient(row, columns, gradient, capped, WIDTH: tl.constexpr, CAP: tl.constexpr):
    if CAP > 0:
        ratio = capped * (1.0 / CAP)
        gradient *= tl.maximum(1.0 - ratio * ratio, 0.0)
    tl.store(row + columns, gradient.to(row.dtype.element_ty), mask=columns < WIDTH)


@triton.jit(do_not_specialize=["count"])
def soft_cap_kernel(logits, capped, count, BLOCK: tl.constexpr, CAP: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(capped + offsets, soft_cap(load_fp32(logits + offsets, offsets < count), CAP), offsets < count)


@triton.jit(do_not_specialize=["rows"])
def scale_kernel(gradient, scale, out, rows, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < rows.to(tl.int64) * WIDTH
    store_rounded(out + offsets, tl.load(gradient + offsets, mask) * tl.load(scale), mask)


@triton.jit
def row_sums_kernel(
    logits, stride, sums, scale_a, scale_b, scale_c,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CAP: tl.constexpr, SCALES: tl.constexpr,
):  # fmt: skip
    """Online softmax (Milakov and Gimelshein 2018, arXiv 1805.02867). `sums` gets the row's maximum, then each sum."""
    row = _row_start(logits, stride)
    row_max = tl.full((), LOG_ZERO, tl.float32)
    # The sums stay spread over the lanes, so a step has only one reduction: the maximum.
    sum_a = tl.zeros((BLOCK,), tl.float32)
    sum_b = tl.zeros((BLOCK,), tl.float32)
    sum_c = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        capped = _load_capped(row, start + tl.arange(0, BLOCK), WIDTH, CAP)
        new_max = tl.maximum(row_max, tl.max(capped, 0))
        sum_a = sum_a * tl.exp((row_max - new_max) * scale_a) + tl.exp((capped - new_max) * scale_a)
        if SCALES > 1:
            sum_b = sum_b * tl.exp((row_max - new_max) * scale_b) + tl.exp((capped - new_max) * scale_b)
        if SCALES > 2:
            sum_c = sum_c * tl.exp((row_max - new_max) * scale_c) + tl.exp((capped - new_max) * scale_c)
        row_max = new_max
    tl.store(_row_value(sums, 0), row_max)
    tl.store(_row_value(sums, 1), tl.sum(sum_a, 0))
    if SCALES > 1:
        tl.store(_row_value(sums, 2), tl.sum(sum_b, 0))
    if SCALES > 2:
        tl.store(_row_value(sums, 3), tl.sum(sum_c, 0))


@triton.jit
def exponentials_kernel(logits, stride, sums, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Overwrites the row with its exponentials as it sums them. `sums` gets the fields of `RowSums`, in order.

    The row's maximum is not known until the end. So they are relative to an earlier maximum, usually the first
    block's, and those already written are rescaled only if a much larger logit turns up.
    """
    row = _row_start(logits, stride)
    row_max = tl.full((), LOG_ZERO, tl.float32)
    reference = row_max
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = _load_capped(row, columns, WIDTH, 0.0)
        row_max = tl.maximum(row_max, tl.max(values, 0))
        if (row_max - reference) * scale > MAX_EXPONENT:
            rescale = tl.exp((reference - row_max) * scale)
            reference = row_max
            total *= rescale
            tl.debug_barrier()  # another thread may have written what this one now reads
            for earlier_start in range(0, start, BLOCK):
                earlier = row + earlier_start + tl.arange(0, BLOCK)
                store_rounded(earlier, tl.load(earlier).to(tl.float32) * rescale, None)
        exponentials = tl.exp((values - reference) * scale)
        total += exponentials
        store_rounded(row + columns, exponentials, columns < WIDTH)
    kept_scale = tl.exp((reference - row_max) * scale)
    tl.store(_row_value(sums, 0), row_max)
    tl.store(_row_value(sums, 1), tl.sum(total, 0) * kept_scale)
    tl.store(_row_value(sums, 2), kept_scale)


@triton.jit
def sparse_gradient_kernel(
    logits, stride, row_maxima, factors, scale_a, scale_b, scale_c,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CAP: tl.constexpr, SCALES: tl.constexpr,
):  # fmt: skip
    row = _row_start(logits, stride)
    row_max = tl.load(_row_value(row_maxima, 0))
    factor_a = tl.load(_row_value(factors, 0))
    if SCALES > 1:
        factor_b = tl.load(_row_value(factors, 1))
    if SCALES > 2:
        factor_c = tl.load(_row_value(factors, 2))
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        capped = _load_capped(row, columns, WIDTH, CAP)
        gradient = factor_a * tl.exp((capped - row_max) * scale_a)
        if SCALES > 1:
            gradient += factor_b * tl.exp((capped - row_max) * scale_b)
        if SCALES > 2:
            gradient += factor_c * tl.exp((capped - row_max) * scale_c)
        _store_gradient(row, columns, gradient, capped, WIDTH, CAP)


@triton.jit
def _load_normalizers(norms):
    """The fields of `Normalizers`, in order."""
    return (
        tl.load(_row_value(norms, 0)),
        tl.load(_row_value(norms, 1)),
        tl.load(_row_value(norms, 2)),
        tl.load(_row_value(norms, 3)),
    )


@triton.jit
def _logprobs(capped, row_max, log_sum, scale):
    return tl.maximum((capped - row_max) * scale - log_sum, LOG_ZERO, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _divergence_terms(log_p, log_q, beta, DIVERGENCE: tl.constexpr):
    """The twin of `divergence.divergence_terms`."""
    p = tl.exp(log_p)
    q = tl.exp(log_q)
    if DIVERGENCE == FORWARD_KL:
        loss = p * (log_p - log_q)
        dloss_dlogq = -p
    elif DIVERGENCE == REVERSE_KL:
        loss = q * (log_q - log_p)
        dloss_dlogq = loss
    elif DIVERGENCE == TOTAL_VARIATION:
        loss = 0.5 * tl.abs(q - p)
        dloss_dlogq = tl.where(q > p, 0.5 * q, tl.where(q < p, -0.5 * q, 0.0))
    else:
        # Where m underflows, so do the p and q that multiply its logarithm.
        log_m = tl.log(tl.maximum(beta * p + (1.0 - beta) * q, 1e-37))
        dloss_dlogq = (1.0 - beta) * q * (log_q - log_m)
        loss = beta * p * (log_p - log_m) + dloss_dlogq
    return loss, dloss_dlogq


@triton.jit
def dense_sums_kernel(
    student, student_stride, teacher, teacher_stride, norms, sums, scale, beta,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CAP: tl.constexpr, TEACHER_CAP: tl.constexpr, DIVERGENCE: tl.constexpr,
):  # fmt: skip
    """`sums` gets the fields of `DenseSums`, in order."""
    student_row = _row_start(student, student_stride)
    teacher_row = _row_start(teacher, teacher_stride)
    student_max, student_log_sum, teacher_max, teacher_log_sum = _load_normalizers(norms)
    divergence = tl.zeros((BLOCK,), tl.float32)
    total_dloss_dlogq = tl.zeros((BLOCK,), tl.float32)
    teacher_entropy = tl.zeros((BLOCK,), tl.float32)
    shared_argmax = tl.zeros((BLOCK,), tl.float32)
    acceptance = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        student_logits = _load_capped(student_row, columns, WIDTH, CAP)
        teacher_logits = _load_capped(teacher_row, columns, WIDTH, TEACHER_CAP)
        log_q = _logprobs(student_logits, student_max, student_log_sum, scale)
        log_p = _logprobs(teacher_logits, teacher_max, teacher_log_sum, scale)
        loss, dloss_dlogq = _divergence_terms(log_p, log_q, beta, DIVERGENCE)
        divergence += loss
        total_dloss_dlogq += dloss_dlogq
        teacher_entropy -= tl.exp(log_p) * log_p
        shared_argmax += ((student_logits >= student_max) & (teacher_logits >= teacher_max)).to(tl.float32)
        acceptance += tl.minimum(tl.exp(log_p), tl.exp(log_q))
    tl.store(_row_value(sums, 0), tl.sum(divergence, 0))
    tl.store(_row_value(sums, 1), tl.sum(total_dloss_dlogq, 0))
    tl.store(_row_value(sums, 2), tl.sum(teacher_entropy, 0))
    tl.store(_row_value(sums, 3), tl.sum(shared_argmax, 0))
    tl.store(_row_value(sums, 4), tl.sum(acceptance, 0))


@triton.jit
def dense_gradient_kernel(
    student, student_stride, teacher, teacher_stride, norms, factors, label_columns, scale, beta, scale_a, scale_b,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CAP: tl.constexpr, TEACHER_CAP: tl.constexpr, DIVERGENCE: tl.constexpr,
    LABEL_SCALES: tl.constexpr,
):  # fmt: skip
    """`factors` holds the fields of `DenseFactors`, in order."""
    student_row = _row_start(student, student_stride)
    teacher_row = _row_start(teacher, teacher_stride)
    student_max, student_log_sum, teacher_max, teacher_log_sum = _load_normalizers(norms)
    dloss_dlogq_factor = tl.load(_row_value(factors, 0))
    probability_factor = tl.load(_row_value(factors, 1))
    if LABEL_SCALES > 0:
        label_factor = tl.load(_row_value(factors, 2))
        factor_a = tl.load(_row_value(factors, 3))
    if LABEL_SCALES > 1:
        factor_b = tl.load(_row_value(factors, 4))
    label_column = tl.load(_row_value(label_columns, 0)).to(tl.int32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        student_logits = _load_capped(student_row, columns, WIDTH, CAP)
        teacher_logits = _load_capped(teacher_row, columns, WIDTH, TEACHER_CAP)
        log_q = _logprobs(student_logits, student_max, student_log_sum, scale)
        log_p = _logprobs(teacher_logits, teacher_max, teacher_log_sum, scale)
        _, dloss_dlogq = _divergence_terms(log_p, log_q, beta, DIVERGENCE)
        gradient = dloss_dlogq_factor * dloss_dlogq + probability_factor * tl.exp(log_q)
        if LABEL_SCALES > 0:
            at_label = tl.where(columns == label_column, label_factor, 0.0)
            gradient += factor_a * tl.exp((student_logits - student_max) * scale_a) + at_label
        if LABEL_SCALES > 1:
            gradient += factor_b * tl.exp((student_logits - student_max) * scale_b)
        _store_gradient(student_row, columns, gradient, student_logits, WIDTH, CAP)


@triton.jit
def block_maxima_kernel(logits, stride, maxima, WIDTH: tl.constexpr, BLOCK: tl.constexpr, SIZE: tl.constexpr):
    row = _row_start(logits, stride)
    block_count = (WIDTH + SIZE - 1) // SIZE
    for start in range(0, WIDTH, BLOCK):
        blocks = start // SIZE + tl.arange(0, BLOCK // SIZE)
        columns = blocks[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
        values = _load_capped(row, columns, WIDTH, 0.0)
        tl.store(_row_start(maxima, block_count) + blocks, tl.max(values, 1), mask=blocks < block_count)


def _launch(kernel: Any, table: dict[float, dict[str, int]], logits: Tensor, *arguments: Any, **constants: Any) -> None:
    rows, width = logits.shape
    constants |= settings_for(table, width)
    launch(kernel, (rows,), logits, logits.stride(0), *arguments, WIDTH=width, **constants)


def _padded(scales: tuple[float, ...], count: int) -> tuple[float, ...]:
    """A kernel has a fixed number of arguments for scales, and ignores those past its constant count."""
    assert len(scales) <= count
    return scales + (1.0,) * (count - len(scales))


def _sparse_constants(scales: tuple[float, ...], softcap: float | None) -> dict[str, Any]:
    return {"CAP": float(softcap or 0), "SCALES": len(scales)}


def _dense_constants(settings: DenseSettings) -> dict[str, Any]:
    return {
        "CAP": float(settings.softcap or 0),
        "TEACHER_CAP": float(settings.teacher_softcap or 0),
        "DIVERGENCE": maths.DIVERGENCES.index(settings.divergence),
    }


def apply_cap(logits: Tensor, softcap: float | None) -> Tensor:
    if softcap is None:
        return logits.float()
    capped = logits.new_empty(logits.shape, dtype=torch.float32)
    count = logits.numel()
    grid = (triton.cdiv(count, ELEMENTWISE_BLOCK),)
    launch(soft_cap_kernel, grid, logits.contiguous(), capped, count, BLOCK=ELEMENTWISE_BLOCK, CAP=float(softcap))
    return capped


def row_sums(logits: Tensor, scales: tuple[float, ...], softcap: float | None, consume: bool = False) -> RowSums:
    has_range = logits.dtype != torch.float16  # for the exponentials
    if consume and has_range and len(scales) == 1 and softcap is None:
        sums = logits.new_empty(3, len(logits), dtype=torch.float32)
        _launch(exponentials_kernel, SPARSE_LAUNCH, logits, sums, *scales)
        return RowSums(row_max=sums[0], exp_sums=sums[1:2], kept_scale=sums[2])
    sums = logits.new_empty(1 + len(scales), len(logits), dtype=torch.float32)
    _launch(row_sums_kernel, SPARSE_LAUNCH, logits, sums, *_padded(scales, 3), **_sparse_constants(scales, softcap))
    return RowSums(row_max=sums[0], exp_sums=sums[1:])


def sparse_gradient(
    logits: Tensor, row_max: Tensor, factors: Tensor, scales: tuple[float, ...], softcap: float | None
) -> None:
    _launch(
        sparse_gradient_kernel,
        SPARSE_LAUNCH,
        logits,
        row_max.contiguous(),
        factors.contiguous(),
        *_padded(scales, 3),
        **_sparse_constants(scales, softcap),
    )


def dense_sums(student: Tensor, teacher: Tensor, norms: Normalizers, settings: DenseSettings) -> Tensor:
    sums = student.new_empty(len(DenseSums._fields), len(student), dtype=torch.float32)
    _launch(
        dense_sums_kernel,
        DENSE_LAUNCH,
        student,
        teacher,
        teacher.stride(0),
        torch.stack(norms),
        sums,
        settings.scale,
        settings.jsd_beta,
        **_dense_constants(settings),
    )
    return sums


def dense_gradient(
    student: Tensor,
    teacher: Tensor,
    norms: Normalizers,
    settings: DenseSettings,
    factors: DenseFactors,
    label_columns: Tensor,
    label_scales: tuple[float, ...],
) -> None:
    _launch(
        dense_gradient_kernel,
        DENSE_LAUNCH,
        student,
        teacher,
        teacher.stride(0),
        torch.stack(norms),
        torch.stack([factors.dloss_dlogq, factors.probability, factors.label, *factors.exponentials]),
        label_columns.contiguous(),
        settings.scale,
        settings.jsd_beta,
        *_padded(label_scales, 2),
        LABEL_SCALES=len(label_scales),
        **_dense_constants(settings),
    )


def block_maxima(logits: Tensor, block: int) -> Tensor:
    maxima = logits.new_empty(len(logits), triton.cdiv(logits.shape[1], block), dtype=torch.float32)
    _launch(block_maxima_kernel, SPARSE_LAUNCH, logits, maxima, SIZE=block)
    return maxima


def scale_and_round(gradient: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    out = gradient.new_empty(gradient.shape, dtype=dtype)
    width = math.prod(gradient.shape[1:])
    grid = (triton.cdiv(gradient.numel(), ELEMENTWISE_BLOCK),)
    launch(scale_kernel, grid, gradient.contiguous(), scale, out, len(gradient), WIDTH=width, BLOCK=ELEMENTWISE_BLOCK)
    return out
