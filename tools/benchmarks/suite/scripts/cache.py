"""Writes a teacher's top k for each target of the data to one file."""

import json
import sys

from safetensors.torch import save_file

from stillhouse.tools.benchmarks.suite.scripts.batches import batches, load_model, load_tokenizer, read_samples
from stillhouse.tools.benchmarks.suite.scripts.losses import top_k


def main(model: str, data: str, device: str, batch_tokens: int, output: str) -> None:
    teacher = load_model(model, device)
    scores = {}
    for batch in batches(read_samples(data, load_tokenizer(model)), batch_tokens):
        counts = [sample.target_count for sample in batch]
        for name, tensor in top_k(teacher, batch)._asdict().items():
            for sample, part in zip(batch, tensor.cpu().split(counts), strict=True):
                scores[f"{name}.{sample.row}"] = part.clone()
    save_file(scores, output)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
