"""The terms of `loss.terms`. Each is tried on made-up tensors first, so that a mistake is named before step 1."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from stillhouse.core.config.schema import TermConfig
from stillhouse.core.monitoring.metrics import check_metric_name
from stillhouse.core.objectives.interface import Term, TermResult
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log
from stillhouse.core.utils.user_code import (
    accepted_arguments,
    describe_exception,
    import_function,
    named_arguments,
    required_arguments,
    short_name,
)

KEY = "loss.terms"
_SPARSE_TEACHER = "a teacher with teacher.top_k above 0"
_ROLLOUTS = "rollouts (rollout.mode)"
_REWARDS = "rollout.rewards"
# Every tensor that a term can ask for, and what a run needs to have it.
INPUTS = {
    "logprobs": None,
    "sample_indices": None,
    "reference_logprobs": None,
    "student_topk": _SPARSE_TEACHER,
    "teacher_topk": _SPARSE_TEACHER,
    "policy_logprobs": _ROLLOUTS,
    "sampler_logprobs": _ROLLOUTS,
    "advantages": _REWARDS,
    "policy_mask": _REWARDS,
}
STUDENT_INPUTS = ("logprobs", "student_topk", "policy_logprobs")  # these have a gradient
COSTLY_INPUTS = ("sample_indices", "reference_logprobs")  # `**kwargs` does not ask for these
TRIAL_SAMPLES = (4, 3)  # the target counts of the made-up samples


def offered_inputs(has_topk: bool, has_rollouts: bool, has_rewards: bool) -> list[str]:
    met = {None: True, _SPARSE_TEACHER: has_topk, _ROLLOUTS: has_rollouts, _REWARDS: has_rewards}
    return [name for name, need in INPUTS.items() if met[need]]


def _describe(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


@dataclass(frozen=True)
class _CheckedFunction:
    """A user's function, held to the form of a built-in term on every call."""

    name: str
    function: Callable[..., Any]
    metrics: tuple[str, ...] | None = None  # those of its first call

    def _refuse(self, fault: str) -> UserError:
        return UserError(f"{KEY}: {self.name} {fault}")

    def __call__(self, **tensors: Tensor) -> TermResult:
        like = next(iter(tensors.values()))
        tokens = len(like)
        try:
            # Copies, since the other terms read the same tensors.
            result = self.function(**{name: tensor.clone() for name, tensor in tensors.items()})
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            given = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
            raise self._refuse(f"raised {describe_exception(error)}. It was given {given}") from error

        loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(loss, Tensor) or loss.shape != (tokens,):
            raise self._refuse(
                f"must return a loss per token, of shape [T], but for T = {tokens} it returned {_describe(loss)}. "
                "The trainer takes the sum and the mean"
            )
        if not isinstance(metrics, Mapping):
            raise self._refuse(f"must return its metrics as a dict, not as {_describe(metrics)}")
        if self.metrics is not None and set(metrics) != set(self.metrics):
            raise self._refuse(f"must return the same metrics on every call: {list(self.metrics)}, not {list(metrics)}")
        return loss.float(), {name: self._per_token(name, value, like) for name, value in metrics.items()}

    def _per_token(self, name: str, value: Any, like: Tensor) -> Tensor:
        """A single number stands for the mean over this call's tokens."""
        if isinstance(value, Real):
            return like.new_full((len(like),), float(value), dtype=torch.float32)
        if not isinstance(value, Tensor) or value.shape not in ((), (len(like),)):
            raise self._refuse(f"returned {_describe(value)} as the metric {name}, which must be [T] or one number")
        return value.detach().to(like.device, torch.float32).expand(len(like))


def _chosen_inputs(name: str, function: Callable[..., Any], offered: Sequence[str]) -> tuple[str, ...]:
    for wanted in required_arguments(function):
        if wanted not in INPUTS:
            raise UserError(f"{KEY}: {name} takes {wanted}, which no run provides. This one has {', '.join(offered)}")
        if wanted not in offered:
            raise UserError(f"{KEY}: {name} takes {wanted}, which needs {INPUTS[wanted]}")
    named = named_arguments(function)
    inputs = [item for item in accepted_arguments(function, offered) if item in named or item not in COSTLY_INPUTS]
    if not inputs:
        raise UserError(f"{KEY}: {name} takes none of the tensors. This run has {', '.join(offered)}")
    return tuple(inputs)


def _trial_tensors(top_k: int, device: torch.device) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    tokens = sum(TRIAL_SAMPLES)
    sample_indices = torch.arange(len(TRIAL_SAMPLES)).repeat_interleave(torch.tensor(TRIAL_SAMPLES))
    tensors = {name: -0.1 - torch.rand(tokens, generator=generator) for name in INPUTS if name.endswith("logprobs")}
    for name in ("student_topk", "teacher_topk"):
        logits = torch.randn(tokens, top_k + 1, generator=generator)
        tensors[name] = logits.sort(1, descending=True).values.log_softmax(1)
    tensors |= {"sample_indices": sample_indices, "advantages": 1.0 - 2 * sample_indices}
    tensors["policy_mask"] = torch.ones(tokens)
    return {name: tensor.to(device).requires_grad_(name in STUDENT_INPUTS) for name, tensor in tensors.items()}


def _check_gradient(name: str, loss: Tensor, tensors: Mapping[str, Tensor]) -> None:
    student_tensors = [tensor for tensor in tensors.values() if tensor.requires_grad]
    grads: Sequence[Tensor | None] = ()
    if loss.requires_grad and student_tensors:
        try:
            grads = torch.autograd.grad(loss.sum(), student_tensors, allow_unused=True)
        except RuntimeError as error:
            raise UserError(f"{KEY}: the gradient of {name} cannot be taken: {describe_exception(error)}") from error
    if all(grad is None for grad in grads):
        raise UserError(
            f"{KEY}: the result of {name} has no gradient. It must depend on {' or '.join(STUDENT_INPUTS[:2])}, "
            "not detached. To only report it, give it weight 0"
        )


def _warn_if_it_mixes_samples(function: _CheckedFunction, loss: Tensor, tensors: Mapping[str, Tensor]) -> None:
    """Which tokens share a call depends on the layout, so a token's loss must not depend on it."""
    # Without the samples' indices, a call may end inside a sample.
    kept = TRIAL_SAMPLES[0] if "sample_indices" in tensors else TRIAL_SAMPLES[0] - 1
    alone, _ = function(**{name: tensor[:kept] for name, tensor in tensors.items()})
    if not torch.allclose(alone, loss[:kept], rtol=1e-3, atol=1e-6, equal_nan=True):
        log.warning(
            "%s: the loss that %s gives a token depends on which others are in the same call, or on chance, and so on "
            "the layout and the micro-batch size. A term may combine only a sample's own tokens, by sample_indices",
            KEY,
            function.name,
        )


def _load_term(setting: TermConfig, offered: Sequence[str], trial: Mapping[str, Tensor]) -> Term:
    name = short_name(setting.name)
    function = _CheckedFunction(name, import_function(setting.name, KEY))
    inputs = _chosen_inputs(name, function.function, offered)
    tensors = {item: trial[item] for item in inputs}
    loss, metrics = function(**tensors)
    if setting.weight:
        _check_gradient(name, loss, tensors)
    _warn_if_it_mixes_samples(function, loss, tensors)
    metric = name if name.endswith("_loss") else f"{name}_loss"
    return Term(metric, replace(function, metrics=tuple(metrics)), setting.weight, tuple(metrics), inputs=inputs)


def load_user_terms(
    settings: Sequence[TermConfig], offered: Sequence[str], top_k: int, device: torch.device
) -> list[Term]:
    """`offered` are those of `INPUTS` that this run has."""
    terms = []
    taken: set[str] = set()
    for setting in settings:
        with torch.enable_grad():
            term = _load_term(setting, offered, _trial_tensors(top_k, device))
        for metric in (term.name, *term.metrics):
            check_metric_name(metric, taken, f"{KEY}: {short_name(setting.name)}")
            taken.add(metric)
        terms.append(term)
    return terms
