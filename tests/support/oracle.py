"""References that share no code with Stillhouse: float64 formulas, and the transformers models."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText


def capped(logits, softcap):
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def divergence_of(p, q, kind, beta=0.5):
    def kl(a, b):
        return (a * (a.log() - b.log())).sum(-1)

    mixed = beta * p + (1 - beta) * q
    return {
        "forward_kl": kl(p, q),
        "reverse_kl": kl(q, p),
        "jsd": beta * kl(p, mixed) + (1 - beta) * kl(q, mixed),
        "total_variation": 1 - torch.minimum(p, q).sum(-1),
    }[kind]


def outcomes(probabilities, ids, tail):
    """The distribution that the divergence sees: all of it, the ids and the rest, or the ids rescaled."""
    if ids is None:
        return probabilities
    picked = probabilities.gather(1, ids)
    if tail == "renormalize" or ids.shape[1] == probabilities.shape[1]:
        return picked / picked.sum(1, keepdim=True)
    return torch.cat([picked, probabilities.scatter(1, ids, 0).sum(1, keepdim=True)], 1)


def token_losses(
    logits, teacher_logits, labels, ids=None, divergence="forward_kl", jsd_beta=0.5, temperature=1.0, tail="bucket"
):
    """Per token: temperature**2 times the divergence, and the cross-entropy."""
    logits = logits.double()
    ce = torch.zeros(len(logits)) if labels is None else F.cross_entropy(logits, labels, reduction="none")
    if teacher_logits is None:
        return torch.zeros_like(ce), ce
    p, q = (outcomes((side.double() / temperature).softmax(1), ids, tail) for side in (teacher_logits, logits))
    return temperature**2 * divergence_of(p, q, divergence, jsd_beta), ce


def grpo_terms(log_q, sampler, advantages, reference, clip=0.2, cap=2.0):
    """Per token: the clipped surrogate with a truncated importance ratio, and the k3 estimate of the KL."""
    ratio = (log_q - sampler).exp()
    ratio = ratio * (cap / ratio.detach()).clamp(max=1)
    surrogate = -torch.min(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
    return surrogate, (reference - log_q).exp() - (reference - log_q) - 1


def load_reference(folder):
    """Through PEFT, if it is an adapter."""
    if (adapter := Path(folder) / "adapter_config.json").exists():
        from peft import PeftModel

        base = load_reference(json.loads(adapter.read_text())["base_model_name_or_path"])
        return PeftModel.from_pretrained(base, folder, is_trainable=True).eval()
    config = (Path(folder) / "config.json").read_text() if Path(folder).is_dir() else ""
    kind = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    model = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    if model.config.model_type == "gpt_oss":  # transformers 5.17 takes the published limit, whatever the config says
        for layer in model.model.layers:
            layer.mlp.experts.limit = model.config.swiglu_limit
    return model.eval()


def model_inputs(row):
    """A row's `pictures` are what the image processor made of its images."""
    ids = torch.tensor([row["input_ids"]])
    return {"input_ids": ids} | (
        {**row["pictures"], "mm_token_type_ids": (ids == 60).int()} if row.get("pictures") else {}
    )


def target_logits(model, rows):
    """The logits that predict each target, one unpacked row at a time, and the targets."""
    logits = torch.cat([model(**model_inputs(row)).logits[0, :-1] for row in rows])
    labels = torch.tensor([label for row in rows for label in row["labels"][1:]], dtype=torch.long)
    return logits[labels != -100], labels[labels != -100]


def reference_loss(model, rows, teacher=None, top_k=0, kd_weight=None, ce_weight=None, **options):
    logits, labels = target_logits(model, rows)
    teacher_logits = ids = None
    if teacher is not None:
        teacher_logits = target_logits(teacher, rows)[0].detach()
        shared = min(logits.shape[1], teacher_logits.shape[1])
        logits, teacher_logits = logits[:, :shared], teacher_logits[:, :shared]
        ids = teacher_logits.topk(top_k).indices if top_k else None
    kd, ce = token_losses(logits, teacher_logits, labels, ids, **options)
    kd_weight = float(teacher is not None) if kd_weight is None else kd_weight
    ce_weight = float(teacher is None) if ce_weight is None else ce_weight
    return kd_weight * kd.mean() + ce_weight * ce.mean()


def relative_error(actual, expected):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-30))
