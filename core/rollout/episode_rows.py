"""Writes some of each step's rollouts to `episodes.jsonl`. A single answer counts as an episode of one turn."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.core.data.rows.types import Message
from stillhouse.core.episodes.episode import Episode
from stillhouse.core.inference.rollout_engine import Completion
from stillhouse.core.monitoring.episode_log import EpisodeRow, append_episodes
from stillhouse.core.rewards.completions import CompletionGenerator
from stillhouse.core.rollout.groups import PromptGroup


@dataclass(frozen=True)
class EpisodeLogger:
    """Only the first rank has one."""

    folder: Path  # the run's
    count: int  # of each step
    generator: CompletionGenerator

    def write(self, step: int, groups: list[PromptGroup], rewards: np.ndarray) -> None:
        """Writes episodes from all over the step. `rewards` is `[completions]`. Each sample of an episode is a row."""
        completions = [(group, completion) for group in groups for completion in group.completions]
        count = min(self.count, len(completions))
        rows = []
        for number in (place * len(completions) // count for place in range(count)):
            group, completion = completions[number]
            row: EpisodeRow = {"episode_index": number, **self._chat(group, completion)}
            row["reward"] = None if math.isnan(rewards[number]) else float(rewards[number])
            if group.images:
                row["images"] = [image.path for image in group.images]
            for rollout in group.rollouts_of(completion, temperature=0.0):
                rows.append(row | {"input_ids": rollout.input_ids.tolist(), "labels": rollout.labels.tolist()})
        append_episodes(self.folder, step, rows)

    def _chat(self, group: PromptGroup, completion: Completion) -> dict[str, Any]:
        if isinstance(completion, Episode):
            return {"messages": completion.outcome.messages, "finish_reason": completion.outcome.end}
        given = self.generator.text_format.decode(group.prompt) if group.given is None else group.given
        opening: list[Message] = [{"role": "user", "content": given}] if isinstance(given, str) else given
        answer = {"role": "assistant", "content": self.generator.text(completion.ids)}
        return {"messages": [*opening, answer], "finish_reason": "max_new_tokens" if completion.truncated else "answer"}
