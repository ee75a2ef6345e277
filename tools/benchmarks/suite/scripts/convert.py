"""Saves a model in bf16, with its tokenizer. An adapter is merged into it first."""

import json
import sys

import torch

from stillhouse.tools.benchmarks.suite.scripts.batches import load_tokenizer


def main(model: str, output: str, adapter: str | None = None) -> None:
    from transformers import AutoModelForCausalLM

    converted = AutoModelForCausalLM.from_pretrained(model)
    if adapter is not None:
        from peft import PeftModel

        converted = PeftModel.from_pretrained(converted, adapter).merge_and_unload()
    converted.to(torch.bfloat16).save_pretrained(output)
    load_tokenizer(model).save_pretrained(output)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
