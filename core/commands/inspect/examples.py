"""Picks a few of a split's samples, and shows them as the model will see them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

import numpy as np

from stillhouse.core.build.inputs import Inputs
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.rows.kinds import NO_TARGET
from stillhouse.core.monitoring.console import Stretch, marked, shortened, stretches_of
from stillhouse.core.utils.logging import printable

SAMPLED_ANSWER = Stretch("<the model's own answer>", is_target=True)


@dataclass(frozen=True)
class ExampleStyle:
    count: int  # of training rows. Each held-out split shows one
    limit: int | None  # characters in a stretch of text
    in_colour: bool


def holds_prompts(inputs: Inputs, split: str) -> bool:
    """Whether the split's rows are there to be answered, not to be trained or scored as they are."""
    if split == "train":
        return inputs.kind.has_rollouts
    return not inputs.datasets[split].target_counts.any()


def examples(inputs: Inputs, split: str, style: ExampleStyle) -> Iterator[str]:
    """A heading and a text for each. The sources take turns, and a sample that teaches nothing is shown too."""
    dataset = inputs.datasets[split]
    count = style.count if split == "train" else min(style.count, 1)
    size = dataset.samples_per_row
    in_turns = chain.from_iterable(zip_longest(*(span[::size] for span in dataset.spans)))
    firsts = islice((first for first in in_turns if first is not None), count)
    indices = [first + side for first in firsts for side in range(size)]
    if holds_prompts(inputs, split):
        yield from (_prompt(inputs, dataset, index, style) for index in indices)
        return
    without_targets = np.flatnonzero(dataset.target_counts == 0)
    if count and len(without_targets) and without_targets[0] not in indices:
        indices.append(int(without_targets[0]))
    yield from (_sample(inputs, dataset, index, style) for index in indices)


def _name(dataset: Dataset, index: int) -> str:
    (part,) = (part for part, span in zip(dataset.parts, dataset.spans, strict=True) if index in span)
    if part.store.scan is None:
        return dataset.describe(index)
    # Its number among the rows that happened to be read would mislead.
    if dataset.samples_per_row == 2:
        return f"the {'rejected' if index % 2 else 'chosen'} answer of a pair of {part.source.path}"
    return f"a sample of {part.source.path}"


def _sample(inputs: Inputs, dataset: Dataset, index: int, style: ExampleStyle) -> str:
    is_target = (dataset.labels(index) != NO_TARGET).tolist()
    stretches = stretches_of(
        dataset.ids(index).tolist(), is_target, inputs.text_format.tokenizer, dataset.images(index)
    )
    heading = f"--- {_name(dataset, index)}: {len(is_target):,} tokens, {sum(is_target):,} targets"
    if len(is_target) == inputs.config.model.max_seq_len:
        heading += "; it fills model.max_seq_len"
    return f"{printable(heading)}\n{marked(stretches, style.limit, style.in_colour)}"


def _prompt(inputs: Inputs, dataset: Dataset, index: int, style: ExampleStyle) -> str:
    prompt = dataset.prompt(index)
    stretches = stretches_of(prompt.ids, [False] * len(prompt.ids), inputs.text_format.tokenizer, prompt.images)
    lines = [
        printable(f"--- the prompt of {_name(dataset, index)}: {len(prompt.ids):,} tokens"),
        marked([*stretches, SAMPLED_ANSWER], style.limit, style.in_colour),
    ]
    reference = inputs.generator.answer(prompt, []).columns["reference"]
    if reference is not None:
        lines.append(printable(f"--- its reference: {shortened(str(reference), style.limit)}"))
    return "\n".join(lines)
