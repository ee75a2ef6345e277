"""The head's passes over a chunk of logits, in PyTorch. `passes_triton` is its twin.

Logits arrive raw, `[rows, V]`, before the cap and the temperature; -inf marks a blanked column.
Per-row figures are fp32 (fp64 for fp64 logits), and `scales` are inverse temperatures.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from stillhouse.kernels.head.divergence import LOG_ZERO, divergence_terms
from stillhouse.kernels.matmul import wide_dtype

# Each pass is several PyTorch operations. On the CPU they take a few rows at a time, so that
# all but the first find those rows in the cache.
BLOCK_ELEMENTS = {"cpu": 400_000, "cuda": 2**26}


def _blocks(logits: Tensor) -> Iterator[slice]:
    rows = max(torch.get_num_threads(), BLOCK_ELEMENTS.get(logits.device.type, 2**26) // logits.shape[1])
    return (slice(start, start + rows) for start in range(0, len(logits), rows))


def apply_cap(logits: Tensor, softcap: float | None) -> Tensor:
    """Widened and capped logits. May return its input."""
    logits = logits.to(wide_dtype(logits.dtype))
    if softcap is None:
        return logits
    return torch.where(logits.isneginf(), logits, softcap * torch.tanh(logits / softcap))


def cap_slope(capped: Tensor, softcap: float) -> Tensor:
    """The cap's derivative, from its output. Zero at blanked columns."""
    return (1 - (capped / softcap).square()).clamp_min(0)


def _keeps_exponentials(logits: Tensor, scales: tuple[float, ...], softcap: float | None) -> bool:
    return len(scales) == 1 and softcap is None and logits.dtype == wide_dtype(logits.dtype)


def row_sums(logits: Tensor, scales: tuple[float, ...], softcap: float | None, consume: bool = False) -> Tensor:
    """`[1 + len(scales), rows]`: each row's peak, then `sum(exp(scale * (logit - peak)))` per scale.

    With `consume`, the logits are afterwards fit only for `sparse_gradient`, which then need not
    take every exponential a second time.
    """
    sums = logits.new_empty(1 + len(scales), len(logits), dtype=wide_dtype(logits.dtype))
    in_place = consume and _keeps_exponentials(logits, scales, softcap)
    for rows in _blocks(logits):
        capped = apply_cap(logits[rows], softcap)
        peak = torch.amax(capped, 1, out=sums[0, rows]).clamp_min_(LOG_ZERO)[:, None]
        for index, scale in enumerate(scales, 1):
            shifted = capped.sub_(peak) if in_place else capped - peak
            if scale != 1:
                shifted.mul_(scale)
            torch.sum(shifted.exp_(), 1, out=sums[index, rows])
    return sums


def sparse_gradient(
    logits: Tensor, peak: Tensor, factors: Tensor, scales: tuple[float, ...], softcap: float | None
) -> Tensor | None:
    """Overwrites consumed logits with `sum_i factors[i] * exp(scales[i] * (logit - peak))`, times the cap's slope.

    If they hold the exponentials already, it leaves them and returns `[rows]` factors that are still to be applied.
    """
    if _keeps_exponentials(logits, scales, softcap):
        return factors[0]
    for rows in _blocks(logits):
        capped = apply_cap(logits[rows], softcap)
        shifted = capped - peak[rows, None]
        gradient = (shifted * scales[0]).exp_().mul_(factors[0, rows, None])
        for index, scale in enumerate(scales[1:], 1):
            gradient.addcmul_((shifted * scale).exp_(), factors[index, rows, None])
        logits[rows] = gradient if softcap is None else gradient.mul_(cap_slope(capped, softcap))
    return None


def _log_probs(capped: Tensor, norm: Tensor, scale: float) -> Tensor:
    # norm is [2, rows]: the peak and the log of the sum. Kept apart, large logits lose no precision.
    return (capped - norm[0, :, None]).mul_(scale).sub_(norm[1, :, None]).clamp_min_(LOG_ZERO)


def dense_sums(
    student: Tensor,
    teacher: Tensor,
    norms: Tensor,
    scale: float,
    softcaps: tuple[float | None, float | None],
    divergence: str,
    beta: float,
) -> Tensor:
    """`[4, rows]`: divergence, total pull, teacher entropy, and how many columns are both sides' peak.

    `norms` is `[4, rows]`: the student's peak and log-sum, then the teacher's.
    """
    sums = norms.new_empty(4, len(student))
    for rows in _blocks(student):
        ours, theirs = apply_cap(student[rows], softcaps[0]), apply_cap(teacher[rows], softcaps[1])
        log_q, log_p = _log_probs(ours, norms[:2, rows], scale), _log_probs(theirs, norms[2:, rows], scale)
        terms, pull = divergence_terms(log_p, log_q, divergence, beta)
        sums[0, rows] = terms.sum(1)
        sums[1, rows] = pull.sum(1)
        sums[2, rows] = -log_p.exp().mul_(log_p).sum(1)
        best = theirs.argmax(1, keepdim=True)
        at_peaks = (ours.gather(1, best)[:, 0] >= norms[0, rows]) & (theirs.gather(1, best)[:, 0] >= norms[2, rows])
        sums[3, rows] = at_peaks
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
    """Overwrites the student's logits with their gradient.

    `factors` has, per row, the weight of the pull, of q, of the label's column, and then of
    `exp(s * (logit - peak))` for each s of `label_scales`. A label column of V or more means none.
    """
    width = student.shape[1]
    for rows in _blocks(student):
        ours, theirs = apply_cap(student[rows], softcaps[0]), apply_cap(teacher[rows], softcaps[1])
        log_q, log_p = _log_probs(ours, norms[:2, rows], scale), _log_probs(theirs, norms[2:, rows], scale)
        pull = divergence_terms(log_p, log_q, divergence, beta)[1]
        gradient = pull.mul_(factors[0, rows, None]).addcmul_(log_q.exp_(), factors[1, rows, None])
        for index, label_scale in enumerate(label_scales, 3):
            gradient.addcmul_((ours - norms[0, rows, None]).mul_(label_scale).exp_(), factors[index, rows, None])
        if label_scales:
            column = label_columns[rows, None]
            gradient.scatter_add_(1, column.clamp_max(width - 1), factors[2, rows, None] * (column < width))
        student[rows] = gradient if softcaps[0] is None else gradient.mul_(cap_slope(ours, softcaps[0]))


def block_peaks(logits: Tensor, block: int) -> Tensor:
    """`[rows, blocks]`: the largest of each `block` columns. The last block may be short."""
    whole = logits.shape[1] // block * block
    peaks = logits[:, :whole].unflatten(1, (-1, block)).amax(2)
    return peaks if whole == logits.shape[1] else torch.cat([peaks, logits[:, whole:].amax(1, keepdim=True)], 1)
