"""The names of the built-in metrics, and those that a user's loss term or callback may take."""

from collections.abc import Container

from stillhouse.core.utils.errors import UserError

# A step's metrics that get a panel in a report, in the panels' order.
MAIN_METRICS = (
    "loss", "ce_loss", "kd_loss", "dpo_loss", "dpo_margin", "dpo_accuracy", "reward",
    "lr", "grad_norm", "tokens_per_second", "answer_length",
)  # fmt: skip

# Each has a metric PART_seconds. They share one panel.
TIME_PARTS = (
    "data", "rollout", "idle", "teacher", "reference", "forward_backward", "optimizer", "evaluation", "saving", "other",
)  # fmt: skip

# The other built-in metrics, which are left to metrics.jsonl and the trackers.
DETAILS = {
    # Of every run.
    "step", "best_step", "tokens", "target_tokens", "token_accuracy", "mfu", "peak_memory_bytes", "skipped",
    "loss_scale", "step_seconds", *(f"{part}_seconds" for part in TIME_PARTS),
    # With a teacher.
    "teacher_entropy", "teacher_mass", "top1_agreement", "topk_overlap",
    "val_kd_loss", "val_teacher_entropy", "val_teacher_mass", "val_top1_agreement",
    # With `teacher.align`.
    "aligned_positions", "aligned_mass", "val_aligned_positions", "val_aligned_mass",
    # With `loss.hidden_weight`.
    "hidden_loss",
    # With experts.
    "router_balance_loss", "router_z_loss", "unused_experts", "expert_load_max", "expert_load_min",
    # With rollouts.
    "ce_tokens", "kd_tokens", "policy_tokens", "gold_ce_tokens", "policy_loss", "gold_ce_loss", "reference_kl",
    "clipped_share", "logprob_gap", "missing_rewards", "truncated_share", "rollout_tokens_per_pass",
    # With actors.
    "staleness", "model_version", "backlog", "dropped_records", "damaged_records",
}  # fmt: skip

# With several teachers, each has these as METRIC/NAME.
PER_TEACHER_METRICS = (
    "teacher_share", "kd_loss", "teacher_entropy", "teacher_mass", "top1_agreement",
    "aligned_positions", "aligned_mass",
)  # fmt: skip

# An evaluation reports these after `val_` or `test_`, where a term's metrics also go.
EVALUATION_METRICS = ("perplexity", "kl", "samples")


def is_built_in(name: str) -> bool:
    """Whether or not a given run reports it."""
    is_of_one = name.startswith(("reward/", *(f"{metric}/" for metric in PER_TEACHER_METRICS)))
    return name in MAIN_METRICS or name in DETAILS or name in EVALUATION_METRICS or is_of_one


def check_metric_name(name: object, taken: Container[str], source: str) -> None:
    """`source` names whatever returned the metric."""
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise UserError(f"{source} gives a metric the name {name!r}. A name is a line of text")
    if name in taken or is_built_in(name):
        raise UserError(f"{source} reports a metric called {name}, and that name is taken. Rename it")
