"""Prints a model's loss and accuracy on the answers of a file."""

import json
import sys

import torch
import torch.nn.functional as F

from stillhouse.tools.benchmarks.suite.scripts.batches import (
    batches,
    labels_of,
    load_model,
    load_tokenizer,
    read_samples,
    target_logits,
)


@torch.inference_mode()
def main(model: str, data: str, device: str, batch_tokens: int, output: str) -> None:
    evaluated = load_model(model, device)
    samples = read_samples(data, load_tokenizer(model))
    sums = torch.zeros(2, device=device)
    for batch in batches(samples, batch_tokens):
        logits = target_logits(evaluated, batch)
        labels = labels_of(batch, evaluated.device)
        sums[0] += F.cross_entropy(logits, labels, reduction="sum")
        sums[1] += (logits.argmax(1) == labels).sum()
    loss, accuracy = (sums / sum(sample.target_count for sample in samples)).tolist()
    print(json.dumps({"val_loss": loss, "val_token_accuracy": accuracy}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
