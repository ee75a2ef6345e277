"""Loss scaling for fp16, and what to do about steps that are not finite.

Small gradients underflow in fp16, so the loss is multiplied by a scale before the backward pass, and the optimizer
divides it out again (Micikevicius et al., 2017, arXiv:1710.03740). The scale halves when a gradient overflows, and
doubles after a run of good steps.
"""

import math
from dataclasses import dataclass

from stillhouse.core.utils.errors import DivergedError
from stillhouse.core.utils.logging import log

INITIAL_FP16_SCALE = 2.0**16
GROWTH_INTERVAL = 1000  # good steps before the scale doubles
MAX_FAILURES_IN_A_ROW = 3


@dataclass
class LossScaler:
    """Holds the loss scale, and the counts that change it or stop the run. Checkpoints store its fields by name."""

    dynamic: bool  # whether the scale is searched for, as in fp16. Otherwise it stays 1
    loss_scale: float = 1.0
    good_steps: int = 0  # finite steps since the last one that was not
    failures: int = 0  # non-finite steps since the last finite one, apart from those that only lowered the scale

    @staticmethod
    def for_precision(precision: str) -> "LossScaler":
        if precision == "fp16":
            return LossScaler(dynamic=True, loss_scale=INITIAL_FP16_SCALE)
        return LossScaler(dynamic=False)

    def accepts(self, step: int, loss: float, grad_norm: float) -> bool:
        """Returns whether this step may update the weights. It also adjusts the scale, so call it once for a step."""
        if math.isfinite(loss) and math.isfinite(grad_norm):
            self.failures = 0
            self.good_steps += 1
            if self.dynamic and self.good_steps % GROWTH_INTERVAL == 0:
                self.loss_scale *= 2
            return True

        self.good_steps = 0
        # If the loss is finite, only the scaled gradient overflowed. That is the search for a scale, not a fault.
        if self.dynamic and math.isfinite(loss) and self.loss_scale > 1:
            self.loss_scale /= 2
            log.warning("step %d overflowed fp16 and was skipped; the loss scale is now %g", step, self.loss_scale)
        else:
            self.failures += 1
            log.warning("step %d is non-finite (loss %s, gradient norm %s) and was skipped", step, loss, grad_norm)
        return False

    def raise_if_diverged(self, step: int, never_updated: bool) -> None:
        """Stops the run after too many failures. One is enough if the run has finished and `never_updated`."""
        if self.failures >= MAX_FAILURES_IN_A_ROW or (never_updated and self.failures):
            raise DivergedError(
                f"Stopped at step {step} after {self.failures} non-finite steps in a row, none of which changed a "
                "weight. Lower optim.lr, use bf16 or fp32, or check the checkpoint for NaN"
            )
