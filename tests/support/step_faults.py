"""Faults that only show after the first step. A rank that calls one has it from then on."""

from stillhouse.core.optim.optimizer import DistributedOptimizer
from stillhouse.parallel.zero.buffers import GradientBuffers


def stale_hooks():
    """A hook that did not fire in one step is still armed in the next."""
    begin_pass = GradientBuffers.begin_pass

    def keep_hooks(self, accumulate):
        hooks = {weight: weight.after_grad for bucket in self.buckets for weight in bucket.weights}
        begin_pass(self, accumulate)
        for weight, hook in hooks.items():
            weight.after_grad = hook

    GradientBuffers.begin_pass = keep_hooks


def stale_expert_gradients():
    """An expert's gradient is not cleared between steps."""
    begin_pass = GradientBuffers.begin_pass

    def keep_gradients(self, accumulate):
        bucket = next(bucket for bucket in self.buckets if bucket.weights[0].is_expert)
        kept = bucket.weights[0].grad.clone()
        begin_pass(self, accumulate)
        bucket.weights[0].grad.copy_(kept)

    GradientBuffers.begin_pass = keep_gradients


def forgotten_update_count():
    """After a resume, AdamW's bias correction starts again."""
    step = DistributedOptimizer.step

    def count_from_zero(self, **scales):
        self.updates = getattr(self, "updates_here", 0)
        step(self, **scales)
        self.updates_here = self.updates

    DistributedOptimizer.step = count_from_zero
