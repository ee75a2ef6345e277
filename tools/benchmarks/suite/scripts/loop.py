"""A bare training loop with transformers, and a subclass of it for each kind of teacher."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from stillhouse.tools.benchmarks.suite.scripts.batches import (
    Batch,
    ChatSample,
    batches,
    labels_of,
    load_model,
    load_tokenizer,
    read_samples,
    target_logits,
)

LEARNING_RATE = 1e-4
TOP_K = 64
LEAST_TAIL = 1e-7
EMA_DECAY = 0.9
SYSTEM_PROMPT = "Answer as a careful tutor would."


class BareLoop:
    """Trains on cross-entropy, with accumulation, clipping and fused AdamW.

    Args:
        model: The model's folder.
        data: A file of chats.
        device: `cpu` or `cuda`.
        batch_size: The samples in a step.
        batch_tokens: The most tokens in a padded batch.
        make_model: Returns the model, in the place of `from_pretrained`.
        **options: The keywords of `from_pretrained`.
    """

    metric = "loss"  # what `run` returns: this, or `target_tokens`

    def __init__(
        self,
        model: str,
        data: str,
        device: str,
        batch_size: int,
        batch_tokens: int,
        make_model: Any = None,
        **options: Any,
    ) -> None:
        self.model = make_model() if make_model else load_model(model, device, trains=True, **options)
        self.tokenizer = load_tokenizer(model)
        self.data = data
        self.device = device
        self.batch_tokens = batch_tokens
        samples = read_samples(data, self.tokenizer)
        self.steps = [samples[start : start + batch_size] for start in range(0, len(samples), batch_size)]
        self.trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0.0, fused=True)

    def summed_loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(target_logits(self.model, batch), labels_of(batch, self.device), reduction="sum")

    def step(self, index: int) -> dict[str, float]:
        targets = sum(sample.target_count for sample in self.steps[index])
        total = torch.zeros((), device=self.device)
        for batch in batches(self.steps[index], self.batch_tokens):
            with torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda"):
                share = self.summed_loss(batch) / targets
            share.backward()
            total += share.detach()
        torch.nn.utils.clip_grad_norm_(self.trained, 1.0, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"loss": total.item(), "target_tokens": targets}

    def run(self, pause: Callable[[], None]) -> list[float]:
        """Trains for one epoch, and returns each step's metric."""
        values = []
        for index in range(len(self.steps)):
            pause()
            values.append(self.step(index)[self.metric])
        pause()
        return values


class Top(NamedTuple):
    logprobs: Tensor  # [targets, k]
    ids: Tensor  # [targets, k]


@torch.no_grad()
def top_k(teacher: Any, batch: Batch) -> Top:
    return Top(*target_logits(teacher, batch).log_softmax(1).topk(TOP_K))


def _joined(tops: Sequence[Top], device: str) -> Top:
    return Top(*(torch.cat(parts).to(device) for parts in zip(*tops, strict=True)))


def _with_tail(logprobs: Tensor) -> Tensor:
    """Adds all other tokens as one more outcome."""
    tail = 1 - logprobs.exp().sum(1, keepdim=True)
    return torch.cat([logprobs, tail.clamp_min(LEAST_TAIL).log()], 1)


def _sparse_kl(logits: Tensor, top: Top) -> Tensor:
    logprobs = logits.log_softmax(1).gather(1, top.ids)
    return F.kl_div(_with_tail(logprobs), _with_tail(top.logprobs), reduction="sum", log_target=True)


class TopKLoop(BareLoop):
    """Distils the top k of the model in the folder `teacher`."""

    def __init__(self, teacher: str, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.teacher = load_model(teacher, self.device)

    def summed_loss(self, batch: Batch) -> Tensor:
        return _sparse_kl(target_logits(self.model, batch), top_k(self.teacher, batch))


class ExactLoop(TopKLoop):
    """Distils the whole vocabulary."""

    def summed_loss(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            teacher_logprobs = target_logits(self.teacher, batch).log_softmax(1)
        logprobs = target_logits(self.model, batch).log_softmax(1)
        return F.kl_div(logprobs, teacher_logprobs, reduction="sum", log_target=True)


class CachedLoop(BareLoop):
    """Distils from the file `scores`, which the script `cache` writes."""

    def __init__(self, scores: str, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.scores = load_file(scores)

    def summed_loss(self, batch: Batch) -> Tensor:
        tops = [Top(self.scores[f"logprobs.{sample.row}"], self.scores[f"ids.{sample.row}"]) for sample in batch]
        return _sparse_kl(target_logits(self.model, batch), _joined(tops, self.device))


class ServedLoop(BareLoop):
    """Asks the vLLM server at `url` for the top `k` of its model `teacher`, a step ahead."""

    def __init__(self, url: str, teacher: str, k: int, **keywords: Any) -> None:
        import httpx

        super().__init__(**keywords)
        self.client = httpx.Client(base_url=url, trust_env=False)
        self.request = {"model": teacher, "max_tokens": 1, "prompt_logprobs": k}
        self.k = k
        self.pool = ThreadPoolExecutor(4)
        self.replies: dict[int, Future[Top]] = {}  # by row

    def _ask(self, sample: ChatSample) -> Top:
        reply = self.client.post("/v1/completions", json=self.request | {"prompt": [sample.ids]}).json()
        positions = reply["choices"][0]["prompt_logprobs"][sample.prompt_length :]
        entries = [entry for position in positions for entry in position.items() if entry[1]["rank"] <= self.k]
        logprobs = torch.tensor([scores["logprob"] for _, scores in entries])
        ids = torch.tensor([int(token) for token, _ in entries])
        return Top(logprobs.view(-1, self.k), ids.view(-1, self.k))

    def step(self, index: int) -> dict[str, float]:
        for sample in chain(*self.steps[index : index + 2]):
            if sample.row not in self.replies:
                self.replies[sample.row] = self.pool.submit(self._ask, sample)
        return super().step(index)

    def summed_loss(self, batch: Batch) -> Tensor:
        tops = [self.replies.pop(sample.row).result() for sample in batch]
        return _sparse_kl(target_logits(self.model, batch), _joined(tops, self.device))


def _targets_by_offset(tokenizer: Any, batch: Batch) -> dict[int, int]:
    """Maps the byte at which each target starts, in the batch's answers end to end, to the target's number."""
    tokens = tokenizer.convert_ids_to_tokens(labels_of(batch, "cpu").tolist())
    return {offset: target for target, offset in enumerate(accumulate(map(len, tokens[:-1]), initial=0))}


class AlignedLoop(TopKLoop):
    """Compares the positions at which both tokenizers begin a token, over the tokens that both have.

    That is less than Stillhouse does, which also scores the positions inside a teacher's token. So the losses differ.
    """

    metric = "target_tokens"

    def __init__(self, teacher: str, **keywords: Any) -> None:
        super().__init__(teacher, **keywords)
        self.teacher_tokenizer = load_tokenizer(teacher)
        self.teacher_samples = read_samples(self.data, self.teacher_tokenizer)
        student_ids = self.tokenizer.get_vocab()
        tokens = self.teacher_tokenizer.convert_ids_to_tokens(range(len(self.teacher_tokenizer)))
        self.student_id_of = torch.tensor([student_ids.get(token, -1) for token in tokens], device=self.device)

    def summed_loss(self, batch: Batch) -> Tensor:
        teacher_batch = [self.teacher_samples[sample.row] for sample in batch]
        own = _targets_by_offset(self.tokenizer, batch)
        teachers = _targets_by_offset(self.teacher_tokenizer, teacher_batch)
        shared = own.keys() & teachers.keys()
        teacher_rows = [teachers[offset] for offset in shared]
        logprobs, ids = (tensor[teacher_rows] for tensor in top_k(self.teacher, teacher_batch))
        ids = self.student_id_of[ids]
        top = Top(logprobs.masked_fill(ids < 0, -1e4), ids.clamp_min(0))
        return _sparse_kl(target_logits(self.model, batch)[[own[offset] for offset in shared]], top)


class AverageLoop(BareLoop):
    """Distils from a moving average of the student, which reads a system prompt that the student does not."""

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.average = copy.deepcopy(self.model).eval().requires_grad_(False)
        self.teacher_samples = read_samples(self.data, self.tokenizer, [{"role": "system", "content": SYSTEM_PROMPT}])

    def summed_loss(self, batch: Batch) -> Tensor:
        top = top_k(self.average, [self.teacher_samples[sample.row] for sample in batch])
        return _sparse_kl(target_logits(self.model, batch), top)

    def step(self, index: int) -> dict[str, float]:
        metrics = super().step(index)
        with torch.no_grad():
            torch._foreach_lerp_(list(self.average.parameters()), self.trained, 1 - EMA_DECAY)
        return metrics
