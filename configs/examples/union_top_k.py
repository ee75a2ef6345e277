"""Distils with a loss of your own: the reverse KL over the union of both models' top k tokens, and the rest as one.

The teacher's top k alone would miss the tokens that only the student likes, which are the ones to unlearn.

Example: python configs/examples/union_top_k.py HuggingFaceTB/SmolLM2-135M HuggingFaceTB/SmolLM2-360M rows.jsonl
"""

import argparse
import random
from functools import partial

import torch

from stillhouse.core.api import Engine, Model, Teacher, open_mesh, read_samples

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("student")
parser.add_argument("teacher")
parser.add_argument("data")
parser.add_argument("--output", default="runs/union-top-k")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--top-k", type=int, default=16)
args = parser.parse_args()


def union_kl(student_logits, teacher_logits, k):
    """Takes whole rows of logits, [tokens, vocabulary], a chunk of tokens at a time. Returns a loss for each token."""
    ids = torch.cat([student_logits.topk(k).indices, teacher_logits.topk(k).indices], 1).sort(1).values  # [tokens, 2k]
    is_first = torch.nn.functional.pad(ids[:, 1:] != ids[:, :-1], (1, 0), value=True)  # an id may be in both

    def outcomes(logits):
        picked = logits.gather(1, ids).masked_fill(~is_first, -1e9)
        rest = logits.scatter(1, ids, -1e9).logsumexp(1, keepdim=True)
        return torch.cat([picked, rest], 1).log_softmax(1)  # [tokens, 2k + 1]

    log_q, log_p = outcomes(student_logits), outcomes(teacher_logits)
    return (log_q.exp() * (log_q - log_p)).sum(1), {"union_size": is_first.sum(1)}


with open_mesh() as mesh:
    student = Model.from_pretrained(args.student, mesh)
    teacher = Teacher.from_pretrained(args.teacher, mesh, top_k=args.top_k)
    samples = read_samples(args.data, student, teacher)
    engine = Engine(student, teacher, loss={"kd_weight": 0, "terms": [partial(union_kl, k=args.top_k)]})

    draws = random.Random(0)  # seeded, since every rank must pass the same samples
    for step in range(args.steps):
        metrics = engine.forward_backward(draws.sample(samples, args.batch_size)).metrics
        engine.optim_step(lr=args.lr * (1 - step / args.steps))
        if mesh.is_main:
            print(f"step {step + 1}  loss {metrics['loss']:.4f}  tokens in the union {metrics['union_size']:.1f}")
    engine.export(args.output)
