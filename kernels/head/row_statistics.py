"""The per-row values that go into and come out of the passes over the logits. All are fp32, or fp64 for fp64 logits."""

from typing import NamedTuple

from torch import Tensor


class RowSums(NamedTuple):
    """A softmax's denominator, split so that nothing overflows. A *scale* is an inverse temperature."""

    row_max: Tensor  # [rows]
    exp_sums: Tensor  # [scales, rows]: the sum of exp(scale * (logit - row_max))
    # [rows], if the logits were overwritten with their exponentials: this times one of those is its term of the sum.
    kept_scale: Tensor | None = None


class Normalizers(NamedTuple):
    """Each side's log-probability is `scale * (logit - max) - log_sum`. Kept apart, large logits lose no precision."""

    student_max: Tensor  # [rows], like the others
    student_log_sum: Tensor
    teacher_max: Tensor
    teacher_log_sum: Tensor


class DenseSettings(NamedTuple):
    scale: float  # the inverse of the distillation temperature
    softcap: float | None
    teacher_softcap: float | None
    divergence: str
    jsd_beta: float


class DenseSums(NamedTuple):
    """Sums over a rank's columns."""

    divergence: Tensor  # [rows], like the others
    dloss_dlogq: Tensor
    teacher_entropy: Tensor
    shared_argmax: Tensor  # above 0 where one of the columns is both models' most likely token
    acceptance: Tensor  # of min(p, q)


class DenseFactors(NamedTuple):
    """The weights, per row, of the parts that add up to a logit's gradient."""

    dloss_dlogq: Tensor  # [rows]
    probability: Tensor  # [rows]: of the student's, at the distillation temperature
    label: Tensor  # [rows]: of 1 in the label's column
    exponentials: list[Tensor]  # each [rows]: of exp(scale * (logit - student_max)), for each of the label's scales
