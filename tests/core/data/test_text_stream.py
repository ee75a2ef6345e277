import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from stillhouse.core.data.tokens.text_format import TextStream
from stillhouse.core.data.tokens.tokenizer import byte_tokenizer


def pieces(tokenizer, ids):
    stream = TextStream(lambda ids: tokenizer.decode(ids, skip_special_tokens=True))
    return [piece for piece in [*map(stream.add, ids), stream.finish()] if piece]


@pytest.mark.parametrize(("dropped_bytes", "shown"), [(0, "aé 潮🌊"), (1, "aé 潮"), (3, "aé 潮")])
def test_pieces_are_whole_characters(dropped_bytes, shown):
    tokenizer = byte_tokenizer()
    ids = tokenizer.encode("aé 潮🌊")
    assert pieces(tokenizer, ids[: len(ids) - dropped_bytes]) == list(shown)


def test_sentencepiece_keeps_its_spaces():
    tokens = ["<s>", "▁Low", "▁tide", "▁", "<0xC3>", "<0xA9>"]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    core.decoder = decoders.Sequence(steps)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")
    assert pieces(tokenizer, [1, 0, 2, 3, 4, 5, 4, 5, 2]) == ["Low", " tide", " ", "é", "é", " tide"]
