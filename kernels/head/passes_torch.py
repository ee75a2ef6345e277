"""The head's passes over a chunk of logits, in PyTorch. `passes_triton` is its twin.

Logits arrive as `[rows, local V]`, before the soft cap and the temperature; -inf marks a blanked column.
A *scale* is an inverse temperature.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from stillhouse.kernels.head.divergence import LOG_ZERO, divergence_terms
from stillhouse.kernels.head.row_statistics import DenseFactors, DenseSettings, DenseSums, Normalizers, RowSums
from stillhouse.kernels.matmul import accumulation_dtype

# Each pass is several PyTorch operations. On the CPU they take a few rows at a time, so that
# all but the first find those rows in the cache.
BLOCK_ELEMENTS = {"cpu": 400_000, "cuda": 2**26}
TANH_IS_ONE = 80.0  # at half of this, even in float64. The exponential of this is still finite in fp32


def _blocks(logits: Tensor) -> Iterator[slice]:
    elements = BLOCK_ELEMENTS.get(logits.device.type, BLOCK_ELEMENTS["cuda"])
    rows = max(torch.get_num_threads(), elements // logits.shape[1])
    return (slice(start, start + rows) for start in range(0, len(logits), rows))


def apply_cap(logits: Tensor, softcap: float | None) -> Tensor:
    """Returns `softcap * tanh(logits / softcap)`, in at least fp32. Without a cap, that may be its input."""
    logits = logits.to(accumulation_dtype(logits.dtype))
    if softcap is None:
        return logits
    # tanh(x) is expm1(2x) / (expm1(2x) + 2). On some CPUs `tanh` is several times as slow, and so is `where`.
    growth = (logits * (2 / softcap)).clamp_max_(TANH_IS_ONE).expm1_()
    capped = growth.div_(growth + 2).mul_(softcap)
    return capped.clamp_max_(logits - LOG_ZERO)  # which changes only the blanked columns, back to -inf


def cap_derivative(capped: Tensor, softcap: float) -> Tensor:
    """Returns the soft cap's derivative, from its output. It is zero at blanked columns."""
    return torch.addcmul(capped.new_ones(()), capped, capped, value=-1 / softcap**2).clamp_min_(0)


def _keeps_exponentials(logits: Tensor, scales: tuple[float, ...]) -> bool:
    """Returns whether the logits' gradient is one multiple of their exponentials, which their dtype can hold unrounded.

    Under a soft cap, each is kept times the cap's derivative.
    """
    return len(scales) == 1 and logits.dtype == accumulation_dtype(logits.dtype)


def row_sums(logits: Tensor, scales: tuple[float, ...], softcap: float | None, consume: bool = False) -> RowSums:
    """Returns the softmax's denominator over these columns, at each scale.

    With `consume`, the logits may be overwritten with their exponentials, and then the result has a `kept_scale`. Their
    gradient is a multiple of those, so it needs no further pass.
    """
    dtype = accumulation_dtype(logits.dtype)
    row_max = logits.new_empty(len(logits), dtype=dtype)
    exp_sums = logits.new_empty(len(scales), len(logits), dtype=dtype)
    in_place = consume and _keeps_exponentials(logits, scales)
    for rows in _blocks(logits):
        capped = apply_cap(logits[rows], softcap)
        torch.amax(capped, 1, out=row_max[rows])
        block_max = row_max[rows, None].clamp_min_(LOG_ZERO)  # every column may be blanked
        derivative = cap_derivative(capped, softcap) if in_place and softcap is not None else None
        for index, scale in enumerate(scales):
            shifted = capped.sub_(block_max) if in_place else capped - block_max
            if scale != 1:
                shifted.mul_(scale)
            torch.sum(shifted.exp_(), 1, out=exp_sums[index, rows])
        if derivative is not None:
            torch.mul(shifted, derivative, out=logits[rows])
    return RowSums(row_max, exp_sums, kept_scale=torch.ones_like(row_max) if in_place else None)


def sparse_gradient(
    logits: Tensor, row_max: Tensor, factors: Tensor, scales: tuple[float, ...], softcap: float | None
) -> None:
    """Overwrites the logits with `sum_i factors[i] * exp(scales[i] * (logit - row_max))`, through the soft cap.

    `factors` is `[scales, rows]`.
    """
    for rows in _blocks(logits):
        capped = apply_cap(logits[rows], softcap)
        shifted = capped - row_max[rows, None]
        gradient = (shifted * scales[0]).exp_().mul_(factors[0, rows, None])
        for index in range(1, len(scales)):
            gradient.addcmul_((shifted * scales[index]).exp_(), factors[index, rows, None])
        if softcap is not None:
            gradient.mul_(cap_derivative(capped, softcap))
        logits[rows] = gradient


def _logprobs(capped: Tensor, row_max: Tensor, log_sum: Tensor, scale: float) -> Tensor:
    return (capped - row_max[:, None]).mul_(scale).sub_(log_sum[:, None]).clamp_min_(LOG_ZERO)


class _DenseBlock:
    """Both models' values on a few rows, each `[rows, local V]`."""

    def __init__(
        self, student: Tensor, teacher: Tensor, norms: Normalizers, settings: DenseSettings, rows: slice
    ) -> None:
        self.student = apply_cap(student[rows], settings.softcap)
        self.teacher = apply_cap(teacher[rows], settings.teacher_softcap)
        self.log_q = _logprobs(self.student, norms.student_max[rows], norms.student_log_sum[rows], settings.scale)
        self.log_p = _logprobs(self.teacher, norms.teacher_max[rows], norms.teacher_log_sum[rows], settings.scale)
        self.terms = divergence_terms(self.log_p, self.log_q, settings.divergence, settings.jsd_beta)


def dense_sums(student: Tensor, teacher: Tensor, norms: Normalizers, settings: DenseSettings) -> Tensor:
    """Returns the fields of `DenseSums` as one `[5, rows]` tensor, so that one all-reduce serves them all."""
    stacked = norms.student_max.new_empty(len(DenseSums._fields), len(student))
    sums = DenseSums(*stacked)
    for rows in _blocks(student):
        block = _DenseBlock(student, teacher, norms, settings, rows)
        sums.divergence[rows] = block.terms.loss.sum(1)
        sums.dloss_dlogq[rows] = block.terms.dloss_dlogq.sum(1)
        p = block.log_p.exp()
        sums.acceptance[rows] = block.log_q.exp_().clamp_max_(p).sum(1)
        sums.teacher_entropy[rows] = -p.mul_(block.log_p).sum(1)
        best = block.teacher.argmax(1, keepdim=True)  # among this rank's columns
        is_teacher_argmax = block.teacher.gather(1, best)[:, 0] >= norms.teacher_max[rows]
        is_student_argmax = block.student.gather(1, best)[:, 0] >= norms.student_max[rows]
        sums.shared_argmax[rows] = is_teacher_argmax & is_student_argmax
    return stacked


def dense_gradient(
    student: Tensor,
    teacher: Tensor,
    norms: Normalizers,
    settings: DenseSettings,
    factors: DenseFactors,
    label_columns: Tensor,
    label_scales: tuple[float, ...],
) -> None:
    """Overwrites the student's logits with their gradient. A label column past the last one means none."""
    width = student.shape[1]
    for rows in _blocks(student):
        block = _DenseBlock(student, teacher, norms, settings, rows)
        gradient = block.terms.dloss_dlogq.mul_(factors.dloss_dlogq[rows, None])
        gradient.addcmul_(block.log_q.exp_(), factors.probability[rows, None])
        for scale, factor in zip(label_scales, factors.exponentials, strict=True):
            exponentials = (block.student - norms.student_max[rows, None]).mul_(scale).exp_()
            gradient.addcmul_(exponentials, factor[rows, None])
        if label_scales:
            column = label_columns[rows, None]
            gradient.scatter_add_(1, column.clamp_max(width - 1), factors.label[rows, None] * (column < width))
        if settings.softcap is not None:
            gradient.mul_(cap_derivative(block.student, settings.softcap))
        student[rows] = gradient


def block_maxima(logits: Tensor, block: int) -> Tensor:
    """Returns the largest of each `block` columns, `[rows, blocks]`. The last block may be short."""
    whole_blocks_end = logits.shape[1] // block * block
    maxima = logits[:, :whole_blocks_end].unflatten(1, (-1, block)).amax(2)
    if whole_blocks_end == logits.shape[1]:
        return maxima
    return torch.cat([maxima, logits[:, whole_blocks_end:].amax(1, keepdim=True)], 1)


def scale_and_round(gradient: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `gradient * scale` in `dtype`, for a scalar `scale`. It may return its input."""
    if gradient.is_cpu and gradient.dtype == dtype and scale == 1:  # looking costs no sync here
        return gradient
    return torch.mul(gradient, scale, out=torch.empty_like(gradient, dtype=dtype))
