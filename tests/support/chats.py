"""TRL's chat templates, a tokenizer for each, and chats to render with them."""

import itertools
import re
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from stillhouse.core.data.chat.template import ChatTemplate
from stillhouse.core.data.tokens.text_format import TextFormat

TEMPLATE_FOLDER = Path(pytest.importorskip("trl").__file__).parent / "chat_templates"
TEMPLATES = {path.stem: path.read_text() for path in sorted(TEMPLATE_FOLDER.glob("*.jinja"))}
# What real tokenizers have as special tokens, as far as a template's text shows it.
SPECIAL = re.compile(
    r"<\|[\w▁]+\|?>|<\w+\|>|<\uff5c[^\uff5c]+\uff5c>|\[/?[A-Z_]{4,}\]|</?think>|</?s>|<(?:start|end)_of_\w+>|</assistant>"
)


def make_format(template, specials=None, added="<s> $A", variables=None, **fields):
    """A text format with a token for each byte and for each special token that the template shows."""
    specials = sorted({"<s>", "</s>", *(SPECIAL.findall(template or "") if specials is None else specials)})
    vocab = {token: index for index, token in enumerate([*specials, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    core = Tokenizer(models.BPE(vocab, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(specials)
    ends = [(token, vocab[token]) for token in ("<s>", "</s>")]
    core.post_processor = processors.TemplateProcessing(single=added, special_tokens=ends)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    chat_template = ChatTemplate(tokenizer, None, variables or {}) if template else None
    return TextFormat(tokenizer, chat_template, eos_id=vocab["</s>"], **fields)


def shown(tokens, text_format):
    """A sample as text, with its targets in «guillemets»."""
    runs = itertools.groupby(zip(tokens.ids, tokens.labels, strict=True), key=lambda pair: pair[1] != -100)
    decode = text_format.tokenizer.backend_tokenizer.decode
    texts = [(is_target, decode([token for token, _ in run], skip_special_tokens=False)) for is_target, run in runs]
    return "".join(f"«{text}»" if is_target else text for is_target, text in texts)


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(number, content="", count=1, **fields):
    calls = [
        {
            "id": f"call0000{number + index}",
            "type": "function",
            "function": {"name": "tide", "arguments": {"port": f"Call{number + index}x"}},
        }
        for index in range(count)
    ]
    return say("assistant", content, tool_calls=calls, **fields)


def result(number):
    return say("tool", f"Result{number}x", name="tide", tool_call_id=f"call0000{number}")


def ask(number):
    return say("user", f"Question{number}x")


def answer(number, **fields):
    return say("assistant", f"Answer{number}x", **fields)


def thinking_answer(number):
    return say("assistant", f"<think>\nThought{number}x\n</think>\n\nAnswer{number}x")


PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tool1x", "parameters": PORT}}]
# Each part holds one word that says what it is.
WORD = re.compile(r"(System|Question|Answer|Thought|Call|Result|Tool)\d+x")
CHATS = {
    "system": [say("system", "System1x"), ask(1), answer(1)],
    "many turns": [ask(1), answer(1), ask(2), answer(2), ask(3), answer(3)],
    "reasoning in the text": [ask(1), thinking_answer(1)],
    "reasoning in a field": [ask(1), answer(1, reasoning_content="Thought1x")],
    "earlier reasoning": [ask(1), thinking_answer(1), ask(2), thinking_answer(2)],
    "a last call": [ask(1), call(1)],
    "call, result, answer": [ask(1), call(1), result(1), answer(1), ask(2), answer(2)],
    "two calls beside text": [ask(1), call(1, "Answer1x", count=2), result(1), result(2), answer(2)],
    "an empty answer": [ask(1), say("assistant", ""), ask(2), say("assistant", "")],
}


def tools_of(messages):
    return TOOLS if any("tool_calls" in message for message in messages) else None
