"""Trains a few rows of a frozen embedding or head, as PEFT's `trainable_token_indices` does."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.model.spec import ROW_ALIGNMENT, ModelSpec
from stillhouse.parallel.boxes import Box
from stillhouse.parallel.builder import WeightBuilder
from stillhouse.parallel.collectives import all_reduce
from stillhouse.parallel.dropout import ForwardMode
from stillhouse.parallel.groups import Group
from stillhouse.parallel.layers import vocab_parallel_embedding
from stillhouse.parallel.lora import TOKEN_ROWS
from stillhouse.parallel.weight import Weight


class TokenRows:
    """Holds the rows that take the place of `module`'s for some tokens. Every tensor-parallel rank holds them all.

    `replicas` are the ranks that hold them, which for a tied head include those at the pipeline's other end.
    """

    def __init__(self, build: WeightBuilder, spec: ModelSpec, module: str, width: int, replicas: Group) -> None:
        self.mesh = build.mesh
        self.tokens = spec.token_rows[module]
        self.padding_row = self.tokens.index(spec.padding_id) if spec.padding_id in self.tokens else None
        box = Box.whole(build.peft_name(module) + TOKEN_ROWS, (len(self.tokens), width))
        self.weight = build.add(box.size, [box], replicas=replicas, partial_grad=True, reused=spec.tied)

    @cached_property
    def _ids(self) -> Tensor:
        return torch.tensor(self.tokens, device=self.mesh.device)

    def embed(self, embedded: Tensor, ids: Tensor, mode: ForwardMode) -> Tensor:
        """Puts the rows into this rank's term of a lookup, `[tokens, width]`. The ranks' terms are summed later."""
        if not mode.adapters:
            return embedded
        matches = ids[:, None] == self._ids  # [tokens, rows]
        is_trained, rows = matches.max(1)  # both [tokens]
        # The first rank gives the rows. For any other, -1 is a row that it does not hold.
        rows = torch.where(is_trained & (self.mesh.tp.index == 0), rows, -1)
        trained = vocab_parallel_embedding(self.weight, rows, self.padding_row)
        return torch.where(is_trained[:, None], trained, embedded)

    def head_features(self, hidden: Tensor, head: Weight, mode: ForwardMode) -> Tensor:
        """Returns what the rows add to their tokens' logits, `[tokens, padded rows]`, as features for the head.

        Against `head_columns`, the fused head then gives the right logits, and the gradient of these alone.
        """
        with torch.no_grad():
            # Each of the head's rows lies on one tensor-parallel rank, so the sum gives every rank all of them.
            frozen = all_reduce(vocab_parallel_embedding(head, self._ids), self.mesh.tp)  # [rows, hidden]
        change = (self.weight.tracked() - frozen) * float(mode.adapters)  # [rows, hidden]
        if not self.mesh.sequence_parallel and self.mesh.tp.size > 1:
            # Each rank then computes the whole gradient, and theirs are summed. The values stay as they are.
            change = change.detach() + (change - change.detach()) / self.mesh.tp.size
        padding = -len(change) % ROW_ALIGNMENT
        return F.linear(hidden, F.pad(change, (0, 0, 0, padding)))

    def head_columns(self, rows: range, dtype: torch.dtype) -> Tensor:
        """Returns the head's columns for those features, `[rows, padded rows]`: each has a 1 in its token's row."""
        vocabulary = torch.arange(rows.start, rows.stop, device=self.mesh.device)
        one_hot = (vocabulary[:, None] == self._ids).to(dtype)
        padding = -len(self.tokens) % ROW_ALIGNMENT
        return F.pad(one_hot, (0, padding))
