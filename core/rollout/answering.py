"""From prompts to sampled answers and their rewards, the same on every rank."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stillhouse.core.data.prompts import Prompt
from stillhouse.core.data.tokenizer import TextFormat
from stillhouse.core.errors import on_every_rank
from stillhouse.core.inference.decoder import Decoder
from stillhouse.core.inference.sampler import Completion, Request, Sampling, sample
from stillhouse.core.rollout.rewards import Answer, Reward, score_answers
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Mesh


@dataclass(frozen=True)
class Answerer:
    form: TextFormat
    sampling: Sampling
    max_new_tokens: int
    max_length: int

    def complete(
        self, decoder: Decoder, prompts: Sequence[Prompt], seeds: Sequence[tuple[int, ...]], samples: int
    ) -> tuple[list[list[Completion]], int]:
        """A prompt's n-th sample is seeded by the prompt's seed and n."""
        requests = [
            Request(
                prompt.ids,
                min(self.max_new_tokens, self.max_length - len(prompt.ids)),
                [(*seed, number) for number in range(samples)],
                prompt.images,
            )
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        return sample(decoder, requests, self.sampling)

    def text(self, ids: list[int]) -> str:
        return self.form.decode(ids[:-1] if ids and ids[-1] in self.sampling.stop_ids else ids)

    def answer(self, prompt: Prompt, ids: list[int]) -> Answer:
        reference = self.text(prompt.reference) if isinstance(prompt.reference, list) else prompt.reference
        given = self.form.decode(prompt.ids) if prompt.given is None else prompt.given
        return Answer(given, self.text(ids), ids, {"reference": reference} | prompt.columns)


def score_groups(rewards: Sequence[Reward], groups: Sequence[Sequence[Answer]], step: int, mesh: Mesh) -> np.ndarray:
    """`[answers, rewards]`. Ranks share out whole groups, since a function may compare a prompt's answers."""
    own = [answer for index in mesh.world.share(len(groups)) for answer in groups[index]]
    scores = on_every_rank(mesh.host, lambda: score_answers(rewards, own, step))
    return np.concatenate(gather_objects(scores, mesh.host))
