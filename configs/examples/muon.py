"""Distils with Muon on the layers' matrices, and with an optimizer of your own choice on the embedding.

Example: python configs/examples/muon.py HuggingFaceTB/SmolLM2-135M HuggingFaceTB/SmolLM2-360M-Instruct rows.jsonl
"""

import argparse
import random

import torch

from stillhouse.core.api import Engine, Model, Teacher, open_mesh, read_samples

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("student")
parser.add_argument("teacher")
parser.add_argument("data")
parser.add_argument("--output", default="runs/muon")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--lr", type=float, default=1e-4)
args = parser.parse_args()


def nadam(tensors):
    """Gets the whole fp32 tensors that this rank owns, by Hugging Face name. The engine sets the learning rate."""
    return torch.optim.NAdam(tensors.values(), betas=(0.9, 0.95))


with open_mesh() as mesh:  # each optimizer sees the same tensors with tp=2, pp=2 or zero=3
    student = Model.from_pretrained(args.student, mesh)
    teacher = Teacher.from_pretrained(args.teacher, mesh, top_k=64)
    samples = read_samples(args.data, student, teacher)
    # Muon's updates are scaled to the size of AdamW's, so both take the same rate. What is left gets AdamW.
    optim = {"name": "muon", "weight_decay": 0.01, "groups": [{"pattern": "embed_tokens", "name": nadam}]}
    engine = Engine(student, teacher, optim=optim)

    draws = random.Random(0)  # seeded, since every rank must pass the same samples
    for step in range(args.steps):
        result = engine.forward_backward(draws.sample(samples, args.batch_size))
        update = engine.optim_step(lr=args.lr * (1 - step / args.steps))
        if mesh.is_main:
            print(f"step {step + 1}  loss {result.metrics['loss']:.4f}  grad norm {update.grad_norm:.3f}")
    engine.export(args.output)
