"""A sample as text, with its targets marked."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from stillhouse.core.data.tokens.text_stream import TextStream
from stillhouse.core.model.pack import Image
from stillhouse.core.utils.logging import printable

TARGET_COLOUR = "\x1b[32;4m"  # green, and underlined so that spaces show
PLAIN = "\x1b[0m"


class Stretch(NamedTuple):
    """Neighbouring tokens that are all targets, or all not."""

    text: str
    is_target: bool


def _token_texts(ids: Sequence[int], tokenizer: Any) -> list[str]:
    """A text for each token. A character that takes several tokens goes with the last of them."""
    if tokenizer is None:
        return [f" {token}" if position else str(token) for position, token in enumerate(ids)]
    stream = TextStream(partial(tokenizer.decode, clean_up_tokenization_spaces=False))
    texts = [stream.add(token) for token in ids]
    if texts:
        texts[-1] += stream.finish()
    return texts


def stretches_of(
    ids: Sequence[int], is_target: Sequence[bool], tokenizer: Any, images: Sequence[Image] = ()
) -> list[Stretch]:
    texts = _token_texts(ids, tokenizer)
    for image in images:
        size = image.stop - image.start
        texts[image.start : image.stop] = [f"<image {image.path}: {size:,} tokens>"] + [""] * (size - 1)
    runs = groupby(zip(texts, is_target, strict=True), key=lambda pair: pair[1])
    return [Stretch("".join(text for text, _ in pairs), is_target) for is_target, pairs in runs]


def shortened(text: str, limit: int | None) -> str:
    """The middle of a text of more than `limit` characters is left out."""
    if limit is None or len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} ... {text[-half:]}"


def marked(stretches: Sequence[Stretch], limit: int | None, in_colour: bool = False) -> str:
    """Targets are in [[double brackets]], or in colour. Each stretch is shortened to `limit` characters."""
    pieces = []
    for stretch in stretches:
        text = printable(shortened(stretch.text, limit))
        if not stretch.is_target:
            pieces.append(text)
        elif in_colour:
            lines = text.replace("\n", "↵\n").split("\n")  # a line break has no colour of its own
            pieces.append("\n".join(f"{TARGET_COLOUR}{line}{PLAIN}" for line in lines))
        else:
            pieces.append(f"[[{text}]]")
    return "".join(pieces)
