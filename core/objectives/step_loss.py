"""The loss of one call to the engine: its gradient, micro-batch by micro-batch, and the sums that become metrics."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.model.batch import to_mesh_device
from stillhouse.core.objectives.interface import AuxiliaryTerm, Counts, LossBatch, LossSums
from stillhouse.core.objectives.objective import Objective, metric_names, takes
from stillhouse.kernels.head.chunks import HeadGradients
from stillhouse.parallel.collectives import all_reduce, gather_objects


@dataclass(frozen=True)
class Loss:
    """Lists all that a pass computes from its samples: the terms that go through the head, and the auxiliary ones."""

    objective: Objective
    auxiliary: Sequence[AuxiliaryTerm] = ()

    @property
    def needs_teacher_states(self) -> bool:
        """Says whether a teacher must give its last hidden states even beside a top-k."""
        return takes(self.objective.terms, "teacher_logits") or any(t.needs_teacher_states for t in self.auxiliary)

    @property
    def needs_teacher_layers(self) -> bool:
        return any(term.needs_teacher_layers for term in self.auxiliary)

    @property
    def needs_only_advantages(self) -> bool:
        """Says whether a rollout whose advantages are all 0 adds nothing to the loss, so that it can be left out."""
        terms = [term for term in self.objective.terms if not term.is_gold]
        needs_every_sample = any(term.needs_every_sample for term in terms)
        needs_every_sample |= any(term.needs_every_sample for term in self.auxiliary)
        return "advantages" in self.objective.sample_tensors and not needs_every_sample

    def metrics(self, sums: LossSums) -> dict[str, float]:
        """Returns the means over tokens, and `loss`, their weighted sum."""
        metrics = self.objective.metrics(sums.terms.sum(0).tolist(), sums.counts)
        for term in self.auxiliary:
            own = term.metrics(sums.others[term.name], sums.counts)
            metrics |= own | {"loss": metrics["loss"] + own.get("loss", 0.0)}
        return metrics

    def sample_losses(self, sums: LossSums) -> list[float]:
        """Returns the loss that each sample would have in a call of its own, without the auxiliary terms."""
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
        self._objective = loss.objective
        self._model = loss.objective.model
        self._batches = batches
        self._counts = counts
        self._scale = scale
        self._names = metric_names(loss.objective.terms)
        self._term_sums = torch.zeros(
            counts.samples, len(self._names), dtype=torch.float64, device=self._model.mesh.device
        )
        self._auxiliary = [(term, term.begin(batches, counts, scale)) for term in loss.auxiliary]  # each with its sums
        self._logprobs: dict[int, Tensor] = {}  # by micro-batch: those of this rank's share of its targets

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
        rows = self._objective.run(batch, hidden, self._counts, gradients)
        if not len(hidden):
            return rows
        zeros = torch.zeros_like(rows["loss"])  # for the terms that do not apply, as to gold samples
        by_target = torch.stack([rows.get(name, zeros).double() for name in self._names], 1)  # [targets, names]
        owners = np.repeat(batch.batch.step_indices, batch.batch.target_counts)[batch.batch.target_share.rows]
        self._term_sums.index_add_(0, to_mesh_device(owners, self._model.mesh), by_target)
        if not batch.is_gold:
            for term, sums in self._auxiliary:
                term.at_head(batch, hidden, sums)
        return rows

    def reduce(self, **more: Tensor) -> LossSums:
        """Adds up all ranks' sums after the last pass, and `more` with them, in one all-reduce and one host sync."""
        mesh = self._model.mesh
        local = {"terms": self._term_sums.flatten()}
        local |= {term.name: term.finish(self._batches, sums) for term, sums in self._auxiliary}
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
