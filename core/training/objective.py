"""From the last hidden states and a micro-batch's targets to a loss."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stillhouse.core.config.schema import Config
from stillhouse.core.config.validation import DEFAULT_TOP_K
from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.model.transformer import Transformer
from stillhouse.kernels.head.chunks import FIGURES, ChunkLoss, run_head
from stillhouse.kernels.head.dense import DenseLoss
from stillhouse.kernels.head.divergence import LossOptions
from stillhouse.kernels.head.policy import POLICY_FIGURES
from stillhouse.kernels.head.sparse import SparseLoss, find_topk
from stillhouse.kernels.head.vocabulary import select_passes

SUMS = (*FIGURES, *POLICY_FIGURES, "gold_ce_loss", "topk_overlap", "overlap_rows")
TEACHER_FIGURES = ("teacher_entropy", "teacher_mass", "top1_agreement")
OVERLAP_STRIDE = 16  # while training, the overlap is taken on so few targets that its products cost little


@dataclass(frozen=True)
class Counts:
    """A whole step's tokens. Dividing each term by its own count makes the result independent of the layout."""

    targets: int
    policy: int = 0
    gold: int = 0


@dataclass(frozen=True)
class Objective:
    """Cross-entropy, plus whichever teacher scores and policy terms the micro-batch carries."""

    model: Transformer
    config: Config  # resolved
    options: LossOptions
    distilling: bool

    @staticmethod
    def of(model: Transformer, config: Config) -> "Objective":
        loss, teacher = config.loss, config.teacher
        kd_weight, ce_weight = loss.kd_weight or 0.0, loss.ce_weight or 0.0
        settings = loss.divergence, loss.jsd_beta, loss.temperature, loss.tail, loss.policy_weight or 0.0
        return Objective(
            model, config, LossOptions(kd_weight, ce_weight, *settings), bool(teacher.path or teacher.cache)
        )

    def chunk_loss(self, batch: MicroBatch, options: LossOptions | None = None) -> ChunkLoss:
        vocab = self.model.vocab()
        common = vocab, options or self.options, select_passes("auto", vocab.weight), batch.labels
        if batch.teacher_top is None and batch.teacher_states is not None:
            return DenseLoss(*common, batch.teacher_states.hidden, batch.teacher_states.vocab, batch.policy)
        return SparseLoss(*common, batch.teacher_top, batch.policy)

    def empty_sums(self) -> Tensor:
        return torch.zeros(len(SUMS), dtype=torch.float64, device=self.model.mesh.device)

    def overlap(self, batch: MicroBatch, hidden: Tensor, stride: int = 1) -> Tensor:
        """Summed over every `stride`-th row: the share of ids that are in both models' top k."""
        k = min(self.config.teacher.top_k or DEFAULT_TOP_K, self.model.scored_rows)
        settings, states = (k, 1.0, select_passes("auto", hidden)), batch.teacher_states
        if batch.teacher_top is not None:
            theirs = batch.teacher_top.ids[::stride]
        else:
            assert states is not None
            theirs = find_topk(states.hidden[::stride], states.vocab, *settings).ids
        both = torch.cat([find_topk(hidden[::stride], self.model.vocab(), *settings).ids, theirs], 1).sort(1).values
        return ((both[:, 1:] == both[:, :-1]) & (both[:, 1:] >= 0)).sum().double() / k

    def backward(
        self, batch: MicroBatch, hidden: Tensor, grad_hidden: Tensor | None, counts: Counts, loss_scale: float
    ) -> Tensor:
        """Adds the head's gradient to its buffer, fills `grad_hidden`, and returns the `SUMS`."""
        options, scale, model = self.options, loss_scale / max(counts.targets, 1), self.model
        head = model.head_adapter.up if model.head_adapter else model.head
        is_gold = batch.policy is None and self.config.rollout.mode != "none"
        if is_gold:
            options, scale = LossOptions(), loss_scale * self.config.loss.gold_ce_weight / max(counts.gold, 1)
        elif counts.policy:
            options = replace(options, policy_weight=options.policy_weight * counts.targets / counts.policy)
        loss, sums = self.chunk_loss(batch, options), self.empty_sums()
        grad_weight = head.grad[: loss.vocab.width] if head.trainable else None
        figures = run_head(hidden, loss, grad_scale=scale, grad_hidden=grad_hidden, grad_weight=grad_weight)
        head.after_grad()
        if is_gold:
            sums[SUMS.index("gold_ce_loss")] = figures[FIGURES.index("ce")]
            return sums
        sums[: len(figures)] = figures
        if batch.policy is not None and self.distilling:
            sums[SUMS.index("topk_overlap")] = self.overlap(batch, hidden, OVERLAP_STRIDE)
            sums[SUMS.index("overlap_rows")].fill_(len(hidden[::OVERLAP_STRIDE]))
        return sums

    def token_metrics(self, totals: list[float], targets: int) -> dict[str, float]:
        means = {name: total / max(targets, 1) for name, total in zip(FIGURES, totals, strict=False)}
        loss = self.options.kd_weight * means["kd"] + self.options.ce_weight * means["ce"]
        row = {"loss": loss, "ce_loss": means["ce"], "kd_loss": means["kd"], "token_accuracy": means["token_accuracy"]}
        return row | {name: means[name] for name in TEACHER_FIGURES if self.distilling}

    def metrics(self, totals: list[float], counts: Counts) -> dict[str, float]:
        row = self.token_metrics(totals, counts.targets)
        sums = dict(zip(SUMS, totals, strict=True))
        loss = self.config.loss
        if self.config.rollout.mode == "none":
            return row
        row |= {"ce_tokens": counts.targets, "logprob_gap": sums["logprob_gap"] / counts.targets}
        if self.distilling:
            row |= {"kd_tokens": counts.targets, "topk_overlap": sums["topk_overlap"] / sums["overlap_rows"]}
        if loss.policy_weight:
            names = ["policy_loss", "clipped_share", *["reference_kl"] * bool(loss.grpo.kl_weight)]
            row |= {name: sums[name] / max(counts.policy, 1) for name in names} | {"policy_tokens": counts.policy}
            row["loss"] += loss.policy_weight * (row["policy_loss"] + loss.grpo.kl_weight * row.get("reference_kl", 0))
        if loss.gold_ce_weight:
            row |= {"gold_ce_loss": sums["gold_ce_loss"] / max(counts.gold, 1), "gold_ce_tokens": counts.gold}
            row["loss"] += loss.gold_ce_weight * row["gold_ce_loss"]
        return row
