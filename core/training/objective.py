"""From the last hidden states and a micro-batch's targets to a loss."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.core.config.schema import LossConfig
from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.model.transformer import Transformer
from stillhouse.kernels.dense import DenseLoss
from stillhouse.kernels.divergence import LossOptions
from stillhouse.kernels.head import FIGURES, ChunkLoss, run_head
from stillhouse.kernels.sparse import SparseLoss
from stillhouse.kernels.vocabulary import select_passes


def loss_options(loss: LossConfig) -> LossOptions:
    assert loss.kd_weight is not None and loss.ce_weight is not None
    return LossOptions(loss.kd_weight, loss.ce_weight, loss.divergence, loss.jsd_beta, loss.temperature, loss.tail)


@dataclass(frozen=True)
class Objective:
    """Cross-entropy, plus a divergence from whichever teacher scores the micro-batch carries."""

    model: Transformer
    options: LossOptions
    distilling: bool

    def chunk_loss(self, batch: MicroBatch) -> ChunkLoss:
        vocab = self.model.vocab()
        common = vocab, self.options, select_passes("auto", vocab.weight), batch.labels
        if batch.teacher_top is None and batch.teacher_states is not None:
            return DenseLoss(*common, batch.teacher_states.hidden, batch.teacher_states.vocab)
        return SparseLoss(*common, batch.teacher_top)

    def empty_sums(self) -> Tensor:
        return torch.zeros(len(FIGURES), dtype=torch.float64, device=self.model.mesh.device)

    def backward(self, batch: MicroBatch, hidden: Tensor, grad_hidden: Tensor | None, scale: float) -> Tensor:
        """Adds the head's gradient to its buffer, fills `grad_hidden`, and returns the sums of `FIGURES`."""
        loss, head = self.chunk_loss(batch), self.model.head
        grad_weight = head.grad[: loss.vocab.width] if head.trainable else None
        sums = run_head(hidden, loss, grad_scale=scale, grad_hidden=grad_hidden, grad_weight=grad_weight)
        head.after_grad()
        return sums

    def metrics(self, sums: list[float], targets: int) -> dict[str, float]:
        means = {name: total / max(targets, 1) for name, total in zip(FIGURES, sums, strict=True)}
        kd, ce = means.pop("kd"), means.pop("ce")
        losses = {"loss": self.options.kd_weight * kd + self.options.ce_weight * ce, "ce_loss": ce, "kd_loss": kd}
        return losses | means if self.distilling else losses
