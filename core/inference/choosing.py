"""From last hidden states to sampled tokens."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.kernels.head.passes_torch import apply_cap
from stillhouse.kernels.head.vocabulary import VocabShard
from stillhouse.kernels.matmul import linear
from stillhouse.parallel.mesh import split_evenly


@dataclass(frozen=True)
class Choice:
    temperature: float = 1.0  # 0: greedy
    top_p: float = 1.0
    top_k: int = 0


def whole_logits(hidden: Tensor, vocab: VocabShard) -> Tensor:
    """A decode step has few rows, so here the logits themselves cross ranks."""
    logits = apply_cap(linear(hidden, vocab.weight), vocab.softcap)
    if vocab.group is None:
        return logits
    shards = split_evenly(int(vocab.total), vocab.group.size())
    gathered = vocab.gather(F.pad(logits, (0, len(shards[0]) - vocab.width)))
    return torch.cat([part[:, : len(shard)] for part, shard in zip(gathered, shards, strict=True)], 1)


def choose(logits: Tensor, uniforms: Tensor, choice: Choice) -> tuple[Tensor, Tensor]:
    """Each row's token, and its log-probability at the temperature (1 if greedy), before top-k and top-p.

    A row's one uniform number picks from its cumulative distribution, so other rows and the layout have no say.
    """
    logprobs = (logits / (choice.temperature or 1)).log_softmax(1)
    if choice.temperature == 0:
        picked, tokens = logprobs.max(1)
        return tokens, picked
    ranked, order = logprobs, None
    if choice.top_k or choice.top_p < 1:
        ranked, order = logprobs.topk(min(choice.top_k or logits.shape[1], logits.shape[1]))
    cumulative = ranked.exp().cumsum(1, dtype=torch.float64)  # in fp32, rare tokens would add nothing
    mass = cumulative[:, -1:]
    if choice.top_p < 1:
        mass = cumulative.gather(1, _first_reaching(cumulative, choice.top_p * mass))
    index = _first_reaching(cumulative, (1 - uniforms[:, None]) * mass)
    tokens = index if order is None else order.gather(1, index)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def _first_reaching(cumulative: Tensor, level: Tensor) -> Tensor:
    return torch.searchsorted(cumulative, level).clamp_max(cumulative.shape[1] - 1)  # NaN sorts past the end
