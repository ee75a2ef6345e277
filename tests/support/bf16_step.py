"""Holds one bf16 step of a whole run to the error that transformers makes in bf16."""

import json
import re
from collections import defaultdict

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.gradients import recorded_gradients, their_gradients
from tests.support.oracle import target_logits
from tests.support.precision import assert_as_precise_as_pytorch
from tests.support.runs import metric_rows


def _step(folder, rows, dtype):
    """transformers' cross-entropy of each target, and its gradients."""
    has_vision = "vision_config" in json.loads((folder / "config.json").read_text())
    kind = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
    model = kind.from_pretrained(folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager")
    logits, labels = target_logits(model.eval(), rows)
    losses = F.cross_entropy(logits.float(), labels, reduction="none")
    losses.mean().backward()
    return losses.detach(), their_gradients(model)


def _with_experts_joined(gradients):
    """Rounding sends a token to another expert now and then, which says little in one expert's few tokens."""
    joined = defaultdict(list)
    for name in sorted(gradients):
        joined[re.sub(r"experts\.\d+\.((gate|up)_)?", "experts.", name)].append(gradients[name].flatten())
    return {name: torch.cat(parts) for name, parts in joined.items()}


def assert_step_as_precise_as_transformers(run, folder, rows, factor=3.0):
    """`run` took one step of cross-entropy on `rows` under `PROBE`, from the model in `folder`."""
    exact_losses, exact = _step(folder, rows, torch.float32)
    plain_losses, plain = _step(folder, rows, torch.bfloat16)
    groups = [_with_experts_joined(gradients) for gradients in (recorded_gradients(run), plain, exact)]
    for name in groups[-1]:
        assert_as_precise_as_pytorch(*(gradients[name] for gradients in groups), factor, name)

    # In a single number, transformers' errors may cancel by luck. So these two go by its errors before the sum.
    (row,) = metric_rows(run)
    exact_grad = torch.cat([grad.flatten() for grad in exact.values()])
    plain_grad = torch.cat([grad.flatten() for grad in plain.values()])
    assert abs(row["loss"] - exact_losses.mean()) <= factor * (plain_losses - exact_losses).abs().mean()
    assert abs(row["grad_norm"] - exact_grad.norm()) <= factor * (plain_grad - exact_grad).norm()
