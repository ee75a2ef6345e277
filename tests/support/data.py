"""Loads a source as training would, with the character tokenizer."""

from stillhouse.core.api import load_config
from stillhouse.core.build.inputs import read_inputs


def read_splits(bench, settings, splits=("train",)):
    return read_inputs(load_config(bench.config(settings)), list(splits))


def samples(bench, source, **data):
    """Each sample's ids and labels."""
    settings = {"data.train": source} | {f"data.{key}": value for key, value in data.items()}
    dataset = read_splits(bench, settings).datasets["train"]
    return [(dataset.ids(i).tolist(), dataset.labels(i).tolist()) for i in range(len(dataset))]


def marked(inputs, split="train"):
    """Each sample as text, with its targets in «guillemets»."""
    dataset, tokenizer, texts = inputs.datasets[split], inputs.text_format.tokenizer, []
    for index in range(len(dataset)):
        pairs = zip(dataset.ids(index).tolist(), dataset.labels(index).tolist(), strict=True)
        pieces = (("{}" if label == -100 else "«{}»").format(tokenizer.decode([token])) for token, label in pairs)
        texts.append("".join(pieces).replace("»«", ""))
    return texts


def texts(bench, source, settings=(), **data):
    data = {f"data.{key}": value for key, value in data.items()}
    source = bench.file(source) if isinstance(source, list) and "path" not in source[0] else source
    return marked(read_splits(bench, {"data.train": source} | data | dict(settings)))
