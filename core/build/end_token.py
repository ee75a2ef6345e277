"""Warns of an adapter that cannot learn to stop.

A base model may never have seen its chat template's end token. That token's row of the head is then the same as those
of the other unused tokens. All of them get the same logit, so while the head is frozen none can become likely.
"""

from contextlib import suppress

import torch

from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.checkpoint.tensors import StoredTensor
from stillhouse.core.data.tokens.text_format import TextFormat
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log
from stillhouse.parallel.mesh import launched_rank

ALIKE_DISTANCE = 0.02  # as a share of a row's mean length; unused rows drift apart a little, by rounding


def _count_alike_rows(head: StoredTensor, token: int) -> int:
    """Returns how many other rows of `head`, `[vocab, hidden]`, are nearly the same as the token's."""
    row = head.read_rows(range(token, token + 1))  # [1, hidden]
    distances = []
    lengths = []
    for block in head.blocks(torch.float32):
        distances.append((block - row).norm(dim=1))
        lengths.append(block.norm(dim=1))
    return int((torch.cat(distances) <= ALIKE_DISTANCE * torch.cat(lengths).mean()).sum()) - 1


def _warn(student: Pretrained, text_format: TextFormat, token: int) -> None:
    spec = student.spec
    weights = student.weights()
    alike = _count_alike_rows(weights[spec.replaced.get(spec.head_name, spec.head_name)], token)
    if alike:
        log.warning(
            "This adapter cannot learn to stop: in the frozen head of %s, the row of the end token %r is the same as "
            "those of %d other tokens, which the model never learned. Set 'model.lora.targets=[all-linear,%s]', train "
            "without LoRA, or use a chat template that ends on a token which the model knows",
            student.name,
            text_format.tokenizer.convert_ids_to_tokens(token),
            alike,
            spec.names.module_name(spec.names.head),
        )


def warn_about_frozen_end_token(student: Pretrained, text_format: TextFormat, is_dry_run: bool) -> None:
    """Warns if the end token's row is untrained and frozen. A dry run checks only if that needs no download."""
    spec = student.spec
    token = text_format.eos_id if text_format.end_of_turn_id is None else text_format.end_of_turn_id
    if student.base is None or token is None or token >= spec.vocab:
        return
    trains_whole_head = spec.head_name in spec.replaced and spec.replaced[spec.head_name] not in spec.replaced_frozen
    if spec.adapter_on(spec.names.head) or trains_whole_head or launched_rank() != 0:  # only the first rank warns
        return
    if not is_dry_run:
        _warn(student, text_format, token)
    elif student.base.folder is not None and student.base.folder.has_weights_here:
        with suppress(UserError):  # a dry run does not depend on the weights
            _warn(student, text_format, token)
