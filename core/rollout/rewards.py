"""Finds reward functions by name, and calls them as TRL does."""

import asyncio
import importlib
import inspect
import math
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from stillhouse.core.config.schema import RewardConfig
from stillhouse.core.errors import UserError, first_line
from stillhouse.core.rollout.checks import CHECKS

GIVEN = ("prompts", "completions", "completion_ids", "trainer_state")


@dataclass(frozen=True)
class Answer:
    """A completion, as rewards and metrics see it."""

    prompt: str | list[dict[str, Any]]
    text: str
    ids: list[int]
    columns: dict[str, Any]  # the row's, and `reference`

    @property
    def completion(self) -> str | list[dict[str, Any]]:
        return self.text if isinstance(self.prompt, str) else [{"role": "assistant", "content": self.text}]


@dataclass(frozen=True)
class Reward:
    name: str
    weight: float
    function: Callable[..., Any]
    built_in: bool

    @property
    def needed_columns(self) -> list[str]:
        parameters = list(inspect.signature(self.function).parameters.values())[self.built_in :]
        plain = (p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
        return [parameter.name for parameter in plain if parameter.name not in GIVEN]

    def _call(self, answers: Sequence[Answer], step: int) -> Any:
        if self.built_in:
            rows = [[answer.columns.get(name) for name in self.needed_columns] for answer in answers]
            return [None if None in row else self.function(a.text, *row) for a, row in zip(answers, rows, strict=True)]
        names = dict.fromkeys(name for answer in answers for name in answer.columns)
        given: dict[str, Any] = {name: [answer.columns.get(name) for answer in answers] for name in names}
        given |= {"prompts": [a.prompt for a in answers], "completions": [a.completion for a in answers]}
        given |= {"completion_ids": [list(a.ids) for a in answers], "trainer_state": SimpleNamespace(global_step=step)}
        parameters = inspect.signature(self.function).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            given = {name: value for name, value in given.items() if name in parameters}
        result = self.function(**given)
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    def score(self, answers: Sequence[Answer], step: int) -> list[float]:
        """NaN where the function has no opinion."""
        try:
            result = self._call(answers, step)
        except Exception as error:
            raise UserError(f"The reward {self.name} raised {type(error).__name__}: {first_line(error)}") from error
        try:
            values = [math.nan if value is None else float(value) for value in result]
        except (TypeError, ValueError):
            values = []
        if len(values) != len(answers) or any(map(math.isinf, values)):
            raise UserError(
                f"The reward {self.name} must return a finite number or None for each of the {len(answers)} "
                f"completions, not {str(result)[:100]}"
            )
        return values


def _import_function(name: str, key: str, others: Sequence[str]) -> Callable[..., Any]:
    source, _, function = name.rpartition(":")
    if not source:
        known = ", ".join([*CHECKS, *others])
        raise UserError(f"{key}: {name} is not built in ({known}). Name your own as package.module:function")
    if str(Path.cwd()) not in sys.path:  # as under `python -m`, which is how torchrun starts a command
        sys.path.append(str(Path.cwd()))
    try:
        found = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    except Exception as error:
        raise UserError(f"{key}: cannot import {source}: {type(error).__name__}: {first_line(error)}") from error
    if not callable(found.get(function)):
        raise UserError(f"{key}: {source} has no function {function}")
    return found[function]


def load_rewards(settings: Sequence[RewardConfig], key: str, others: Sequence[str] = ()) -> list[Reward]:
    """`others` are further names that `key` takes, for the message about an unknown one."""
    rewards: list[Reward] = []
    for setting in settings:
        function = CHECKS.get(setting.name) or _import_function(setting.name, key, others)
        name = setting.name.rpartition(":")[2]
        if any(reward.name == name for reward in rewards):
            raise UserError(f"{key}: two are called {name}, and each is logged by its name. Rename one")
        rewards.append(Reward(name, setting.weight, function, setting.name in CHECKS))
    return rewards


def score_answers(rewards: Sequence[Reward], answers: Sequence[Answer], step: int) -> np.ndarray:
    """`[answers, rewards]`."""
    scores = [reward.score(answers, step) for reward in rewards if answers]
    return np.array(scores, np.float64).reshape(len(rewards), len(answers)).T


def total_rewards(scores: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    """NaN where no function had an opinion."""
    return np.where(np.isnan(scores).all(1), np.nan, np.nansum(scores * np.array(weights), 1))


def group_advantages(totals: np.ndarray) -> np.ndarray:
    """Standard scores within one prompt's completions. A missing reward stays NaN, and has no say."""
    known = totals[~np.isnan(totals)]
    if len(known) == 0 or known.min() == known.max():  # their mean may differ from them by rounding
        return totals * 0
    return (totals - known.mean()) / (known.std(ddof=1) + 1e-4)


def mean_of_known(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else math.nan
