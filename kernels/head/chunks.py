"""Runs the fused head: for each chunk of rows, a matmul for the logits, the loss, and two matmuls for the gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.kernels.autograd import with_gradient
from stillhouse.kernels.head.interface import ChunkReading, Head, LossFunction, RowLosses, RowTensors
from stillhouse.kernels.head.logits import CHUNK_DIVISOR, LogitsHead
from stillhouse.kernels.head.vocabulary import LogitBuffer, chunk_rows, cut_into_chunks
from stillhouse.kernels.matmul import add_matmul

# The logits' gradient is stored in their dtype. A typical entry is 1 / V of the largest, which would be subnormal in
# fp16, so there the largest is brought to about the first of these. A row that would exceed the second is shrunk.
FP16_USUAL_GRAD = 2.0**8
FP16_MAX_GRAD = 2.0**13


@dataclass(frozen=True)
class HeadGradients:
    """Where the gradients go. The buffers are fp32, and one that is None is not computed."""

    hidden: Tensor | None = None  # [T, D]; overwritten with this vocabulary shard's share, for the caller to all-reduce
    weight: Tensor | None = None  # [local V, D], or only the last features; added to
    bias: Tensor | None = None  # [local V]; added to
    overwrite_weight: bool = False  # if so, `weight` may hold anything beforehand
    scale: float = 1.0  # multiplies them all, in fp32
    usual_size: float = 1.0  # about the largest gradient that a row's loss gives a logit


def rows_per_chunk(head: Head, device: torch.device) -> int:
    rows = chunk_rows(device)
    return max(1, rows // CHUNK_DIVISOR) if isinstance(head, LogitsHead) else rows


def cut_between_groups(group_sizes: Sequence[int], limit: int) -> list[slice]:
    """Returns spans of whole consecutive groups. Each has at most `limit` rows, unless it is a single larger group."""
    spans = []
    start = 0
    stop = 0
    for size in group_sizes:
        if stop + size - start > limit and stop > start:
            spans.append(slice(start, stop))
            start = stop
        stop += size
    if stop > start:
        spans.append(slice(start, stop))
    return spans


def differentiate(loss: Tensor, leaves: Sequence[Tensor], gain: float) -> Sequence[Tensor | None]:
    """Returns the gradient of `gain * loss.sum()`."""
    if not loss.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return torch.autograd.grad(with_gradient(loss, torch.full_like(loss, gain)), leaves, allow_unused=True)


def _fp16_excess(leaf_grads: Sequence[Tensor | None]) -> Tensor:
    """Returns what each row's gradient must be divided by to fit in fp16, `[rows]`. That is 1 for any usual loss."""
    largest = [grad.reshape(len(grad), -1).abs().amax(1) for grad in leaf_grads if grad is not None]
    return (torch.stack(largest).amax(0) / FP16_MAX_GRAD).clamp_min(1)


def _divide_rows(values: Tensor, divisors: Tensor) -> Tensor:
    return values / (divisors if values.ndim == 1 else divisors[:, None])


def linear_loss(grads: RowTensors, first_row: int = 0) -> LossFunction:
    """Returns the loss whose gradient in each of these outputs is the tensor given, which begins at `first_row`."""

    def loss(outputs: RowTensors, rows: slice) -> RowLosses:
        local_rows = slice(rows.start - first_row, rows.stop - first_row)
        parts = [(outputs[name] * grad[local_rows]).reshape(rows.stop - rows.start, -1) for name, grad in grads.items()]
        return RowLosses(torch.cat(parts, 1).sum(1), {})

    return loss


class _HeadRun:
    """One call's buffer of logits, and the ways to take rows through it."""

    def __init__(self, hidden: Tensor, head: Head, gradients: HeadGradients | None) -> None:
        self.hidden = hidden
        self.head = head
        self.gradients = gradients
        self.limit = rows_per_chunk(head, hidden.device)
        self.buffer = LogitBuffer(head.vocab, min(len(hidden), self.limit))

    def chunks(self, span: slice) -> list[slice]:
        return cut_into_chunks(span, self.hidden.device, self.limit)

    def outputs(self, span: slice) -> dict[str, Tensor]:
        """Returns the head's outputs for any number of rows, without a gradient. It takes one matmul."""
        chunks = []
        for rows in self.chunks(span) or [span]:  # without rows, the outputs are empty
            chunk = self.buffer.project(self.hidden[rows])
            chunks.append(self.head.read(chunk, rows, for_gradient=False).outputs())
        return {name: torch.cat([outputs[name] for outputs in chunks]) for name in chunks[0]}

    def run_chunk(self, rows: slice, loss_function: LossFunction) -> RowLosses:
        """Takes the gradients while the chunk's logits exist, in three matmuls."""
        chunk = self.buffer.project(self.hidden[rows])
        reading = self.head.read(chunk, rows, for_gradient=self.gradients is not None)
        if self.gradients is None:
            return loss_function(reading.outputs(), rows)

        is_fp16 = chunk.logits.dtype == torch.float16
        gain = (FP16_USUAL_GRAD if is_fp16 else 1.0) / self.gradients.usual_size
        with torch.enable_grad():
            for leaf in reading.leaves:
                leaf.requires_grad_()
            losses = loss_function(reading.outputs(), rows)
        leaf_grads = differentiate(losses.loss, reading.leaves, gain)
        row_factors = self._write_fp16_gradient(reading, leaf_grads) if is_fp16 else reading.write_gradient(leaf_grads)
        self._backward_matmuls(rows, chunk.logits, row_factors, gain)
        return losses

    def run_span(self, span: slice, loss_function: LossFunction) -> RowLosses:
        """Runs more rows than a chunk, which the loss must see at once.

        No row's gradient is known until the last chunk has been read, and by then the others' logits are gone. So
        they are computed twice: four matmuls.
        """
        outputs = self.outputs(span)
        if self.gradients is None:
            return loss_function(outputs, span)
        leaves = {name: output.requires_grad_() for name, output in outputs.items() if output.is_floating_point()}
        with torch.enable_grad():
            losses = loss_function(outputs, span)
        grads = differentiate(losses.loss, list(leaves.values()), gain=1.0)
        used_grads = {name: grad for name, grad in zip(leaves, grads, strict=True) if grad is not None}
        for rows in self.chunks(span):
            self.run_chunk(rows, linear_loss(used_grads, span.start))
        return losses

    @staticmethod
    def _write_fp16_gradient(reading: ChunkReading, leaf_grads: Sequence[Tensor | None]) -> Tensor:
        excess = _fp16_excess(leaf_grads)
        row_factors = reading.write_gradient([None if g is None else _divide_rows(g, excess) for g in leaf_grads])
        return excess if row_factors is None else excess * row_factors

    def _backward_matmuls(self, rows: slice, grad_logits: Tensor, row_factors: Tensor | None, gain: float) -> None:
        """Passes on the logits' gradient, which is `grad_logits * row_factors / gain`."""
        gradients = self.gradients
        assert gradients is not None
        vocab = self.head.vocab
        hidden = self.hidden[rows]
        alpha = gradients.scale * vocab.logit_scale / gain
        if gradients.hidden is not None:
            add_matmul(gradients.hidden[rows], grad_logits, vocab.weight, alpha=alpha, overwrite=True)
            if row_factors is not None:
                gradients.hidden[rows] *= row_factors[:, None]
        if gradients.weight is not None:
            features = hidden[:, -gradients.weight.shape[1] :]
            if row_factors is not None:
                features = (features * row_factors[:, None]).to(hidden.dtype)
            overwrite = gradients.overwrite_weight and rows.start == 0
            add_matmul(gradients.weight, grad_logits.T, features, alpha=alpha, overwrite=overwrite)
        if gradients.bias is not None:
            row_weights = hidden.new_ones(len(hidden)) if row_factors is None else row_factors.to(hidden.dtype)
            add_matmul(gradients.bias[None], row_weights[None], grad_logits, alpha=alpha)


@torch.no_grad()
def read_head(hidden: Tensor, head: Head) -> dict[str, Tensor]:
    """Returns the head's outputs for all of `hidden` `[T, D]`, which has at least one row. They have no gradient."""
    return _HeadRun(hidden, head, gradients=None).outputs(slice(0, len(hidden)))


@torch.no_grad()
def run_head(
    hidden: Tensor,
    head: Head,
    loss_function: LossFunction,
    gradients: HeadGradients | None = None,
    group_sizes: Sequence[int] | None = None,
) -> dict[str, Tensor]:
    """Returns `loss` and each metric, `[T]`, for the rows of `hidden` `[T, D]`. Without rows, it returns none.

    `group_sizes` divides the rows into consecutive groups, such as samples, each of which the loss function must see
    whole. Every rank of the vocabulary's group must call this with the same rows.
    """
    run = _HeadRun(hidden, head, gradients)
    spans = run.chunks(slice(0, len(hidden))) if group_sizes is None else cut_between_groups(group_sizes, run.limit)
    if not spans:
        if gradients is not None and gradients.weight is not None and gradients.overwrite_weight:
            gradients.weight.zero_()
        return {}

    by_span = []
    for span in spans:
        fits_in_chunk = span.stop - span.start <= run.limit
        losses = run.run_chunk(span, loss_function) if fits_in_chunk else run.run_span(span, loss_function)
        by_span.append(torch.stack([losses.loss, *losses.metrics.values()]))
    return dict(zip(["loss", *losses.metrics], torch.cat(by_span, 1), strict=True))
