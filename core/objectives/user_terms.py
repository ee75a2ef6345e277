"""The terms of `loss.terms`. Each is tried on made-up tensors first, so that a mistake is named before step 1.

In a script, a term may also take the samples' own tensors. It is then tried at the first call that brings them.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.config.schema import TermConfig
from stillhouse.core.data.rows.types import NO_TARGET
from stillhouse.core.data.sample import Sample
from stillhouse.core.monitoring.metrics import check_metric_name
from stillhouse.core.objectives.interface import LOGITS, ROLLOUT_TENSORS, Term, TermResult
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log
from stillhouse.core.utils.user_code import (
    accepted_arguments,
    arguments_of,
    describe_exception,
    import_function,
    short_name,
)
from stillhouse.kernels.head.divergence import EMPTY_LOGPROB

KEY = "loss.terms"
# The tensors that the trainer makes for a user's term. Any other that it takes comes from the samples.
INPUTS = (
    "logprobs",
    "labels",
    "student_logits",
    "teacher_logits",
    "student_topk",
    "teacher_topk",
    "teacher_ids",
    "sample_indices",
    "reference_logprobs",
    "policy_logprobs",
)
STUDENT_INPUTS = ("logprobs", "student_topk", "student_logits", "policy_logprobs")  # these have a gradient
COSTLY_INPUTS = {"sample_indices", "reference_logprobs", *LOGITS}  # `**kwargs` does not ask for these
TRIAL_SAMPLES = (4, 3)  # the target counts of the made-up samples
TRIAL_TOKENS = sum(TRIAL_SAMPLES)


@dataclass(frozen=True)
class TermContext:
    """Says what a run can give its terms."""

    lacking: Mapping[str, str]  # those of `INPUTS` and `ROLLOUT_TENSORS` that it has not, each with what that needs
    vocab_rows: int
    top_k: int
    device: torch.device
    is_script: bool  # whether the samples are the user's, and may bring any tensors

    @property
    def offered(self) -> list[str]:
        """Returns the tensors that every call has."""
        names = INPUTS if self.is_script else INPUTS + ROLLOUT_TENSORS
        return [name for name in names if name not in self.lacking]


def check_tensor_names(samples: Sequence[Sample]) -> None:
    """Refuses a sample's tensor that has the name of one of the trainer's, since no term could take it."""
    for index, sample in enumerate(samples):
        for name in sample.tensors:
            if not isinstance(name, str):
                raise UserError(f"samples[{index}].tensors has the key {name!r}. A tensor's name is a string")
            if name in INPUTS:
                raise UserError(
                    f"samples[{index}].tensors[{name!r}] has a name that the trainer gives a term itself. "
                    f"Rename it to none of {', '.join(INPUTS)}"
                )


def _describe(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


@dataclass(frozen=True)
class _CheckedFunction:
    """Holds a user's function to the form of a built-in term, on every call."""

    name: str
    function: Callable[..., Any]
    metrics: tuple[str, ...] | None = None  # those of its first call

    def _refuse(self, fault: str) -> UserError:
        return UserError(f"{KEY}: {self.name} {fault}")

    def __call__(self, **tensors: Tensor) -> TermResult:
        like = next(iter(tensors.values()))
        tokens = len(like)
        try:
            # It gets copies, since the other terms read the same tensors.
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
        """Returns a metric as `[T]`. A single number stands for the mean over this call's tokens."""
        if isinstance(value, Real):
            return like.new_full((len(like),), float(value), dtype=torch.float32)
        if not isinstance(value, Tensor) or value.shape not in ((), (len(like),)):
            raise self._refuse(f"returned {_describe(value)} as the metric {name}, which must be [T] or one number")
        return value.detach().to(like.device, torch.float32).expand(len(like))


def _trial_tensors(context: TermContext, from_samples: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns every input for `TRIAL_SAMPLES`, as two random models would give it. `from_samples` are real values."""
    generator = torch.Generator().manual_seed(0)
    student, teacher = torch.randn(2, TRIAL_TOKENS, context.vocab_rows, generator=generator)
    labels = from_samples.get("labels", torch.randint(context.vocab_rows, (TRIAL_TOKENS,), generator=generator))
    logprobs = student.log_softmax(1).gather(1, labels[:, None])[:, 0]
    teacher_ids = teacher.topk(context.top_k).indices
    sample_indices = torch.arange(len(TRIAL_SAMPLES)).repeat_interleave(torch.tensor(TRIAL_SAMPLES))
    tensors = {
        "logprobs": logprobs,
        "labels": labels,
        "teacher_ids": teacher_ids,
        "sample_indices": sample_indices,
        "reference_logprobs": logprobs - 0.2 * torch.rand(TRIAL_TOKENS, generator=generator),
        "policy_logprobs": logprobs.clone(),
        "sampler_logprobs": logprobs - 0.2 * torch.rand(TRIAL_TOKENS, generator=generator),
        "advantages": 1.0 - 2 * sample_indices,
        "policy_mask": torch.ones(TRIAL_TOKENS),
    }
    for side, logits in (("student", student), ("teacher", teacher)):
        whole = logits.log_softmax(1)
        tail = whole.scatter(1, teacher_ids, -torch.inf).logsumexp(1, keepdim=True).clamp_min(EMPTY_LOGPROB)
        tensors[f"{side}_topk"] = torch.cat([whole.gather(1, teacher_ids), tail], 1)
        tensors[f"{side}_logits"] = logits.clone()
    tensors |= from_samples
    return {name: tensor.to(context.device).requires_grad_(name in STUDENT_INPUTS) for name, tensor in tensors.items()}


def _first_targets(samples: Collection[Sample], names: Sequence[str]) -> dict[str, Tensor]:
    """Returns the labels and these tensors at the first `TRIAL_TOKENS` targets, which are repeated if they are few."""
    targets = ((sample, int(place)) for sample in samples for place in np.flatnonzero(sample.labels != NO_TARGET))
    first = list(islice(targets, TRIAL_TOKENS)) or [(sample, 0) for sample in samples]
    rows = list(islice(cycle(first), TRIAL_TOKENS))
    arrays = {name: np.stack([sample.tensors[name][place] for sample, place in rows]) for name in names}
    arrays["labels"] = np.array([max(sample.labels[place], 0) for sample, place in rows], np.int64)
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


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
            f"{KEY}: the result of {name} has no gradient. It must depend on one of {', '.join(STUDENT_INPUTS)}, "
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


class _TermLoader:
    """Makes the `Term` of one entry of `loss.terms`.

    Args:
        setting: The entry.
        context: What the run can give it.
        reporters: By a metric's name, the term that reports it. All the run's terms share this.
    """

    def __init__(self, setting: TermConfig, context: TermContext, reporters: dict[str, "_TermLoader"]) -> None:
        self._name = short_name(setting.name)
        self._function = import_function(setting.name, KEY)
        self._named, required, self._takes_any = arguments_of(self._function)
        self._weight = setting.weight
        self._context = context
        self._reporters = reporters
        self._tried: dict[tuple[str, ...], Term] = {}  # by the samples' tensors that it takes

        offered = context.offered
        self._required = [name for name in required if name not in offered]  # of the samples
        for name in self._required:
            if name in context.lacking:
                raise UserError(f"{KEY}: {self._name} takes {name}, which needs {context.lacking[name]}")
            if not context.is_script:
                raise UserError(
                    f"{KEY}: {self._name} takes {name}, which no run provides. This one has {', '.join(offered)}. "
                    "Only a script can give samples tensors of their own"
                )

    def load(self) -> Term:
        term = self._untried(self._required)
        self._reserve([term.name])
        if not self._context.is_script:
            return self._try(term, {})
        if not self._required and not self._takes_any:
            term = self._tried[()] = self._try(term, {})
        return replace(term, for_samples=self._for_samples)

    def _for_samples(self, samples: Mapping[int, Sample]) -> Term:
        """An argument with a default gets a tensor that any sample brings, and `**kwargs` those that all bring."""
        by_sample = [sample.tensors for sample in samples.values()]
        names = {name for name in self._named if any(name in tensors for tensors in by_sample)} | {*self._required}
        if self._takes_any:
            names |= {name for name in by_sample[0] if all(name in tensors for tensors in by_sample)}
        key = tuple(sorted(names))
        if key not in self._tried:
            term = self._untried(key)
            try:
                term.check_samples(samples)
            except UserError as error:  # the name may be a misspelled input
                raise UserError(f"{error}. The trainer itself gives {', '.join(self._context.offered)}") from None
            self._tried[key] = self._try(term, _first_targets(samples.values(), term.sample_tensors))
        return self._tried[key]

    def _untried(self, sample_tensors: Sequence[str]) -> Term:
        offered = self._context.offered
        accepted = accepted_arguments(self._function, [*offered, *sample_tensors])
        inputs = [name for name in accepted if name in offered and (name in self._named or name not in COSTLY_INPUTS)]
        own = [name for name in accepted if name not in offered]
        if not inputs and not own:
            raise UserError(f"{KEY}: {self._name} takes none of the tensors. This run has {', '.join(offered)}")
        metric = self._name if self._name.endswith("_loss") else f"{self._name}_loss"
        function = _CheckedFunction(self._name, self._function)
        return Term(metric, function, self._weight, inputs=tuple(inputs), sample_tensors=tuple(own))

    @torch.enable_grad()
    def _try(self, term: Term, from_samples: Mapping[str, Tensor]) -> Term:
        """Calls the term on made-up tensors, and returns it with the names of its metrics."""
        trial = _trial_tensors(self._context, from_samples)
        tensors = {name: trial[name] for name in term.inputs + term.sample_tensors}
        function = _CheckedFunction(self._name, self._function)
        loss, metrics = function(**tensors)
        if term.weight:
            _check_gradient(self._name, loss, tensors)
        _warn_if_it_mixes_samples(function, loss, tensors)
        self._reserve(metrics, taken=[term.name])
        return replace(term, function=replace(function, metrics=tuple(metrics)), metrics=tuple(metrics))

    def _reserve(self, metrics: Collection[str], taken: Sequence[str] = ()) -> None:
        of_others = [metric for metric, reporter in self._reporters.items() if reporter is not self]
        for metric in metrics:
            check_metric_name(metric, [*of_others, *taken], f"{KEY}: {self._name}")
            self._reporters[metric] = self


def load_user_terms(settings: Sequence[TermConfig], context: TermContext) -> list[Term]:
    """Imports the functions of `loss.terms`, and tries those whose tensors are known."""
    reporters: dict[str, _TermLoader] = {}
    return [_TermLoader(setting, context, reporters).load() for setting in settings]
