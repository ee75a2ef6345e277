"""Asks any OpenAI-compatible server for answers. It has the tokenizer and the template, so only text is exchanged."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from stillhouse.core.config.schema import Config, SourceConfig
from stillhouse.core.config.settings import AUTO
from stillhouse.core.data.readers.records import TextBlock
from stillhouse.core.data.readers.source import open_source
from stillhouse.core.data.rows.parsing import RowParser
from stillhouse.core.data.rows.settings import read_shots, with_shots
from stillhouse.core.data.rows.types import (
    Conversation,
    Message,
    RowError,
    by_name,
    count_image_parts,
    is_nan,
    text_of,
    with_system,
)
from stillhouse.core.inference.served.client import BadReply, RefusedError, ServerClient, find_model
from stillhouse.core.inference.served.sampling import NO_OTHER_RULES, NO_PENALTIES, finished_choices, request_seed
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log

T = TypeVar("T")

NEEDS_PROMPT = "--url needs rows with a prompt, and not plain text or ids. Name its column with data.prompt_key"
REQUESTS_AT_ONCE = 32
# These servers take more fields than OpenAI defines, and have their own defaults for them. Others may refuse them.
EXTENDED_SERVERS = ("vllm", "llamacpp")


@dataclass(frozen=True)
class ChatPrompt:
    """Holds a row's prompt, as messages."""

    chat: Conversation  # up to where the answer begins
    is_chat: bool  # if not, it is one message, whose text is continued
    columns: dict[str, Any]  # the row's, and `reference`
    system: str | None  # the source's
    where: str  # its file and line

    @property
    def given(self) -> str | list[Message]:
        """The prompt as the row gave it."""
        last = self.chat.messages[-1]
        return text_of(last) if self.chat.given_as_text and last["role"] == "user" else self.chat.messages


def chat_prompt(chat: Conversation, raw: dict[str, Any], source: SourceConfig, where: str) -> ChatPrompt:
    is_chat = source.chat_template != "none"
    images = by_name(raw).get("images")
    if count_image_parts(chat) or (images and not is_nan(images)):
        raise RowError("the row has images, and --url sends text alone")
    chat = with_system(chat, source.system)
    messages = chat.prompt
    has_reference = len(messages) < len(chat.messages) and len(messages) not in chat.untrained_turns
    reference = text_of(chat.messages[-1]) if has_reference else None
    if not messages:
        raise RowError("the conversation has no prompt: it is only an assistant's turn")
    if not is_chat and [message["role"] for message in messages] != ["user"]:
        raise RowError("a conversation or a system prompt needs a chat template. Unset data.chat_template")
    chat = replace(chat, messages=messages, template_variables=source.chat_template_kwargs | chat.template_variables)
    return ChatPrompt(chat, is_chat, {"reference": reference} | raw, source.system, where)


def check_source(source: SourceConfig) -> None:
    needs_tokenizer = {
        "chat_template": source.chat_template not in ("auto", "none"),
        "cut": source.cut != "none",
        "prompt_tokens": source.prompt_tokens is not None,
        "window": source.window is not None,
    }
    for name, is_set in needs_tokenizer.items():
        if is_set:
            raise UserError(f"data.{name} cannot be used with --url, where the server renders the prompts. Unset it")


def _all_prompts(source: SourceConfig, needs_prompt: bool) -> Iterator[ChatPrompt]:
    is_chat = source.chat_template != "none"
    parser = RowParser(
        source, prompt_only=True, needs_prompt=needs_prompt, trains=False, template="" if is_chat else None
    )
    shots = read_shots(source, pairs=False)
    for record in open_source(source, "train", parser.is_header).records():
        if isinstance(record.value, TextBlock):
            raise UserError(f"{record.where}: {NEEDS_PROMPT}")
        try:
            if isinstance(record.value, RowError):
                raise record.value
            sides, notices, *_ = parser.parse(record.value)
            if not sides:
                if notices:  # it was not the filter that dropped it
                    log.warning("%s is among the rows that %s", record.where, notices[0].what)
                continue
            (row,) = sides
            if not isinstance(row, Conversation):
                raise RowError(NEEDS_PROMPT)
            chat = with_shots(row, shots, as_turns=is_chat)
            assert isinstance(chat, Conversation)
            yield chat_prompt(chat, record.value, source, record.where)
        except RowError as error:
            if not source.skip_bad_rows:
                raise UserError(
                    f"{record.where}: {error}. To pass over such rows, set data.skip_bad_rows=true"
                ) from None
            log.warning("Passing over %s: %s", record.where, error)


def read_chat_prompts(source: SourceConfig, needs_prompt: bool = True) -> list[ChatPrompt]:
    check_source(source)
    prompts = list(islice(_all_prompts(source, needs_prompt), source.max_samples))
    if not prompts:
        raise UserError(f"--prompts: {source.path} has no usable prompt. Check its rows, and data.filter")
    return prompts


class TextCompletion(NamedTuple):
    text: str
    tool_calls: list[Any]
    truncated: bool


def _read_reply(reply: bytes) -> TextCompletion:
    (choice,) = finished_choices(reply, count=1)
    is_truncated = choice["finish_reason"] not in ("stop", "tool_calls", None)  # by its length, or by a filter
    message = choice["message"] if "message" in choice else {"content": choice["text"]}
    text = message.get("content") or ""
    if not isinstance(text, str):
        raise BadReply("an answer that is not text")
    # A server with a reasoning parser has taken apart what the model wrote.
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        is_still_reasoning = is_truncated and not text
        text = f"<think>\n{reasoning.strip()}" + ("" if is_still_reasoning else f"\n</think>\n\n{text.lstrip()}")
    return TextCompletion(text, message.get("tool_calls") or [], is_truncated)


class ChatSampler:
    """Samples text from the model that a server calls `model.path`, with the sampling keys of `rollout`."""

    def __init__(self, client: ServerClient, config: Config) -> None:
        self._client = client
        self._config = config
        name = config.model.path
        rollout = config.rollout
        try:
            models = client.list_models()
        except RefusedError as error:
            if error.status not in (404, 405):  # a provider need not list its models
                raise
            models = []
        model = find_model(models, name)
        if models and model is None:  # llama.cpp answers under any name
            log.warning("%s lists %s, and not %s", client.name, client.names_of(models), name)
        self._fields = {  # every request has these
            "model": model.name if model else name,
            "max_tokens": rollout.max_new_tokens,
            "temperature": rollout.temperature,
            "top_p": rollout.top_p,
        }
        if any(listed.owner in EXTENDED_SERVERS for listed in models):
            self._fields |= {"top_k": rollout.top_k} | NO_PENALTIES | NO_OTHER_RULES
        elif rollout.top_k:
            self._fields["top_k"] = rollout.top_k
        if rollout.stop_tokens:
            self._fields["stop"] = rollout.stop_tokens

    def for_each_sample(
        self, work: Callable[[ChatPrompt, tuple[int, ...]], T], prompts: Sequence[ChatPrompt], skip: int = 0
    ) -> Iterator[T]:
        """Yields `work(prompt, seed)` for each of each prompt's samples in turn, except the first `skip` of all.

        Each is a request of its own: given `n`, llama.cpp seeds all its choices alike.
        """
        rollout = self._config.rollout
        per_prompt = rollout.samples_per_prompt
        at_once = REQUESTS_AT_ONCE if rollout.max_batch == AUTO else rollout.max_batch

        def work_at(place: int) -> T:
            index, number = divmod(place, per_prompt)
            return work(prompts[index], (self._config.run.seed, index, number))

        return self._client.in_parallel(work_at, range(skip, len(prompts) * per_prompt), at_once)

    def complete(self, prompt: ChatPrompt, seed: tuple[int, ...]) -> TextCompletion:
        chat = prompt.chat
        body = self._fields | {"seed": request_seed(seed)}
        if prompt.is_chat:
            route = "chat/completions"
            optional = {"tools": chat.tools, "chat_template_kwargs": chat.template_variables}
            body |= {"messages": chat.messages} | {name: value for name, value in optional.items() if value}
        else:
            route = "completions"
            body["prompt"] = text_of(chat.messages[0])
        try:
            return self._client.request(f"{self._client.address.api}/{route}", body, _read_reply)
        except RefusedError as error:
            raise RefusedError(f"{error}. That was for {prompt.where}", error.status, error.reason) from None
