"""Samples completions of prompts, decodes them for the reward functions, and shares their scoring among the ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stillhouse.core.data.tokens.prompts import Prompt
from stillhouse.core.data.tokens.text_format import TextFormat
from stillhouse.core.episodes.episode import Episode
from stillhouse.core.episodes.runner import EpisodeRunner
from stillhouse.core.episodes.transcript import TurnLimits
from stillhouse.core.inference.rollout_engine import Completion, Generations, Request, RolloutEngine, Sampling
from stillhouse.core.rewards.builtin import TAGS
from stillhouse.core.rewards.functions import (
    Answer,
    Reward,
    RewardNotes,
    episode_answer,
    score_answers,
    with_opened_tag,
)
from stillhouse.core.utils.errors import on_every_rank
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Mesh

PROMPT_END_TOKENS = 16  # enough to hold `<think>` and some space, a byte at a time


@dataclass(frozen=True)
class CompletionGenerator:
    """Asks a `RolloutEngine` for completions with a run's sampling settings, and decodes them."""

    text_format: TextFormat
    sampling: Sampling
    max_new_tokens: int
    max_length: int  # of a prompt with its answer
    episodes: EpisodeRunner | None = None  # if tools or an environment answer the model

    def longest(self, prompt_length: int) -> int:
        """Returns the most tokens that a sample with such a prompt may come to."""
        return self.max_length if self.episodes else min(self.max_length, prompt_length + self.max_new_tokens)

    def complete(
        self, engine: RolloutEngine, prompts: Sequence[Prompt], seeds: Sequence[tuple[int, ...]], samples: int
    ) -> Generations:
        """Returns `samples` completions or episodes of each prompt. The n-th is seeded by the prompt's seed and n."""
        all_seeds = [[(*seed, number) for number in range(samples)] for seed in seeds]
        if self.episodes is not None:
            limits = TurnLimits(self.max_new_tokens, self.max_length)
            return self.episodes.play(engine, prompts, all_seeds, self.text_format, self.sampling, limits)
        requests = [
            Request(prompt.ids, self.longest(len(prompt.ids)) - len(prompt.ids), own_seeds, prompt.images)
            for prompt, own_seeds in zip(prompts, all_seeds, strict=True)
        ]
        return engine.generate(requests, self.sampling)

    def answers(self, prompts: Sequence[Prompt], generations: Generations) -> list[list[Answer]]:
        """Returns each prompt's completions as the reward functions see them."""
        groups = zip(prompts, generations.completions, strict=True)
        return [[self.answer(prompt, completion) for completion in group] for prompt, group in groups]

    def reporting_to(self, on_tokens: Callable[[Sequence[int]], None]) -> "CompletionGenerator":
        """Returns a generator that gives `on_tokens` each sample's new tokens as they come."""
        return replace(self, sampling=replace(self.sampling, on_tokens=on_tokens))

    def text(self, ids: list[int]) -> str:
        """Returns the text of a completion, without its stop token."""
        return self.text_format.decode(self._without_stop(ids))

    def _without_stop(self, ids: list[int]) -> list[int]:
        return ids[:-1] if ids and ids[-1] in self.sampling.stop_ids else ids

    @cached_property
    def _special_tokens(self) -> dict[int, str]:
        added = getattr(self.text_format.tokenizer, "added_tokens_decoder", None)
        if not isinstance(added, dict):
            return {}
        return {token_id: token.content for token_id, token in added.items() if token.special}

    def _tagged(self, ids: list[int]) -> str:
        """Returns the text with the special tokens that are tags, such as `<think>`, and without the others."""
        special = self._special_tokens
        if not any(special.get(token_id) in TAGS for token_id in ids):
            return self.text_format.decode(ids)
        kept = [token_id for token_id in ids if token_id not in special or special[token_id] in TAGS]
        return self.text_format.tokenizer.decode(kept, skip_special_tokens=False)

    def answer(self, prompt: Prompt, completion: Completion) -> Answer:
        """Returns a completion as the reward functions see it."""
        reference = self.text(prompt.reference) if isinstance(prompt.reference, list) else prompt.reference
        columns = {"reference": reference} | prompt.columns
        if isinstance(completion, Episode):
            return episode_answer(completion, columns)
        ids = completion.ids
        given = self.text_format.decode(prompt.ids) if prompt.given is None else prompt.given
        prompt_end = self._tagged(prompt.ids[-PROMPT_END_TOKENS:])
        # A tag stays even where sampling stops on it, as it may on `</answer>`.
        ends_in_tag = self._tagged(ids[-1:]).strip() in TAGS
        tagged_text = with_opened_tag(prompt_end, self._tagged(ids if ends_in_tag else self._without_stop(ids)))
        tagged_reference = None
        if isinstance(prompt.reference, list) and "reference" not in prompt.columns:
            tagged_reference = self._tagged(self._without_stop(prompt.reference))
        return Answer(given, self.text(ids), ids, columns, tagged_text, tagged_reference)


def score_groups(
    rewards: Sequence[Reward], groups: Sequence[Sequence[Answer]], step: int, mesh: Mesh, local: range | None = None
) -> np.ndarray:
    """Returns the scores, `[answers, rewards]`, on every rank.

    The ranks share out whole groups, since a function may compare a prompt's answers. Episodes are scored where their
    environments are, so for them `local` says which groups this rank has.
    """
    local = mesh.world.share(len(groups)) if local is None else local
    local_answers = [answer for index in local for answer in groups[index]]
    local_scores = on_every_rank(mesh.host, lambda: score_answers(rewards, local_answers, step))
    # The shares rise with the rank.
    by_rank = gather_objects((local_scores, [reward.notes for reward in rewards]), mesh.host)
    for index, reward in enumerate(rewards):
        reward.notes = sum((notes[index] for _, notes in by_rank), RewardNotes())
    return np.concatenate([scores for scores, _ in by_rank])
