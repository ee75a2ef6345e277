"""Finds reward functions by name, calls them as TRL does, and turns their scores into advantages.

A function may have no opinion of a completion. It then returns None, and the score is NaN from there on.
"""

import copy
import inspect
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import as_completed
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stillhouse.core.config.schema import RewardConfig
from stillhouse.core.data.rows.types import text_of
from stillhouse.core.episodes.episode import Episode
from stillhouse.core.episodes.toolbox import Environment
from stillhouse.core.monitoring.metrics import is_built_in
from stillhouse.core.rewards.builtin import CHECKS, THINK
from stillhouse.core.utils.background import in_background, result_or_error
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.user_code import (
    accepted_arguments,
    arguments_of,
    describe_exception,
    import_function,
    is_from_a_library,
    short_name,
)

# What every function is offered. Any other argument is a column of the data.
COMPLETION_ARGUMENTS = ("completions", "completion_ids")
STANDARD_ARGUMENTS = ("prompts", *COMPLETION_ARGUMENTS, "trainer_state", "log_metric", "log_extra")
ENVIRONMENTS = "environments"  # the argument with each episode's instance, in a run that has those
ADVANTAGE_EPS = 1e-4  # added to a group's standard deviation


@dataclass
class RewardNotes:
    """Holds what a function gave TRL's `log_metric` and `log_extra` in one call, on one rank or on all."""

    extras: list[dict[str, Any]] = field(default_factory=list)  # for each answer, by column
    metrics: list[tuple[str, float]] = field(default_factory=list)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((str(name), float(value)))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        unfilled = (extra for extra in self.extras if str(column) not in extra)  # a function may give a column in parts
        for extra, value in zip(unfilled, _listed(values), strict=False):
            extra[str(column)] = value if value is None or type(value) in (bool, int, float) else str(value)

    def __add__(self, later: "RewardNotes") -> "RewardNotes":
        return RewardNotes(self.extras + later.extras, self.metrics + later.metrics)


@dataclass(frozen=True)
class Answer:
    """Holds a completion, as rewards and metrics see it."""

    prompt: str | list[dict[str, Any]]  # text, or chat messages
    text: str
    ids: list[int]
    columns: dict[str, Any]  # the row's, and `reference`
    # For the built-in rewards: the texts with the tags, such as `<think>`, that decoding strips or the prompt opened.
    tagged_text: str | None = None
    tagged_reference: str | None = None
    episode: Episode | None = None  # if it is one. `text` is then its last turn's

    @property
    def completion(self) -> str | list[dict[str, Any]]:
        """The completion in its prompt's form: text, or a list of messages."""
        if self.episode is not None:
            return self.episode.outcome.completion
        if isinstance(self.prompt, str):
            return self.text
        return [{"role": "assistant", "content": self.text}]


def episode_answer(episode: Episode, columns: dict[str, Any]) -> Answer:
    outcome = episode.outcome
    return Answer(outcome.opening, text_of(outcome.messages[-1]), episode.ids, columns, episode=episode)


def with_opened_tag(prompt: str, text: str) -> str:
    """Returns the text after the `<think>` with which a template or a row has begun it."""
    return THINK + text if prompt.rstrip().endswith(THINK) else text


@dataclass
class TrainerState:
    """Holds the fields of TRL's `trainer_state` that have a meaning here."""

    global_step: int = 0  # the steps that are done
    max_steps: int = 0  # of the whole run; 0 outside training


@dataclass
class Reward:
    """Holds a reward function, with the name that it is logged by and its weight in the total."""

    name: str
    weight: float
    function: Callable[..., Any]
    built_in: bool  # a built-in function takes one completion; a user's takes a list for each argument
    state: TrainerState = field(default_factory=TrainerState, compare=False)
    notes: RewardNotes = field(default_factory=RewardNotes, compare=False)  # of its latest call

    @property
    def needed_columns(self) -> list[str]:
        """The data's columns that the function cannot do without."""
        required = arguments_of(self.function).required
        if self.built_in:
            return required[1:]  # the first is the completion's text
        return [name for name in required if name not in STANDARD_ARGUMENTS]

    def score(self, answers: Sequence[Answer], step: int) -> list[float]:
        """Returns a score for each answer, which is NaN where the function has no opinion."""
        return score_answers([self], answers, step)[:, 0].tolist()

    def call(self, answers: Sequence[Answer], step: int) -> Any:
        """Returns the function's result, which may still have to be awaited."""
        try:
            result = self._call_built_in(answers) if self.built_in else self._call_as_trl(answers, step)
            return list(result) if isinstance(result, Iterator) else result
        except (Exception, SystemExit) as error:
            raise self.failure(error) from error

    def failure(self, error: BaseException) -> UserError:
        return UserError(f"The reward {self.name} raised {describe_exception(error)}")

    def read_scores(self, result: Any, count: int) -> list[float]:
        """Returns the `count` scores in a function's result, which may be a list, an array or a tensor."""
        scores: list[float] = []  # which is refused below
        if not isinstance(result, str | bytes | Mapping):
            with suppress(TypeError, ValueError, OverflowError):
                scores = [_as_score(value) for value in _listed(result)]
        if len(scores) != count or any(math.isinf(score) for score in scores):
            raise UserError(
                f"The reward {self.name} must return a finite number or None for each of the {count} "
                f"completions, not {str(result)[:100]}"
            )
        return scores

    def _call_built_in(self, answers: Sequence[Answer]) -> list[float | None]:
        """Calls the function once for each answer. One whose row lacks a needed column gets None."""
        needed_columns = self.needed_columns
        results: list[float | None] = []
        for answer in answers:
            columns = {name: answer.columns.get(name) for name in needed_columns}
            if "reference" in columns and answer.tagged_reference is not None:
                columns["reference"] = answer.tagged_reference
            text = answer.tagged_text
            if text is None:
                text = with_opened_tag(answer.prompt, answer.text) if isinstance(answer.prompt, str) else answer.text
            if any(value is None for value in columns.values()):
                results.append(None)
            else:
                results.append(self.function(text, **columns))
        return results

    def _call_as_trl(self, answers: Sequence[Answer], step: int) -> Any:
        """Calls the function once for all answers, with those keyword arguments that it accepts."""
        column_names = dict.fromkeys(name for answer in answers for name in answer.columns)  # an ordered set
        lists = {name: [answer.columns.get(name) for answer in answers] for name in column_names}
        lists["prompts"] = [answer.prompt for answer in answers]
        lists["completions"] = [answer.completion for answer in answers]
        lists["completion_ids"] = [answer.ids for answer in answers]
        helpers: dict[str, Any] = {
            "trainer_state": replace(self.state, global_step=step),
            "log_metric": self.notes.log_metric,
            "log_extra": self.notes.log_extra,
        }
        environments = [answer.episode.environment for answer in answers if answer.episode]
        if any(environment is not None for environment in environments):
            helpers[ENVIRONMENTS] = environments
        arguments: dict[str, Any] = {}
        for name in accepted_arguments(self.function, lists | helpers):
            # Each value is copied, so that what a function changes reaches neither the next nor the other answers.
            arguments[name] = helpers[name] if name in helpers else [copy.deepcopy(value) for value in lists[name]]
        return self.function(**arguments)


class EnvironmentReward(Reward):
    """Gives what the environment's `get_reward` returned at each episode's end. As in TRL, it has the class's name."""

    @staticmethod
    def of(environment: Environment) -> "EnvironmentReward":
        return EnvironmentReward(environment.name, weight=1.0, function=environment.hooks["get_reward"], built_in=False)

    @property
    def needed_columns(self) -> list[str]:
        return []

    def call(self, answers: Sequence[Answer], step: int) -> list[float | None]:
        return [answer.episode.outcome.reward if answer.episode else None for answer in answers]


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _as_score(value: Any) -> float:
    value = _listed(value)
    if isinstance(value, list):  # a row of a reward model's `[answers, 1]`
        (value,) = value
    return math.nan if value is None else float(value)


def load_rewards(settings: Sequence[RewardConfig], key: str, others: Sequence[str] = ()) -> list[Reward]:
    """Returns the rewards that the config's `key` names. `others` are further names that it takes, for a message."""
    rewards: list[Reward] = []
    for setting in settings:
        function = _find_function(setting.name, key, others)
        name = short_name(setting.name)
        if any(reward.name == name for reward in rewards):
            raise UserError(f"{key}: two are called {name}, and each is logged by its name. Rename one")
        rewards.append(Reward(name=name, weight=setting.weight, function=function, built_in=setting.name in CHECKS))
    return rewards


def _find_function(name: str, key: str, others: Sequence[str]) -> Callable[..., Any]:
    if name in CHECKS:
        return CHECKS[name]
    module, _, _ = name.rpartition(":")
    if not module:
        built_in_names = ", ".join([*CHECKS, *others])
        raise UserError(f"{key}: {name} is not built in ({built_in_names}). Name your own as package.module:function")
    function = import_function(name, key)
    _check_is_a_reward(name, function, key)
    return function


def _check_is_a_reward(name: str, function: Callable[..., Any], key: str) -> None:
    """Refuses a function that was not written as a reward, since it might run the data's columns that it is given."""
    named = set(arguments_of(function).named)
    if is_from_a_library(name, function):
        is_reward = not named.isdisjoint(COMPLETION_ARGUMENTS)
    else:
        is_reward = arguments_of(function).takes_any or not named.isdisjoint((*STANDARD_ARGUMENTS, ENVIRONMENTS))
    if not is_reward or inspect.isclass(function):
        raise UserError(
            f"{key}: {name} is no reward function, so it is not given the data's columns. A reward is a function "
            "that takes completions or completion_ids. If this is a class or a factory, call it in a file of your "
            "own, and name the result"
        )


def score_answers(rewards: Sequence[Reward], answers: Sequence[Answer], step: int) -> np.ndarray:
    """Returns the unweighted scores, `[answers, rewards]`. Without answers, no function is called."""
    scores = np.empty((len(rewards), len(answers)), np.float64)
    for reward in rewards:
        reward.notes = RewardNotes([{} for _ in answers])
    if answers:
        for index, result in enumerate(_call_all(rewards, answers, step)):
            scores[index] = rewards[index].read_scores(result, len(answers))
    return scores.T


def _call_all(rewards: Sequence[Reward], answers: Sequence[Answer], step: int) -> list[Any]:
    """Returns each function's result. As in TRL, the plain ones run in turn, and then the `async` ones all at once."""
    results = []
    try:
        for reward in rewards:
            results.append(reward.call(answers, step))
    except BaseException:
        for coroutine in filter(inspect.iscoroutine, results):
            coroutine.close()  # or Python would add a warning that it was never awaited
        raise
    pending = {
        in_background(result_or_error(result)): index
        for index, result in enumerate(results)
        if inspect.isawaitable(result)
    }
    try:
        for future in as_completed(pending):
            result = results[pending[future]] = future.result()
            if isinstance(result, BaseException):
                raise rewards[pending[future]].failure(result) from result
    finally:
        for future in pending:
            future.cancel()
    return results


def logged_metrics(rewards: Sequence[Reward]) -> dict[str, float]:
    """Returns the means of what the functions last gave `log_metric`. A name that is taken gets a prefix."""
    metrics: dict[str, float] = {}
    reward_names = {reward.name for reward in rewards}
    for reward in rewards:
        for name in dict(reward.notes.metrics):
            mean = statistics.fmean(value for logged, value in reward.notes.metrics if logged == name)
            is_taken = (
                is_built_in(name) or name in metrics or name in reward_names or name.startswith(("val_", "test_"))
            )
            metrics[f"reward/{reward.name}/{name}" if is_taken else name] = mean
    return metrics


def total_rewards(scores: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    """Returns the weighted sums `[answers]` of `scores`, `[answers, rewards]`, or NaN where no function has a score."""
    totals = np.nansum(scores * np.array(weights), axis=1)
    unscored = np.isnan(scores).all(axis=1)
    return np.where(unscored, np.nan, totals)


def group_advantages(totals: np.ndarray) -> np.ndarray:
    """Returns GRPO's advantages in one prompt's group: (reward - mean) / std (Shao et al., 2024, arXiv:2402.03300).

    A missing reward stays NaN, and counts towards neither the mean nor the standard deviation.
    """
    known = totals[~np.isnan(totals)]
    # Equal rewards get exactly 0, though their mean may differ from them by rounding.
    if len(known) == 0 or known.min() == known.max():
        return totals * 0  # which keeps the NaNs
    return (totals - known.mean()) / (known.std(ddof=1) + ADVANTAGE_EPS)


def mean_of_known(values: np.ndarray) -> float:
    """Returns the mean of the values that are not NaN, or NaN if there are none."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else math.nan
