"""Ways to get a transformers model's scores without holding a batch's logits, and the trial that chooses one.

Nothing is known of the model but that it has a forward pass. What it does after its last matmul is measured, by
putting known values in the place of that matmul's result.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stillhouse.core.utils.errors import UserError
from stillhouse.kernels.head.passes_torch import apply_cap
from stillhouse.kernels.head.vocabulary import VocabShard

TRIAL_LENGTH = 12
# Raw logits that show a head's scale and its cap. They are powers of two, and so exact in any dtype.
TINY_LOGIT = 2.0**-10
HUGE_LOGIT = 2.0**15
WIDEST_LOGIT = 64.0  # of those on which a scale and a cap are then tried


class _ReachedHead(Exception):
    """Ends a forward pass before its logits are made."""


@dataclass(frozen=True)
class HFForward:
    """A model's forward pass, whole or in parts. Only the first `vocab_rows` of its logits count."""

    model: Any
    vocab_rows: int

    @property
    def head(self) -> nn.Module | None:
        return self.model.get_output_embeddings()

    def logits(self, ids: Tensor) -> Tensor:
        """Returns `[batch, length, vocab_rows]` logits, as the model itself gives them."""
        parameters = inspect.signature(self.model.forward).parameters
        options = {"use_cache": False} if "use_cache" in parameters or "kwargs" in parameters else {}
        return self.model(input_ids=ids, **options).logits[..., : self.vocab_rows]

    def head_input(self, ids: Tensor) -> Tensor | None:
        """Returns `[batch, length, hidden]`, or None if the model does not hand its head a row for each token."""
        inputs: list[Tensor] = []

        def stop(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            inputs.extend(arguments[:1])
            raise _ReachedHead

        if self.head is not None:
            with self.head.register_forward_pre_hook(stop), suppress(_ReachedHead):
                self.logits(ids)
        return inputs[0] if inputs and inputs[0].shape[:-1] == ids.shape else None

    def _one_token(self, device: torch.device) -> Tensor:
        return self.logits(torch.zeros(1, 1, dtype=torch.long, device=device))[0]

    def logits_of(self, hidden: Tensor) -> Tensor:
        """Returns `[rows, vocab_rows]` logits from a pass over one token, whose head is handed `hidden` instead."""
        assert self.head is not None
        with self.head.register_forward_pre_hook(lambda _, arguments: (hidden[None], *arguments[1:])):
            return self._one_token(hidden.device)

    def after_head(self, raw_logits: Tensor) -> Tensor:
        """Returns what the model makes of `raw_logits` `[rows, head's rows]` as the result of its head."""
        assert self.head is not None
        with self.head.register_forward_hook(lambda *_: raw_logits[None].clone()):
            return self._one_token(raw_logits.device)


def _is_close(found: Tensor, expected: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns for each row whether the logits differ by no more than rounding in `dtype` would make them."""
    found = found.float()
    expected = expected.float()
    size = expected.nan_to_num(neginf=0).abs().amax(-1, keepdim=True)
    tolerance = max(1e-4, 8 * torch.finfo(dtype).eps) * size
    return ((found == expected) | ((found - expected).abs() <= tolerance)).all(-1)


def _plain_head(forward: HFForward) -> VocabShard | None:
    """Returns the head, if it is a matmul with at most a bias, a scale and a soft cap."""
    head = forward.head
    if type(head) is not nn.Linear:
        return None
    weight = head.weight.detach()
    generator = torch.Generator().manual_seed(0)
    raw = (2 * torch.rand(4, len(weight), generator=generator) - 1) * WIDEST_LOGIT
    raw[0] = TINY_LOGIT
    raw[1] = HUGE_LOGIT
    raw = raw.to(weight.device)
    logits = forward.after_head(raw).float()

    scale = float(logits[0, 0]) / TINY_LOGIT
    highest = float(logits[1, 0])
    softcap = highest if highest < 0.99 * scale * HUGE_LOGIT else None
    if not (scale > 0 and highest > 0):
        return None
    rows = forward.vocab_rows
    if not _is_close(apply_cap(scale * raw[:, :rows], softcap), logits, torch.float32).all():
        return None
    bias = None if head.bias is None else head.bias.detach()[:rows]
    return VocabShard(weight[:rows], 0, rows, softcap=softcap, bias=bias, logit_scale=scale)


def _plain_logits(vocab: VocabShard, hidden: Tensor) -> Tensor:
    return apply_cap(vocab.logit_scale * nn.functional.linear(hidden, vocab.weight, vocab.bias).float(), vocab.softcap)


@dataclass(frozen=True)
class HeadChoice:
    """Says how a transformers model's scores are computed.

    With `vocab`, hidden states go into the fused top-k. With only `has_states`, the model makes logits from a chunk of
    them at a time. With neither, it makes the logits of one sequence at a time.
    """

    has_states: bool = False
    vocab: VocabShard | None = None

    def describe(self) -> str:
        if self.vocab is None:
            return "its own logits, in chunks" if self.has_states else "its own logits, a sequence at a time"
        parts = ["hidden states into the fused top-k"]
        if self.vocab.bias is not None:
            parts.append("a bias")
        if self.vocab.logit_scale != 1:
            parts.append(f"scale {self.vocab.logit_scale:.4g}")
        if self.vocab.softcap is not None:
            parts.append(f"cap {self.vocab.softcap:.4g}")
        return ", ".join(parts)


def choose_head(forward: HFForward, device: torch.device, dtype: torch.dtype, name: str) -> HeadChoice:
    """Returns the fastest way that gives the model's own logits, also for a sequence that is padded in a batch."""
    ids = torch.randint(forward.vocab_rows, (2, TRIAL_LENGTH), generator=torch.Generator().manual_seed(0)).to(device)
    length = TRIAL_LENGTH // 2
    ids[1, :length] = ids[0, :length]
    own = forward.logits(ids)[:, :length]
    if own.shape[-1] < forward.vocab_rows:
        raise UserError(f"teacher.path: {name} gives {own.shape[-1]} logits, and its config.json says more")
    if own.isnan().any():
        raise UserError(f"teacher.path: {name} gives logits that are NaN in {dtype}. Try another run.precision")
    # In 16 bits, rounding may send a token to another expert, so a few rows may differ for no fault.
    if _is_close(own[1], own[0], dtype).float().mean() < 0.5:
        raise UserError(f"teacher.path: {name} is not a causal model, since later tokens change its scores")

    expected = forward.logits(ids[:1, :length])[0]
    hidden = forward.head_input(ids)
    if hidden is None:
        return HeadChoice()

    def gives_own_logits(project: Callable[[Tensor], Tensor]) -> bool:
        logits = project(hidden[0, :length])
        if logits.shape != expected.shape or not _is_close(logits, own[0], dtype).all():
            return False
        return bool(_is_close(logits, expected, dtype).float().mean() >= 0.5)

    choice = HeadChoice()
    # A model that combines its head's result with other tensors fails on rows that are not its own.
    with suppress(RuntimeError, IndexError):
        if gives_own_logits(forward.logits_of):
            choice = HeadChoice(has_states=True)
            vocab = _plain_head(forward)
            if vocab is not None and gives_own_logits(lambda rows: _plain_logits(vocab, rows)):
                choice = HeadChoice(has_states=True, vocab=vocab)
    return choice
