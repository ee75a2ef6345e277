"""Loss scaling for fp16, and what to do about steps that are not finite."""

import math
from dataclasses import dataclass

from stillhouse.core.errors import DivergedError
from stillhouse.core.logs import log

INITIAL_FP16_SCALE = 2.0**16
GROWTH_INTERVAL = 1000  # good steps before the scale doubles
MAX_FAILURES_IN_A_ROW = 3


@dataclass
class StepGuard:
    dynamic: bool
    loss_scale: float = 1.0
    good_steps: int = 0
    failures: int = 0

    @staticmethod
    def for_precision(precision: str) -> "StepGuard":
        return StepGuard(True, INITIAL_FP16_SCALE) if precision == "fp16" else StepGuard(False)

    def accepts(self, step: int, loss: float, grad_norm: float) -> bool:
        if math.isfinite(loss) and math.isfinite(grad_norm):
            self.failures, self.good_steps = 0, self.good_steps + 1
            if self.dynamic and self.good_steps % GROWTH_INTERVAL == 0:
                self.loss_scale *= 2
            return True
        self.good_steps = 0
        if self.dynamic and math.isfinite(loss) and self.loss_scale > 1:  # the search for a scale, not a fault
            self.loss_scale /= 2
            log.warning("step %d overflowed fp16 and was skipped; the loss scale is now %g", step, self.loss_scale)
        else:
            self.failures += 1
            log.warning("step %d is non-finite (loss %s, gradient norm %s) and was skipped", step, loss, grad_norm)
        return False

    def raise_if_diverged(self, step: int, never_updated: bool) -> None:
        """`never_updated` says that the run is over and no step has counted."""
        if self.failures >= MAX_FAILURES_IN_A_ROW or (never_updated and self.failures):
            raise DivergedError(
                f"Stopped at step {step} after {self.failures} non-finite steps in a row, none of which changed a "
                "weight. Lower optim.lr, use bf16 or fp32, or check the checkpoint for NaN"
            )
