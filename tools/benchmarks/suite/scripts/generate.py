"""Answers a file of prompts greedily, with the `generate` of transformers."""

import json
import sys
from pathlib import Path

from stillhouse.tools.benchmarks.suite.scripts.batches import load_model, load_tokenizer, read_rows

BATCH_ROWS = {"cpu": 32, "cuda": 512}


def main(model: str, data: str, device: str, new_tokens: int, output: str) -> None:
    generator = load_model(model, device)
    tokenizer = load_tokenizer(model)
    tokenizer.padding_side = "left"
    rows = read_rows(data)
    by_length = sorted(rows, key=lambda row: len(row["prompt"][0]["content"]))  # so that there is little padding
    for start in range(0, len(rows), BATCH_ROWS[device]):
        batch = by_length[start : start + BATCH_ROWS[device]]
        prompts = tokenizer.apply_chat_template(
            [row["prompt"] for row in batch], add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(device)
        ids = generator.generate(**prompts, max_new_tokens=new_tokens, pad_token_id=tokenizer.pad_token_id)
        answers = tokenizer.batch_decode(ids[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)
        for row, answer in zip(batch, answers, strict=True):
            row["completion"] = [{"role": "assistant", "content": answer}]
    Path(output).write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
