"""A finished episode, and the samples that it gives to train on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from stillhouse.core.data.rows.types import NO_TARGET, AnswerSpan, Message
from stillhouse.core.data.sample import Rollout
from stillhouse.core.data.tokens.prompts import SourceRow
from stillhouse.core.inference.rollout_engine import Completion
from stillhouse.core.model.batch import Image
from stillhouse.core.monitoring.metrics import EPISODE_ENDS, Metrics


@dataclass
class Outcome:
    """Says what happened in an episode."""

    messages: list[Message]  # the whole chat
    first_turn: int  # the index of the first message that the model wrote
    turns: int = 0  # the model's
    calls: int = 0
    failed_calls: int = 0
    end: str = "answer"  # one of `EPISODE_ENDS`
    reward: float = math.nan  # from the environment's `get_reward`

    @property
    def opening(self) -> list[Message]:
        return self.messages[: self.first_turn]

    @property
    def completion(self) -> list[Message]:
        return self.messages[self.first_turn :]


class Turn(NamedTuple):
    """Says what the model was given before one turn. A first turn's tokens so far are those of the row's prompt."""

    kept: int  # how many of the tokens so far it saw. If that is not all, the template has rewritten the history
    context: list[int]  # the tokens after those
    length: int  # how many it then sampled


@dataclass(kw_only=True)
class Episode(Completion):
    """Holds an episode. `ids` are the sampled tokens of all its turns, and `truncated` is about the last one."""

    turns: list[Turn]
    outcome: Outcome
    environment: Any = field(default=None, compare=False)  # its instance, on the rank that has that


def episode_metrics(completions: Sequence[Completion]) -> Metrics:
    """Returns the means over those completions that are episodes."""
    outcomes = [completion.outcome for completion in completions if isinstance(completion, Episode)]
    if not outcomes:
        return {}
    counts = {name: [getattr(outcome, name) for outcome in outcomes] for name in ("turns", "calls", "failed_calls")}
    counts |= {f"end/{end}": [outcome.end == end for outcome in outcomes] for end in EPISODE_ENDS}
    return {f"episode_{name}": float(np.mean(values)) for name, values in counts.items()}


class _Sequence(NamedTuple):
    ids: list[int]
    answers: list[AnswerSpan]  # the sampled turns


def _sequences(prompt: list[int], episode: Episode) -> Iterator[_Sequence]:
    """Yields the episode's tokens. A turn that does not extend the sequence so far starts another."""
    outcome = episode.outcome
    roles = [message["role"] for message in outcome.messages]
    places = [place for place in range(outcome.first_turn, len(roles)) if roles[place] == "assistant"]
    sequence = _Sequence(list(prompt), [])
    used = 0  # of the sampled tokens
    for place, turn in zip(places, episode.turns, strict=True):
        if turn.kept < len(sequence.ids):
            if sequence.answers:
                yield sequence
            sequence = _Sequence(sequence.ids[: turn.kept], [])
        start = turn.kept + len(turn.context)
        sequence.ids.extend(turn.context + episode.ids[used : used + turn.length])
        sequence.answers.append(AnswerSpan(place, start, start + turn.length))
        used += turn.length
    yield sequence


def _moved_images(ids: list[int], prompt: list[int], images: Sequence[Image]) -> Sequence[Image]:
    """Returns the prompt's images at their places in `ids`, which a rewritten history may have changed."""
    moved: list[Image] = []
    for image in images:
        moved.append(replace(image, start=ids.index(prompt[image.start], moved[-1].stop if moved else 0)))
    return moved


def _row_of(sequence: _Sequence, outcome: Outcome, row: SourceRow | None) -> SourceRow | None:
    """Returns the prompt's row with the chat of one sequence, for a teacher that has its own prompt or tokenizer."""
    if row is None or row.chat is None:
        return row
    messages = outcome.messages[: sequence.answers[-1].turn + 1]
    chat = replace(row.chat, messages=messages, first_target=sequence.answers[0].turn, untrained_turns=frozenset())
    return replace(row, chat=chat, answers=sequence.answers, sampled=None, episode_start=outcome.first_turn)


def rollouts_of(
    prompt: list[int], completion: Completion, images: Sequence[Image], row: SourceRow | None, /, **fields: Any
) -> list[Rollout]:
    """Returns a completion as samples, whose targets are its sampled tokens. `fields` are the others of `Rollout`."""
    if isinstance(completion, Episode):
        sequences = list(_sequences(prompt, completion))
        own_images = [_moved_images(sequence.ids, prompt, images) for sequence in sequences]
        rows = [_row_of(sequence, completion.outcome, row) for sequence in sequences]
    else:
        ids = prompt + completion.ids
        sequences = [_Sequence(ids, [AnswerSpan(0, len(prompt), len(ids))])]
        own_images = [images]
        rows = [row]

    rollouts = []
    used = 0  # of the sampled tokens
    for sequence, placed, own_row in zip(sequences, own_images, rows, strict=True):
        input_ids = np.array(sequence.ids)
        targets = np.concatenate([np.arange(answer.start, answer.stop) for answer in sequence.answers])
        labels = np.full(len(input_ids), NO_TARGET)
        labels[targets] = input_ids[targets]
        logprobs = np.zeros(len(input_ids), np.float32)
        logprobs[targets] = completion.logprobs[used : used + len(targets)]
        used += len(targets)
        tensors = {"sampler_logprobs": logprobs}
        rollouts.append(
            Rollout(input_ids, labels, tensors, images=placed, row=own_row, truncated=completion.truncated, **fields)
        )
    return rollouts
