"""A bare training loop, with accumulation, clipping and fused AdamW, and its losses: cross-entropy, and forward KL."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from stillhouse.tools.benchmarks.suite.scripts.batches import (
    ChatSample,
    batches,
    labels_of,
    load_model,
    load_tokenizer,
    read_samples,
    target_logits,
)

TOP_K = 64
LEAST_TAIL = 1e-7


class LoopStudent(NamedTuple):
    model: Any
    tokenizer: Any
    data: str  # its file


class Top(NamedTuple):
    logprobs: Tensor  # [targets, k]
    ids: Tensor  # [targets, k]


@torch.no_grad()
def top_k(teacher: Any, batch: Sequence[ChatSample]) -> Top:
    return Top(*target_logits(teacher, batch).log_softmax(1).topk(TOP_K))


def _joined(tops: Sequence[Top], device: torch.device) -> Top:
    return Top(*(torch.cat(parts).to(device) for parts in zip(*tops, strict=True)))


def _with_tail(logprobs: Tensor) -> Tensor:
    """Adds all other tokens as one more outcome."""
    tail = 1 - logprobs.exp().sum(1, keepdim=True)
    return torch.cat([logprobs, tail.clamp_min(LEAST_TAIL).log()], 1)


def _sparse_kl(logits: Tensor, top: Top) -> Tensor:
    logprobs = logits.log_softmax(1).gather(1, top.ids)
    return F.kl_div(_with_tail(logprobs), _with_tail(top.logprobs), reduction="sum", log_target=True)


class LoopLoss:
    """Cross-entropy, and the calls that the loop makes of any loss."""

    def __init__(self, student: LoopStudent) -> None:
        self.model = student.model
        self.device = student.model.device

    def prefetch(self, samples: Sequence[ChatSample]) -> None:
        """Receives the samples of this step and of the next."""

    def summed(self, batch: Sequence[ChatSample]) -> Tensor:
        return F.cross_entropy(target_logits(self.model, batch), labels_of(batch, self.device), reduction="sum")

    def after_update(self) -> None:
        """Runs after each step of the optimizer."""


class _LiveKL(LoopLoss):
    def __init__(self, teacher: str, student: LoopStudent) -> None:
        super().__init__(student)
        self.teacher = load_model(teacher, self.device.type)


class FullVocabKL(_LiveKL):
    def summed(self, batch: Sequence[ChatSample]) -> Tensor:
        with torch.no_grad():
            teacher_logprobs = target_logits(self.teacher, batch).log_softmax(1)
        logprobs = target_logits(self.model, batch).log_softmax(1)
        return F.kl_div(logprobs, teacher_logprobs, reduction="sum", log_target=True)


class TopKKL(_LiveKL):
    def summed(self, batch: Sequence[ChatSample]) -> Tensor:
        return _sparse_kl(target_logits(self.model, batch), top_k(self.teacher, batch))


class CachedKL(LoopLoss):
    """Reads the file that the script `cache` writes."""

    def __init__(self, path: str, student: LoopStudent) -> None:
        super().__init__(student)
        self.scores = load_file(path)

    def summed(self, batch: Sequence[ChatSample]) -> Tensor:
        tops = [Top(self.scores[f"logprobs.{sample.row}"], self.scores[f"ids.{sample.row}"]) for sample in batch]
        return _sparse_kl(target_logits(self.model, batch), _joined(tops, self.device))


class ServedKL(LoopLoss):
    """Asks a vLLM server for the next step's scores while this step runs."""

    def __init__(self, url: str, teacher: str, k: int, student: LoopStudent) -> None:
        import httpx

        super().__init__(student)
        self.client = httpx.Client(base_url=url, trust_env=False)
        self.request = {"model": teacher, "max_tokens": 1, "prompt_logprobs": k}
        self.k = k
        self.pool = ThreadPoolExecutor(4)
        self.replies: dict[int, Future[Top]] = {}

    def _ask(self, sample: ChatSample) -> Top:
        reply = self.client.post("/v1/completions", json=self.request | {"prompt": [sample.ids]}).json()
        positions = reply["choices"][0]["prompt_logprobs"][sample.prompt_length :]
        entries = [entry for position in positions for entry in position.items() if entry[1]["rank"] <= self.k]
        logprobs = torch.tensor([scores["logprob"] for _, scores in entries])
        ids = torch.tensor([int(token) for token, _ in entries])
        return Top(logprobs.view(-1, self.k), ids.view(-1, self.k))

    def prefetch(self, samples: Sequence[ChatSample]) -> None:
        for sample in samples:
            if sample.row not in self.replies:
                self.replies[sample.row] = self.pool.submit(self._ask, sample)

    def summed(self, batch: Sequence[ChatSample]) -> Tensor:
        tops = [self.replies.pop(sample.row).result() for sample in batch]
        return _sparse_kl(target_logits(self.model, batch), _joined(tops, self.device))


class AlignedKL(_LiveKL):
    """Compares the positions at which both tokenizers begin a token, over the tokens that both have.

    That is less than Stillhouse does, which also scores the positions inside a teacher's token.
    """

    def __init__(self, teacher: str, student: LoopStudent) -> None:
        super().__init__(teacher, student)
        self.tokenizer = student.tokenizer
        self.teacher_tokenizer = load_tokenizer(teacher)
        self.teacher_samples = read_samples(student.data, self.teacher_tokenizer)
        student_ids = student.tokenizer.get_vocab()
        tokens = self.teacher_tokenizer.convert_ids_to_tokens(range(len(self.teacher_tokenizer)))
        self.student_id_of = torch.tensor([student_ids.get(token, -1) for token in tokens], device=self.device)

    @staticmethod
    def _targets_by_offset(tokenizer: Any, batch: Sequence[ChatSample]) -> dict[int, int]:
        """Maps the byte at which each target starts, in the batch's answers end to end, to the target's number."""
        tokens = tokenizer.convert_ids_to_tokens(labels_of(batch, torch.device("cpu")).tolist())
        return {offset: target for target, offset in enumerate(accumulate(map(len, tokens[:-1]), initial=0))}

    def summed(self, batch: Sequence[ChatSample]) -> Tensor:
        teacher_batch = [self.teacher_samples[sample.row] for sample in batch]
        own = self._targets_by_offset(self.tokenizer, batch)
        teachers = self._targets_by_offset(self.teacher_tokenizer, teacher_batch)
        shared = own.keys() & teachers.keys()
        logprobs, ids = (
            tensor[[teachers[offset] for offset in shared]] for tensor in top_k(self.teacher, teacher_batch)
        )
        ids = self.student_id_of[ids]
        top = Top(logprobs.masked_fill(ids < 0, -1e4), ids.clamp_min(0))
        return _sparse_kl(target_logits(self.model, batch)[[own[offset] for offset in shared]], top)


class AverageKL(LoopLoss):
    """The teacher is a moving average of the student, and reads a system prompt that the student does not."""

    def __init__(self, decay: float, system: str, student: LoopStudent) -> None:
        super().__init__(student)
        self.average = copy.deepcopy(student.model).eval().requires_grad_(False)
        self.decay = decay
        self.teacher_samples = read_samples(student.data, student.tokenizer, [{"role": "system", "content": system}])

    def summed(self, batch: Sequence[ChatSample]) -> Tensor:
        top = top_k(self.average, [self.teacher_samples[sample.row] for sample in batch])
        return _sparse_kl(target_logits(self.model, batch), top)

    @torch.no_grad()
    def after_update(self) -> None:
        torch._foreach_lerp_(list(self.average.parameters()), list(self.model.parameters()), 1 - self.decay)


LEARNING_RATE = 1e-4


@dataclass(frozen=True)
class BareLoop:
    model: str
    data: str
    device: str
    batch_size: int  # samples in a step
    batch_tokens: int  # the most in a padded batch
    loss: Callable[[LoopStudent], LoopLoss] = LoopLoss
    metric: str = "loss"  # or `target_tokens`
    model_options: dict[str, Any] = field(default_factory=dict)  # for `from_pretrained`
    make_model: Callable[[], Any] | None = None  # in the place of that

    def run(self, pause: Callable[[], None], on_step: Callable[[float], None] = lambda value: None) -> list[float]:
        """Trains for one epoch, and returns each step's metric."""
        if self.make_model is None:
            model = load_model(self.model, self.device, trains=True, **self.model_options)
        else:
            model = self.make_model()
        tokenizer = load_tokenizer(self.model)
        samples = read_samples(self.data, tokenizer)
        loss = self.loss(LoopStudent(model, tokenizer, self.data))
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0.0, fused=True)

        values = []
        steps = [samples[start : start + self.batch_size] for start in range(0, len(samples), self.batch_size)]
        for step, upcoming in zip(steps, [*steps[1:], []], strict=True):
            pause()
            loss.prefetch([*step, *upcoming])
            targets = sum(sample.target_count for sample in step)
            total = torch.zeros((), device=self.device)
            for batch in batches(step, self.batch_tokens):
                with torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda"):
                    share = loss.summed(batch) / targets
                share.backward()
                total += share.detach()
            torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            loss.after_update()
            values.append({"loss": total.item(), "target_tokens": targets}[self.metric])
            on_step(values[-1])
        pause()
        return values
