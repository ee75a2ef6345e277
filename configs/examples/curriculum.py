"""Trains most on the samples where the student is furthest from its teacher, going by `sample_losses`.

Example: python configs/examples/curriculum.py HuggingFaceTB/SmolLM2-135M HuggingFaceTB/SmolLM2-360M-Instruct rows.jsonl
"""

import argparse

import numpy as np

from stillhouse.core.api import Engine, Model, Teacher, open_mesh, read_samples

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("student")
parser.add_argument("teacher")
parser.add_argument("data")
parser.add_argument("--output", default="runs/curriculum")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--lr", type=float, default=1e-4)
args = parser.parse_args()

with open_mesh() as mesh:
    student = Model.from_pretrained(args.student, mesh)
    teacher = Teacher.from_pretrained(args.teacher, mesh, top_k=64)
    samples = read_samples(args.data, student, teacher, max_samples=256)
    engine = Engine(student, teacher)

    # Every rank gets the same losses, so with one seed all draw the same samples.
    losses = np.array(engine.forward(samples).sample_losses)  # [samples]
    draws = np.random.default_rng(0)
    for step in range(args.steps):
        odds = losses.clip(min=1e-6)  # a sample that is learnt keeps a chance
        chosen = draws.choice(len(samples), args.batch_size, replace=False, p=odds / odds.sum())
        result = engine.forward_backward([samples[index] for index in chosen])
        engine.optim_step(lr=args.lr)
        losses[chosen] = result.sample_losses  # a step brings its samples' losses up to date, at no cost
        if mesh.is_main:
            print(f"step {step + 1}  loss {result.metrics['loss']:.4f}  mean of all samples {losses.mean():.4f}")
    engine.export(args.output)
