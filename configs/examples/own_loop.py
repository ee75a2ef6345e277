"""Distils a teacher into a student, in a loop of your own. Run it with `python`, or with `torchrun` on many GPUs.

Example: python configs/examples/own_loop.py HuggingFaceTB/SmolLM2-135M HuggingFaceTB/SmolLM2-360M-Instruct rows.jsonl
"""

import argparse
import random

from stillhouse.core.api import Engine, Model, Teacher, open_mesh, read_samples

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("student")
parser.add_argument("teacher")
parser.add_argument("data")
parser.add_argument("--output", default="runs/own-loop")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--lr", type=float, default=1e-4)
args = parser.parse_args()

with open_mesh() as mesh:  # data parallel; try tp=2 or pp=2
    student = Model.from_pretrained(args.student, mesh)
    teacher = Teacher.from_pretrained(args.teacher, mesh, top_k=64)
    samples = read_samples(args.data, student, teacher)
    engine = Engine(student, teacher, loss={"ce_weight": 0.1})

    draws = random.Random(0)  # seeded, since every rank must pass the same samples
    for step in range(args.steps):
        result = engine.forward_backward(draws.sample(samples, args.batch_size))
        update = engine.optim_step(lr=args.lr * (1 - step / args.steps))
        if mesh.is_main:
            print(f"step {step + 1}  loss {result.metrics['loss']:.4f}  grad norm {update.grad_norm:.3f}")
    engine.export(args.output)
