"""The loss of one call to the engine: its gradient, micro-batch by micro-batch, and the sums that become metrics."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.model.batch import place
from stillhouse.core.objectives.auxiliary_terms import HiddenStateLoss, RouterLosses
from stillhouse.core.objectives.builtin_terms import distillation_term, topk_overlap
from stillhouse.core.objectives.interface import Counts, LossBatch, LossSums
from stillhouse.core.objectives.objective import Objective, metric_names
from stillhouse.kernels.head.chunks import HeadGradients
from stillhouse.kernels.head.divergence import DistillationOptions
from stillhouse.parallel.collectives import all_reduce, gather_objects

OVERLAP_STRIDE = 16  # while training, the overlap is taken on so few targets that its matmuls cost little


@dataclass(frozen=True)
class Loss:
    """All that a pass computes from its samples: the terms that go through the head, and those inside the model."""

    objective: Objective
    router_losses: RouterLosses | None = None  # for a mixture of experts
    hidden_loss: HiddenStateLoss | None = None
    overlap_k: int = 0  # above 0, it reports how much of this top-k the student and the teacher share
    # Evaluation reports the exact forward KL at temperature 1, whatever the terms are, and the overlap on all targets.
    with_exact_kl: bool = False

    def metrics(self, sums: LossSums) -> dict[str, float]:
        """Returns the means over tokens, and `loss`, their weighted sum."""
        targets = sums.counts.divisor("targets")
        metrics = self.objective.metrics(sums.terms.sum(0).tolist(), sums.counts)
        if self.with_exact_kl:
            metrics["kl"] = float(sums.others["kl"][0]) / targets
        if self.overlap_k:
            overlap, rows = sums.others["overlap"].tolist()
            metrics["topk_overlap"] = overlap / max(rows, 1)
        if self.router_losses is not None:
            routers = self.router_losses.metrics(sums.others["routers"].tolist())
            metrics |= routers | {"loss": metrics["loss"] + routers["loss"]}
        if self.hidden_loss is not None:
            hidden = self.hidden_loss.metrics(sums.others["hidden"].tolist(), targets)
            metrics |= hidden | {"loss": metrics["loss"] + hidden["loss"]}
        return metrics

    def sample_losses(self, sums: LossSums) -> list[float]:
        """Returns the loss that each sample would have in a call of its own, without the losses inside the model."""
        losses = np.zeros(len(sums.terms))
        for column, term in enumerate(self.objective.terms):  # the terms' own columns come first
            counts = sums.counts.by_sample[term.count]
            if term.weight:
                losses += term.weight * sums.terms[:, column] / np.where(counts > 0, counts, 1)
        return losses.tolist()


class StepLoss:
    """Takes `loss` on this rank's micro-batches, as the pipeline's schedule comes to them.

    Args:
        loss: What to compute.
        batches: This rank's micro-batches.
        counts: Those of the whole call, over all ranks.
        scale: The factor of every gradient: the call's weight, times fp16's loss scale.
    """

    def __init__(self, loss: Loss, batches: Sequence[LossBatch], counts: Counts, scale: float = 1.0) -> None:
        self.micro_batches = [batch.batch for batch in batches]
        self._loss = loss
        self._model = loss.objective.model
        self._batches = batches
        self._counts = counts
        self._scale = scale
        self._names = metric_names(loss.objective.terms)
        self._term_sums = torch.zeros(
            counts.samples, len(self._names), dtype=torch.float64, device=self._model.mesh.device
        )
        self._exact_kl = self._term_sums.new_zeros(1)
        self._overlap = self._term_sums.new_zeros(1)
        self._overlap_rows = 0
        self._logprobs: dict[int, Tensor] = {}  # by micro-batch: those of this rank's share of its targets
        if loss.router_losses is not None:
            loss.router_losses.attach(self.micro_batches, counts.all_targets, scale)
        if loss.hidden_loss is not None:
            self._hidden_total = loss.hidden_loss.attach(batches, counts.divisor("targets"), scale)

    def forward(self, index: int, hidden: Tensor) -> None:
        """Runs the head on a micro-batch's targets, without a gradient."""
        rows = self._run_head(index, hidden, gradients=None)
        self._logprobs[index] = rows.get("logprobs", hidden.new_zeros(0, dtype=torch.float32))

    def backward(self, index: int, hidden: Tensor, grad_hidden: Tensor | None) -> None:
        """Runs the head on a micro-batch's targets. Fills `grad_hidden`, and adds to the head's own gradient."""
        model = self._model
        head = model.head_adapter.up if model.head_adapter else model.head
        scored_rows = len(model.mesh.tp.share(model.scored_rows))
        grad_weight = head.grad[:scored_rows] if head.trainable else None
        self._run_head(index, hidden, HeadGradients(grad_hidden, grad_weight, scale=self._scale))
        head.after_grad()

    def _run_head(self, index: int, hidden: Tensor, gradients: HeadGradients | None) -> dict[str, Tensor]:
        batch = self._batches[index]
        rows = self._loss.objective.run(batch, hidden, self._counts, gradients)
        if not len(hidden):
            return rows
        zeros = torch.zeros_like(rows["loss"])  # for the terms that do not apply, as to gold samples
        by_target = torch.stack([rows.get(name, zeros).double() for name in self._names], 1)  # [targets, names]
        owners = np.repeat(batch.batch.step_indices, batch.batch.target_counts)[batch.batch.target_share.rows]
        self._term_sums.index_add_(0, place(owners, self._model.mesh), by_target)
        if not batch.is_gold:
            self._compare_with_teacher(batch, hidden)
        return rows

    def _compare_with_teacher(self, batch: LossBatch, hidden: Tensor) -> None:
        loss = self._loss
        if loss.with_exact_kl:
            options = DistillationOptions()
            term = distillation_term(1.0, options, is_exact=True, on_own_samples=False)
            rows = Objective(self._model, [term], options).run(batch, hidden, self._counts)
            self._exact_kl += rows[term.name].double().sum()
        if loss.overlap_k:
            stride = 1 if loss.with_exact_kl else OVERLAP_STRIDE
            first_target = batch.batch.target_share.rows.start or 0
            chosen = slice(-first_target % stride, None, stride)  # the same targets, whatever cp is
            self._overlap += topk_overlap(hidden, self._model.vocab(), batch, loss.overlap_k, chosen)
            self._overlap_rows += len(hidden[chosen])

    def reduce(self, **more: Tensor) -> LossSums:
        """Adds up all ranks' sums after the last pass, and `more` with them, in one all-reduce and one host sync."""
        loss = self._loss
        mesh = self._model.mesh
        local = {"terms": self._term_sums.flatten()}
        if loss.with_exact_kl:
            local["kl"] = self._exact_kl
        if loss.overlap_k:
            local["overlap"] = torch.cat([self._overlap, torch.full_like(self._overlap, self._overlap_rows)])
        if loss.router_losses is not None:
            local["routers"] = loss.router_losses.local_sums(self.micro_batches)
        if loss.hidden_loss is not None:
            local["hidden"] = loss.hidden_loss.local_sums(self._hidden_total)
        if mesh.tp.index > 0:  # tensor-parallel ranks hold the same sums, so one speaks for them
            local = {name: torch.zeros_like(sums) for name, sums in local.items()}
        local |= more
        totals = np.array(all_reduce(torch.cat(list(local.values())), mesh.world).tolist())
        ends = np.cumsum([len(sums) for sums in local.values()])
        by_name = dict(zip(local, np.split(totals, ends[:-1]), strict=True))
        return LossSums(self._counts, by_name.pop("terms").reshape(-1, len(self._names)), by_name)

    def gather_logprobs(self) -> list[Tensor]:
        """Returns the log-probabilities of each sample's targets, on every rank's host, after `forward` passes."""
        mesh = self._model.mesh
        local: dict[int, np.ndarray] = {}  # by the sample's place in the call
        for index, rows in self._logprobs.items():
            batch = self.micro_batches[index]
            logprobs = batch.target_share.gather(rows).cpu().numpy()
            if mesh.speaks_for_replica:
                local.update(zip(batch.step_indices, np.split(logprobs, np.cumsum(batch.target_counts)), strict=False))
        found = {place: rows for of_rank in gather_objects(local, mesh.host) for place, rows in of_rank.items()}
        return [torch.tensor(found[place]) for place in range(self._counts.samples)]
