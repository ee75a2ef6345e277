"""The engine's step: the passes that add up a gradient, and the update that spends it.

`Engine`, in `build/engine.py`, adds what needs a config: making the parts, generating from text, and files.
docs/architecture.md follows one step through the code.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, Self

from torch import Tensor

from stillhouse.core.checkpoint.tensors import StoredTensor, Tensors
from stillhouse.core.config.schema import OptimConfig
from stillhouse.core.data.sample import Rollout, Sample, SampleChecker, SampleList, Selection
from stillhouse.core.inference.rollout_engine import RolloutEngine
from stillhouse.core.model import passes
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.objectives.interface import LossSums
from stillhouse.core.objectives.step_loss import Loss, StepLoss
from stillhouse.core.optim.optimizer import DistributedOptimizer
from stillhouse.core.quantization.calibration import calibrate
from stillhouse.core.training.batches import BatchBuilder, PartWork
from stillhouse.core.training.out_of_memory import MemoryRetry
from stillhouse.core.training.state import TrainState
from stillhouse.core.utils.device import Stopwatch, release_memory
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.dropout import ForwardMode
from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import Mesh

# Every rank calls it after an update that was applied, with the sums of the calls that made its gradient.
AfterUpdate = Callable[[Sequence[LossSums]], None]


@dataclass(frozen=True)
class ForwardResult:
    """What `forward_backward` and `forward` return. Every rank gets the same.

    Args:
        metrics: `loss`, its terms and the other metrics of a step's row, as means over this call. They do not include
            the call's `weight`.
        sample_losses: The loss that each sample would have in a call of its own, in the order given. Both samples of
            a preference pair have the pair's. The router and hidden-state losses are left out.
        logprobs: The log-probabilities of each sample's targets, `[targets]`, on the CPU. Only `forward` gives them.
    """

    metrics: dict[str, float]
    sample_losses: list[float]
    logprobs: list[Tensor] | None = None


class OptimResult(NamedTuple):
    """What `optim_step` returns. Every rank gets the same.

    Args:
        grad_norm: The gradient's norm before clipping.
        skipped: Whether the weights stayed as they were, since there were no targets or the gradient was not finite.
    """

    grad_norm: float
    skipped: bool


@dataclass
class EngineParts:
    """What an engine is made of. `build/parts.py` makes them from a config."""

    state: TrainState  # the student with its optimizer, and all else that a checkpoint holds
    batches: BatchBuilder
    checker: SampleChecker
    fixed_loss: Loss
    rollout_loss: Loss  # for samples that have `sampler_logprobs`
    optim: OptimConfig
    after_update: Sequence[AfterUpdate]
    sampler: RolloutEngine | None  # the built-in one, if it is known that the engine will sample
    memory_retry: MemoryRetry
    stopwatch: Stopwatch
    seed: int
    calibration_samples: int


@dataclass
class _Gradient:
    """What is known about the gradient in the buffers."""

    loss_scale: float  # fp16's, by which it is too large
    sums: list[LossSums] = field(default_factory=list)  # of each call that added to it. Without any, it is zero
    loss: float = 0.0  # the weighted sum of those calls' losses
    micro_batches: int = 0  # on this rank. Each draws its own dropout masks


def check_same_call(ranks: Group, call: str, checksums: Sequence[int] = (), error: UserError | None = None) -> None:
    """Makes sure that all ranks have come to the same call, with the same samples and without an `error`.

    If they have not, all raise. They would otherwise wait for each other in different collectives.
    """
    by_rank = gather_objects((call, list(checksums), error and str(error)), ranks)
    if error is not None:
        raise error
    first_call, first_checksums, _ = by_rank[0]
    for rank, (_, _, other_error) in enumerate(by_rank):
        if other_error is not None:
            raise UserError(f"On rank {rank}: {other_error}")
    for rank, (other_call, other_checksums, _) in enumerate(by_rank):
        if other_call != first_call:
            raise UserError(
                f"Rank 0 called {first_call} while rank {rank} called {other_call}. "
                "Every rank must make the same calls, with the same arguments"
            )
        if other_checksums != first_checksums:
            pairs = zip(first_checksums, other_checksums, strict=False)
            place = next((place for place, (first, other) in enumerate(pairs) if first != other), None)
            counts = f"{len(first_checksums)} and {len(other_checksums)} of them"
            raise UserError(
                f"Ranks 0 and {rank} passed different samples to {call}: "
                f"{counts if place is None else f'the first to differ is number {place}'}. "
                "Every rank must pass all the samples, in the same order, and the engine shares them out"
            )


def _finite_number(value: Any, name: str) -> float:
    is_number = isinstance(value, Real) or getattr(value, "ndim", None) == 0
    if not is_number or not math.isfinite(value):
        raise UserError(f"{name} must be a finite number, not {value!r:.60}")
    return float(value)


class BaseEngine:
    """Trains a student one call at a time. Every rank must make the same calls, with the same arguments."""

    def __init__(self, parts: EngineParts) -> None:
        self._parts: EngineParts | None = parts
        self._why_closed = ""
        self.has_changed = False  # whether the weights are no longer those of the student's files
        self.last_work: list[PartWork] = []  # what the latest pass over samples has computed
        self._gradient = _Gradient(parts.state.loss_scaler.loss_scale)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self.close(waits=kind is None)

    @property
    def parts(self) -> EngineParts:
        if self._parts is None:
            raise UserError(f"This engine is closed{self._why_closed}")
        return self._parts

    @property
    def optimizer(self) -> DistributedOptimizer:
        return self.parts.state.optimizer

    @property
    def model(self) -> Transformer:
        return self.optimizer.model

    @property
    def mesh(self) -> Mesh:
        return self.model.mesh

    @property
    def step(self) -> int:
        """How many times `optim_step` has been called. `load` restores it."""
        return self.parts.state.step

    def calibrate(self, samples: Sequence[Sample] | Selection) -> None:
        """With `quantize_aware`, rounds the projections to four bits, so that these samples' results change least.

        If it has not been called, the first `forward_backward` calibrates on its own samples.

        Args:
            samples: The same samples on every rank. The first `model.calibration_samples` of them are used.
        """
        state = self.parts.state
        if not self.model.rounded:
            raise UserError("calibrate is for a model with quantize_aware='int4'. Give that to Model.from_pretrained")
        if state.uncalibrated is None:
            raise UserError("This model is calibrated already. Call calibrate once, before the first step")
        (dataset, indices), _ = self._accept("calibrate", samples, for_loss=False)
        selection = Selection(dataset, indices[: self.parts.calibration_samples])
        calibrate(self.optimizer, state.uncalibrated, selection, self.parts.batches.batcher)
        state.uncalibrated = None
        self.has_changed = True

    def _check_is_calibrated(self, call: str) -> None:
        if self.parts.state.uncalibrated is not None:
            raise UserError(
                f"{call} needs the four-bit weights, and the model has not been calibrated yet. "
                "Call engine.calibrate(samples) first, with training samples"
            )

    def forward_backward(self, samples: Sequence[Sample] | Selection, weight: float = 1.0) -> ForwardResult:
        """Adds the gradient of `weight` times the samples' mean loss, as `backward()` does in PyTorch.

        Args:
            samples: All the samples, on every rank. The engine shares them out, and packs them into micro-batches.
            weight: The factor of this call's gradient.
        """
        selection, loss = self._accept(f"forward_backward(weight={weight})", samples)
        weight = _finite_number(weight, "weight")
        if self.parts.state.uncalibrated is not None:
            if len(selection.indices) < self.parts.calibration_samples:
                log.warning("The model is calibrated on this call's samples alone. engine.calibrate takes more")
            self.calibrate(selection)
        add_gradient = partial(self._add_gradient, selection, loss, weight)
        # A pass that runs out of memory leaves half a gradient, so only a step's first can be tried again.
        sums = add_gradient() if self._gradient.sums else self.parts.memory_retry.run(add_gradient)
        result = self._result(selection, loss, sums)
        self._gradient.loss += weight * result.metrics["loss"]
        return result

    def _add_gradient(self, selection: Selection, loss: Loss, weight: float) -> LossSums:
        parts = self.parts
        gradient = self._gradient
        buffers = self.optimizer.buffers

        def dropout_mode(index: int) -> ForwardMode:
            return ForwardMode((parts.seed, self.step + 1, self.mesh.dp.index, gradient.micro_batches + index))

        batches, counts, self.last_work = parts.batches.build(selection, loss, dropout_mode, only_for_gradient=True)
        step_loss = StepLoss(loss, batches, counts, scale=weight * gradient.loss_scale)
        try:
            buffers.begin_pass(accumulate=bool(gradient.sums))
            passes.forward_backward(self.model, buffers, step_loss.micro_batches, step_loss.backward)
        except BaseException:
            if gradient.sums:
                log.warning("forward_backward failed halfway, so the gradient of the calls before it is cleared too")
            self.zero_grad()
            raise
        parts.stopwatch.lap("forward_backward")
        # The norm travels with the metrics, so that a step waits for the device only once.
        sums = step_loss.reduce(squared_norm=self.optimizer.squared_norm())
        gradient.sums.append(sums)
        gradient.micro_batches += len(batches)
        return sums

    def forward(self, samples: Sequence[Sample] | Selection) -> ForwardResult:
        """Returns what `forward_backward` would, and each sample's `logprobs`. It has no gradient, and no dropout.

        Args:
            samples: All the samples, on every rank.
        """
        self._check_is_calibrated("forward")
        selection, loss = self._accept("forward", samples)
        step_loss = self.parts.memory_retry.run(partial(self.measure, selection, loss))
        return replace(self._result(selection, loss, step_loss.reduce()), logprobs=step_loss.gather_logprobs())

    def measure(self, selection: Selection, loss: Loss, adapters: bool = True, with_teachers: bool = True) -> StepLoss:
        """Takes any loss without a gradient. Evaluation has its own, and may leave out the adapters or the teachers."""
        builder = self.parts.batches if with_teachers else replace(self.parts.batches, teachers={})
        batches, counts, self.last_work = builder.build(selection, loss, lambda index: ForwardMode(adapters=adapters))
        step_loss = StepLoss(loss, batches, counts)
        passes.forward_only(self.model, step_loss.micro_batches, step_loss.forward)
        return step_loss

    def optim_step(self, lr: float | None = None, *, lr_factor: float = 1.0, clear: bool = True) -> OptimResult:
        """Clips the gradient, updates the weights, and clears the gradient.

        Args:
            lr: This step's learning rate. If it is not given, it is `optim.lr`. A group that has its own rate keeps
                its ratio to `optim.lr`.
            lr_factor: A factor of every learning rate, such as a schedule's.
            clear: With False the gradient stays, to be looked at, until `zero_grad` is called.
        """
        parts = self.parts
        state = parts.state
        gradient = self._gradient
        check_same_call(self.mesh.host, f"optim_step(lr={lr}, lr_factor={lr_factor})")
        lr, group_factor = self._learning_rates(lr, lr_factor)

        grad_norm = 0.0
        is_applied = False
        if any(sums.counts.all_targets for sums in gradient.sums):
            grad_norm = math.sqrt(gradient.sums[-1].others["squared_norm"][0]) / gradient.loss_scale
            # Every rank has the same loss and norm, so all take the same branch.
            is_applied = state.loss_scaler.accepts(state.step + 1, gradient.loss, grad_norm)
        else:
            log.warning("step %d has no target tokens and was skipped", state.step + 1)
        if is_applied:
            max_norm = parts.optim.max_grad_norm
            clip = min(1.0, max_norm / (grad_norm + 1e-6)) if max_norm else 1.0
            self.optimizer.step(
                lr=lr, group_factor=group_factor, grad_scale=clip / gradient.loss_scale, keeps_gradient=not clear
            )
            for follow_update in parts.after_update:
                follow_update(gradient.sums)
            self.has_changed = True
        state.step += 1
        if clear:
            self.zero_grad()
        parts.stopwatch.lap("optimizer")
        return OptimResult(grad_norm, skipped=not is_applied)

    def _learning_rates(self, lr: float | None, lr_factor: float) -> tuple[float, float]:
        """Returns the run's rate, and the factor of the groups' own."""
        peak = self.parts.optim.lr
        lr = peak if lr is None else _finite_number(lr, "lr")
        lr_factor = _finite_number(lr_factor, "lr_factor")
        if min(lr, lr_factor) < 0:
            raise UserError(f"lr and lr_factor must not be negative, and they are {lr} and {lr_factor}")
        return lr * lr_factor, lr_factor * (lr / peak if peak else 1.0)

    def zero_grad(self) -> None:
        """Drops the gradient. The next pass overwrites the buffers, so this costs nothing."""
        self._gradient = _Gradient(self.parts.state.loss_scaler.loss_scale)

    def weight(self, name: str) -> Tensor:
        """Returns a copy of a whole weight, in fp32 on the CPU. Of a trained weight, that is the master copy.

        With `quantize_aware`, a projection has its rounded values.

        Args:
            name: Its name in a Hugging Face checkpoint, such as `model.layers.0.mlp.up_proj.weight`.
        """
        check_same_call(self.mesh.host, f"weight({name!r})")
        return self.parts.state.whole_weight(name)

    def gradient(self, name: str) -> Tensor:
        """Returns a copy of a weight's whole gradient, in fp32 on the CPU: summed over the ranks, and not clipped.

        Args:
            name: The weight's name in a Hugging Face checkpoint.
        """
        check_same_call(self.mesh.host, f"gradient({name!r})")
        gradient = self.parts.state.whole_gradient(name)
        return gradient.div_(self._gradient.loss_scale) if self._gradient.sums else gradient.zero_()

    @property
    def weight_names(self) -> list[str]:
        """The names that `weight` takes."""
        return self.parts.state.weight_names

    @property
    def trainable_names(self) -> list[str]:
        """The names that `gradient` takes: those of the weights that are not frozen."""
        return [name for name in self.weight_names if name in self.optimizer.groups]

    def close(self, why: str = "", waits: bool = True) -> None:
        """Frees the weights, the optimizer and the teachers. Closing the mesh does so too.

        Args:
            why: The end of the message that later calls get.
            waits: Whether to finish the transfers that are in flight, which needs the other ranks to be alive.
        """
        if self._parts is None:
            return
        device = self.mesh.device
        if waits:
            self.optimizer.buffers.wait()
        self.parts.batches.close()
        if self.parts.sampler is not None:
            self.parts.sampler.release()
        self._parts = None
        self._why_closed = why
        release_memory(device)

    def hand_over(self) -> Tensors:
        """Closes the engine, and returns the weights that it has changed, for the next engine of the same model."""
        if self.has_changed and self._parts is None:
            raise UserError(
                "This model's trained weights were freed with its engine. "
                "Save or export them before closing, and open that with Model.from_pretrained"
            )
        changed = self.parts.state.stored_names if self.has_changed else []
        weights = {name: StoredTensor.in_memory(self.weight(name)) for name in changed}
        self.close(", since a newer engine has taken its student")
        return weights

    def _accept(
        self, call: str, samples: Sequence[Sample] | Selection, for_loss: bool = True
    ) -> tuple[Selection, Loss]:
        """Checks a user's samples, and chooses their loss. A `Selection` comes from a run's data, which is checked."""
        if isinstance(samples, Selection):
            return samples, self._loss_for(samples.in_memory)
        ranks = self.mesh.host
        try:
            checked = self.parts.checker.checked(samples)
            loss = self.parts.batches.fit_loss(self._loss_for(checked), checked) if for_loss else self.parts.fixed_loss
        except UserError as error:
            check_same_call(ranks, call, error=error)
            raise
        dataset = SampleList(checked)
        check_same_call(ranks, call, dataset.checksums() if ranks.size > 1 else ())
        return Selection(dataset, range(len(checked))), loss

    def _loss_for(self, samples: Sequence[Sample]) -> Loss:
        """Rollouts have terms of their own, which take the student's log-probabilities at the sampler's temperature."""
        if not any(sample.is_gold or "sampler_logprobs" in sample.tensors for sample in samples):
            return self.parts.fixed_loss
        loss = self.parts.rollout_loss
        temperatures = {sample.temperature or 1.0 for sample in samples if isinstance(sample, Rollout)}
        if len(temperatures) > 1:
            raise UserError(f"The rollouts have the temperatures {sorted(temperatures)}. Make a call for each")
        if not temperatures:
            return loss
        return replace(loss, objective=replace(loss.objective, sampler_temperature=temperatures.pop()))

    def _result(self, selection: Selection, loss: Loss, sums: LossSums) -> ForwardResult:
        metrics = loss.metrics(sums)
        metrics["tokens"] = int(selection.lengths.sum())
        metrics["computed_tokens"] = sum(int(part.student.plan.computed_tokens.sum()) for part in self.last_work)
        metrics["target_tokens"] = sums.counts.total("targets") + sums.counts.total("skipped_targets")
        return ForwardResult(metrics, loss.sample_losses(sums))
